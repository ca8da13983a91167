"""What a benchmark is given, and what it gives the runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd
from transformers import PreTrainedConfig

from rdkv.errors import RdkvError, check_count
from rdkv.runtime.cache import TriZoneCache, attention_window, head_size
from rdkv.runtime.compressor import Compressor

Record = dict[str, Any]


class Cell(NamedTuple):
    """One method at one budget."""

    labels: Record  # the columns that name it in result files
    compressor: Compressor


@dataclass(frozen=True)
class Setup:
    config: PreTrainedConfig
    load_tokenizer: Callable[[], Any]
    cells: Sequence[Cell]
    question: str
    backend: str
    seed: int
    data_dir: Path | None
    random_weights: bool

    def cache(self, cells: Sequence[Cell]) -> TriZoneCache:
        return TriZoneCache.of(self.config, [cell.compressor for cell in cells], self.backend)

    @property
    def window(self) -> int:
        """The most tokens that the model, and rdkv on it, can take."""
        return min(filter(None, (self.config.max_position_embeddings, attention_window(self.config))))

    def check_length(self, length: int, compressed: int | None = None) -> None:
        """Refuse `length` tokens in all, or a budget too small for the `compressed` ones among them."""
        check_count("a length", length)
        if length > self.window and not self.random_weights:
            raise RdkvError(
                f"a length of {length} is past the model's window of {self.window} tokens; use a shorter one"
            )
        for cell in self.cells:
            cell.compressor.check(compressed or length, head_size(self.config))


class Job(NamedTuple):
    """The unit of work that is saved when it ends and skipped on resuming."""

    key: Record
    run: Callable[[Any], list[Record]]  # takes the model


class Benchmark(ABC):
    name: ClassVar[str]

    @abstractmethod
    def jobs(self, setup: Setup) -> list[Job]:
        """Load the data and raise for any bad setting. The model's weights are not loaded yet."""

    @abstractmethod
    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        """The rows of summary.csv."""

    @abstractmethod
    def table(self, summary: pd.DataFrame) -> str:
        """The summary for a terminal."""


def as_list(name: str, value: Any) -> list[Any]:
    """A list setting without repeats; a single value stands for a list of one."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise RdkvError(f"{name} is empty; give at least one")
    return [value for i, value in enumerate(values) if value not in values[:i]]
