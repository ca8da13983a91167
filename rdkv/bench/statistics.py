"""Means with 95 % intervals, for one cell and for the difference of two."""

from collections.abc import Callable, Sequence
from itertools import combinations, permutations

import numpy as np
import pandas as pd
from scipy.special import stdtrit

Z = 1.959964
BUDGET_COLUMNS = ["budget", "budget_tokens", "bits"]
Estimate = tuple[float, float, float]  # mean, low, high


def accuracy(scores: np.ndarray) -> Estimate:
    """Scores in [0, 1] as a percentage, with Wilson's interval, which stays honest when all scores are equal."""
    n, mean = len(scores), scores.mean()
    centre, reach = mean + Z**2 / (2 * n), Z * np.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2))
    low, high = np.clip(np.array([centre - reach, centre + reach]) / (1 + Z**2 / n), 0, 1)
    return 100 * mean, 100 * low, 100 * high


def mean_of_means(groups: Sequence[np.ndarray]) -> Estimate:
    """Each group counts alike. Student's interval with Welch's degrees of freedom; none if a group has one value."""
    mean, counts = float(np.mean([group.mean() for group in groups])), np.array([len(group) for group in groups])
    if counts.min() < 2:
        return mean, np.nan, np.nan
    variances = np.array([group.var(ddof=1) for group in groups]) / counts
    if not variances.any():
        return mean, mean, mean
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    reach = stdtrit(freedom, 0.975) * np.sqrt(variances.sum()) / len(groups)
    return mean, mean - reach, mean + reach


def summarize_cells(
    records: pd.DataFrame, estimate: Callable[[np.ndarray], Estimate], means: Sequence[str]
) -> pd.DataFrame:
    """A row for each task, length and cell. Failed samples are counted apart and never scored."""
    rows = []
    for _, group in records.groupby(["task", "length", "cell"], sort=False):
        scored = group[group["error"].isna()]
        score, low, high = estimate(scored["score"].to_numpy(float)) if len(scored) else (np.nan,) * 3
        row = {name: group[name].iloc[0] for name in ("task", "length", "cell")}
        row |= {"kept": scored["kept"].mean(), "backend": "+".join(sorted(set(scored["backend"])))}
        row |= {"n": len(scored), "failed": len(group) - len(scored), "score": score, "ci_low": low, "ci_high": high}
        rows.append(row | {name: scored[name].mean() for name in means if name in scored})
    return pd.DataFrame(rows)


def paired(records: pd.DataFrame, scale: float) -> pd.DataFrame:
    """`cell` minus `other` on the samples that both scored.

    Cells are paired with the full cache, with all at their budget, and with other methods at twice their budget.
    """
    cells = records.drop_duplicates("cell").set_index("cell")
    budgets, methods = cells[BUDGET_COLUMNS].astype(float).fillna(0), cells["method"]
    pairs = [
        (b, a) if a == "full" else (a, b)
        for a, b in combinations(cells.index, 2)
        if "full" in (a, b) or budgets.loc[a].equals(budgets.loc[b])
    ]
    pairs += [
        (a, b)
        for a, b in permutations(cells.index.drop("full", errors="ignore"), 2)
        if methods[a] != methods[b] and budgets.loc[b].equals(2 * budgets.loc[a])
    ]
    rows = []
    for length, group in records.groupby("length", sort=False):
        scores = group.pivot(index=["task", "sample"], columns="cell", values="score").astype(float) * scale
        for cell, other in pairs:
            gaps = {task: [x.to_numpy()] for task, x in (scores[cell] - scores[other]).dropna().groupby("task")}
            if len(gaps) > 1:
                gaps["average"] = [one for (one,) in gaps.values()]
            rows += [(task, length, cell, other, sum(map(len, x)), *mean_of_means(x)) for task, x in gaps.items()]
    return pd.DataFrame(rows, columns=["task", "length", "cell", "other", "n", "difference", "ci_low", "ci_high"])
