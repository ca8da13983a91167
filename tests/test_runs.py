"""The command line: errors, labels, sweeps, a user's own data and wandb."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from hydra import compose, initialize_config_dir
from made_up import PROSE, write, write_jsonl

from rdkv.bench import profiles
from rdkv.compress import Constant, Greedy, preset
from rdkv.compress.profile import describe
from rdkv.report.runs import find_runs

ROOT = Path(__file__).parents[1]
RULER = "bench.tasks=[niah_single_1,vt] bench.lengths=1500 bench.samples=2 bench.new_tokens=4 budget=0.1".split()  # noqa: SIM905
RECORD = {"context": "Le café est prêt. " * 30, "question": "Quoi ?", "answers": ["e", "é"]}
JSONL = "bench=jsonl", "bench.path=own.jsonl", "budget=0.2", "bench.new_tokens=6"


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("budget=0", r"must lie in \(0, 1\]"),
        ("budget=1.5", r"must lie in \(0, 1\]"),
        ("budget=half", r"must lie in \(0, 1\]"),
        ("budget=0.0001", "the least is budget="),
        ("method=quarot", "quarot: .* the least is budget=0.15"),
        ("bits=2 budget_tokens=8", "give one of them"),
        ("bench.tasks=[niah]", "unknown RULER task 'niah'; choose from niah_single_1"),
        ("bench.lengths=9000", "past the model's window of 8192"),
        ("bench.lengths=256", "does not fit in 256 tokens"),
        ("bench.tasks=qa_1", "cannot download the data set rajpurkar/squad_v2.*data_dir"),
        ("bench.path=nowhere", "does not exist"),
        ("model.name=no-one/nothing", "cannot load the configuration"),
        ("methods=[rdkv,rdvk]", "unknown method 'rdvk'"),
        ("distortion.beta=3", "not an option of Calibrated"),
        ("allocator.widths=[1,2]", "unknown width"),
        ("question=maybe", "unknown question"),
        ("shards=2", "shard"),
        ("method=ratequant bits=4 budget=1 calibration.path=nothing.txt", "cannot read nothing.txt"),
        ("methods=[{label:full,method:rdkv}]", "the name full is kept"),
        ("+budgte=0.1", "unknown setting 'budgte'"),
        *([] if torch.cuda.is_available() else [("backend=triton", "needs an NVIDIA GPU.*backend=torch")]),
    ],
)
def test_bad_input_is_named_before_the_weights_are_loaded(cli, monkeypatch, forbid_weights, arguments, message):
    forbid_weights()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SystemExit, match=message):
        cli(*RULER, *arguments.split())
    assert not Path("out").exists()


@pytest.mark.official_data
def test_the_main_job_on_official_files(cli, data_dir, tmp_path, capsys):
    summary = cli(
        f"bench.path={data_dir / 'ruler'}", "bench.tasks=niah_multikey_3", "bench.samples=1", "bench.new_tokens=2"
    )
    (row,), config = summary.to_dict("records"), yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    expected = {"bench": "ruler", "length": 4096, "method": "rdkv", "budget": 0.025, "accounting": "stored", "n": 1}
    assert (
        expected.items() <= row.items()
        and 0.0225 < row["kept"] <= 0.025
        and row["ci_low"] <= row["score"] < row["ci_high"]
    )
    assert config["format_version"] == 2 and "torch" in config["environment"]["versions"]
    assert "niah_multikey_3" in capsys.readouterr().out


@pytest.mark.parametrize("question", ["seen", "hidden"])
def test_cells_on_one_prefill_equal_separate_runs(cli, question):
    cli(*RULER, "bench.samples=1", "methods=[full,rdkv,adakv]", "budgets=[0.05,0.2]", f"question={question}")
    together = lines("out/samples.jsonl")
    for number, (method, budget) in enumerate([("full", 1), ("rdkv", 0.2), ("adakv", 0.05)]):
        cli(
            *RULER,
            "bench.samples=1",
            f"method={method}",
            f"budget={budget}",
            f"question={question}",
            out=f"alone{number}",
        )
        alone = [(x["prediction"], x["kept"]) for x in lines(f"alone{number}/samples.jsonl")]
        assert alone == [
            (x["prediction"], x["kept"]) for x in together if (x["method"], x["budget"]) == (method, budget)
        ]


@pytest.mark.parametrize(
    "launcher", ["basic", *(pytest.param(name, marks=pytest.mark.slow) for name in ("joblib", "submitit_local"))]
)
def test_a_sweep_runs_its_good_jobs_and_reports_a_bad_ones_cause(cli, capfd, launcher):
    write_jsonl(Path("own.jsonl"), [RECORD])
    with pytest.raises(SystemExit) as stopped:
        cli(f"hydra/launcher={launcher}", *JSONL, "allocator=greedy", "question=maybe,seen", "--multirun")
    (summary,) = Path("out").glob("*/summary.csv")
    assert stopped.value.code == 1 and pd.read_csv(summary)["method"].tolist() == ["rdkv(allocator=greedy)"]
    last_line = capfd.readouterr().err.rpartition("error in the job")[2].split("\n")[0]
    assert "question=maybe`: unknown question 'maybe'" in last_line


def test_the_slurm_launcher_requeues_and_asks_for_a_gpu_cores_and_memory():
    pytest.importorskip("submitit")
    with initialize_config_dir(str(ROOT / "conf")):
        launcher = compose("config", ["hydra/launcher=slurm"], return_hydra_config=True).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher") and launcher.max_num_timeout * launcher.timeout_min > 7 * 24 * 60
    assert launcher.gpus_per_node == 1 and launcher.cpus_per_task > 1 and launcher.mem_gb >= 32


def test_a_budget_that_cannot_be_met_fails_alone(cli, forbid_weights, capsys):
    write_jsonl(Path("own.jsonl"), [RECORD | {"context": "Short."}, RECORD, RECORD | {"context": "Too long. " * 900}])
    arguments = *JSONL, "methods=[full,rdkv,quarot]", "budget=0.04"
    summary = cli(*arguments)
    assert summary["n"].tolist() == [2, 1, 0] and summary["failed"].tolist() == [1, 2, 3]
    assert "window of 8192" in summary["error"][0] and "quarot: budget=0.04 is too small" in summary["error"][2]
    assert "failed (rdkv budget=0.04): rdkv: budget=0.04 is too small for a prompt of 3" in capsys.readouterr().out
    forbid_weights()  # these would only fail again
    cli(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        "bench=allocation bench.path=text.txt bench.length=256 bench.samples=1",
        "bench=calibration calibration.path=text.txt calibration.length=32 calibration.sequences=2",
        "bench=latency bench.lengths=256 bench.engines=[rdkv] bench.new_tokens=1",
    ],
)
def test_a_budget_fails_alone_in_benchmarks_without_scores(cli, monkeypatch, arguments):
    monkeypatch.setattr("rdkv.bench.timing.MOST_REPEATS", 2)
    Path("text.txt").write_text(PROSE)
    summary = cli(*arguments.split(), "methods=[quarot]", "budgets=[0.01,0.4]")
    assert "too small" in summary["error"][0] and summary["error"].isna().tolist() == [False, True]


def test_ordinary_variants_of_a_json_lines_file(cli):
    line = json.dumps(RECORD, ensure_ascii=False)
    variants = [
        f"{line}\n{line}\n",
        f"\ufeff{line}\r\n\r\n  {line}",
        f"\n{json.dumps(RECORD | {'id': 7})}\n \n{line}\n\n",
    ]
    for number, text in enumerate(variants):
        Path("own.jsonl").write_bytes(text.encode())
        assert cli(*JSONL, "question=hidden", out=f"out{number}")["n"].tolist() == [2]
        results = [
            [line | {"data": None, "id": None} for line in lines(f"{out}/samples.jsonl")]
            for out in (f"out{number}", "out0")
        ]
        assert results[0] == results[1]


def test_a_broken_record_is_named_by_file_and_line_and_the_rest_runs(cli):
    good = json.dumps(RECORD).encode()
    broken = {
        b'{"context": "a"': "not one JSON object",
        b"[1]": "'question'",
        b'{"Context": "a", "question": "b", "answers": ["c"]}': "must be named 'context'",
        b'{"context": "a", "Question": "b", "answers": ["c"]}': "'question'",
        b'{"context": "a", "question": "b", "answers": []}': "'answers'",
        b'{"context": "a", "question": "b", "answers": [""]}': "not blank",
        b'{"context": "a", "question": "b", "answers": [null]}': "not None",
        b'{"context": "a", "question": "b", "answers": NaN}': "not nan",
        b'{"context": "a \\ud83d", "question": "b", "answers": ["c"]}': "lone surrogate",
        b'{"context": "caf\xe9", "question": "b", "answers": ["c"]}': "not UTF-8",
    }
    Path("own.jsonl").write_bytes(b"\n".join([b"", *broken, good]))
    row = cli(*JSONL).iloc[0]
    *failed, scored = lines("out/samples.jsonl")
    for line, (record, cause) in enumerate(zip(failed, broken.values(), strict=True), 2):
        assert record["error"].startswith(f"own.jsonl, line {line}: ") and cause in record["error"]
    assert (row["n"], row["failed"]) == (1, len(broken))
    assert row["length"] == scored["prompt_tokens"] == len(f"_[user] {RECORD['context']}\n\nQuoi ? [model] ".encode())


def test_a_file_of_another_kind_is_refused_as_what_it_is(cli, forbid_weights):
    forbid_weights()
    files = {
        json.dumps([RECORD], indent=1).encode(): "one JSON array",
        gzip.compress(json.dumps(RECORD).encode()): "compressed with gzip",
        json.dumps(RECORD).encode("utf-16"): "not UTF-8",
    }
    for contents, cause in files.items():
        Path("own.jsonl").write_bytes(contents)
        with pytest.raises(SystemExit, match=cause):
            cli(*JSONL)


def test_a_ruler_record_with_a_blank_answer_is_not_scored(cli):
    record = {"input": PROSE[:500], "length": 500}
    write_jsonl(Path("vt.jsonl"), [record | {"outputs": [""]}, record | {"outputs": ["boat 999"]}])
    row = cli("bench.path=vt.jsonl", "bench.new_tokens=2", "budget=0.2").iloc[0]
    assert (row["n"], row["score"]) == (1, 0) and "vt.jsonl, line 1" in row["error"]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (
            "methods=[rdkv,snapkv] weighting=mine",
            ["rdkv(weighting=mine,weighting.pool=3)", "snapkv(weighting=mine,weighting.pool=3)"],
        ),
        (
            "methods=[rdkv,snapkv] weighting=snapkv weighting.window=32",
            ["rdkv(weighting=snapkv,weighting.window=32)", "snapkv"],
        ),
        ("methods=[rdkv,{method:rdkv,allocator.key_share:0.4}]", ["rdkv", "rdkv(allocator.key_share=0.4)"]),
        ("methods=[{label:ours,method:rdkv,weighting:mine}] +vary.distortion=[fixed]", ["ours"]),
        ("methods=[rdkv,{method:rdkv,new_budget_tokens:256}]", ["rdkv", "rdkv(new_budget_tokens=256)"]),
        ("method=rdkv_plus question=hidden", ["rdkv_plus_hidden"]),
        ("experiment=labelled allocator=greedy", ["theirs(allocator=greedy)"]),
    ],
)
def test_a_rows_name_says_what_ran(cli, monkeypatch, arguments, names):
    monkeypatch.syspath_prepend(".")
    write(Path("own_weighting.py"), "from rdkv.compress import SnapKV\nclass Mine(SnapKV): pass")
    write(Path("conf/weighting/mine.yaml"), "_target_: own_weighting.Mine\npool: 3")
    write(Path("conf/experiment/labelled.yaml"), "# @package _global_\nmethods: [{label: theirs, weighting.pool: 7}]")
    write_jsonl(Path("own.jsonl"), [RECORD])
    summary = cli(*JSONL, "bench.new_tokens=1", *arguments.split(), "--config-dir", "conf")
    assert summary["method"].tolist() == names
    assert all(cell.startswith(f"{name} ") for cell, name in zip(summary["cell"], names, strict=True))


def test_the_command_line_and_the_library_merge_parts_alike(cli):
    write_jsonl(Path("own.jsonl"), [RECORD])
    adakv = preset("adakv").with_parts(weighting=Constant())
    summary = cli(*JSONL, "methods=[adakv,streaming_llm]", "weighting=constant")
    assert adakv.scope == "model" and summary["allocator"][0] == describe(adakv.allocator)
    assert summary["method"][1] == "streaming_llm" and "scope=head" in summary["allocator"][1]
    assert preset("adakv").with_parts(weighting=Constant(), allocator=Greedy(scope="layer")).scope == "layer"


def test_kept_counts_later_tokens_where_they_are_bounded(cli):
    Path("text.txt").write_text(PROSE)
    options = "bench=wikitext bench.path=text.txt bench.samples=1 bench.lengths=1000 bench.scored=899 budget=1"
    row = cli(*options.split(), "new_budget_tokens=256", "model.dtype=bfloat16").iloc[0]
    # 100 tokens of prompt and 899 later ones were fed. The later ones hold between half of their bound and all of it.
    assert (100 + 128) / 999 < row["kept"] <= row["held_tokens"] / 999 <= (100 + 256) / 999


def test_bench_calibration_measures_only_what_it_times(cli, monkeypatch):
    measured = []
    measure = profiles.measure_profile
    monkeypatch.setattr(profiles, "measure_profile", lambda *arguments: measured.append(1) or measure(*arguments))
    monkeypatch.setattr("rdkv.bench.calibration.median_time", lambda work: (work(), 1.0))
    Path("text.txt").write_text(PROSE[:200])
    cli("bench=calibration", "calibration.path=text.txt", "bits=[3,4]")
    assert len(measured) == 1 and len(list(Path("runs/profiles").iterdir())) == 1


def test_choosing_a_part_keeps_the_rest_of_the_preset(cli):
    Path("text.txt").write_text("A calibration text. " * 99)
    arguments = "method=ratequant", "allocator=water_filling", "distortion=fixed", "distortion.beta=3", "bits=4"
    row = cli(*RULER, "bench.samples=1", *arguments, "calibration.path=text.txt").iloc[0]
    assert row["allocator"].startswith("WaterFilling(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head")
    assert (row["distortion"], row["quantizer"]) == ("Fixed(beta=3)", "TurboQuant(tail=0)")


def test_wandb_offline(cli):
    cli(*RULER, "logger=wandb", "logger.mode=offline")
    (run,) = Path("out/wandb").glob("offline-run-*")
    (samples,) = run.glob("files/media/table/samples*")
    table, log = json.loads(samples.read_text()), next(run.glob("*.wandb")).read_bytes()
    assert len(table["data"]) == 4 and "prediction" in table["columns"]
    assert b"progress/done" in log and b"accounting" in log


def test_help_lists_the_groups_without_loading_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "run.py", "--help"], capture_output=True, text=True
    )
    assert all(text in result.stdout for text in ("Examples", "ratequant", "longbench", "rdkv_table1"))
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize("name", ["=1+1", "NA", "007", "a b $c_{"])
def test_a_files_name_stays_text(cli, name):
    Path(f"{name}.jsonl").write_text(json.dumps(RECORD))
    cli(*JSONL, f"bench.path='{name}.jsonl'")
    assert (
        find_runs(Path("out"))[0].summary["task"].tolist() == [name] and ",=" not in Path("out/summary.csv").read_text()
    )


def test_two_methods_with_one_name_are_refused(cli):
    with pytest.raises(SystemExit, match="give each a label of its own"):
        cli(*RULER, "methods=[rdkv,{label:rdkv,allocator:greedy}]")
