"""Calibration profiles for a run: measured on first use, then read from a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from rdkv.bench import data
from rdkv.compress import Profile, Quantizer
from rdkv.compress.profile import profile_key
from rdkv.errors import check_count
from rdkv.files import read_text, user_path
from rdkv.runtime.calibration import measure_profile, sample_pieces


@dataclass(frozen=True)
class Calibration:
    """conf/config.yaml explains the settings."""

    path: str | None
    profile: str | None
    sequences: int
    length: int
    seed: int
    micro_batch: int
    dir: str
    data_dir: Path | None

    def __post_init__(self) -> None:
        check_count("calibration.seed", self.seed, least=0)
        check_count("calibration.micro_batch", self.micro_batch)

    def pieces(self, tokenizer: Any) -> Tensor:
        return _pieces(self, tokenizer)

    def fingerprint(self, tokenizer: Any) -> str:
        return data.fingerprint(read_text(user_path(self.profile)) if self.profile else self.pieces(tokenizer).tolist())

    def measure(self, model: Any, tokenizer: Any, quantizers: Sequence[Quantizer]) -> Profile:
        ids = self.pieces(tokenizer)
        source = {"sha256": data.fingerprint(ids.tolist()), "seed": self.seed}
        return measure_profile(model, ids, source, self.micro_batch, quantizers)

    def load_or_measure(self, model: Any, model_key: Any, tokenizer: Any, quantizers: Sequence[Quantizer]) -> Profile:
        """`model_key` differs for any two models whose profiles would."""
        if self.profile:
            return Profile.load(user_path(self.profile))
        key = data.fingerprint([model_key, self.fingerprint(tokenizer), sorted(set(map(profile_key, quantizers)))])
        file = user_path(self.dir) / f"{key}.json"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            self.measure(model, tokenizer, quantizers).save(file)
        return Profile.load(file)


@lru_cache(maxsize=16)
def _pieces(calibration: Calibration, tokenizer: Any) -> Tensor:
    path, data_dir = calibration.path, calibration.data_dir
    text = read_text(user_path(path)) if path else data.wikitext(data_dir, "valid" if data_dir else "train")
    return sample_pieces(tokenizer, text, calibration.sequences, calibration.length, calibration.seed)
