import os
from pathlib import Path

import pytest
import torch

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
