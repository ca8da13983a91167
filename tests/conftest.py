import os
from pathlib import Path

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"  # no test reaches a network
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("RDKV_DATA_DIR"):
        pytest.skip("RDKV_DATA_DIR is not set")
    return Path(os.environ["RDKV_DATA_DIR"]).resolve()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tiny import byte_tokenizer, tiny_model

    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model(device="cpu", vocab_size=258, eos_token_id=257, max_position_embeddings=8192).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def cli(model_folder, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder, and returns the summary in `out`."""
    pytest.importorskip("lm_eval")
    import pandas as pd

    from rdkv.experiment.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RDKV_DATA_DIR", raising=False)

    def run(*arguments, out="out"):
        monkeypatch.setattr("sys.argv", ["rdkv", f"model.name={model_folder}", f"out={out}", *map(str, arguments)])
        main()
        summary = tmp_path / out / "summary.csv"
        return pd.read_csv(summary) if summary.exists() else None

    return run
