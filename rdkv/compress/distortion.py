"""Distortion models: the share of a unit's energy that each width loses. Width 0 loses all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rdkv.compress.quantizer import Quantizer
from rdkv.compress.states import LayerStates
from rdkv.devices import constant
from rdkv.errors import check_choice, check_count, check_range

FIT_WIDTHS = (2, 3, 4, 5, 6)  # RateQuant fits its curve on these
TINY = 1e-30


class Curves(NamedTuple):
    keys: Tensor  # [W], one entry a width
    values: Tensor


class Distortion(Protocol):
    def __call__(self, states: LayerStates, quantizer: Quantizer, widths: Sequence[int]) -> Curves: ...


def _lossy(widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(width for width in widths if 0 < width < 16)


def _curves(errors: Tensor, widths: Sequence[int]) -> Curves:
    """From errors [2, lossy widths]. Width 0 loses everything, 16 nothing, and more bits never lose more."""
    ends = constant(((1, 0), (1, 0)), errors.device)
    curves = torch.cat([ends[:, :1], errors, ends[:, 1:]], dim=1).cummin(1).values
    return Curves(*curves[:, int(0 not in widths) : None if 16 in widths else -1])


def fit_exponential(bits: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Alpha and beta of errors ~ alpha beta^-bits, by least squares on the logarithm of the last axis."""
    x, y = bits.float(), errors.clamp(min=TINY).log()
    centred = x - x.mean()
    slope = (centred * y).sum(-1, keepdim=True) / centred.square().sum()
    return (y.mean(-1, keepdim=True) - slope * x.mean()).exp(), (-slope).exp()


@dataclass(frozen=True)
class Fixed:
    """beta^-width for keys and values alike. 4 is the 6 dB a bit of theory; RDKV's analysis uses 2."""

    beta: float = 4.0

    def __post_init__(self) -> None:
        check_range("distortion.beta", self.beta, 1, 100, "the factor by which a bit cuts the error")

    def __call__(self, states: LayerStates, quantizer: Quantizer, widths: Sequence[int]) -> Curves:
        errors = tuple(self.beta**-width for width in _lossy(widths))
        return _curves(constant((errors, errors), states.keys.device), widths)


@dataclass(frozen=True)
class Calibrated:
    """The quantizer's measured error on up to `tokens` evenly spaced tokens of the layer being compressed.

    `form="table"` uses the error at each width, as RDKV does; `form="exponential"` fits RateQuant's curve.
    """

    form: str = "table"
    source: str = "prompt"
    tokens: int = 512

    def __post_init__(self) -> None:
        check_choice("distortion.form", self.form, ("table", "exponential"))
        check_choice("distortion.source", self.source, ("prompt",))
        check_count("distortion.tokens", self.tokens)

    def __call__(self, states: LayerStates, quantizer: Quantizer, widths: Sequence[int]) -> Curves:
        device = states.keys.device
        if self.form == "table":
            return _curves(measure_errors(states, quantizer, _lossy(widths), self.tokens), widths)
        alpha, beta = fit_exponential(constant(FIT_WIDTHS, device), measure_errors(states, quantizer, FIT_WIDTHS, self.tokens))
        return _curves(alpha * beta ** -constant(_lossy(widths), device), widths)


def measure_errors(states: LayerStates, quantizer: Quantizer, widths: tuple[int, ...], tokens: int) -> Tensor:
    """[2, W]: for keys, MSE over variance averaged over channels; for values, error over energy."""
    if not widths:
        return states.keys.new_empty(2, 0, dtype=torch.float32)
    stride = -(-states.keys.shape[1] // tokens)
    keys, values = states.keys[:, ::stride], states.values[:, ::stride]
    bits = constant(widths, keys.device, torch.long).view(-1, 1, 1, 1)
    key_error = quantizer.keys(keys, bits).dequantize().sub_(keys).square_().mean((1, 2))  # [W, D]
    value_error = quantizer.values(values, bits).dequantize().sub_(values).square_().mean((1, 2, 3))
    variance = keys.float().var((0, 1), correction=0).add_(TINY)
    energy = values.float().square().mean().add_(TINY)
    return torch.stack([(key_error / variance).clamp_(max=1).mean(1), value_error / energy])
