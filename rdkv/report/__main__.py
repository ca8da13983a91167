"""python -m rdkv.report [FOLDER]: rebuild FOLDER/tables and FOLDER/figures from the runs under it."""

import argparse
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pandas as pd

from rdkv.errors import RdkvError, needs_extra
from rdkv.experiment.formats import read_table
from rdkv.files import write_atomically
from rdkv.report import markup, tables
from rdkv.report.runs import find_runs


def _write(path: Path, found: Iterable[markup.Table]) -> None:
    found = list(found)
    for suffix, form in ((".md", markup.markdown), (".tex", markup.latex)):
        write_atomically(path.with_name(path.name + suffix), "\n".join(map(form, found)))


def write_tables(root: Path, out: Path, published_file: Path) -> None:
    runs = find_runs(root)
    published = read_table(published_file) if published_file.exists() else pd.DataFrame(columns=["experiment"])
    out.mkdir(parents=True, exist_ok=True)
    for run in runs:
        _write(out / run.name, tables.run_tables(run, published[published["experiment"] == run.experiment]))
    taken = {run.experiment for run in runs} | {run.name for run in runs}
    for experiment, rows in published[~published["experiment"].isin(taken)].groupby("experiment"):
        _write(out / experiment, tables.published_tables(rows))
    for path in sorted(root.glob("*/summary.csv")):
        if not path.with_name("config.yaml").exists():
            _write(out / path.parent.name, [markup.Table("Measured by a script.", tables.as_text(read_table(path)))])


def draw_figures(root: Path, out: Path) -> None:
    with needs_extra("plots"):
        from rdkv.report import figures, inner_figures
    drawers = {
        "niah": [figures.needle_maps],
        "longbench": [figures.score_against_bytes, figures.longbench_categories],
        "latency": [figures.latency],
        "allocation": [inner_figures.distortion_against_bits, inner_figures.bit_maps],
        "calibration": [inner_figures.head_maps, inner_figures.distortion_curves],
    }
    runs = find_runs(root)
    out.mkdir(parents=True, exist_ok=True)
    for run in runs:
        if run.config["model"]["random_weights"] and run.bench != "latency":
            continue  # only its times mean anything
        drawn = [draw(run) for draw in drawers.get(run.bench, [figures.score_against_bytes])]
        if run.bench == "latency":
            drawn += [figures.latency_against_quality(run, other) for other in runs if other.bench == "ruler"]
        for suffix, figure in chain(*drawn):
            figure.savefig(out / f"{run.name}-{suffix}.png", dpi=100, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("results"))
    parser.add_argument("--published", type=Path, default=Path("results/published.csv"))
    args = parser.parse_args()
    try:
        write_tables(args.folder, args.folder / "tables", args.published)
        draw_figures(args.folder, args.folder / "figures")
    except RdkvError as error:
        sys.exit(f"error: {error}")
    print(f"{args.folder / 'tables'}\n{args.folder / 'figures'}")


if __name__ == "__main__":
    main()
