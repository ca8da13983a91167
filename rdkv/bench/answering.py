"""Benchmarks in which the model writes an answer that is then scored."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdkv.bench.base import Cell, Job, Record, Setup
from rdkv.bench.cells import kept_shares, run_cells
from rdkv.bench.data import fingerprint
from rdkv.bench.prompts import Prompt, encode
from rdkv.bench.scored import Scored
from rdkv.errors import RdkvError
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.generation import end_tokens, generate, prefill

CPU_ROUND = 4  # new tokens after which rows that have stopped leave the batch


class Sample(NamedTuple):
    prompt: Prompt
    new_tokens: int
    score: Callable[[str], float]
    one_line: bool = False  # stop at the newline token too, but never on the first token


class Case(NamedTuple):
    task: str
    length: int
    number: int
    build: Callable[[], Sample]  # long prompts are made when their turn comes
    record: Record | None = None  # what it is made from, if that was read from a file


class Answering(Scored):
    @abstractmethod
    def cases(self, setup: Setup, tokenizer: Any) -> list[Case]: ...

    def jobs(self, setup: Setup) -> list[Job]:
        tokenizer, jobs = setup.load_tokenizer(), []
        groups: dict[tuple[str, int], list[Case]] = defaultdict(list)
        for case in self.cases(setup, tokenizer):
            groups[case.task, case.length].append(case)
        for (task, length), cases in groups.items():
            # A budget or a length that cannot work shows in a task's shortest or longest sample.
            by_size = sorted(cases, key=lambda case: len(str(case.record)))
            ends = by_size[:1] + by_size[1:][-1:] if cases[0].record else cases[:1]
            checked = [_checked(setup, tokenizer, case) for case in ends]
            for case in cases:
                key = {"task": task, "length": length, "sample": case.number}
                jobs.append(Job(key, partial(_run, setup, tokenizer, case), fingerprint([case.record, checked])))
        return jobs


def _checked(setup: Setup, tokenizer: Any, case: Case) -> str:
    sample = case.build()
    ids, compressed = _tokens(setup, tokenizer, sample.prompt)
    try:
        setup.check_length(len(ids) + sample.new_tokens, compressed)
    except RdkvError as error:
        raise RdkvError(f"{error} ({case.task}, sample {case.number + 1})") from None
    return fingerprint(ids)


def _tokens(setup: Setup, tokenizer: Any, prompt: Prompt) -> tuple[list[int], int]:
    """The prompt's ids, and how many of them are compressed."""
    ids = prompt.ids(tokenizer)
    return ids, max(1, prompt.context_length(tokenizer)) if setup.question == "hidden" else len(ids)


def _continue(model: Any, ids: Tensor, cache: TriZoneCache, count: int, stops: Sequence[int]) -> list[list[int]]:
    """Each row's answer, up to its stop. `ids` ends with the answers' first tokens."""
    start, rows = ids.shape[1] - 1, list(range(len(ids)))
    answers: list[list[int]] = [[] for _ in rows]
    while True:
        going = []
        for place, tokens in enumerate(ids[:, start:].tolist()):
            end = next((i for i, token in enumerate(tokens) if token in stops), len(tokens))
            answers[rows[place]] = tokens[:end]
            if end == len(tokens) < count:
                going.append(place)
        if not going:
            return answers
        left = start + count - ids.shape[1]
        if model.device.type != "cuda":  # on a GPU, a smaller batch would be another graph
            if len(going) < len(rows):
                cache.batch_select_indices(torch.tensor(going))
            ids, rows, left = ids[going], [rows[place] for place in going], min(left, CPU_ROUND)
        ids = generate(model, ids, cache, left, eos_token_id=stops)


def _run(setup: Setup, tokenizer: Any, case: Case, model: Any, cells: Sequence[Cell]) -> list[Record]:
    sample = case.build()
    tokens, compressed = _tokens(setup, tokenizer, sample.prompt)
    stops = [*end_tokens(model), *(encode(tokenizer, "\n")[-1:] if sample.one_line else [])]

    def answer(cells: Sequence[Cell]) -> list[Record]:
        cache, ids = setup.cache(cells), torch.tensor([tokens]).expand(len(cells), -1)
        logits = prefill(model, ids[:1, :compressed], cache)
        if compressed < len(tokens):
            logits = prefill(model, ids, cache)
        if sample.one_line:
            logits[:, stops] = -torch.inf
        shares, records = kept_shares(cache, compressed), []
        outputs = _continue(model, torch.cat([ids, logits.argmax(1, True).cpu()], 1), cache, sample.new_tokens, stops)
        for output, kept in zip(outputs, shares, strict=True):
            # A model's vocabulary can be larger than its tokenizer's.
            prediction = tokenizer.decode([t for t in output if t < len(tokenizer)], skip_special_tokens=True)
            records.append({"prediction": prediction, "score": sample.score(prediction), "kept": kept})
        return [record | {"backend": cache.backend, "prompt_tokens": len(tokens)} for record in records]

    return run_cells(answer, cells, setup, len(tokens) + sample.new_tokens, compressed)
