"""Where a run is reported, besides its folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rdkv.errors import RdkvError, check_choice, needs_extra

Log = Callable[[pd.DataFrame, pd.DataFrame], None]  # takes the summary and the samples


class NoLogger:
    @contextmanager
    def run(self, folder: Path, settings: dict[str, Any]) -> Iterator[Log]:
        yield lambda summary, samples: None


@dataclass(frozen=True)
class Wandb:
    """conf/logger/wandb.yaml explains the settings."""

    project: str
    entity: str | None
    mode: Any

    @contextmanager
    def run(self, folder: Path, settings: dict[str, Any]) -> Iterator[Log]:
        check_choice("logger.mode", self.mode, (None, "online", "offline", "disabled"))
        with needs_extra("wandb"):
            import wandb
        try:
            run = wandb.init(self.entity, self.project, dir=folder, name=folder.name, config=settings, mode=self.mode)
        except wandb.Error as error:
            raise RdkvError(f"wandb did not start: {error} Run `wandb login`, or set logger.mode=offline") from None

        def log(summary: pd.DataFrame, samples: pd.DataFrame) -> None:
            names = [name for name in ("engine", "task", "length", "batch", "cell") if name in summary]
            numbers = summary.set_index(names).select_dtypes("number").astype(float).stack().dropna()
            run.summary.update({"/".join(map(str, key)): value for key, value in numbers.items()})
            flat = samples.loc[:, ~samples.map(lambda value: isinstance(value, dict | list | tuple)).any()]
            tables = {"summary": summary, "samples": flat}
            run.log(
                {name: wandb.Table(dataframe=x.astype(object).where(x.notna(), None)) for name, x in tables.items()}
            )

        with run:
            yield log
