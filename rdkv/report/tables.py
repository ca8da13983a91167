"""Each run's tables, with the published numbers of its experiment beside them."""

from collections.abc import Iterator

import pandas as pd

from rdkv.report.markup import Table
from rdkv.report.runs import Run, budget_labels, method_labels

DIGITS = {"fidelity": 4, "wikitext": 2}
MEASURE = {"fidelity": "Mean KL in nats", "wikitext": "Perplexity"}
PLAIN_COLUMNS = {
    "latency": [
        *("length", "engine", "cell", "batch", "ttft_ms", "compress_ms", "tpot_ms", "tokens_per_s", "peak_gib"),
        *("break_even_tokens", "first_step_ms", "capture_ms", "weighting_ms", "distortion_ms", "allocation_ms"),
        *("packing_ms", "error"),
    ],
    "allocation": ["cell", "kept", "mean_bits", "objective", "objective_q1", "objective_q3", "bound"],
}
ROW = ["source", "model", "method", "budget"]


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    def text(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return "" if pd.isna(value) else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    return table.astype(object).map(text)


def with_averages(summary: pd.DataFrame) -> pd.DataFrame:
    """Adds the plain mean over tasks, for cells that scored in all of them."""
    if summary["task"].nunique() == 1:
        return summary
    groups = summary.groupby(["length", "cell"], sort=False)
    averages = groups.first().assign(task="average", ci_low=float("nan"), ci_high=float("nan"), n=groups["n"].sum())
    averages = averages.assign(score=groups["score"].mean(skipna=False), kept=groups["kept"].mean())
    return pd.concat([summary, averages.reset_index()], ignore_index=True)


def overall(summary: pd.DataFrame) -> pd.DataFrame:
    """The rows of the mean over tasks, or of the only task."""
    rows = with_averages(summary)
    return rows[rows["task"] == rows["task"].iloc[-1]]


def _long(rows: pd.DataFrame, source: str, text: pd.Series) -> pd.DataFrame:
    columns = {"source": source, "model": rows["model"], "method": method_labels(rows), "budget": budget_labels(rows)}
    return pd.DataFrame(columns | {"length": rows["length"], "task": rows["task"], "text": text})


def _wide(rows: pd.DataFrame) -> pd.DataFrame:
    """Tasks across if there are several, else budgets or lengths, whichever are more."""
    rows = rows.assign(length=as_text(rows[["length"]])["length"])
    across = "task" if rows["task"].nunique() > 1 else max(("budget", "length"), key=lambda name: rows[name].nunique())
    down = [name for name in (*ROW, "length") if name != across and (name != "length" or rows[name].nunique() > 1)]
    cells = rows.pivot(index=down, columns=across, values="text")
    cells = cells.reindex(index=pd.MultiIndex.from_frame(rows[down].drop_duplicates()), columns=rows[across].unique())
    return cells.fillna("").rename(columns={"": "16 bits"}).reset_index(allow_duplicates=True)


def _published(published: pd.DataFrame) -> pd.DataFrame:
    return _long(published, "published", published["score"].map("{:g}".format))


def published_tables(published: pd.DataFrame) -> Iterator[Table]:
    yield Table("Published numbers only: this experiment has not been run here.", _wide(_published(published)))


def _scores(run: Run, published: pd.DataFrame) -> Iterator[Table]:
    rows, digits = with_averages(run.summary), DIGITS.get(run.bench, 1)
    number = f"{{:.{digits}f}}".format
    score = rows["score"].map(number, na_action="ignore").fillna("")
    score += rows["failed"].map(lambda count: f" ({count} failed)" if count else "")
    ours, sizes = _long(rows, "measured", score), "/".join(map(str, sorted(set(run.summary["n"]))))
    what = f"{MEASURE.get(run.bench, 'Score')} on {run.bench}. Measured: {run.caption}; n = {sizes} for each cell."
    yield Table(what, _wide(pd.concat([ours, _published(published)]) if len(published) else ours))
    kept = overall(run.summary)
    yield Table("Stored share of the 16-bit cache.", _wide(_long(kept, "measured", kept["kept"].map("{:.2%}".format))))
    if "new_budget_tokens" in run.summary and "held_tokens" in run.summary:
        held = _long(kept, "measured", kept["cell"].map(rows.groupby("cell")["held_tokens"].max()).map("{:.0f}".format))
        yield Table("The most bytes held for the prompt and all later tokens, in 16-bit tokens a head.", _wide(held))
    gaps = run.table("paired")
    each_task = run.bench == "fidelity" and rows["task"].nunique() > 1  # KL on unlike texts has no useful mean
    gaps = gaps[gaps["task"] != "average" if each_task else gaps["task"] == rows["task"].iloc[-1]]
    if len(gaps):
        shown = gaps[["task"] * each_task + ["length", "cell", "other", "n"]].assign(
            **{name: gaps[name].map(number, na_action="ignore") for name in ("difference", "ci_low", "ci_high")}
        )
        unit = "mean loss in nats" if run.bench == "wikitext" else "score"
        yield Table(f"Paired differences of the {unit}, cell minus other, with 95 % intervals.", as_text(shown))


def run_tables(run: Run, published: pd.DataFrame) -> Iterator[Table]:
    """`published` holds the rows of the run's experiment."""
    if "score" in run.summary:
        yield from _scores(run, published)
        return
    if run.bench == "calibration":
        shown = run.summary.set_index("cell").loc[:, "alpha_keys":"allocate_ms"].T.reset_index(names="measure")
    else:
        shown = run.summary[PLAIN_COLUMNS[run.bench]]
    yield Table(f"Measured: {run.caption}.", as_text(shown))
    if run.bench == "calibration":
        heads = run.table("heads").groupby(["cell", "side", "layer"], sort=False)
        by_layer = heads.agg(weight=("weight", "mean"), weight_sd=("weight", "std"), width=("width", "mean"))
        yield Table("Means over each layer's heads.", as_text(by_layer.reset_index()))
    if len(published):
        yield Table("Published.", _wide(_published(published)))
