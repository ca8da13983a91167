"""How fast RULER's samples run at 4K with 64 new tokens: one cell at a time, and 13 cells on one prefill.

python scripts/bench_samples.py --out results/samples/summary.csv model=llama31_8b model.random_weights=true

KEY=VALUE arguments are those of run.py. The time covers building, prefilling, decoding and scoring the samples, after
a first round on other ones that compiles the kernels. It leaves out loading the model and the corpora.
"""

import time
from typing import Any

import pandas as pd
from hydra import compose, initialize_config_dir
from measuring import make_parser, report

from rdkv.bench.timing import device_name
from rdkv.experiment.command import Command
from rdkv.experiment.prepared import PreparedRun, prepare
from rdkv.experiment.working import Work, finished
from rdkv_cli import CONFIGS

RULER = "bench=ruler", "bench.lengths=4096", "bench.new_tokens=64"
THIRTEEN_CELLS = "methods=[full,rdkv,rdkv_plus,snapkv,adakv]", "budgets=[0.025,0.05,0.1]"
CASES = {
    "rdkv": ("method=rdkv", "bench.samples=10"),
    "rdkv_plus": ("method=rdkv_plus", "bench.samples=10"),
    "13 cells": (*THIRTEEN_CELLS, "bench.samples=1"),
    "13 cells, one sample": (*THIRTEEN_CELLS, "bench.samples=1", "bench.tasks=niah_single_1"),
}


def prepared(*arguments: str) -> PreparedRun:
    command = Command(list(arguments), {"bench": "ruler"}, in_sweep=False)
    return prepare(command.settings(compose("config", list(arguments))), command, inherited={})


def timed(run: PreparedRun, model: Any) -> dict[str, float]:
    cells = run.cells_with_profiles(model)
    work = [Work.of(job, cells, []) for job in run.jobs]
    began = time.perf_counter()
    records = [record for _, records in finished(model, cells, work) for record in records]
    seconds = time.perf_counter() - began
    row = {"samples": len(work), "cells": len(cells), "failed": len([one for one in records if one["error"]])}
    return row | {"samples_per_s": len(work) / seconds, "s_per_sample": seconds / len(work)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    rows = []
    with initialize_config_dir(str(CONFIGS)):
        first = prepared(*RULER, *args.settings)
        with first.source.loaded(first.config, first.setup.seed) as model:
            for name, case in CASES.items():
                timed(prepared(*RULER, *case, *args.settings, "seed=0"), model)
                rows.append({"case": name} | timed(prepared(*RULER, *case, *args.settings), model))
    table = pd.DataFrame(rows).round(3).assign(model=first.source.label, device=device_name(first.source.torch_device))
    report(table, args.out)


if __name__ == "__main__":
    main()
