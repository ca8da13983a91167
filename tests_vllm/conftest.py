"""`make test-vllm` runs these in an environment of their own, since vLLM's CPU worker changes torch on import."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "scripts"))
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "scripts")])  # for vLLM's processes
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest  # noqa: E402
import vllm_stand_ins  # noqa: E402


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="session", autouse=True)
def llama_without_a_child_process():
    vllm_stand_ins.load_llama_here()
