"""The weighting of `rdkv_plus`: the error that losing a token would cause in the attention output."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rdkv.compress.probe import probed, probed_ahead
from rdkv.compress.states import LayerStates
from rdkv.compress.weighting import PROTECTED, Weights, channel_energies
from rdkv.errors import check_choice, check_count, check_range


def value_distances(states: LayerStates) -> Tensor:
    """Squared, of each value from its head's mean: [H, T]."""
    values = states.values
    return torch.linalg.vector_norm(values - states.mean(values), dim=2, dtype=torch.float32).square()


def check_spread(reach: float, share: float) -> None:
    check_range("weighting.share", share, 0, 1, "the part of a token's weight that the next one gets")
    if reach != 0:
        check_range("weighting.reach", reach, 0, 64, "the tokens over which a weight fades")


def spread_forward(weights: Tensor, states: LayerStates, reach: float, share: float) -> Tensor:
    """Each token but the sequence's first also gives share * exp(-k / reach) of its weight to the k-th after it."""
    span = min(int(4 * reach), weights.shape[1] - 1)
    if not span:
        return weights
    given = weights * (states.positions > 0)
    # As one product of blocks of `span` tokens with a banded matrix. A convolution would be planned for each length.
    length = weights.shape[1]
    blocks = F.pad(given, (span, -length % span)).unfold(1, 2 * span, span)
    received = blocks @ _band(span, reach, share, weights.device)
    return weights + received.flatten(1)[:, :length]


@lru_cache(maxsize=128)
@torch.inference_mode(False)
def _band(span: int, reach: float, share: float, device: torch.device) -> Tensor:
    """[2 * span, span]: what each token of two blocks gives to each token of the second."""
    givers = torch.arange(-span, span, device=device)
    distances = torch.arange(span, device=device) - givers[:, None]
    shares = share * (-distances.float() / reach).exp()
    return shares.where((distances > 0) & (distances <= span), 0)


def protect_newest(weights: Tensor, count: int) -> Tensor:
    protected = weights.clone()
    protected[:, max(0, weights.shape[1] - count) :] = PROTECTED
    return protected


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
    turn_power: float = 0.5  # of the weights, in a later turn or chunk

    def __post_init__(self) -> None:
        check_count("weighting.window", self.window)
        check_count("weighting.earlier", self.earlier, least=0)
        check_count("weighting.recent", self.recent, least=0)
        check_range("weighting.decay", self.decay, 0, 1, "what a query counts for beside the next one")
        check_range("weighting.turn_power", self.turn_power, 0, 1, "the exponent of a later turn's weights")
        check_spread(self.reach, self.share)
        for name in ("squared", "by_value"):
            check_choice(f"weighting.{name}", getattr(self, name), (True, False))

    def attention(self, states: LayerStates) -> Tensor:
        """What each token can expect from the queries to come, [H, T]."""
        if self.earlier:
            return states.measure(probed_ahead, self.window, self.earlier, self.decay, self.squared)
        return states.measure(probed, self.window + self.earlier, self.decay, self.squared)

    def __call__(self, states: LayerStates) -> Weights:
        tokens = spread_forward(self.attention(states), states, self.reach, self.share)
        if self.by_value:
            tokens = tokens * states.measure(value_distances)
        if states.is_turn:  # one turn's probes say little of the next, and what they evict is gone
            tokens = tokens**self.turn_power
        return Weights(protect_newest(tokens, self.recent), states.measure(channel_energies))
