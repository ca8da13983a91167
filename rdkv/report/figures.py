"""Figures of scores and speed. Each function yields a name's suffix and a figure."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from rdkv.bench.longbench_tasks import CATEGORIES
from rdkv.report.runs import Run, budget_labels
from rdkv.report.tables import MEASURE, overall

Figures = Iterator[tuple[str, Figure]]


def panels(run: Run, columns: int, rows: int = 1, width: float = 4.6, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(7, width * columns), 0.5 + 3.4 * rows), layout="constrained")
    figure.suptitle(run.caption, fontsize=9, parse_math=False)
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def log_axis(axis: Any, ticks: Sequence[float], label: str, form: Any) -> None:
    axis.set_xscale("log")
    axis.set_xticks(ticks)
    axis.xaxis.set_major_formatter(FuncFormatter(lambda x, _: form(x)))
    axis.xaxis.set_minor_formatter(NullFormatter())
    axis.set_xlabel(label)
    axis.grid(alpha=0.25)


def _length_axis(axis: Any, lengths: pd.Series) -> None:
    log_axis(axis, sorted(set(lengths)), "prompt tokens", lambda x: f"{x / 1024:.3g}K")


def score_against_bytes(run: Run) -> Figures:
    """At the longest length, a panel for each variant: over all tasks or, for KL, for each."""
    rows = run.summary if run.bench == "fidelity" else overall(run.summary)
    rows = rows[rows["length"] == rows["length"].max()]
    full, rows = rows[rows["method"] == "full"], rows[rows["method"] != "full"].dropna(subset="score")
    if rows.empty:
        return
    titles = rows["variant"] if rows["task"].nunique() == 1 else (rows["task"] + " " + rows["variant"]).str.strip()
    figure, (axes,) = panels(run, titles.nunique())
    for axis, (title, shown) in zip(axes, rows.groupby(titles, sort=False), strict=True):
        if shown["method"].is_unique:
            names = shown["method"] + shown["kept"].map(" ({:.1%})".format)
            axis.barh(names, shown["score"], color="tab:blue")
            axis.invert_yaxis()
            axis.set(xlabel=MEASURE.get(run.bench, f"{run.bench} score"), ylabel="method (stored share)")
        else:
            for method, points in shown.sort_values("kept").groupby("method"):
                axis.plot(points["kept"], points["score"], "o-", label=method, markersize=4)
            ticks = shown["kept"].groupby(budget_labels(shown)).mean()
            log_axis(axis, ticks, "stored share of the 16-bit cache", "{:.1%}".format)
            wide = run.bench in MEASURE and shown["score"].max() > 8 * shown["score"].min() > 0
            axis.set(ylabel=MEASURE.get(run.bench, f"{run.bench} score"), yscale="log" if wide else "linear")
        for score in full["score"] if run.bench != "fidelity" else ():
            (axis.axvline if shown["method"].is_unique else axis.axhline)(
                score, color="black", ls=":", label="full cache"
            )
        if axis.get_legend_handles_labels()[0]:
            axis.legend(fontsize=8)
        axis.set_title(title, fontsize=10)
    yield "bytes", figure


def longbench_categories(run: Run) -> Figures:
    category = {task: name for name, tasks in CATEGORIES.items() for task in tasks}
    means = run.summary.assign(category=run.summary["task"].map(category)).pivot_table(
        "score", "category", "cell", sort=False
    )
    figure, ((axis,),) = panels(run, 1, width=9)
    step = 0.8 / means.shape[1]
    for number, cell in enumerate(means):
        axis.bar([place + step * (number + 0.5) - 0.4 for place in range(len(means))], means[cell], step, label=cell)
    axis.set_xticks(range(len(means)), means.index.str.replace("-document ", "-\ndocument\n"), fontsize=8)
    axis.set_ylabel("mean score")
    axis.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    yield "categories", figure


def needle_maps(run: Run) -> Figures:
    rows = run.summary.assign(depth=run.summary["task"].str.removeprefix("depth_").astype(float))
    figure, (axes,) = panels(run, rows["cell"].nunique(), width=3, sharey=True)
    for axis, (cell, shown) in zip(axes, rows.groupby("cell", sort=False), strict=True):
        grid = shown.pivot(index="depth", columns="length", values="score")
        image, every = axis.imshow(grid, vmin=0, vmax=100, aspect="auto"), -(-grid.shape[1] // 5)
        axis.set_xticks(range(0, grid.shape[1], every), grid.columns[::every])
        axis.set_yticks(range(len(grid)), [f"{depth:g} %" for depth in grid.index])
        axis.set_title(f"{cell}: {shown['score'].mean():.0f}", fontsize=10)
        axis.set_xlabel("prompt tokens")
    axes[0].set_ylabel("depth")
    figure.colorbar(image, ax=axes, label="score")
    yield "needles", figure


def latency(run: Run) -> Figures:
    rows = run.summary[run.summary["error"].isna()]
    if len(rows) < 2:
        return
    single = rows[rows["batch"] == 1]
    wanted = [(single, "tpot_ms", "ms for each token, batch 1"), (single, "peak_gib", "peak GiB, batch 1")]
    ours = rows[rows["engine"] == "rdkv"]  # the stock loop is timed at batch 1 only
    if ours["batch"].max() > 1:
        best = ours.loc[ours.groupby(["cell", "length"])["tokens_per_s"].idxmax()]
        wanted.append((best, "tokens_per_s", "tokens/s, best batch"))
    wanted = [panel for panel in wanted if panel[0][panel[1]].notna().any()]
    figure, (axes,) = panels(run, len(wanted))
    for axis, (shown, column, label) in zip(axes, wanted, strict=True):
        for (engine, cell), points in shown.sort_values("length").groupby(["engine", "cell"]):
            colour = f"C{list(rows['cell'].unique()).index(cell)}"
            style = "o-" if engine == "rdkv" else "s--"
            axis.plot(
                points["length"], points[column], style, color=colour, markersize=4, label=f"{cell}, {engine} loop"
            )
        _length_axis(axis, rows["length"])
        axis.set(
            ylabel=label, **{"yscale": "log"} if column == "tokens_per_s" else {"ylim": (0, 1.1 * shown[column].max())}
        )
    axes[0].legend(fontsize=8)
    yield "speed", figure


def latency_against_quality(timing: Run, scored: Run) -> Figures:
    """For the cells and lengths that two runs of one model share."""
    times = timing.summary.assign(model=timing.summary["model"].str.removesuffix("-random"))
    times = times[(times["engine"] == "rdkv") & (times["batch"] == 1)]
    shared = overall(scored.summary).merge(times, on=["model", "accounting", "cell", "length"])
    if shared["cell"].nunique() > 1:
        figure, ((axis,),) = panels(timing, 1)
        for number, (cell, points) in enumerate(shared.groupby("cell", sort=False)):
            axis.plot(points["tpot_ms"], points["score"], "osD^v<>P"[number % 8] + "-", label=cell)
        lengths = ", ".join(map(str, sorted(set(shared["length"]))))
        axis.set(xlabel="ms for each token, batch 1", ylabel=f"{scored.bench} score at {lengths} tokens")
        axis.set(xlim=(0, 1.1 * shared["tpot_ms"].max()), ylim=(0, 105))
        axis.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
        yield f"against-{scored.name}", figure
