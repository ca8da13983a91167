"""Weightings that know only heads, and know them before any prompt. All of a head's tokens get its weight."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from rdkv.compress.profile import Profiled
from rdkv.compress.states import LayerStates
from rdkv.compress.weighting import Weights
from rdkv.errors import check_choice

GRADIENT_NORMS = ("l2", "l1", "max", "spectral")


class HeadWeighting(ABC):
    @abstractmethod
    def heads(self, layers: list[int], heads: int) -> Tensor:
        """[2, layers, heads]: the weights of the keys, then of the values."""

    def __call__(self, states: LayerStates) -> Weights:
        heads, length, dim = states.keys.shape
        keys, values = self.heads([states.layer], heads).to(states.keys.device).mT
        return Weights(values.expand(-1, length), keys.expand(-1, dim))


@dataclass(frozen=True)
class Constant(HeadWeighting):
    """No preference, so ties decide: the first 4 tokens stay, and then the newest."""

    def heads(self, layers: list[int], heads: int) -> Tensor:
        return torch.ones(2, len(layers), heads)


@dataclass(frozen=True)
class Gradient(Profiled, HeadWeighting):
    """RateQuant's sensitivity: the mean squared norm of the loss's gradient at a head's keys or values.

    With `energy`, it is multiplied by the mean square of those keys or values, which turns a relative
    error into an absolute one. The paper's curves carry no such scale.
    """

    norm: str = "l2"
    energy: bool = False

    def __post_init__(self) -> None:
        check_choice("weighting.norm", self.norm, GRADIENT_NORMS)
        check_choice("weighting.energy", self.energy, (False, True))

    def heads(self, layers: list[int], heads: int) -> Tensor:
        statistics = self.measured.statistics
        return (statistics[self.norm] * (statistics["energy"] if self.energy else 1))[:, layers]


@dataclass(frozen=True)
class Activation(Profiled, HeadWeighting):
    """A proxy from the forward pass alone: E[|q|^2 |v|^2] / D for keys, and E[|v|^2] for values."""

    def heads(self, layers: list[int], heads: int) -> Tensor:
        return self.measured.statistics["activation"][:, layers]
