"""Benchmarks that give each sample and cell a score."""

from typing import ClassVar

import numpy as np
import pandas as pd

from rdkv.bench.base import Benchmark
from rdkv.bench.statistics import Estimate, accuracy, paired, summarize_cells


class Scored(Benchmark):
    """By default a sample scores 0 to 1, and a cell 0 to 100."""

    digits: ClassVar[int] = 1
    difference_scale: ClassVar[float] = 100
    also: ClassVar[tuple[str, ...]] = ()  # more numbers of each sample, which the summary averages

    def estimate(self, scores: np.ndarray) -> Estimate:
        return accuracy(scores)

    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        return summarize_cells(records, self.estimate, self.also)

    def details(self, records: pd.DataFrame) -> dict[str, pd.DataFrame]:
        scores = records[["task", "length", "sample", "cell", "score"]]
        return {"scores": scores, "paired": paired(records, self.difference_scale)}

    def table(self, summary: pd.DataFrame) -> str:
        """For each length, tasks down and cells across, or the other way where cells are many."""
        blocks = []
        for length, rows in summary.groupby("length", sort=False):
            scores = rows.pivot(index="task", columns="cell", values="score")
            scores = scores.loc[rows["task"].unique(), rows["cell"].unique()]
            if len(scores) > 1:
                scores.loc["average"] = scores.mean(skipna=False)
            text = scores.map(lambda score: "" if pd.isna(score) else f"{score:.{self.digits}f}")
            by_cell = rows.groupby("cell")
            text.loc["bytes kept"] = by_cell["kept"].mean().map("{:.2%}".format, na_action="ignore").fillna("")
            text.loc["samples"] = by_cell["n"].sum().astype(str)
            if rows["failed"].any():
                text.loc["FAILED"] = by_cell["failed"].sum().astype(str)
            text = text.T if text.shape[1] > len(text) else text
            blocks.append(text.rename_axis(index=None, columns=f"{length} tokens").to_string())
        return "\n\n".join(blocks)
