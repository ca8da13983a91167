"""A picture of the widths in a cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rdkv.errors import needs_extra

with needs_extra("plots"):
    from matplotlib import colormaps
    from matplotlib.colors import BoundaryNorm, ListedColormap
    from matplotlib.figure import Figure

WIDTHS = (0, 2, 3, 4, 5, 6, 7, 8, 16)
COLOURS = ListedColormap([(0.93, 0.93, 0.93, 1), *colormaps["viridis_r"](np.linspace(0.05, 1, len(WIDTHS) - 1))])
BY_WIDTH = BoundaryNorm([width - 0.5 for width in WIDTHS] + [16.5], len(WIDTHS))


def add_width_legend(figure: Figure, image: Any, axes: Any) -> None:
    bar = figure.colorbar(image, ax=axes, label="bits", ticks=(BY_WIDTH.boundaries[:-1] + BY_WIDTH.boundaries[1:]) / 2)
    bar.set_ticklabels(list(map(str, WIDTHS)))
    bar.minorticks_off()


def width_map(layers: Sequence[Any]) -> Figure:
    """`layers` holds each layer's token widths [H, T] and channel widths [H, D]."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplots(1, 2, width_ratios=(4, 1), sharey=True)
    for axis, widths, label in zip(axes, zip(*layers, strict=True), ("value token", "key channel"), strict=True):
        heads = np.concatenate([np.asarray(layer) for layer in widths])
        extent = (0, heads.shape[1], len(layers), 0)
        image = axis.imshow(heads, cmap=COLOURS, norm=BY_WIDTH, aspect="auto", interpolation="nearest", extent=extent)
        axis.set_xlabel(label)
    axes[0].set_ylabel("layer (a line for each head)")
    add_width_legend(figure, image, axes)
    return figure
