"""Distortion models: the share of a unit's energy that each width loses. Width 0 loses all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rdkv.compress.quantizer import Quantizer
from rdkv.compress.states import LayerStates
from rdkv.errors import check_choice, check_count, check_range

FIT_WIDTHS = (2, 3, 4, 5, 6)  # RateQuant fits its curve on these
TINY = 1e-30


class Curves(NamedTuple):
    keys: Tensor  # [W], one entry a width
    values: Tensor


class Distortion(Protocol):
    def __call__(self, states: LayerStates, quantizer: Quantizer, widths: Sequence[int]) -> Curves: ...


@lru_cache(maxsize=256)
def constant(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Small integers on the device. Cached, because each copy from the host waits for the GPU."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, device=device)


def _pin_ends(curve: Tensor, bits: Tensor) -> Tensor:
    """Width 0 loses everything, 16 nothing, and more bits never lose more."""
    return curve.clamp(max=1).masked_fill(bits == 0, 1).masked_fill(bits == 16, 0).cummin(-1).values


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
        bits = constant(tuple(widths), states.keys.device)
        curve = _pin_ends(self.beta ** -bits.float(), bits)
        return Curves(curve, curve)


@dataclass(frozen=True)
class Calibrated:
    """The quantizer's measured error on up to `tokens` evenly spaced tokens of the layer being compressed.

    `form="table"` uses the error at each width, as RDKV does; `form="exponential"` fits RateQuant's curve.
    """

    form: str = "table"
    source: str = "prompt"
    tokens: int = 1024

    def __post_init__(self) -> None:
        check_choice("distortion.form", self.form, ("table", "exponential"))
        check_choice("distortion.source", self.source, ("prompt",))
        check_count("distortion.tokens", self.tokens)

    def __call__(self, states: LayerStates, quantizer: Quantizer, widths: Sequence[int]) -> Curves:
        device = states.keys.device
        bits = constant(tuple(widths), device)
        if self.form == "table":
            errors = self._errors(states, quantizer, bits)
        else:
            fit_bits = constant(FIT_WIDTHS, device)
            alpha, beta = fit_exponential(fit_bits, self._errors(states, quantizer, fit_bits))
            errors = alpha * beta**-bits
        return Curves(*_pin_ends(errors, bits))

    def _errors(self, states: LayerStates, quantizer: Quantizer, bits: Tensor) -> Tensor:
        """[2, W]: for keys, MSE over variance averaged over channels; for values, error over energy."""
        stride = -(-states.keys.shape[1] // self.tokens)
        keys, values = states.keys[:, ::stride], states.values[:, ::stride]
        bits = bits.view(-1, 1, 1, 1)
        key_error = (quantizer.keys(keys, bits).dequantize() - keys).square().mean((1, 2))  # [W, D]
        value_error = (quantizer.values(values, bits).dequantize() - values).square().mean((1, 2, 3))
        variance = keys.float().var((0, 1), correction=0).clamp(min=TINY)
        energy = values.float().square().mean().clamp(min=TINY)
        return torch.stack([(key_error / variance).clamp(max=1).mean(1), value_error / energy])
