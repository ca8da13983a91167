"""`rdkv KEY=VALUE ...`, which is also `python run.py KEY=VALUE ...`.

This module lies outside the package, because importing rdkv loads PyTorch and transformers and `--help` need not wait.
"""

import ast
import re
import sys
import textwrap
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

HERE = Path(__file__).resolve().parent
CONFIGS = HERE / "rdkv/conf" if (HERE / "rdkv/conf").is_dir() else HERE / "conf"  # a wheel, or a checkout
PARTS = ("weighting", "distortion", "allocator", "quantizer")
PART_OPTION = rf"({'|'.join(PARTS)})\.[\w.]+="
HELP_WIDTH = 118
BUILT_BY_HYDRA = ["rdkv.report.callback.SweepReport", "hydra_plugins.*"]  # the run builds its own parts


def _options(name: str, classes: dict[str, ast.ClassDef]) -> dict[str, str]:
    """A dataclass's options, with those that it inherits, and the source text of their defaults."""
    options: dict[str, str] = {}
    if name not in classes:
        return options
    for base in classes[name].bases:
        options |= _options(ast.unparse(base), classes)
    for statement in classes[name].body:
        if not isinstance(statement, ast.AnnAssign) or ast.unparse(statement.annotation).startswith(("Class", "KW_")):
            continue
        default = statement.value
        if isinstance(default, ast.Call):  # field(...)
            keywords = {keyword.arg: keyword.value for keyword in default.keywords}
            if "init" in keywords:
                continue
            default = keywords.get("default")
        options[ast.unparse(statement.target)] = "???" if default is None else _as_typed(default)
    options.pop("profile", None)  # the run gives it
    return options


def _as_typed(default: ast.expr) -> str:
    text = ast.unparse(default).translate(str.maketrans("()", "[]", " '"))
    return {"None": "null", "True": "true", "False": "false"}.get(text, text)


def part_options() -> str:
    """For --help. The dataclasses are read and not imported, so that PyTorch is not loaded."""
    modules = [ast.parse(file.read_bytes()) for file in (HERE / "rdkv/compress").glob("*.py")]
    classes = {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}
    lines = []
    for group in PARTS:
        for file in sorted((CONFIGS / group).glob("*.yaml")):
            class_name = OmegaConf.load(file)._target_.rpartition(".")[2]
            options = " ".join(f"{name}={default}" for name, default in _options(class_name, classes).items())
            choice = f"{group}={file.stem}: {options or 'no options'}"
            lines.append(textwrap.fill(choice, HELP_WIDTH, initial_indent="  ", subsequent_indent="      "))
    return "\n".join(lines)


def main() -> None:
    """A part's options depend on its class, so Hydra is told to take any. The run refuses unknown ones."""
    sys.argv[1:] = [f"++{argument}" if re.match(PART_OPTION, argument) else argument for argument in sys.argv[1:]]
    OmegaConf.register_resolver("rdkv_part_options", part_options, replace=True)
    run_job()


@hydra.main(config_path=str(CONFIGS), config_name="config", execution_whitelist=BUILT_BY_HYDRA)
def run_job(config: DictConfig) -> Path:
    from rdkv.errors import RdkvError
    from rdkv.experiment.command import Command
    from rdkv.experiment.runner import run

    hydra_config = HydraConfig.get()
    in_sweep = hydra_config.mode == RunMode.MULTIRUN
    arguments = [re.sub(rf"^\+\+(?={PART_OPTION})", "", argument) for argument in hydra_config.overrides.task]
    command = Command(arguments, dict(hydra_config.runtime.choices), in_sweep)
    try:
        return run(command.settings(config), command)
    except RdkvError as error:
        if not in_sweep:
            sys.exit(f"error: {error}")
        # A launcher's process may be on another machine. Hydra brings an exception back from it, but only the first.
        print(f"error: {error}", file=sys.stderr)
        raise CompactHydraException(f"error in the job `{' '.join(command.arguments)}`: {error}") from None
    except KeyboardInterrupt:
        print("stopped; the same command resumes", file=sys.stderr)
        sys.exit(130)
