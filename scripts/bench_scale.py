"""Time and peak memory of whole commands on the CPU, at a usual size and at ten times that.

python scripts/bench_scale.py --out results/scale/summary.csv

The model has SmolLM2-135M's shape with two layers and random weights, so that rdkv's own part shows.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from measuring import make_parser, report

RUN = [sys.executable, str(Path(__file__).parents[1] / "run.py"), "model.random_weights=true", "model.device=cpu"]
RUN += ["model.shape.num_hidden_layers=2", "model.shape.vocab_size=512"]
RULER = "bench.tasks=niah_single_1 bench.new_tokens=8"
SIZES = {
    "prompt length": (f"{RULER} bench.samples=2 bench.lengths={{}}", 4096),
    "batch size": ("bench=latency bench.engines=[rdkv] methods=[rdkv] bench.batches=[{}]", 8),
    "sample count": (f"{RULER} bench.lengths=2048 bench.samples={{}}", 20),
}


def measure(arguments: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        process = subprocess.Popen([*RUN, *arguments.split(), f"out={out}"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 2**10  # Linux counts KiB


def main() -> None:
    parser = make_parser(__doc__)
    args = parser.parse_args()
    rows = [
        (what, n, *measure(arguments.format(n)))
        for what, (arguments, usual) in SIZES.items()
        for n in (usual, 10 * usual)
    ]
    table = (
        pd.DataFrame(rows, columns=["what", "size", "seconds", "peak_mib"])
        .round(1)
        .assign(device=f"{os.cpu_count()} CPU cores")
    )
    report(table, args.out)


if __name__ == "__main__":
    main()
