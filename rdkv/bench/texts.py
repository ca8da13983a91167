"""The tokens on which perplexity and fidelity are measured."""

from pathlib import Path
from typing import Any

from rdkv.bench import data
from rdkv.bench.base import Setup
from rdkv.bench.longbench import LongBench
from rdkv.bench.prompts import encode, with_bos
from rdkv.bench.ruler.corpora import Corpora
from rdkv.bench.ruler.fitting import Fitter
from rdkv.bench.ruler.tasks import TASKS
from rdkv.errors import RdkvError, check_count
from rdkv.files import read_text, user_path

RETRIEVAL = "needles"


def corpus(task: str, path: str | None, data_dir: Path | None) -> str:
    if path:
        return read_text(user_path(path))
    if task == "wikitext2":
        return data.wikitext(data_dir, "test")
    if task == "lcc":
        records = data.read_jsonl(LongBench.file(task, data_dir), {"context": str}, None)
        return "\n".join(record["context"] for record in records)
    if data_dir is None:
        raise RdkvError(f"the corpus {task} is read from data_dir/corpora/{task}.txt; set data_dir, or give bench.path")
    return read_text(data_dir / f"corpora/{task}.txt")


def windows(tokenizer: Any, text: str, length: int, stride: int | None, most: int | None) -> list[list[int]]:
    """From the start of the text, each with the tokenizer's start token if it has one. A remainder is dropped."""
    tokens, start = encode(tokenizer, text), with_bos(tokenizer, [])
    size = length - len(start)
    if len(tokens) < size:
        raise RdkvError(f"the text has {len(tokens)} tokens, fewer than one window of {length}; lower bench.lengths")
    return [start + tokens[at : at + size] for at in range(0, len(tokens) - size + 1, stride or size)[:most]]


def answered_prompts(
    setup: Setup, tokenizer: Any, length: int, longest: int, count: Any
) -> list[tuple[list[int], int]]:
    """RULER's needle tasks in turn: a prompt followed by its right answer, and the answer's length."""
    check_count(f"for the task {RETRIEVAL}, bench.samples", count)
    corpora, tasks, found = Corpora(setup.data_dir), [task for task in TASKS if task.startswith("niah")], []
    fitters = [Fitter(task, length, longest, corpora, tokenizer, setup.seed, True) for task in tasks[:count]]
    for number in range(count):
        prompt, answers = fitters[number % len(fitters)].sample(number // len(fitters))
        answer = encode(tokenizer, " " + ", ".join(map(str, answers)))[:longest]
        found.append((prompt.ids(tokenizer) + answer, len(answer)))
    return found
