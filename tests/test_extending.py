"""A user's parts on the command line: their options, the help, and the example package."""

import inspect
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from hydra.utils import get_object
from omegaconf import OmegaConf

import rdkv_cli
from rdkv import RdkvError
from rdkv.compress import Method
from rdkv.experiment.settings import with_chosen_parts

ROOT = Path(__file__).parents[1]
SIMULATED = "rdkv.compress.Simulated"
JSONL = ("bench=jsonl", "bench.path=own.jsonl", "bench.new_tokens=1", "budget=0.3")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def write_record():
    Path("own.jsonl").write_text(json.dumps({"context": "ab " * 70, "question": "what?", "answers": ["ab"]}))


def test_the_help_lists_every_option_of_every_part_with_its_default():
    listed = dict(re.findall(r"(\w+=\w+): (.*)", rdkv_cli.part_options().replace("\n     ", "")))
    for file in (file for group in rdkv_cli.PARTS for file in (ROOT / "conf" / group).glob("*.yaml")):
        parameters = inspect.signature(get_object(OmegaConf.load(file)._target_)).parameters
        defaults = {name: one.default for name, one in parameters.items() if name != "profile"}
        expected = {name: "???" if value is inspect.Parameter.empty else value for name, value in defaults.items()}
        words = listed[f"{file.parent.name}={file.stem}"].removesuffix("no options").split()
        assert OmegaConf.from_dotlist(words) == json.loads(json.dumps(expected)), file  # tuples are typed as lists


class LongestKeys:
    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        return keys.norm(dim=3)


def halved(x, bits):
    return x / 2


def test_any_option_is_set_without_a_plus_and_may_name_a_users_code(cli):
    write_record()
    weighting = "weighting=press", f"weighting.press={__name__}.LongestKeys"
    quantizer = "quantizer=simulated", f"quantizer.round_trip={__name__}.halved", "+quantizer.overhead=16"
    row = cli(*JSONL, "method=snap_zip", "allocator.top_share=0.4", *weighting, *quantizer).iloc[0]
    assert row["weighting"] == "Press(attentions=False name=LongestKeys)" and "top_share=0.4" in row["allocator"]
    assert "name=halved overhead=16" in row["quantizer"] and row["simulated"] and 0.25 < row["kept"] <= 0.3
    assert row["cell"].endswith("(simulated)") and json.loads(Path("out/samples.jsonl").read_text())["simulated"]


@pytest.mark.parametrize(
    ("group", "node", "message"),
    [
        ("weighting", {"windw": 3}, "it has form, window, pool"),
        ("quantizer", {"_target_": SIMULATED}, "needs quantizer.round_trip="),
        ("quantizer", {"_target_": SIMULATED, "round_trip": "nowhere.sign"}, "cannot be imported"),
        ("weighting", {"_target_": "rdkv.compress.Press", "press": {"_target_": "rdkv.compress.H2O"}}, "H2O"),
    ],
)
def test_a_wrong_option_names_its_remedy(group, node, message):
    with pytest.raises(RdkvError, match=message):
        with_chosen_parts(Method(), {part: {} for part in rdkv_cli.PARTS} | {group: node})


def test_the_guides_benchmark_runs(cli, monkeypatch):
    """test_shipping.py runs the guide's other examples."""
    guide = ROOT / "docs/extending.md"
    Path("conf/bench").mkdir(parents=True)
    Path("conf/bench/lockers.yaml").write_text(blocks(guide, "yaml")[-1])
    Path("my_bench.py").write_text(blocks(guide, "python")[-1])
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "my_bench", raising=False)
    row = cli("bench=lockers", "bench.samples=2", "bench.lockers=9", "budget=0.3", "--config-dir", "conf").iloc[0]
    del sys.modules["my_bench"]
    assert (row["bench"], row["task"], row["n"], row["failed"]) == ("lockers", "codes", 2, 0)


def test_the_example_packages_three_commands_end_in_a_figure_and_a_table(cli, tmp_path, monkeypatch):
    folder = shutil.copytree(
        ROOT / "examples/my_parts", tmp_path / "copy", ignore=shutil.ignore_patterns("runs", "build")
    )
    monkeypatch.chdir(folder)
    (commands,) = blocks(folder / "README.md", "sh")
    install, run, report = map(shlex.split, commands.splitlines())
    offline = ["--no-build-isolation", "--no-index", "--quiet", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", *install, *offline], check=True)
    (folder / "my_parts.py").unlink()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)

    cli("bench.samples=1", "bench.new_tokens=1", "budgets=[0.05,0.2]", *run[1:])
    monkeypatch.setattr("sys.argv", report[2:])
    runpy.run_module(report[2], run_name="__main__")
    del sys.modules["my_parts"]

    summary = pd.read_csv("runs/my_table/summary.csv").set_index("method")
    assert not summary["failed"].any() and summary.index[summary["simulated"].notna()].tolist() == ["sign"] * 2
    assert (summary["kept"] / summary["budget"]).between(0.9, 1).all()
    figure, table = map(Path, re.findall(r"`(runs/\S+)`", (folder / "README.md").read_text()))
    assert figure.read_bytes().startswith(b"%PDF")
    assert all(name in table.read_text() for name in ("snapkv", r"value\_attention", "nf3", "sign (simulated)"))
