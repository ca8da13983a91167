"""Means with 95 % intervals."""

from collections.abc import Callable

import numpy as np
import pandas as pd

Z = 1.959964
Estimate = tuple[float, float, float]  # mean, low, high


def accuracy(scores: np.ndarray) -> Estimate:
    """Scores in [0, 1] as a percentage, with Wilson's interval, which stays honest when all scores are equal."""
    n, mean = len(scores), scores.mean()
    centre, reach = mean + Z**2 / (2 * n), Z * np.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2))
    low, high = np.clip(np.array([centre - reach, centre + reach]) / (1 + Z**2 / n), 0, 1)
    return 100 * mean, 100 * low, 100 * high


def summarize_cells(records: pd.DataFrame, estimate: Callable[[np.ndarray], Estimate]) -> pd.DataFrame:
    """A row for each task, length and cell. Failed samples are counted apart and never scored."""
    rows = []
    for _, group in records.groupby(["task", "length", "cell"], sort=False):
        scored = group[group["error"].isna()]
        score, low, high = estimate(scored["score"].to_numpy(float)) if len(scored) else (np.nan,) * 3
        row = {name: group[name].iloc[0] for name in ("task", "length", "cell")}
        row |= {"kept": scored["kept"].mean(), "backend": "+".join(sorted(set(scored["backend"])))}
        rows.append(row | {"n": len(scored), "failed": len(group) - len(scored), "score": score})
        rows[-1] |= {"ci_low": low, "ci_high": high}
    return pd.DataFrame(rows)


def score_table(summary: pd.DataFrame, digits: int = 1) -> str:
    """For each length, tasks down and cells across."""
    blocks = []
    for length, rows in summary.groupby("length", sort=False):
        scores = rows.pivot(index="task", columns="cell", values="score").loc[
            rows["task"].unique(), rows["cell"].unique()
        ]
        if len(scores) > 1:
            scores.loc["average"] = scores.mean(skipna=False)
        text = scores.map(lambda score: "" if pd.isna(score) else f"{score:.{digits}f}")
        by_cell = rows.groupby("cell")
        text.loc["bytes kept"] = by_cell["kept"].mean().map("{:.2%}".format)
        text.loc["samples"] = by_cell["n"].sum().astype(str)
        if rows["failed"].any():
            text.loc["FAILED"] = by_cell["failed"].sum().astype(str)
        blocks.append(text.rename_axis(index=None, columns=f"{length} tokens").to_string())
    return "\n\n".join(blocks)
