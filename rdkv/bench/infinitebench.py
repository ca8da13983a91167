"""InfiniteBench (Zhang et al., 2024): 12 tasks, with the prompts for open models and the scorer of August 2024."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from rdkv.bench import data
from rdkv.bench.answering import Sample
from rdkv.bench.metrics import chinese_text, english_f1, f1
from rdkv.bench.prompts import Prompt, fill
from rdkv.bench.suite import Suite
from rdkv.errors import RdkvError, check_choice
from rdkv.files import read_json

UPSTREAM = "OpenBMB/InfiniteBench", "ae04ef161b0d2e99eb77c0e845630b44e655bc65"
NEW_TOKENS = {
    "passkey": 6,
    "number_string": 12,
    "kv_retrieval": 50,
    "longdialogue_qa_eng": 40,
    "longbook_sum_eng": 1200,
    "longbook_choice_eng": 40,
    "longbook_qa_eng": 40,
    "longbook_qa_chn": 40,
    "math_find": 3,
    "code_debug": 5,
    "code_run": 5,
    "math_calc": 30000,
}
LETTERS = "ABCD"


def _words(text: str, blanked: str) -> list[str]:
    return re.sub(f"[{re.escape(blanked)}]", " ", text).split()


def _last_letter(prediction: str, letters: str) -> str | None:
    """The last capital that stands alone, on the first line that has one."""
    lines = (re.findall(rf"\b[{letters}]\b", line) for line in prediction.split("\n"))
    return next((found[-1] for found in lines if found), None)


def _after_cue(text: str, cues: Sequence[str]) -> str | None:
    return next((text[text.index(cue) + len(cue) + 1 :] for cue in cues if cue in text), None)


def _book_choice(prediction: str, answers: Sequence[str]) -> bool:
    if _last_letter(prediction, "A-D") in answers:
        return True
    if not prediction or prediction[0] in LETTERS:
        return prediction[:1] in answers
    if prediction in answers:
        return True
    words = _words(prediction, "\n\"'.,?!{}")
    rest = _after_cue(" ".join(words), ("answer is:", "answer:", "answer is", "option is"))
    if rest is not None:
        return rest.startswith(tuple(answers))
    return next((word for word in words if word in LETTERS), None) in answers


def _debug_choice(prediction: str, answers: Sequence[str]) -> bool:
    if _last_letter(prediction, "A-J") == answers[-1]:
        return True
    text = " ".join(_words(re.sub("[Oo]ption", " ", prediction), "\n`'\"-*"))
    rest = _after_cue(text, ("answer is:", "is:", "answer:")) or ""
    return text.startswith(tuple(answers)) or rest.startswith(tuple(answers))


def _first_number(prediction: str, answers: Sequence[Any]) -> bool:
    found = re.search(r"\d+\.\d+|\d+", prediction)
    if isinstance(answers[0], str):
        raise RdkvError(f"math_find takes a number as its answer, not the string {answers[0]!r}")
    if found and "." in found[0] and isinstance(answers[0], int):
        raise RdkvError(
            f"math_find has no official score for {found[0]} against the whole number {answers[0]}; pass a float"
        )
    return bool(found and float(found[0]) == answers[0])


def _last_word(prediction: str, answers: Sequence[Any]) -> bool:
    try:
        return int(_words(prediction, "\n.`'\":")[-1]) == answers[0]
    except (IndexError, ValueError):
        return False


def _running_values(prediction: str, answers: Sequence[Any]) -> float:
    expected = answers[0] if isinstance(answers[0], list) else answers
    pairs = zip(re.findall("[0-9]+", prediction), expected, strict=False)
    return len(list(takewhile(lambda pair: float(pair[0]) == pair[1], pairs))) / len(expected)


def _rouge_lsum(prediction: str, answers: Sequence[str]) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # it takes a second to import

    return max(RougeScorer(["rougeLsum"]).score(answer, prediction)["rougeLsum"].fmeasure for answer in answers)


def _first_digits(prediction: str, answers: Sequence[str]) -> bool:
    return re.findall("[0-9]+", prediction)[:1] == [answers[0]]


SCORERS: dict[str, Callable[[str, Sequence[Any]], float]] = {
    "passkey": _first_digits,
    "number_string": _first_digits,
    "kv_retrieval": lambda text, answers: answers[0] in _words(text, "\n:\"'.,?!{}"),
    "longdialogue_qa_eng": lambda text, answers: any(answer.upper() in text.upper() for answer in answers),
    "longbook_sum_eng": _rouge_lsum,
    "longbook_choice_eng": _book_choice,
    "longbook_qa_eng": lambda text, answers: max(english_f1(text, answer) for answer in answers),
    "longbook_qa_chn": lambda text, answers: max(f1(chinese_text(text), chinese_text(answer)) for answer in answers),
    "math_find": _first_number,
    "code_debug": _debug_choice,
    "code_run": _last_word,
    "math_calc": _running_values,
}


def score(task: str, prediction: str, answers: Sequence[Any], all_classes: Sequence[str] | None = None) -> float:
    """The choice tasks take [the option's text, its letter]; code_run and math_find take numbers."""
    check_choice("InfiniteBench task", task, SCORERS)
    return float(SCORERS[task](prediction.strip(), answers))


def _label(task: str, record: dict[str, Any]) -> list[Any]:
    answers = record["answer"] if isinstance(record["answer"], list) else [record["answer"]]
    if task in ("longbook_choice_eng", "code_debug"):
        return [answers[0], LETTERS[record["options"].index(answers[0])]]
    if task in ("code_run", "math_find"):
        return [float(answers[0])]
    return answers if task == "math_calc" else list(map(str, answers))


def _fields(task: str, record: dict[str, Any]) -> dict[str, Any]:
    fields = record | {"question": record["input"]}
    fields |= {f"OPTION_{letter}": text for letter, text in zip(LETTERS, record.get("options") or (), strict=False)}
    if task == "code_run":
        call = re.findall(r"func_[0-9]+\(-?[0-9]+\)", record["input"])[0]
        fields |= {"func_call": call, "func": call.split("(")[0]}
    if task == "math_find":
        quantity = re.findall(r"The (.+) of", record["input"])[0].lower()
        fields["prefix"] = f"What is the {quantity} in the following list?"
    return fields


@dataclass(frozen=True)
class InfiniteBench(Suite):
    """conf/bench/infinitebench.yaml explains the settings."""

    name = "infinitebench"
    known_tasks = tuple(NEW_TOKENS)
    default_tasks = known_tasks[:-1]
    fields = {"input": str, "context": str, "answer": list | str | int | float}

    def file(self, task: str, data_dir: Path | None) -> Any:
        if data_dir:
            return data.local_files(data_dir, f"infinitebench/{task}.jsonl")[0]
        return data.hub_file("xinrongzhang2022/InfiniteBench", f"{task}.jsonl")

    def maker(self, task: str, data_dir: Path | None) -> Callable[[dict[str, Any]], Sample]:
        if data_dir:
            templates = read_json(data.local_files(data_dir, "infinitebench/prompts.json")[0])["yarn_mistral"]
        else:
            templates = data.python_literal(data.upstream_file(*UPSTREAM, "src/prompt.py"), "yarn_mistral_templates")

        def sample(record: dict[str, Any]) -> Sample:
            try:
                texts, answers = fill(templates[task], _fields(task, record)), _label(task, record)
            except (IndexError, KeyError, ValueError) as error:
                raise RdkvError(f"record {record.get('id')} is not a {task} record ({error!r})") from None
            return Sample(Prompt(*texts, chat=False), NEW_TOKENS[task], partial(score, task, answers=answers))

        return sample
