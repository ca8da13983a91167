"""Benchmarks: their data, prompts and scorers."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from rdkv.errors import check_choice

SCORED = ("ruler", "longbench", "infinitebench", "niah", "jsonl")


def score(
    bench: str, task: str, prediction: str, answers: Sequence[Any], all_classes: Sequence[str] | None = None
) -> float:
    """A raw prediction's score from 0 to 1, by the benchmark's official rules."""
    check_choice("benchmark", bench, SCORED)
    return import_module(f"rdkv.bench.{bench}").score(task, prediction, answers, all_classes)
