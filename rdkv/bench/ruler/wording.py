"""RULER's own prompts (NVIDIA, Apache-2.0), read at run time from `data_dir` or the installed lm-eval."""

import ast
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from rdkv.bench.data import python_literal
from rdkv.errors import RdkvError
from rdkv.files import read_json, read_text

FAMILIES = {
    "niah": "niah",
    "vt": "variable_tracking",
    "cwe": "common_words_extraction",
    "fwe": "freq_words_extraction",
    "qa": "qa",
}


class Wording(NamedTuple):
    templates: dict[str, tuple[str, str]]  # family -> the task, and the answer's prefix
    needle: str
    noise: str
    document: str


def load_wording(data_dir: Path | None) -> Wording:
    """Both sources give the same strings."""
    if data_dir and (data_dir / "ruler/prompts.json").exists():
        prompts = read_json(data_dir / "ruler/prompts.json")
        templates = {short: _pair(prompts["families"][name]) for short, name in FAMILIES.items()}
        return Wording(templates, prompts["needle"], prompts["noise"], prompts["document"])
    try:
        return _from_lm_eval()
    except (StopIteration, KeyError):
        raise RdkvError("RULER's prompts are not in this environment; run `pip install lm-eval==0.4.13`") from None


def _pair(family: dict[str, str]) -> tuple[str, str]:
    return family["template"], family["answer_prefix"]


def _from_lm_eval() -> Wording:
    """Its modules are parsed, not imported: importing them downloads data."""
    spec = importlib.util.find_spec("lm_eval")
    folder = Path(next(iter((spec and spec.submodule_search_locations) or []))) / "tasks/ruler"

    def literal(module: str, name: str) -> Any:
        return python_literal(folder / f"{module}.py", name)

    # The needle tasks' prefix is an f-string there: the plural branch of the value under "gen_prefix".
    entries = (
        pair
        for node in ast.walk(ast.parse(read_text(folder / "prepare_niah.py")))
        if isinstance(node, ast.Dict)
        for pair in zip(node.keys, node.values, strict=True)
    )
    plural = next(value.orelse for key, value in entries if getattr(key, "value", None) == "gen_prefix")  # type: ignore[attr-defined]
    tracking, tracking_prefix = _pair(literal("vt_utils", "CONFIG")["variable_tracking"])
    answering, answering_prefix = _pair(literal("qa_utils", "CONFIG"))
    templates = {
        "niah": (literal("niah_utils", "TEMPLATE"), " " + ast.literal_eval(ast.unparse(plural)[1:])),
        "vt": (tracking, tracking_prefix.replace("assgined", "assigned")),  # RULER has since mended the typo
        "cwe": _pair(literal("cwe_utils", "CONFIG")),
        "fwe": _pair(literal("fwe_utils", "CONFIG")),
        "qa": (answering, " " + answering_prefix),
    }
    needle, noise = literal("prepare_niah", "NEEDLE"), literal("vt_utils", "noise").strip()
    return Wording(templates, needle, noise, literal("qa_utils", "DOCUMENT_PROMPT"))
