"""From the composed configuration to objects: the benchmark, and a cell for each method, variant and budget."""

import inspect
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.errors import MissingConfigException
from hydra.utils import get_object
from omegaconf import OmegaConf

from rdkv.bench.base import Cell, as_list
from rdkv.bench.profiles import Calibration
from rdkv.compress import Allocator, Budget, Method, preset
from rdkv.compress.head_weighting import HeadWeighting
from rdkv.compress.method import PARTS
from rdkv.compress.profile import describe
from rdkv.errors import RdkvError, check_choice
from rdkv.runtime.compressor import Compressor
from rdkv.trizone.rolling import Rolling

BUDGET_UNITS = {"budget_tokens": "tokens", "bits": "bits", "budget": "share"}
ROLLING_KEYS = ("new_budget_tokens", "new_bits")
CELL_KEYS = (*PARTS, "calibration", *BUDGET_UNITS, *ROLLING_KEYS, "label", "method", "unpack")

Settings = dict[str, Any]


def _check_options(group: str, target: Any, options: Settings) -> None:
    known = [name for name in inspect.signature(target).parameters if (group, name) not in product(PARTS, ["profile"])]
    for name in options.keys() - known:
        raise RdkvError(f"{group}.{name} is not an option of {target.__name__}; it has {', '.join(known) or 'none'}")


def _target(group: str, path: str) -> Any:
    try:
        return get_object(path)
    except ImportError as error:
        raise RdkvError(f"{group}._target_ {path!r} cannot be imported: {error.__cause__}") from None


def build(group: str, node: Settings) -> Any:
    """Like Hydra's `instantiate`, but a part's own error reaches the user as it is."""
    options = dict(node)
    target = _target(group, options.pop("_target_"))
    _check_options(group, target, options)
    return target(**options)


def _choice(group: str, name: str) -> Settings:
    """What GROUP=NAME on the command line would give."""
    try:
        return OmegaConf.to_container(compose(f"{group}/{name}")[group], resolve=True)  # type: ignore[return-value]
    except MissingConfigException:
        raise RdkvError(f"unknown {group} {name!r}; `rdkv --help` lists the choices") from None


def _part(group: str, old: Any, node: Settings) -> Any:
    """A chosen part replaces the preset's, and a lone option changes it. An allocator keeps the preset's units."""
    options = {name: value for name, value in node.items() if value is not None}
    if "_target_" not in options:
        _check_options(group, type(old), options)
        return replace(old, **options) if options else old
    target = _target(group, options["_target_"])
    if target is type(old) and is_dataclass(old):
        return _part(group, old, options | {"_target_": None})
    if isinstance(target, type) and issubclass(target, Allocator):
        options = {field.name: getattr(old, field.name) for field in fields(Allocator)} | options
    return build(group, options)


def _flat(node: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _changed(settings: Settings, changes: Settings) -> Settings:
    """The run's settings with one cell's changes, which are written as on the command line."""
    changed = settings | {group: dict(settings[group]) for group in (*PARTS, "calibration")}
    if changes.keys() & BUDGET_UNITS.keys():
        changed |= dict.fromkeys([*BUDGET_UNITS, "budgets"])
    for key, value in changes.items():
        group, _, option = key.partition(".")
        check_choice("key in methods or vary", group, CELL_KEYS)
        if option:
            check_choice("group in methods or vary", group, (*PARTS, "calibration"))
            changed[group][option] = value
        elif group in PARTS:
            changed[group] |= _choice(group, value)
        else:
            changed[group] = _choice(group, value) if group == "method" else value
    return changed


def _budgets(settings: Settings) -> list[tuple[Settings, Budget]]:
    if settings["budget_tokens"] is not None and settings["bits"] is not None:
        raise RdkvError("budget_tokens and bits both replace budget; give one of them")
    unit = next((unit for unit in BUDGET_UNITS if settings[unit] is not None), "budget")
    if settings["budgets"] is not None and unit != "budget":
        raise RdkvError(f"budgets lists shares, so it cannot go with {unit}; give a list instead: {unit}=[...]")
    amounts = as_list(unit, settings[unit] if settings["budgets"] is None else settings["budgets"])
    return [({unit: amount}, Budget(**{BUDGET_UNITS[unit]: amount})) for amount in amounts]


def _cells(settings: Settings, variant: str, data_dir: Path | None) -> Iterator[Cell]:
    chosen, budgets = build("method", settings["method"]), _budgets(settings)
    own_weighting = any(value is not None for value in settings["weighting"].values())
    if settings["question"] == "hidden" and chosen is preset("rdkv_plus") and not own_weighting:
        chosen = preset("rdkv_plus_hidden")
    _check_options("calibration", Calibration, settings["calibration"])
    calibration = Calibration(**settings["calibration"], data_dir=data_dir)
    name = str(settings.get("label") or settings["method"].get("name") or settings["method"]["_target_"])
    labels = {"cell": name, "method": name, "variant": "", **dict.fromkeys([*reversed(BUDGET_UNITS), *PARTS])}
    if chosen is None:
        yield Cell(labels | {"budget": 1.0}, Compressor(None, Budget(1), settings["accounting"]), calibration)
        return
    method = Method(**{group: _part(group, getattr(chosen, group), settings[group]) for group in PARTS})
    if settings["weighting"].get("_target_") and isinstance(method.weighting, HeadWeighting):
        method = replace(method, allocator=replace(method.allocator, scope=settings["allocator"]["scope"] or "model"))
    labels |= {"variant": variant} | {group: describe(getattr(method, group)) for group in PARTS}
    rolling = Rolling.of(*(settings[key] for key in ROLLING_KEYS))
    if rolling:
        labels |= dict(zip(ROLLING_KEYS, (rolling.tokens, rolling.bits), strict=True))
    for amount, budget in budgets:
        cell = " ".join(filter(None, (name, variant, str(budget))))
        compressor = Compressor(method, budget, settings["accounting"], settings.get("unpack", False), rolling)
        yield Cell(labels | amount | {"cell": cell}, compressor, calibration)


def make_cells(settings: Settings, data_dir: Path | None) -> list[Cell]:
    entries = [{}] if settings["methods"] is None else as_list("methods", settings["methods"])
    varied = {key: as_list(f"vary.{key}", values) for key, values in _flat(settings["vary"] or {})}
    cells: dict[str, Cell] = {}
    for values, entry in product(product(*varied.values()), entries):
        variant = dict(zip(varied, values, strict=True))
        changes = variant | (dict(_flat(entry)) if isinstance(entry, dict) else {"method": entry})
        title = " ".join(f"{key}={value}".replace(" ", "") for key, value in variant.items())
        for cell in _cells(_changed(settings, changes), title, data_dir):
            first = cells.setdefault(cell.labels["cell"], cell)
            if first.compressor != cell.compressor or (cell.needs_profile and first.calibration != cell.calibration):
                raise RdkvError(f"two entries of methods are both named {cell.labels['cell']!r}; give each a label")
    return list(cells.values())
