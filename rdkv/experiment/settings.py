"""From the composed configuration to objects: the benchmark, and a cell for each method and budget."""

import inspect
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from hydra.utils import get_object

from rdkv.bench.base import Cell, as_list
from rdkv.compress import Budget, Method, preset
from rdkv.errors import RdkvError
from rdkv.runtime.compressor import Compressor

PARTS = ("weighting", "distortion", "allocator", "quantizer")
BUDGET_UNITS = {"budget_tokens": "tokens", "bits": "bits", "budget": "share"}


def _check_options(group: str, target: Any, options: dict[str, Any]) -> None:
    known = inspect.signature(target).parameters
    for name in options.keys() - known.keys():
        raise RdkvError(f"{group}.{name} is not an option of {target.__name__}; it has {', '.join(known) or 'none'}")


def build(group: str, node: dict[str, Any]) -> Any:
    """Like Hydra's `instantiate`, but a part's own error reaches the user as it is."""
    options = dict(node)
    try:
        target = get_object(options.pop("_target_"))
    except ImportError:
        raise RdkvError(f"{group}._target_ {node['_target_']!r} cannot be imported") from None
    _check_options(group, target, options)
    return target(**options)


def _override(method: Method, settings: dict[str, Any]) -> Method:
    """A chosen group replaces the preset's part; a lone option changes it. Null leaves it alone."""
    for group in PARTS:
        node = {name: value for name, value in settings[group].items() if value is not None}
        if "_target_" in node:
            method = replace(method, **{group: build(group, node)})
        elif node:
            _check_options(group, type(getattr(method, group)), node)
            method = replace(method, **{group: replace(getattr(method, group), **node)})
    return method


def describe(part: Any) -> str:
    if not is_dataclass(part) or isinstance(part, type):
        return type(part).__name__
    return f"{type(part).__name__}({' '.join(f'{k}={v}'.replace(' ', '') for k, v in asdict(part).items())})"


def make_cells(settings: dict[str, Any]) -> list[Cell]:
    if settings["methods"] is None:
        methods = {settings["method"]["name"]: build("method", settings["method"])}
    else:
        methods = {name: preset(name) for name in as_list("methods", settings["methods"])}
    if settings["budget_tokens"] is not None and settings["bits"] is not None:
        raise RdkvError("budget_tokens and bits both replace budget; give one of them")
    unit = next((unit for unit in BUDGET_UNITS if settings[unit] is not None), "budget")
    if settings["budgets"] is not None and unit != "budget":
        raise RdkvError(f"budgets lists shares, so it cannot go with {unit}; give a list instead: {unit}=[...]")
    amounts = as_list(unit, settings[unit] if settings["budgets"] is None else settings["budgets"])
    budgets = [Budget(**{BUDGET_UNITS[unit]: amount}) for amount in amounts]

    cells, blank = [], dict.fromkeys(("budget", "budget_tokens", "bits"))
    for name, chosen in methods.items():
        if chosen is None:
            labels = {"cell": name, "method": name, **blank, "budget": 1.0, **dict.fromkeys(PARTS)}
            cells.append(Cell(labels, Compressor(None, Budget(1), settings["accounting"])))
            continue
        method = _override(chosen, settings)
        parts = {group: describe(getattr(method, group)) for group in PARTS}
        for amount, budget in zip(amounts, budgets, strict=True):
            labels = {"cell": f"{name} {budget}", "method": name, **blank, unit: amount, **parts}
            cells.append(Cell(labels, Compressor(method, budget, settings["accounting"])))
    return cells
