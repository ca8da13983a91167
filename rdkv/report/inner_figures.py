"""Figures of what a method sees and decides: weights, curves and widths."""

import numpy as np
from matplotlib.colors import LogNorm

from rdkv.report.figures import Figures, log_axis, panels
from rdkv.report.runs import Run, method_labels
from rdkv.width_map import BY_WIDTH, COLOURS, add_width_legend

MOST_CELLS = 4  # in one figure of maps
HEAVIEST = 8


def distortion_against_bits(run: Run) -> Figures:
    rows = run.summary[run.summary["method"] != "full"].sort_values("mean_bits")
    if len(rows) < 2:
        return
    figure, ((axis,),) = panels(run, 1)
    for method, points in rows.groupby(method_labels(rows)):
        (line,) = axis.plot(points["mean_bits"], points["objective"], "o-", label=method, markersize=4)
        axis.fill_between(
            points["mean_bits"], points["objective_q1"], points["objective_q3"], color=line.get_color(), alpha=0.15
        )
    axis.plot(rows["mean_bits"], rows["bound"], "k:", label="lower bound: real-valued widths")
    log_axis(
        axis,
        [2.0**n for n in range(-4, 5) if 0.9 * rows["mean_bits"].min() <= 2.0**n <= rows["mean_bits"].max()],
        "mean bits of a value",
        "{:g}".format,
    )
    axis.set(yscale="log", ylabel="weighted distortion (median and quartiles)")
    axis.legend(fontsize=8)
    yield "distortion", figure


def bit_maps(run: Run) -> Figures:
    """For the run's first cell."""
    if not run.config["bench"]["maps"]:
        return
    maps = run.table("maps")
    heads = maps[maps["cell"] == maps["cell"].iloc[0]].groupby(["layer", "head"])
    figure, axes = panels(run, 2, len(heads), width=5.5, width_ratios=(3, 1))
    figure.set_figheight(0.5 + 2 * len(heads))
    for row, ((layer, head), units) in zip(axes, heads, strict=True):
        for axis, (unit, points) in zip(row, units.groupby("unit", sort=False), strict=True):
            points = points.sort_values("width")
            dots = axis.scatter(points["position"], points["weight"], 7, points["width"], cmap=COLOURS, norm=BY_WIDTH)
            axis.set(yscale="log", xlabel=unit, ylabel=f"weight: layer {layer}, head {head}" if unit == "token" else "")
    add_width_legend(figure, dots, axes)
    yield "bits", figure


def head_maps(run: Run) -> Figures:
    """Sensitivities and widths by layer and head."""
    heads = run.table("heads")
    heads = heads[heads["cell"].isin(heads["cell"].unique()[:MOST_CELLS])]
    for column, suffix in (("weight", "sensitivity"), ("width", "widths")):
        figure, axes = panels(run, 2, heads["cell"].nunique(), width=5.5)
        figure.set_figheight(0.6 + 1.9 * len(axes))
        for row, (cell, sides) in zip(axes, heads.groupby("cell", sort=False), strict=True):
            positive = sides["weight"][sides["weight"] > 0]
            colours = (
                {"cmap": COLOURS, "norm": BY_WIDTH}
                if column == "width"
                else {"norm": LogNorm(positive.min(), positive.max())}
            )
            for axis, (side, units) in zip(row, sides.groupby("side"), strict=True):
                image = axis.imshow(units.pivot(index="head", columns="layer", values=column), aspect="auto", **colours)
                axis.set(xlabel="layer", ylabel="head")
                axis.locator_params(integer=True)
                axis.set_title(f"{side}: {cell}", fontsize=8)
            if column == "weight":
                figure.colorbar(image, ax=row, label="weight")
        if column == "width":
            add_width_legend(figure, image, axes)
        yield suffix, figure


def distortion_curves(run: Run) -> Figures:
    """Each quantizer's curve, its error by layer, and the gain of one more bit for the heaviest heads."""
    cells, curves, heads = run.summary.drop_duplicates("quantizer"), run.table("curves"), run.table("heads")
    figure, axes = panels(run, 3, 2)
    for (curve_axis, layer_axis, gain_axis), side in zip(axes, ("keys", "values"), strict=True):
        for number, cell in enumerate(cells.to_dict("records")):
            points, units = (x[(x["cell"] == cell["cell"]) & (x["side"] == side)] for x in (curves, heads))
            alpha, beta, colour = cell[f"alpha_{side}"], cell[f"beta_{side}"], f"C{number}"
            curve_axis.plot(points["width"], points["error"], "o", color=colour)
            curve_axis.plot(
                points["width"],
                alpha * beta ** -points["width"],
                color=colour,
                label=f"{cell['quantizer'].split('(')[0]}, beta {beta:.2f}",
            )
            layer_axis.plot(units.groupby("layer")["error_at_2_bits"].mean(), color=colour)
            gains = np.outer(alpha * (1 - 1 / beta) * beta ** -points["width"], units["weight"].nlargest(HEAVIEST))
            gain_axis.plot(points["width"], gains, color=colour, linewidth=0.6)
        curve_axis.set(yscale="log", xlabel="bits", ylabel=f"{side}: error over energy")
        layer_axis.set(xlabel="layer", ylabel=f"{side}: error at 2 bits")
        gain_axis.set(yscale="log", xlabel="bits", ylabel=f"gain of a bit, {HEAVIEST} heaviest heads")
        curve_axis.legend(fontsize=8)
    yield "curves", figure
