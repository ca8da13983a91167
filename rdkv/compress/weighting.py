"""Weightings: how much an error in each value token and each key channel costs."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from rdkv.compress.states import LayerStates
from rdkv.devices import constant, triton_runs_on
from rdkv.errors import RdkvError, check_choice, check_count

PROBE_ELEMENTS = 1 << 25  # attention probabilities held at once (128 MiB)


class Weights(NamedTuple):
    tokens: Tensor  # [H, T]
    channels: Tensor  # [H, D]


class Weighting(Protocol):
    def __call__(self, states: LayerStates) -> Weights: ...


def attention_received(probes: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Causal attention that the last W queries [H, G, W, D] pay to each key, summed: [H, T]."""
    if keys.dtype != torch.float32 and triton_runs_on(keys.device):
        from rdkv.compress import probe_kernel

        return probe_kernel.attention_received(probes, keys, scale)
    _, group, window, _ = probes.shape
    length = keys.shape[1]
    future = torch.ones(window, window, dtype=torch.bool, device=keys.device).triu(1).repeat(group, 1)
    heads_at_once = max(1, PROBE_ELEMENTS // (group * window * length))
    scaled = probes.flatten(1, 2).float() * scale
    sums = []
    for some_probes, some_keys in zip(scaled.split(heads_at_once), keys.split(heads_at_once), strict=True):
        logits = some_probes @ some_keys.float().mT  # [h, G * W, T]
        logits[..., -window:].masked_fill_(future, -torch.inf)
        sums.append(logits.softmax(-1).sum(1))
    return torch.cat(sums)


def moving_average(weights: Tensor, width: int) -> Tensor:
    """Centred mean over the last axis, reflected at both ends."""
    reach = min(width // 2, weights.shape[-1] - 1)
    return F.avg_pool1d(F.pad(weights, (reach, reach), mode="reflect"), 2 * reach + 1, stride=1)


def _spread(x: Tensor, dim: int) -> Tensor:
    low, high = x.aminmax(dim=dim)
    return high.float() - low.float()


@dataclass(frozen=True)
class AttentionMass:
    """RDKV's weights, from the attention of the prompt's last `window` queries.

    `form="code"` follows the authors' code, which made their tables: a token's mass is divided by the
    number of probes that can see it, and a channel weighs mean(q^2) mean(k^2). `form="paper"` follows the
    text: plain mass and |Q_c| |K_c| / sqrt(D), each times the unit's range sigma.
    """

    form: str = "code"
    window: int = 32
    pool: int = 5

    def __post_init__(self) -> None:
        check_choice("weighting.form", self.form, ("code", "paper"))
        check_count("weighting.window", self.window)
        check_count("weighting.pool", self.pool)
        if self.pool % 2 == 0:
            raise RdkvError(f"weighting.pool is a centred average and must be odd, not {self.pool}")

    def __call__(self, states: LayerStates) -> Weights:
        heads, length, dim = states.keys.shape
        probes = states.queries[:, -self.window :].unflatten(0, (heads, -1))  # [H, G, W, D]
        _, group, window, _ = probes.shape
        mass = attention_received(probes, states.keys, states.scale)
        query_norm = torch.linalg.vector_norm(probes, dim=(1, 2), dtype=torch.float32)
        norms = query_norm * torch.linalg.vector_norm(states.keys, dim=1, dtype=torch.float32)
        if self.form == "paper":
            return Weights(
                moving_average(mass, self.pool) * _spread(states.values, 2),
                norms * dim**-0.5 * _spread(states.keys, 1),
            )
        mass[:, -window:].mul_(constant(tuple(window / viewers for viewers in range(window, 0, -1)), mass.device))
        return Weights(moving_average(mass / window, self.pool), norms.square() / (group * window * length))
