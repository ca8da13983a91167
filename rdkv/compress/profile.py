"""A calibration profile: what was measured of one model on one text. docs/formats.md describes the file."""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rdkv.errors import RdkvError
from rdkv.files import read_json, write_atomically

FORMAT_VERSION = 1
PROFILE_WIDTHS = (2, 3, 4, 5, 6, 7, 8)


def describe(part: Any) -> str:
    """A part and its options, as results and profiles name it."""
    if not is_dataclass(part):
        return getattr(part, "__name__", type(part).__name__)
    options = (f"{f.name}={getattr(part, f.name)}".replace(" ", "") for f in fields(part) if f.repr)
    return f"{type(part).__name__}({' '.join(options)})"


@dataclass(frozen=True, eq=False)
class Profile:
    """Arrays are on the CPU and start with [2, L, H]: keys then values, layers, key-value heads."""

    model: dict[str, Any]  # which model it is for
    data: dict[str, Any]  # the text's hash, and how it was sampled
    statistics: dict[str, Tensor] = field(repr=False)  # gradient norms, "activation" and "energy"
    errors: dict[str, Tensor] = field(repr=False)  # for each grid pair: error over energy at PROFILE_WIDTHS

    def errors_of(self, quantizer: Any) -> Tensor:
        name = profile_key(quantizer)
        if name not in self.errors:
            raise RdkvError(f"this profile was not measured for {name}; pass it to rdkv.calibrate in quantizers=[...]")
        return self.errors[name]

    def save(self, path: str | Path) -> None:
        arrays = {group: {k: v.tolist() for k, v in getattr(self, group).items()} for group in ("statistics", "errors")}
        contents = {"format": "rdkv profile", "format_version": FORMAT_VERSION, "model": self.model, "data": self.data}
        write_atomically(Path(path), json.dumps(contents | arrays) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> "Profile":
        saved = read_json(Path(path))
        try:
            if (saved["format"], saved["format_version"]) != ("rdkv profile", FORMAT_VERSION):
                raise ValueError
            arrays = ({k: torch.tensor(v) for k, v in saved[group].items()} for group in ("statistics", "errors"))
            return cls(saved["model"], saved["data"], *arrays)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise RdkvError(f"{path} is not a profile that this rdkv can read (format {FORMAT_VERSION})") from None


def profile_key(quantizer: Any) -> str:
    """Its description without the 16-bit tail, which changes no error."""
    return describe(quantizer).replace(f"tail={quantizer.tail}", "").replace("( ", "(")


@dataclass(frozen=True)
class Profiled:
    """A part that may read a profile. The cache fills it in."""

    profile: Profile | None = field(default=None, repr=False, kw_only=True)

    @property
    def needs_profile(self) -> bool:
        return True

    @property
    def measured(self) -> Profile:
        if self.profile is None:
            raise RdkvError(f"{describe(self)} needs a profile: pass profile=rdkv.calibrate(model, tokenizer, text)")
        return self.profile
