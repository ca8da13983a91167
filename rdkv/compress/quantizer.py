"""Quantizers: integer codes with a 16-bit step and offset for each group."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


def half_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of 16-bit rows, steps and offsets: the model's own, or bfloat16, which has float32's range."""
    return torch.float16 if dtype == torch.float16 else torch.bfloat16


class Quantized(NamedTuple):
    codes: Tensor  # [..., T, D] whole numbers in float32
    step: Tensor  # 16-bit, broadcasts against the codes
    offset: Tensor

    def dequantize(self) -> Tensor:
        return torch.addcmul(self.offset, self.codes, self.step)


class Quantizer(Protocol):
    def keys(self, keys: Tensor, bits: Tensor) -> Quantized:
        """Keys [..., T, D] at widths [..., 1, D], with a step and an offset for each channel."""

    def values(self, values: Tensor, bits: Tensor) -> Quantized:
        """Values [..., T, D] at widths [..., T, 1], with a step and an offset for each token."""


def _round_up(x: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = x.to(dtype)
    return torch.where(nearest < x, nearest.nextafter(torch.full_like(nearest, torch.inf)), nearest)


def min_max(x: Tensor, bits: Tensor, dim: int) -> Quantized:
    """Round to the nearest of 2^bits even levels that span each group along `dim`."""
    half = half_dtype(x.dtype)
    low, high = x.aminmax(dim=dim, keepdim=True)
    # The stored grid is rounded outward, so it covers the group and no value is clipped.
    offset = low if x.dtype == half else -_round_up(-low, half)
    origin = offset.float()
    step = _round_up((high - origin) / ((1 << bits) - 1).clamp(min=1), half)
    codes = ((x - origin) / step.float().clamp(min=torch.finfo(torch.float32).tiny)).round_()
    return Quantized(codes, step, offset)


@dataclass(frozen=True)
class MinMax:
    """RDKV's quantizer: asymmetric and uniform, keys by channel and values by token."""

    def keys(self, keys: Tensor, bits: Tensor) -> Quantized:
        return min_max(keys, bits, dim=-2)

    def values(self, values: Tensor, bits: Tensor) -> Quantized:
        return min_max(values, bits, dim=-1)
