"""Quantizers: integer codes with a 16-bit step and offset for each group."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rdkv.devices import constant

INTERVALS = tuple(2**bits - 1 for bits in range(17))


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


def _step(span: Tensor, intervals: tuple[int, ...], bits: Tensor, half: torch.dtype) -> Tensor:
    """span / intervals[bits] in 16 bits: nudged up, so that it is never 0 and the grid still covers the span."""
    eps, least = torch.finfo(half).eps, 2.0**-24 if half == torch.float16 else 2.0**-120
    share = constant(tuple((1 + eps / 2) / max(1, count) for count in intervals), span.device)[bits]
    return torch.addcmul(constant((least,), span.device), span, share).to(half)


def _round_down(x: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = x.to(dtype)
    return torch.where(nearest > x, nearest.nextafter(torch.full_like(nearest, -torch.inf)), nearest)


def min_max(x: Tensor, bits: Tensor, dim: int) -> Quantized:
    """Round to the nearest of 2^bits even levels that span each group along `dim`. No value is clipped."""
    half = half_dtype(x.dtype)
    low, high = x.aminmax(dim=dim, keepdim=True)
    offset = low if x.dtype == half else _round_down(low, half)
    origin = offset.float()
    step = _step(high - origin, INTERVALS, bits, half)
    return Quantized(((x - origin) / step).round_(), step, offset)


@dataclass(frozen=True)
class MinMax:
    """RDKV's quantizer: asymmetric and uniform, keys by channel and values by token."""

    def keys(self, keys: Tensor, bits: Tensor) -> Quantized:
        return min_max(keys, bits, dim=-2)

    def values(self, values: Tensor, bits: Tensor) -> Quantized:
        return min_max(values, bits, dim=-1)
