"""The weighting of `rdkv_stream`: what re-reading would find, predicted from each token's own keys and values.

docs/conversations.md derives it, and runtime/prediction.py fits the predictor.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rdkv.compress.output_error import check_spread, protect_newest, spread_forward
from rdkv.compress.probe import probed_ahead
from rdkv.compress.profile import Profile, Profiled, peers_of
from rdkv.compress.states import LayerStates
from rdkv.compress.weighting import PROTECTED, Weights, among_first, channel_energies
from rdkv.errors import check_count, check_range

FIRST_TOKENS = 4  # attention's sinks, which are not fitted
MOST_LOG_WEIGHT = 5.0  # no measured weight comes near it, so a token unlike any in the fit cannot overflow
LEAST_NORM = 1e-6


def features(states: LayerStates) -> Tensor:
    """Of the fresh tokens: a key before RoPE, the value, and the logarithms of their norms.

    The shape is [rows, sets of peers, peers, fresh, 2 * (D + 1)].
    """
    keys = states.keys_before_rope()
    values = states.values[:, -states.fresh :]
    norms = [torch.linalg.vector_norm(side, dim=2, keepdim=True, dtype=torch.float32) for side in (keys, values)]
    log_norms = torch.cat(norms, 2).clamp_(min=LEAST_NORM).log_()
    peers = peers_of(len(keys) // states.rows, keys.shape[2])
    return torch.cat([keys, values, log_norms], 2).unflatten(0, (states.rows, -1, peers))


@dataclass(frozen=True)
class Predicted(Profiled):
    """sqrt(prediction^2 + `probes` x the squared attention of `OutputError`'s turned probes)."""

    probes: float = 16.0
    window: int = 32
    earlier: int = 96
    reach: float = 16.0
    share: float = 0.02
    recent: int = 8
    turn_probes: float = 256.0  # in place of `probes`, in a later turn or chunk

    def __post_init__(self) -> None:
        check_count("weighting.window", self.window)
        check_count("weighting.earlier", self.earlier)
        check_count("weighting.recent", self.recent, least=0)
        check_spread(self.reach, self.share)
        for name, factor in (("probes", self.probes), ("turn_probes", self.turn_probes)):
            if factor != 0:
                check_range(f"weighting.{name}", factor, 0, 1e6, "what the probes count for beside the prediction")

    def carry(self, states: LayerStates) -> Tensor:
        """A token's prediction is made once, from its exact keys and values, and then stays with it."""
        return states.with_earlier(states.measure(_predicted, self.measured))

    def __call__(self, states: LayerStates) -> Weights:
        squares = states.measure(self.carry).square()
        factor = self.turn_probes if states.is_turn else self.probes
        if factor:
            attention = states.measure(probed_ahead, self.window, self.earlier, 1.0, True)
            squares = squares.add(spread_forward(attention, states, self.reach, self.share), alpha=factor)
        is_sink = among_first(states, FIRST_TOKENS)
        tokens = squares.sqrt().masked_fill(is_sink, PROTECTED)
        return Weights(protect_newest(tokens, self.recent), states.measure(channel_energies))


def _predicted(states: LayerStates, profile: Profile) -> Tensor:
    """[R * H, fresh]."""
    inputs = features(states)
    _, sets, peers, _, _ = inputs.shape
    predictor = profile.predictor_of(states.layer, inputs.device)
    by_set = predictor.unflatten(1, (sets, peers)).transpose(0, 1)  # [sets, features + 1, peers]
    slopes = by_set[:, :-1].unflatten(1, (peers, -1))
    logs = (inputs @ slopes).sum(2) + by_set[:, -1:]  # [R, sets, fresh, peers]
    return logs.mT.flatten(0, 2).clamp(max=MOST_LOG_WEIGHT).exp()
