"""The weighting of `rdkv_plus`: the error that losing a token would cause in the attention output."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rdkv.compress.probe import probed, probed_ahead
from rdkv.compress.states import LayerStates
from rdkv.compress.weighting import PROTECTED, Weights, channel_energies
from rdkv.errors import check_choice, check_count, check_range


def _distances(states: LayerStates) -> Tensor:
    """Squared, of each value from its head's mean: [H, T]."""
    values = states.values
    return torch.linalg.vector_norm(values - values.mean(1, keepdim=True), dim=2, dtype=torch.float32).square()


def spread_forward(weights: Tensor, reach: float, share: float) -> Tensor:
    """Each token but the first also gives share * exp(-k / reach) of its weight to the k-th token after it."""
    span = min(int(4 * reach), weights.shape[1] - 1)
    if not span:
        return weights
    kernel = share * (torch.arange(-span, 0, device=weights.device) / reach).exp()
    earlier = F.pad(weights[:, 1:-1], (span + 1, 0)).unfold(1, span, 1)  # [H, T, span], as a view
    return weights + torch.stack([head @ kernel for head in earlier])


@dataclass(frozen=True)
class OutputError:
    """docs/rdkv_plus.md derives it. With `reach=0`, `squared=false`, `by_value=false` and so on, each step is off."""

    window: int = 32
    earlier: int = 96
    decay: float = 1.0
    reach: float = 16.0
    share: float = 0.02
    squared: bool = True
    by_value: bool = True
    recent: int = 8

    def __post_init__(self) -> None:
        check_count("weighting.window", self.window)
        check_count("weighting.earlier", self.earlier, least=0)
        check_count("weighting.recent", self.recent, least=0)
        check_range("weighting.decay", self.decay, 0, 1, "what a query counts for beside the next one")
        check_range("weighting.share", self.share, 0, 1, "the part of a token's weight that the next one gets")
        if self.reach != 0:
            check_range("weighting.reach", self.reach, 0, 64, "the tokens over which a weight fades")
        for name in ("squared", "by_value"):
            check_choice(f"weighting.{name}", getattr(self, name), (True, False))

    def attention(self, states: LayerStates) -> Tensor:
        """What each token can expect from the queries to come, [H, T]."""
        if self.earlier and states.frequencies is not None:
            return states.measure(probed_ahead, self.window, self.earlier, self.decay, self.squared)
        return states.measure(probed, self.window + self.earlier, self.decay, self.squared)

    def __call__(self, states: LayerStates) -> Weights:
        tokens = spread_forward(self.attention(states), self.reach, self.share)
        if self.by_value:
            tokens = tokens * states.measure(_distances)
        is_recent = torch.arange(tokens.shape[1], 0, -1, device=tokens.device) <= self.recent
        return Weights(tokens.masked_fill(is_recent, PROTECTED), states.measure(channel_energies))
