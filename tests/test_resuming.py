"""Which runs are the same run, and what is kept of a folder that a run goes on in."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
import yaml
from made_up import write_jsonl
from safetensors.torch import load_file, save_file
from test_runs import JSONL, RECORD, ROOT, RULER, lines

from rdkv.bench import base
from rdkv.bench.cells import is_out_of_memory, kept_shares
from rdkv.experiment import identity
from rdkv.experiment.command import Command

RECORDS = [RECORD | {"question": f"Quoi {n} ?"} for n in range(3)]
HALF_FINISHED = ROOT / "tests/formats/run_v1_half"
ITS_COMMAND = [
    *("model.name=./model/", "model.dtype=auto", "model.device=cpu", "bench=jsonl", "bench.path=./own.jsonl"),
    *("bench.new_tokens=4", "methods=[full,rdkv_plus,{method:snapkv,weighting.pool:7}]", "budget=0.3"),
    "question=hidden",
]


def files(folder):
    return {name: (Path(folder) / name).read_bytes() for name in ("summary.csv", "scores.csv", "paired.csv")}


def folders():
    return sorted(Path("runs/jsonl").iterdir())


@pytest.fixture
def own(cli):
    write_jsonl(Path("own.jsonl"), RECORDS)


@pytest.fixture
def prefills(monkeypatch):
    """The number of rows of each cache that a prompt goes into."""
    rows = []

    def counted(model, ids, cache, mask, prefill=base.prefill, **options):
        is_prompt = not cache.get_seq_length()
        logits = prefill(model, ids, cache, mask, **options)
        if is_prompt:
            rows.append(len(logits))
        return logits

    monkeypatch.setattr(base, "prefill", counted)
    return rows


def test_a_cut_anywhere_resumes_to_the_same_files(cli, own):
    cli(*JSONL, "methods=[full,rdkv]")
    samples, expected = Path("out/samples.jsonl"), files("out")
    whole = samples.read_bytes()
    for size in (len(whole) - 1, whole.index(b"\n") + 1, len(whole) // 2):
        samples.write_bytes(whole[:size])
        cli(*JSONL, "methods=[full,rdkv]")
        assert samples.read_bytes() == whole and files("out") == expected


@pytest.mark.parametrize("later", ["exact", "compress"])
def test_a_run_from_before_turns_had_their_own_weights_goes_on_only_if_it_has_none(cli, own, later):
    command = *JSONL, "method=rdkv_plus", f"later={later}"
    cli(*command)
    expected, config = files("out"), yaml.safe_load(Path("out/config.yaml").read_text())
    (cell,) = config["resolved"]["identity"]["cells"].values()
    del cell["weighting"]["turn_power"]
    Path("out/config.yaml").write_text(yaml.safe_dump(config))
    first_record = Path("out/samples.jsonl").read_text().splitlines(keepends=True)[0]
    Path("out/samples.jsonl").write_text(first_record.replace(" turn_power=0.5", ""))
    if later == "exact":
        cli(*command)
        assert files("out") == expected
    else:
        with pytest.raises(SystemExit, match=r"another .*turn_power"):
            cli(*command)


@pytest.mark.slow
def test_a_killed_run_and_a_full_disk_resume(cli, model_folder, tmp_path, monkeypatch):
    arguments, samples = (*RULER, "bench.samples=6"), tmp_path / "out/samples.jsonl"
    cli(*arguments, out="whole")
    command = [sys.executable, ROOT / "run.py", f"model.name={model_folder}", "model.dtype=float32", "out=out"]
    with subprocess.Popen([*command, *arguments]) as process:
        while process.poll() is None and not (samples.exists() and samples.stat().st_size):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)

    def full_disk(descriptor):
        if os.path.samestat(os.fstat(descriptor), samples.stat()):
            os.truncate(descriptor, samples.stat().st_size - 7)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"No space.*the same command resumes"):
        patch.setattr(os, "fsync", full_disk)
        cli(*arguments)
    cli(*arguments)
    assert samples.read_bytes() == (tmp_path / "whole/samples.jsonl").read_bytes()


def test_shards_merge_to_the_whole_run(cli, own):
    cli(*JSONL, "methods=[full,rdkv]", out="whole")
    for shard in (2, 0, 1):
        assert not list(Path("runs").rglob("summary.csv"))
        cli(*JSONL, "methods=[full,rdkv]", "shards=3", f"shard={shard}", out="null")
    (folder,) = folders()
    assert files(folder) == files("whole")


def test_another_run_other_data_and_a_second_writer_are_refused(cli, own):
    cli(*JSONL)
    write_jsonl(Path("other/own.jsonl"), RECORDS[::-1])
    changes = {"seed=1": "seed", "bench.metric=f1": "bench.metric", "bench.path=other/own.jsonl": "data"}
    for change, name in changes.items():
        with pytest.raises(SystemExit, match=f"another {name};"):
            cli(*JSONL, change)
    with filelock.FileLock("out/.lock"), pytest.raises(SystemExit, match="another run is writing"):
        cli(*JSONL)


def test_without_flock_a_dead_runs_lock_is_taken_over(cli, own, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr("rdkv.experiment.store.LEASE_S", 0.3)
    Path("out").mkdir()
    with filelock.SoftFileLease("out/.lease", lease_duration=0.3):
        marker = Path("out/.lease").read_bytes()
        with pytest.raises(SystemExit, match="another run is writing"):
            cli(*JSONL)
    Path("out/.lease").write_bytes(marker)  # as a killed run leaves it: held, and no longer renewed
    assert cli(*JSONL)["n"].tolist() == [3]


def test_what_cannot_change_a_result_resumes(cli, own, model_folder, made_up_data, forbid_weights, capsys):
    cli(*JSONL, out="null")
    forbid_weights()
    shutil.copytree(model_folder, "moved/tiny")
    shutil.copy("own.jsonl", "moved")
    device, backend = ("cuda", "triton") if torch.cuda.is_available() else ("cpu", "torch")
    respelled = "bench.path=./own.jsonl", f"model.device={device}", f"backend={backend}", f"data_dir={made_up_data}"
    cli(*JSONL, *respelled, "methods=[rdkv]", "budgets=[0.2]", "weighting.pool=5", "calibration.dir=x", out="null")
    cli(*JSONL, "model.name=moved/tiny/", "bench.path=moved/own.jsonl", out="null")
    assert len(folders()) == 1 and capsys.readouterr().err.count("reused 3 of 3 samples") == 2


def test_only_a_mended_record_runs_again(cli, own, prefills, capsys):
    cli(*JSONL)
    write_jsonl(Path("own.jsonl"), [RECORDS[0], RECORD | {"context": "Longer now. " * 70}, RECORDS[2]])
    prefills.clear()
    cli(*JSONL)
    assert len(prefills) == 1 and "reused 2 of 3 samples" in capsys.readouterr().err
    cli(*JSONL, out="fresh")
    assert files("out") == files("fresh") and lines("out/samples.jsonl") == lines("fresh/samples.jsonl")


def test_a_changed_haystack_runs_its_tasks_again(cli, prefills):
    arguments = *RULER, "bench.tasks=[vt,niah_single_2]", "bench.samples=1", "data_dir=data"
    Path("data/haystack").mkdir(parents=True)
    for ending in ("Boats rise.", "Boats sink."):
        Path("data/haystack/a.txt").write_text("The tide turns. " * 200 + ending)
        cli(*arguments)
    assert len(prefills) == 3


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def nudge_one_weight(model):
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][-1] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda model: edit_json(model / "config.json", rms_norm_eps=0.1), "config.json"),
        (lambda model: edit_json(model / "generation_config.json", eos_token_id=5), "generation_config.json"),
        (lambda model: edit_json(model / "tokenizer.json", normalizer={"type": "Lowercase"}), "tokenizer"),
        (lambda model: (model / "chat_template.jinja").write_text("{{ messages[0].content }}"), "tokenizer"),
        (nudge_one_weight, "weights"),
    ],
)
@pytest.mark.slow
def test_an_edited_model_is_another_run(cli, own, model_folder, edit, name):
    shutil.copytree(model_folder, "model")
    cli(*JSONL, "bench.samples=1", "model.name=model")
    edit(Path("model"))
    with pytest.raises(SystemExit, match=f"another model.{name};"):
        cli(*JSONL, "bench.samples=1", "model.name=model")


def test_a_users_edited_code_is_another_run(cli, own, monkeypatch):
    monkeypatch.syspath_prepend(".")
    part = "from my_constants import POOL\nfrom rdkv.compress import SnapKV\ndef make():\n"
    part += "    return lambda states: SnapKV(pool=POOL)(states)\n"
    bench = "from rdkv.bench.jsonl import Jsonl\nclass Mine(Jsonl):\n    digits = 1\n"
    edits = [
        ({"my_part.py": part, "my_constants.py": "POOL = 3", "my_bench.py": bench}, 1),
        ({"my_part.py": part + "# only a comment"}, 1),
        ({"my_constants.py": "POOL = 11"}, 2),
        ({"my_bench.py": bench + "    also = ()"}, 3),
    ]
    for sources, runs in edits:
        for name, source in sources.items():
            Path(name).write_text(source)
        cli(*JSONL, "bench.samples=1", "+weighting._target_=my_part.make", "bench._target_=my_bench.Mine", out="null")
        assert len(folders()) == runs


def test_settings_added_later_neither_refuse_nor_move_a_run(cli, own, forbid_weights, monkeypatch):
    cli(*JSONL, "method=snapkv", out="null")
    (folder,) = folders()
    config = yaml.safe_load((folder / "config.yaml").read_text())
    saved = config["resolved"]["identity"]  # as a release without these three would have written it
    del saved["question"], saved["bench"]["metric"], saved["cells"]["snapkv budget=0.2"]["weighting"]["pool"]
    older = folder.rename(folder.with_name("tiny-snapkv-0"))
    (older / "config.yaml").write_text(yaml.safe_dump(config))
    forbid_weights()
    with pytest.raises(SystemExit, match=r"another bench\.metric, question;"):
        cli(*JSONL, "method=snapkv", "question=hidden", "bench.metric=f1", out=older)
    cli(*JSONL, "method=snapkv", out="null")
    assert folders() == [older]


def test_a_failed_cell_is_tried_again_alone(cli, own, prefills, monkeypatch, capsys):
    def short_of_memory(model, ids, cache, mask, prefill=base.prefill, **options):
        logits = prefill(model, ids, cache, mask, **options)
        if 1 in kept_shares(cache):  # the full cache is among its rows
            raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
        return logits

    arguments = *JSONL, "methods=[full,rdkv,snapkv]"
    with monkeypatch.context() as patch:
        patch.setattr(base, "prefill", short_of_memory)
        summary = cli(*arguments)
    assert summary["failed"].tolist() == [3, 0, 0] and summary["n"].tolist() == [0, 3, 3]
    assert summary["score"].isna().tolist() == [True, False, False]
    assert "failed (full): out of memory" in capsys.readouterr().out
    prefills.clear()
    cli(*arguments)
    assert prefills == [1, 1, 1]
    cli(*arguments, out="whole")
    assert files("out") == files("whole") and lines("out/samples.jsonl") == lines("whole/samples.jsonl")


def test_every_allocators_out_of_memory_is_known():
    messages = [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
        "Expected mha_graph.execute(handle, variant_pack, workspace_ptr.get()).is_good() to be true, but got false.",
    ]
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    assert all(map(is_out_of_memory, [on_cpu.value, torch.OutOfMemoryError(), *map(RuntimeError, messages)]))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.fixture
def half_finished(cli, monkeypatch):
    """The default folder of a run that 0.2.0 began in float32, on a CPU where `auto` now means bfloat16."""
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    shutil.copytree(HALF_FINISHED, ".", dirs_exist_ok=True)
    shutil.copytree("saved", "runs/jsonl")
    return folders()[0]


def test_a_half_finished_run_of_version_1_goes_on(cli, half_finished, prefills, capsys):
    for reused in (2, 4):
        cli(*ITS_COMMAND, out="null")
        said = capsys.readouterr().err
        assert f"reused {reused} of 4 samples" in said and "model in float32" in said
    assert folders() == [half_finished] and len(prefills) == 2
    cli(*ITS_COMMAND, "model.dtype=float32", "later=exact", out="fresh")
    assert files(half_finished) == files("fresh")
    assert yaml.safe_load((half_finished / "config.yaml").read_text())["format_version"] == 2


def test_version_1_refuses_another_run(cli, half_finished):
    for change, name in [("model.dtype=bfloat16", "model.dtype"), ("bench.new_tokens=5", "bench.new_tokens")]:
        with pytest.raises(SystemExit, match=f"another {name};"):
            cli(*ITS_COMMAND, change, out=half_finished)
    write_jsonl(Path("own.jsonl"), RECORDS)
    with pytest.raises(SystemExit, match="another data;"):
        cli(*ITS_COMMAND, out=half_finished)


def test_a_run_from_before_a_setting_goes_on_as_it_ran(cli, half_finished, monkeypatch, capsys):
    added = {"added": "new way"}
    settings, defaults = Command.settings, Command.default_settings
    monkeypatch.setattr(Command, "settings", lambda *arguments: added | settings(*arguments))
    monkeypatch.setattr(Command, "default_settings", lambda command: added | defaults(command))
    monkeypatch.setitem(identity.FORMER_BEHAVIOUR, "added", "old")
    with pytest.raises(SystemExit, match="another added;"):
        cli(*ITS_COMMAND, "+added=newer", out=half_finished)
    for reused, arguments in [(2, ()), (4, ()), (4, ("+added=old",))]:
        cli(*ITS_COMMAND, *arguments, out="null")
        assert f"reused {reused} of 4 samples" in capsys.readouterr().err
        assert yaml.safe_load((half_finished / "config.yaml").read_text())["added"] == "old"


def test_a_profile_is_measured_once_for_a_model_a_text_and_a_quantizer(cli, own, monkeypatch):
    Path("text.txt").write_text("A calibration text. " * 9)
    arguments = *JSONL, "bench.samples=1", "method=ratequant", "bits=4", "calibration.path=text.txt"
    cli(*arguments)
    cli(*arguments, "quantizer=quarot", out="b")
    cli(*arguments, "+model.config.rms_norm_eps=0.1", out="c")
    Path("text.txt").write_text("Another text to use. " * 9)
    cli(*arguments, out="d")
    monkeypatch.setattr("rdkv.bench.profiles.measure_profile", lambda *_: pytest.fail("measured again"))
    cli(*arguments, "bits=3.5", out="e")
    assert len(list(Path("runs/profiles").iterdir())) == 4
