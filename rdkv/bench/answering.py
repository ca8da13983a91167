"""Benchmarks in which the model writes an answer that is then scored."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch

from rdkv.bench.base import Benchmark, Cell, Job, Record, Setup
from rdkv.bench.cells import in_batches, kept_shares
from rdkv.bench.prompts import Prompt
from rdkv.bench.statistics import accuracy, score_table, summarize_cells
from rdkv.runtime.generation import end_tokens, generate, prefill


class Sample(NamedTuple):
    prompt: Prompt
    new_tokens: int
    score: Callable[[str], float]


class Case(NamedTuple):
    task: str
    length: int
    number: int
    build: Callable[[], Sample]  # long prompts are made when their turn comes


class Answering(Benchmark):
    @abstractmethod
    def cases(self, setup: Setup, tokenizer: Any) -> list[Case]: ...

    def jobs(self, setup: Setup) -> list[Job]:
        tokenizer = setup.load_tokenizer()
        cases = self.cases(setup, tokenizer)
        for case in cases:
            if case.number == 0:  # a budget or a length that cannot work shows in each task's first sample
                sample = case.build()
                ids, compressed = _tokens(setup, tokenizer, sample.prompt)
                setup.check_length(len(ids) + sample.new_tokens, compressed)
        return [
            Job(
                {"task": case.task, "length": case.length, "sample": case.number}, partial(_run, setup, tokenizer, case)
            )
            for case in cases
        ]

    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        return summarize_cells(records, accuracy)

    def table(self, summary: pd.DataFrame) -> str:
        return score_table(summary)


def _tokens(setup: Setup, tokenizer: Any, prompt: Prompt) -> tuple[list[int], int]:
    """The prompt's ids, and how many of them are compressed."""
    ids = prompt.ids(tokenizer)
    return ids, max(1, prompt.context_length(tokenizer)) if setup.question == "hidden" else len(ids)


def _run(setup: Setup, tokenizer: Any, case: Case, model: Any) -> list[Record]:
    sample = case.build()
    tokens, compressed = _tokens(setup, tokenizer, sample.prompt)
    setup.check_length(len(tokens) + sample.new_tokens, compressed)
    ids, stops = torch.tensor([tokens]), end_tokens(model)

    def answer(cells: Sequence[Cell]) -> list[Record]:
        cache, inputs = setup.cache(cells), ids
        if compressed < len(tokens):
            prefill(model, ids[:, :compressed], cache)
            inputs = ids.expand(len(cells), -1)
        outputs = generate(model, inputs, cache, sample.new_tokens, eos_token_id=stops)[:, len(tokens) :].tolist()
        records = []
        for output, kept in zip(outputs, kept_shares(cache, compressed), strict=True):
            end = next((i for i, token in enumerate(output) if token in stops), len(output))
            # A model's vocabulary can be larger than its tokenizer's.
            prediction = tokenizer.decode([t for t in output[:end] if t < len(tokenizer)], skip_special_tokens=True)
            records.append({"prediction": prediction, "score": sample.score(prediction), "kept": kept})
        return [record | {"backend": cache.backend, "prompt_tokens": len(tokens)} for record in records]

    return in_batches(answer, setup.cells)
