"""Every distinct experiment at a tiny size, the report, and the committed results."""

from functools import cache
from pathlib import Path

import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

pytest.importorskip("lm_eval")

from rdkv.experiment.formats import read_table
from rdkv.report.writing import draw_figures, write_tables

ROOT = Path(__file__).parents[1]
EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
TINY = {
    "LongBench": "bench.tasks=[qasper,lcc] bench.samples=1 bench.lengths=1100 bench.new_tokens=2",
    "Ruler": "bench.tasks=[niah_single_1] bench.samples=1 bench.lengths=2200 bench.new_tokens=2",
    "InfiniteBench": "bench.tasks=[passkey] bench.samples=1 bench.lengths=1100",
    "Niah": "bench.lengths=[500,600] bench.depths=[0,50] bench.new_tokens=2",
    "Latency": "model.random_weights=false bench.lengths=1100 bench.new_tokens=1",
    "Wikitext": "bench.path=text.txt bench.samples=1 bench.lengths=64 bench.stride=16",
    "Fidelity": "bench.tasks=[lcc,needles] bench.samples=1 bench.lengths=1400 bench.scored=90",
    "Turns": "bench.lengths=1200 bench.samples=1 bench.turns=3 bench.questions=1 bench.new_tokens=1",
    "Downstream": "bench.tasks=[arc_challenge] bench.samples=1",
    "CalibrationReport": "",
    "AllocationReport": "bench.path=text.txt bench.samples=1 bench.length=512",
}
OWN_SIZES = {"rdkv_stream_generation": "bench.tasks=[lcc] bench.samples=1 bench.lengths=400 bench.scored=330"}
DRAWN = ("rdkv_table4", "rdkv_figure1", "rdkv_figure4", "rdkv_figure7", "ratequant_table5", "ratequant_table3")
QUICK = (*DRAWN, "rdkv_table2", "rdkv_table3", "rdkv_stream_turns")


@cache
def settings_of(experiment):
    with initialize_config_dir(str(ROOT / "conf")):
        return OmegaConf.to_container(compose("config", [f"experiment={experiment}"]), resolve=True)


def tiny_options(experiment):
    if experiment in OWN_SIZES:
        return OWN_SIZES[experiment].split()
    return TINY[settings_of(experiment)["bench"]["_target_"].rpartition(".")[2]].split()


def tiny_settings(experiment):
    """Without the model and the sizes, which the tests replace."""
    settings = settings_of(experiment)
    replaced = {option.partition("=")[0] for option in tiny_options(experiment)}
    bench = {key: value for key, value in settings["bench"].items() if f"bench.{key}" not in replaced}
    return settings | {"model": None, "bench": bench}


def twins(experiment):
    """All experiments that are the same run as this one at the tests' size, those that are drawn first."""
    same = [other for other in EXPERIMENTS if tiny_settings(other) == tiny_settings(experiment)]
    return sorted(same, key=lambda other: other not in DRAWN)


def run_tiny(cli, data, experiment, *more):
    Path("text.txt").write_text(" ".join(f"Boat {n * n % 97} sails." for n in range(400)))
    options = "calibration.path=text.txt", "calibration.length=32", "calibration.sequences=2", *tiny_options(experiment)
    return cli(f"experiment={experiment}", f"data_dir={data}", *options, *more, out=f"results/{experiment}")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("rdkv.bench.timing.MOST_REPEATS", 2)
    monkeypatch.setattr("rdkv.bench.calibration.NOISE_SHAPE", (2, 1, 64, 32))


def test_every_experiment_is_documented_and_has_a_papers_model():
    page = (ROOT / "docs/experiments.md").read_text()
    for experiment in EXPERIMENTS:
        assert f"`{experiment}`" in page and "SmolLM" not in settings_of(experiment)["model"]["name"]


def check_budgets(summary):
    """The stored bytes follow each budget. Under `payload`, scales and tables come on top of it."""
    rows = summary[(summary["method"] != "full") & summary["kept"].notna() & ~summary["cell"].str.contains("unpacked")]
    shares = rows["budget"].fillna(rows["bits"] / 16).fillna(rows["budget_tokens"] / rows["length"]).clip(upper=1)
    assert (rows["kept"] > 0.75 * shares.clip(upper=4 / 16)).all()  # some methods have no width above 4
    if summary["accounting"][0] == "payload":
        assert (rows["kept"] < 1.6 * shares + 0.1).all()
    elif summary["bench"][0] == "turns":
        greeting = 2 * 20  # its tokens stay whole, in float32
        assert (rows["held_tokens"] <= 512 + greeting).all()
    elif "new_budget_tokens" not in summary:
        assert (rows["kept"] <= shares).all()


def check_measures(summary):
    bench = summary["bench"][0]
    full = summary["method"] == "full"
    if bench == "calibration":
        mean_bits = (summary["bits_keys"] + summary["bits_values"]) / 2
        assert mean_bits.tolist() == summary["bits"].fillna(16 * summary["budget"]).tolist()
        assert (summary["predicted_gain"] >= 1).all() and summary["beta_values"].between(3, 6).all()
        return
    check_budgets(summary)
    if bench == "allocation":
        assert (summary["bound"] <= summary["objective"] + 1e-9).all()
    elif bench == "latency":
        assert (summary["tpot_ms"] > 0).all() and (summary["compress_ms"] > 0).tolist() == (~full).tolist()
    elif "kl" in summary:
        assert (summary["kl"] > 0).tolist() == (~full).tolist()
    else:
        assert (summary["n"] == 1).all() and summary["score"].between(summary["ci_low"], summary["ci_high"]).all()


def check_protocol(experiment, summary):
    bench = summary["bench"][0]
    if experiment.startswith("ratequant") and bench == "wikitext":
        assert set(summary["protocol"]) == {"quantized window; every token scored once"}
    if experiment.startswith(("rdkv_table", "rdkv_figure")):
        assert bench not in ("ruler", "infinitebench") or set(summary["protocol"]) == {"rdkv_paper"}
        pooled = summary.loc[summary["method"].isin(["snapkv", "adakv"]), "weighting"]
        assert set(pooled) <= {"SnapKV(window=32 pool=7)"}


def pytest_generate_tests(metafunc):
    if "distinct" in metafunc.fixturenames:
        names = [name for name in EXPERIMENTS if twins(name)[0] == name]
        cases = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]
        metafunc.parametrize("distinct", cases)


def test_experiment(cli, made_up_data, distinct):
    experiment = distinct
    summary = run_tiny(cli, made_up_data, experiment)
    assert summary.get("error", pd.Series()).isna().all()
    check_measures(summary)
    check_protocol(experiment, summary)
    published = read_table(ROOT / "results/published.csv")
    their_methods = published.loc[published["experiment"].isin(twins(experiment)), "method"]
    assert set(their_methods) <= set(summary["method"])
    write_tables(Path("results"), Path("tables"), published)
    assert "Measured: tiny" in Path(f"tables/{experiment}.md").read_text()
    if experiment in DRAWN:
        draw_figures(Path("results"), Path("figures"))
        assert list(Path("figures").glob(f"{experiment}-*.png"))


def test_a_budget_or_a_method_on_the_command_line_wins(cli, made_up_data):
    assert set(run_tiny(cli, made_up_data, "rdkv_table1", "budget=0.3", "method=think")["cell"]) == {"think budget=0.3"}


def test_kl_is_paired_across_budgets_and_reported_for_each_task(cli, made_up_data):
    options = ("budgets=[0.05,0.1]", "bench.samples=2")
    summary = run_tiny(cli, made_up_data, "rdkv_plus_fidelity", *options).set_index(["task", "cell"])
    pairs = pd.read_csv("results/rdkv_plus_fidelity/paired.csv").set_index(["task", "cell", "other"])["difference"]
    half, whole, scores = "rdkv_plus budget=0.05", "rdkv budget=0.1", summary["score"]
    for task in ("lcc", "needles"):
        assert pairs[task, half, whole] == pytest.approx(scores[task, half] - scores[task, whole], abs=1e-4)
    assert ("lcc", half, "rdkv_plus budget=0.1") not in pairs and "answer" in summary["protocol"]["needles", half]
    write_tables(Path("results"), Path("tables"))
    lines = Path("tables/rdkv_plus_fidelity.md").read_text().splitlines()
    assert any(line.startswith("| Needle retrieval | 5 % | rdkv_plus | rdkv at 10 % |") for line in lines)
