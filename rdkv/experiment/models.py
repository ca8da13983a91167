"""Loading a model's configuration, tokenizer and weights, each only when it is needed."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, PreTrainedConfig

from rdkv.bench.data import fingerprint
from rdkv.errors import RdkvError, check_choice
from rdkv.files import reading
from rdkv.runtime.model_facts import identity

DTYPES = ("auto", "bfloat16", "float16", "float32")
SAMPLES, SAMPLE_BYTES = 2048, 1024  # of each file of local weights, to notice that they changed


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().split("\n")[0][:200]
        raise RdkvError(
            f"cannot load the {what} of {name}: {cause}\nCheck the name and the network. For a gated model, accept its "
            "licence on the Hub and run `hf auth login`. model.name=FOLDER reads a local copy, and "
            "model.random_weights=true times a known shape with no download"
        ) from None


@dataclass(frozen=True)
class ModelSource:
    """conf/config.yaml explains the settings."""

    name: str
    tokenizer: str | None
    random_weights: bool
    dtype: str
    device: str
    shape: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", os.path.expanduser(str(self.name)))
        check_choice("model.dtype", self.dtype, DTYPES)
        check_choice("model.device", self.device, ("auto", "cpu", "cuda"))
        check_choice("model.random_weights", self.random_weights, (True, False))
        if self.device == "cuda" and not torch.cuda.is_available():
            raise RdkvError("model.device=cuda, but PyTorch sees no GPU; use model.device=cpu")

    @property
    def label(self) -> str:
        return Path(self.name).name + ("-random" if self.random_weights else "")

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda" if self.device != "cpu" and torch.cuda.is_available() else "cpu")

    @property
    def torch_dtype(self) -> torch.dtype:
        """Most CPUs are many times faster in float32."""
        automatic = "bfloat16" if self.torch_device.type == "cuda" else "float32"
        return getattr(torch, automatic if self.dtype == "auto" else self.dtype)

    def load_config(self) -> PreTrainedConfig:
        shape = dict(self.shape or {})
        if self.random_weights and shape.pop("of", None) == self.name:  # not after model.name=another
            return AutoConfig.for_model(**shape)
        with _loading("configuration", self.name):
            return AutoConfig.from_pretrained(self.name)

    def weights_key(self, config: PreTrainedConfig, seed: int) -> str:
        """Changes when the weights do: a Hub commit, the seed of random ones, or samples of a folder's files."""
        parts: list[Any] = [identity(config)]
        if self.random_weights:
            parts.append(seed)
        elif not Path(self.name).is_dir():  # the Hub's cache has a folder for each commit
            parts.append(Path(str(try_to_load_from_cache(self.name, "config.json"))).parent.name)
        for file in sorted(Path(self.name).glob("*.safetensors")) + sorted(Path(self.name).glob("*.bin")):
            size = file.stat().st_size
            with reading(file), file.open("rb") as weights:
                for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    weights.seek(start)
                    parts.append(zlib.crc32(weights.read(SAMPLE_BYTES)))
        return fingerprint(parts)

    def load_tokenizer(self) -> Any:
        if self.random_weights and self.tokenizer is None:
            return ByT5Tokenizer()  # a token for each byte, and no files
        with _loading("tokenizer", self.tokenizer or self.name):
            return AutoTokenizer.from_pretrained(self.tokenizer or self.name)

    def load_model(self, config: PreTrainedConfig, seed: int) -> Any:
        options = {"dtype": self.torch_dtype, "attn_implementation": "rdkv"}
        if self.random_weights:
            torch.manual_seed(seed)
            with self.torch_device:
                model = AutoModelForCausalLM.from_config(config, **options)
        else:
            device_map = "auto" if self.torch_device.type == "cuda" else "cpu"  # over several GPUs if need be
            with _loading("weights", self.name):
                model = AutoModelForCausalLM.from_pretrained(self.name, config=config, device_map=device_map, **options)
        return model.eval().requires_grad_(False)
