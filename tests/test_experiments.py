"""Every experiment file at a tiny size, the report, and the committed results."""

from pathlib import Path

import pandas as pd
import pytest
from hydra import compose, initialize_config_dir

pytest.importorskip("lm_eval")

from rdkv.report import markup
from rdkv.report.__main__ import draw_figures, write_tables

ROOT = Path(__file__).parents[1]
EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
TINY = {
    "LongBench": "bench.tasks=[qasper,lcc] bench.samples=1 bench.lengths=1100 bench.new_tokens=2",
    "Ruler": "bench.tasks=[niah_single_1] bench.samples=1 bench.lengths=2200 bench.new_tokens=2",
    "InfiniteBench": "bench.tasks=[passkey] bench.samples=1 bench.lengths=1100",
    "Niah": "bench.lengths=[500,600] bench.depths=[0,50] bench.new_tokens=2",
    "Latency": "model.random_weights=false bench.lengths=2200 bench.new_tokens=1",
    "Wikitext": "bench.path=text.txt bench.samples=1 bench.lengths=64 bench.scored=4",
    "Fidelity": "bench.tasks=[lcc,needles] bench.samples=1 bench.lengths=1400 bench.scored=90",
    "Downstream": "bench.tasks=[arc_challenge] bench.samples=1",
    "CalibrationReport": "",
    "AllocationReport": "bench.path=text.txt bench.samples=1 bench.length=512",
}
DRAWN = ("rdkv_table4", "rdkv_figure1", "rdkv_figure4", "rdkv_figure7", "ratequant_table5", "ratequant_table3")


def run_tiny(cli, data_dir, experiment, *more):
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        config = compose("config", [f"experiment={experiment}"])
    assert "SmolLM" not in config.model.name
    Path("text.txt").write_text(" ".join(f"Boat {n * n % 97} sails." for n in range(400)))
    options = "calibration.path=text.txt calibration.length=32 " + TINY[config.bench._target_.split(".")[-1]]
    return cli(f"experiment={experiment}", f"data_dir={data_dir}", *options.split(), *more, out=f"results/{experiment}")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("rdkv.bench.timing.MOST_REPEATS", 2)
    monkeypatch.setattr("rdkv.bench.calibration.NOISE_SHAPE", (2, 1, 64, 32))


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_experiment(cli, data_dir, experiment):
    summary = run_tiny(cli, data_dir, experiment)
    assert (
        len(summary) and not summary.get("failed", pd.Series()).any() and summary.get("error", pd.Series()).isna().all()
    )
    assert f"`{experiment}`" in (ROOT / "docs/experiments.md").read_text()
    write_tables(Path("results"), Path("tables"), ROOT / "results/published.csv")
    assert "Measured: tiny" in Path(f"tables/{experiment}.md").read_text()
    if experiment in DRAWN:
        draw_figures(Path("results"), Path("figures"))
        assert list(Path("figures").glob(f"{experiment}-*.png"))


def test_a_budget_or_a_method_on_the_command_line_wins(cli, data_dir):
    assert set(run_tiny(cli, data_dir, "rdkv_table1", "budget=0.3", "method=think")["cell"]) == {"think budget=0.3"}


def test_latency_against_quality(cli, data_dir):
    for experiment in ("rdkv_figure5", "rdkv_table2"):
        run_tiny(cli, data_dir, experiment)
    draw_figures(Path("results"), Path("figures"))
    assert Path("figures/rdkv_figure5-against-rdkv_table2.png").exists()


def test_the_committed_tables_are_rebuilt_byte_for_byte(tmp_path):
    write_tables(ROOT / "results", tmp_path, ROOT / "results/published.csv")
    rebuilt, committed = (
        {path.name: path.read_bytes() for path in at.iterdir()} for at in (tmp_path, ROOT / "results/tables")
    )
    assert rebuilt == committed


def test_names_stay_text():
    table = markup.Table("50% of a_b", pd.DataFrame({"x|y": ["[1] & $2 <b> \\no\nline"]}))
    assert markup.markdown(table).splitlines()[2:] == ["| x\\|y |", "| --- |", r"| \[1] \& \$2 \<b\> \\no line |"]
    assert r"{[}1] \& \$2 \textless{}b\textgreater{} \textbackslash{}no line \\" in markup.latex(table)
    assert r"\caption{50\% of a\_b}" in markup.latex(table)


def test_kl_is_paired_across_budgets_and_reported_for_each_task(cli, data_dir):
    summary = run_tiny(cli, data_dir, "rdkv_plus_fidelity", "budgets=[0.05,0.1]").set_index(["task", "cell"])
    pairs = pd.read_csv("results/rdkv_plus_fidelity/paired.csv").set_index(["task", "cell", "other"])["difference"]
    half, whole, scores = "rdkv_plus budget=0.05", "rdkv budget=0.1", summary["score"]
    for task in ("lcc", "needles"):
        assert pairs[task, half, whole] == pytest.approx(scores[task, half] - scores[task, whole], abs=1e-4)
    assert ("lcc", half, "rdkv_plus budget=0.1") not in pairs and "answer" in summary["protocol"]["needles", half]
    write_tables(Path("results"), Path("tables"), ROOT / "results/published.csv")
    assert f"| needles | 1400 | {half} | {whole} |" in Path("tables/rdkv_plus_fidelity.md").read_text()
