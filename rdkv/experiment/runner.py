"""One run: check everything that can be checked, then load the model and work through the jobs."""

import hashlib
import json
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

import rdkv
from rdkv.bench.base import Benchmark, Record, Setup
from rdkv.bench.latency import device_name
from rdkv.errors import RdkvError, check_choice, check_count
from rdkv.experiment.models import ModelSource
from rdkv.experiment.settings import PARTS, build, make_cells
from rdkv.experiment.store import job_id, open_store
from rdkv.trizone.zones import resolve_backend

PACKAGES = ("torch", "transformers", "triton", "tokenizers", "lm_eval", "wonderwords")
LEADING_COLUMNS = (
    *("model", "bench", "engine", "task", "length", "batch", "method", "budget", "budget_tokens", "bits"),
    *("kept", "accounting", "question", "backend"),
)


def run(settings: dict[str, Any], in_sweep: bool = False) -> Path:
    settings = dict(settings)
    out = settings.pop("out")
    check_choice("question", settings["question"], ("seen", "hidden"))
    check_count("seed", settings["seed"], least=0)
    source: ModelSource = build("model", settings["model"])
    benchmark: Benchmark = build("bench", settings["bench"])
    cells, backend = make_cells(settings), resolve_backend(settings["backend"], source.torch_device)
    data_dir = Path(str(settings["data_dir"])).expanduser() if settings["data_dir"] else None
    if data_dir and not data_dir.is_dir():
        raise RdkvError(f"data_dir {data_dir} is not a folder")
    config = source.load_config()
    setup = Setup(
        config, source.load_tokenizer, cells, settings["question"], backend, settings["seed"], data_dir,
        source.random_weights,
    )  # fmt: skip
    jobs = benchmark.jobs(setup)

    # What `auto` and the presets stood for is part of the run: another device or preset must not resume it.
    resolved = {"dtype": str(source.torch_dtype), "backend": backend, "cells": [cell.labels for cell in cells]}
    settings["resolved"] = resolved
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    name = f"{source.label}-{'+'.join(dict.fromkeys(cell.labels['method'] for cell in cells))[:60]}-{digest}"
    folder = (
        Path("runs", benchmark.name, name) if out is None else Path(str(out), name if in_sweep else "").expanduser()
    )

    with open_store(folder, settings, environment(source)) as store:
        finished = {record["job"] for record in store.records}
        left = [job for job in jobs if job_id(job.key) not in finished]
        title = f"{benchmark.name}, {source.label}, {backend} backend on {device_name(source.torch_device)}"
        print(f"{title}; results in {folder}", file=sys.stderr)
        if left:
            model = source.load_model(config, settings["seed"])
            for job in tqdm(left, benchmark.name, total=len(jobs), initial=len(jobs) - len(left), unit="sample"):
                store.append(job.key, job.run(model))
            del model
        shared = {"model": source.label, "bench": benchmark.name}
        shared |= {"accounting": settings["accounting"], "question": settings["question"]}
        summary = labelled(benchmark.summarize(pd.DataFrame(store.records)), resolved["cells"], shared)
        store.write_summary(summary)
    print(f"\n{benchmark.table(summary)}\n\n{folder / 'summary.csv'}")
    return folder


def labelled(summary: pd.DataFrame, cells: Any, shared: Record) -> pd.DataFrame:
    summary = summary.merge(pd.DataFrame(cells), on="cell", how="left").assign(**shared)
    first, last = [name for name in LEADING_COLUMNS if name in summary], ["cell", *PARTS]
    return summary[first + [name for name in summary.columns if name not in first + last] + last]


def environment(source: ModelSource) -> dict[str, Any]:
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    checkout, commit = Path(rdkv.__file__).parents[1], None
    if (checkout / ".git").exists():
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        commit = subprocess.run(describe, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    return {
        "arguments": sys.argv[1:],
        "commit": commit,
        "device": device_name(source.torch_device),
        "versions": {"rdkv": rdkv.__version__, "python": platform.python_version(), **versions},
    }
