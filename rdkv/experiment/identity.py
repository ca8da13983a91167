"""What makes two runs the same: all that can change a result, and nothing else. Data is compared sample by sample.

A setting or an option that a saved run has never heard of is no difference while it has its default. So one that
is added needs a default that keeps the results as they were, or else an entry in FORMER_BEHAVIOUR, or
for a part's option in `_former_options`.
"""

from dataclasses import MISSING, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from hydra.utils import get_object

from rdkv.bench.base import Cell, Record
from rdkv.bench.contents import contents, named_code
from rdkv.bench.timing import device_name
from rdkv.compress import OutputError, Predicted, Weighting
from rdkv.compress.method import PARTS
from rdkv.experiment.cells import CELL_KEYS
from rdkv.experiment.command import Settings

if TYPE_CHECKING:
    from rdkv.experiment.prepared import PreparedRun

# Settings whose default is not how rdkv behaved before they existed, each with the value that stands for that.
FORMER_BEHAVIOUR = {"later": "exact"}
# Settings that count by what they came to stand for, and not as they are written. All others count as written.
RESOLVED = (*CELL_KEYS, "methods", "budgets", "vary", "model", "bench", "backend", "data_dir")
RESOLVED_OF_MODEL = ("_target_", "name", "tokenizer", "dtype", "device", "gpus", "config", "shape")


def without(settings: Settings, names: tuple[str, ...]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def identity_of(run: "PreparedRun") -> Record:
    device = run.source.torch_device
    return without(run.settings, RESOLVED) | {
        "model": without(run.settings["model"], RESOLVED_OF_MODEL) | run.model_keys,
        "device": device_name(device) if run.benchmark.measures_time and device.type == "cuda" else device.type,
        "backend": run.setup.backend,
        "bench": named_code(get_object(run.settings["bench"]["_target_"])) | _bench_options(run.settings),
        "cells": {cell.name: _of_cell(run, cell) for cell in run.setup.cells},
    }


def unstated_settings(run: "PreparedRun") -> Settings:
    """The value with which a saved run ran, of each setting that it does not state."""
    return run.command.default_settings() | FORMER_BEHAVIOUR


def unstated(run: "PreparedRun") -> Record:
    """Likewise, in the shape of `identity_of`, and with the options of the parts."""
    settings = unstated_settings(run)
    cells = {}
    for cell in run.setup.cells:
        parts = {group: option_defaults(getattr(cell.method, group)) for group in PARTS if cell.method}
        if cell.method and (cell.policy.later != "exact" or run.setup.prefill_chunk_size):
            parts["weighting"] |= _former_options(cell.method.weighting)
        cells[cell.name] = settings | parts
    return settings | {"bench": _bench_options(settings), "cells": cells}


def _former_options(weighting: Weighting) -> Record:
    """With these, turns are weighed as any span is, which is how they were before the options existed."""
    if isinstance(weighting, OutputError):
        return {"turn_power": 1}
    if isinstance(weighting, Predicted):
        return {"turn_probes": weighting.probes}
    return {}


def _bench_options(settings: Settings) -> Settings:
    """A list of one is the same as its one value."""
    options = without(settings["bench"], ("_target_", "path"))
    return {name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in options.items()}


def _of_cell(run: "PreparedRun", cell: Cell) -> Record:
    found = without(cell.labels, ("cell", "method", "variant", *PARTS))
    if cell.method:
        found |= {group: contents(getattr(cell.method, group)) for group in PARTS}
    if cell.needs_profile:
        found["calibration"] = cell.calibration.fingerprint(run.setup.load_tokenizer())
    return found


def option_defaults(part: Any) -> Record:
    if not is_dataclass(part):
        return {}
    return {field.name: contents(field.default) for field in fields(part) if field.default is not MISSING}


def differences(saved: Record, given: Record, defaults: Record) -> list[str]:
    """The dotted names of the values that differ."""
    names = []
    for key in dict.fromkeys([*saved, *given]):
        old = saved.get(key, defaults.get(key))
        new = given.get(key)
        if key in saved and isinstance(old, dict) and isinstance(new, dict):
            names += [f"{key}.{name}" for name in differences(old, new, defaults.get(key) or {})]
        elif old != new:
            names.append(key)
    return names
