"""What a benchmark is given, and what it gives the runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd
from transformers import PreTrainedConfig

from rdkv.bench.profiles import Calibration
from rdkv.compress import Profile
from rdkv.errors import RdkvError, check_choice, check_count
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.model_facts import head_size, layer_windows

Record = dict[str, Any]


class Cell(NamedTuple):
    """One method at one budget."""

    labels: Record  # the columns that name it in result files
    compressor: Compressor
    calibration: Calibration

    @property
    def needs_profile(self) -> bool:
        return bool(self.compressor.method and self.compressor.method.profiled_parts)

    def with_profile(self, profile: Profile | None) -> "Cell":
        method = self.compressor.method
        return self._replace(compressor=replace(self.compressor, method=method and method.with_profile(profile)))


@dataclass(frozen=True)
class Setup:
    config: PreTrainedConfig
    load_tokenizer: Callable[[], Any]
    cells: Sequence[Cell]  # still without their profiles
    question: str
    backend: str
    seed: int
    data_dir: Path | None
    random_weights: bool

    def cache(self, cells: Sequence[Cell]) -> TriZoneCache:
        return TriZoneCache.of(self.config, [cell.compressor for cell in cells], self.backend)

    @cached_property
    def window(self) -> int:
        """The most tokens that the model can take after a compressed prompt."""
        sliding = layer_windows(self.config)
        return (
            min(self.config.max_position_embeddings, *sliding) if all(sliding) else self.config.max_position_embeddings
        )

    def check_length(self, length: int, compressed: int | None = None, cells: Sequence[Cell] | None = None) -> None:
        """Refuse `length` tokens in all, or a budget too small for the `compressed` ones among them."""
        check_count("a length", length)
        if length > self.window and not self.random_weights:
            raise RdkvError(
                f"a length of {length} is past the model's window of {self.window} tokens; use a shorter one"
            )
        for cell in self.cells if cells is None else cells:
            try:
                cell.compressor.check(compressed or length, head_size(self.config))
            except RdkvError as error:
                raise RdkvError(f"{cell.labels['method']}: {error}") from None


class Job(NamedTuple):
    """The unit of work that is saved when it ends and skipped on resuming."""

    key: Record
    run: Callable[[Any, Sequence[Cell]], list[Record]]  # takes the model, and the cells with their profiles
    data: str = ""  # a fingerprint of what it reads, so that changed data is not resumed


class Benchmark(ABC):
    name: ClassVar[str]

    @abstractmethod
    def jobs(self, setup: Setup) -> list[Job]:
        """Load the data and raise for any bad setting. The model's weights are not loaded yet."""

    @abstractmethod
    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        """The rows of summary.csv."""

    def details(self, records: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """More tables for the run's folder, by name. They hold none of the benchmark's text."""
        return {}

    @abstractmethod
    def table(self, summary: pd.DataFrame) -> str:
        """The summary for a terminal."""


def as_list(name: str, value: Any) -> list[Any]:
    """A list setting without repeats; a single value stands for a list of one."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise RdkvError(f"{name} is empty; give at least one")
    return [value for i, value in enumerate(values) if value not in values[:i]]


def chosen_tasks(title: str, given: Any, default: Sequence[str], known: Collection[str]) -> list[str]:
    tasks = as_list("bench.tasks", list(default) if given is None else given)
    for task in tasks:
        check_choice(f"{title} task", task, known)
    return tasks


def check_limits(**limits: Any) -> None:
    """Settings of a benchmark that are a count, or null."""
    for name, limit in limits.items():
        if limit is not None:
            check_count(f"bench.{name}", limit)


def nested_table(records: pd.DataFrame, name: str) -> pd.DataFrame:
    """One table from those that records hold, as columns, under `name`."""
    held = records.dropna(subset=name)
    tables = {cell: pd.DataFrame(columns) for cell, columns in zip(held["cell"], held[name], strict=True)}
    return pd.concat(tables, names=["cell"]).reset_index("cell")
