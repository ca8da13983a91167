"""A user's own questions: JSON Lines with `context`, `question` and `answers`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rdkv.bench.answering import Answering, Case, Sample
from rdkv.bench.base import Record, Setup, check_limits
from rdkv.bench.data import read_jsonl
from rdkv.bench.metrics import contains, english_f1, english_words
from rdkv.bench.prompts import Prompt
from rdkv.errors import RdkvError, check_choice, check_count
from rdkv.files import user_path

METRICS: dict[str, Callable[[str, str], float]] = {
    "contains": contains,
    "f1": english_f1,
    "exact": lambda prediction, answer: float(
        (english_words(prediction) or prediction) == (english_words(answer) or answer)
    ),
}


def score(task: str, prediction: str, answers: Sequence[Any], all_classes: Sequence[str] | None = None) -> float:
    """`task` names the metric. The best match among the answers counts."""
    check_choice("bench.metric", task, METRICS)
    return max(METRICS[task](prediction.strip(), str(answer).strip()) for answer in answers)


def _answers(record: Record) -> list[Any]:
    return record["answers"] if isinstance(record["answers"], list) else [record["answers"]]


def _fault(record: Record) -> str | None:
    if not all(isinstance(answer, str | int | float) and str(answer).strip() for answer in _answers(record)):
        return "each of the answers must be a number, or a string that is not blank"
    return None if record["context"].strip() else "the context is blank"


@dataclass(frozen=True)
class Jsonl(Answering):
    """conf/bench/jsonl.yaml explains the settings."""

    name = "jsonl"
    path: str | None
    samples: int | None
    metric: str
    new_tokens: int
    chat_template: bool

    def cases(self, setup: Setup, tokenizer: Any) -> list[Case]:
        if self.path is None:
            raise RdkvError("bench=jsonl needs bench.path=FILE, whose lines hold context, question and answers")
        check_choice("bench.metric", self.metric, METRICS)
        check_count("bench.new_tokens", self.new_tokens)
        check_limits(samples=self.samples)
        path, fields = user_path(self.path), {"context": str, "question": str, "answers": list | str | int | float}
        records = read_jsonl(path, fields, self.samples, _fault)
        return [
            Case(path.stem, setup.window, n, partial(self._sample, record), record) for n, record in enumerate(records)
        ]

    def _sample(self, record: Record) -> Sample:
        prompt = Prompt(record["context"], "\n\n" + record["question"], chat=self.chat_template)
        return Sample(prompt, self.new_tokens, partial(score, self.metric, answers=_answers(record)))
