"""Finished runs, and the papers' numbers, as the report reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rdkv.errors import RdkvError
from rdkv.experiment.formats import read_config, read_table


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    config: dict[str, Any]
    summary: pd.DataFrame

    @property
    def bench(self) -> str:
        return self.summary["bench"].iloc[0]

    @property
    def experiment(self) -> str | None:
        return self.config["environment"].get("experiment")

    @property
    def caption(self) -> str:
        first, environment = self.summary.iloc[0], self.config["environment"]
        return (
            f"{first['model']}, {first['accounting']} accounting, question {first['question']}, {environment['device']}"
        )

    def table(self, name: str) -> pd.DataFrame:
        return read_table(self.folder / f"{name}.csv")


def find_runs(root: Path) -> list[Run]:
    """Every folder under `root` that holds a finished run."""
    folders = sorted(path.parent for path in root.rglob("summary.csv") if path.with_name("config.yaml").exists())
    if not folders:
        raise RdkvError(f"{root} holds no finished run (a folder with config.yaml and summary.csv)")
    names = ("-".join(folder.relative_to(root).parts) or root.resolve().name for folder in folders)
    return [
        Run(name, at, read_config(at), read_table(at / "summary.csv")) for name, at in zip(names, folders, strict=True)
    ]


def budget_labels(rows: pd.DataFrame) -> pd.Series:
    forms = {"budget": lambda x: f"{100 * x:g} %", "budget_tokens": "{:g} tokens".format, "bits": "{:g} bits".format}
    labels = pd.Series("", rows.index, dtype=object)
    for column in forms.keys() & set(rows):
        given = rows[column].notna() & (rows["method"] != "full")
        labels[given] = rows.loc[given, column].map(forms[column])
    return labels


def method_labels(rows: pd.DataFrame) -> pd.Series:
    return (rows["method"] + " " + rows["variant"]).str.strip()
