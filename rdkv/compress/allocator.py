"""Allocators: a width for every unit, so that weighted distortion is low and the budget always holds.

A unit climbs the list of widths one *step* at a time. Every allocator ranks all steps by the distortion
that they remove for each bit, in one stable sort: equal steps go to the earlier unit.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from rdkv.errors import RdkvError, check_choice, check_range

WIDTHS = (0, 2, 3, 4, 5, 6, 7, 8, 16)
UNITS = ("token_channel", "token", "head", "layer")
SCOPES = ("head", "layer", "model")
SHORT_ROW = 1024


def step_gains(distortion: Tensor, rates: Tensor) -> Tensor:
    """Distortion removed per bit by each step, on the curve's lower convex hull: [..., W] -> [..., W - 1].

    A poor step that opens the way to a good one shares the gain of the two, so gains never rise along a
    unit's steps and a sort keeps them in order.
    """
    if distortion.shape[-1] == 1:
        return distortion[..., :0]
    # chord[a, b] joins width a to width b + 1; the hull's slope at step i is min over a <= i of max over b >= i.
    chord = (distortion[..., :-1, None] - distortion[..., None, 1:]) / (rates[..., None, 1:] - rates[..., :-1, None])
    spans, otherwise = _spanning_chords(chord.shape[-1], chord.device)
    return torch.where(spans, chord[..., None, :, :], otherwise).amax(-1).amin(-1)


@cache
def _spanning_chords(steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    i, a, b = torch.meshgrid([torch.arange(steps, device=device)] * 3, indexing="ij")
    return (a <= i) & (i <= b), torch.where(a <= i, -torch.inf, torch.inf)


@lru_cache(maxsize=4)
def _steps(distortion: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """Gains and costs. Tensors hash by identity, and several layers in a row share one curve."""
    return step_gains(distortion, rates), rates.diff()


def _rank_steps(weights: Tensor, distortion: Tensor, rates: Tensor, budget: Tensor) -> tuple[Tensor, ...]:
    """The order of the steps [G, N * (W - 1)], their costs [G, N, W - 1] and the bits left for them [G, 1]."""
    gains, costs = _steps(distortion, rates)
    # Units of weight 0 still climb together, rather than one of them taking every step first.
    gains = weights.clamp(min=1e-28)[..., None] * gains
    order = gains.flatten(1).argsort(dim=-1, descending=True, stable=True)
    return order, costs.expand_as(gains), budget[:, None].sub(rates[0], alpha=weights.shape[1])


def _affordable(order: Tensor, costs: Tensor, left: Tensor) -> Tensor:
    """Mark the longest run of steps, in `order`, whose costs fit."""
    ordered = costs.flatten(1).gather(1, order)
    if ordered.shape[1] <= SHORT_ROW:
        fits = ordered.cumsum(1) <= left
    else:  # one scan over all budgets, less each one's start: PyTorch scans a few long rows ten times slower
        spent = ordered.flatten().cumsum(0).view_as(ordered)
        fits = spent <= left + (spent[:, :1] - ordered[:, :1])
    return torch.empty_like(fits).scatter_(1, order, fits).view(costs.shape)


@dataclass(frozen=True)
class Allocator(ABC):
    """docs/configuration.md explains the options. A `unit` or `scope` of None follows the method's other parts."""

    widths: tuple[int, ...] = (0, 2, 4, 8, 16)
    key_share: float = 0.5
    unit: str | None = None
    scope: str | None = None
    safeguard: float = 0.0
    separate: bool = True
    bounded: bool = False

    def __post_init__(self) -> None:
        check_choice("allocator.unit", self.unit, (*UNITS, None))
        check_choice("allocator.scope", self.scope, (*SCOPES, None))
        check_choice("allocator.separate", self.separate, (True, False))
        check_choice("allocator.bounded", self.bounded, (True, False))
        if self.safeguard != 0:
            check_range("allocator.safeguard", self.safeguard, 0, 1, "the part of its even share that a head keeps")
        if not isinstance(self.widths, list | tuple):
            raise RdkvError(f"allocator.widths must be a list such as [0,2,4,8,16], not {self.widths!r}")
        for width in self.widths:
            check_choice("width in allocator.widths", width, WIDTHS)
        object.__setattr__(self, "widths", tuple(sorted({int(width) for width in self.widths})))
        if not any(self.widths):
            raise RdkvError("allocator.widths needs a width above 0, or nothing can be kept")
        check_range("allocator.key_share", self.key_share, 0.01, 0.99, "the keys' share of the budget")

    @abstractmethod
    def __call__(self, weights: Tensor, distortion: Tensor, rates: Tensor, budget: Tensor) -> Tensor:
        """Indices into the widths, [G, N], for G separate budgets [G] over N units with weights [G, N].

        `distortion` broadcasts to [G, N, W], and `rates` [W] are rising whole numbers; neither is ever changed in
        place. The budget covers every unit's first width.
        """


@dataclass(frozen=True)
class WaterFilling(Allocator):
    """Reverse water-filling: take every step above the lowest water level that the budget allows."""

    def __call__(self, weights: Tensor, distortion: Tensor, rates: Tensor, budget: Tensor) -> Tensor:
        return _affordable(*_rank_steps(weights, distortion, rates, budget)).sum(-1)


@dataclass(frozen=True)
class Greedy(Allocator):
    """Take the best step that still fits until none does: water-filling, and then the change is spent too."""

    def __call__(self, weights: Tensor, distortion: Tensor, rates: Tensor, budget: Tensor) -> Tensor:
        order, costs, left = _rank_steps(weights, distortion, rates, budget)
        taken = torch.zeros_like(costs, dtype=torch.bool)
        # A round ends at a step that does not fit, and no step of that size can fit later.
        for _ in range(costs.shape[-1]):
            blocked = (~taken & (costs > left[..., None])).cumsum(-1) > 0
            open_steps = ~taken & ~blocked
            chosen = open_steps & _affordable(order, costs * open_steps, left)
            left = left - (costs * chosen).sum((1, 2))[:, None]
            taken |= chosen
        return taken.sum(-1)


@dataclass(frozen=True)
class Uniform(Greedy):
    """Ignore the weights. Where the budget falls between two widths, the earlier units get the wider one."""

    def __call__(self, weights: Tensor, distortion: Tensor, rates: Tensor, budget: Tensor) -> Tensor:
        return super().__call__(torch.ones_like(weights), distortion, rates, budget)


@dataclass(frozen=True)
class Tiered(Allocator):
    """A fixed rule: the heaviest `top_share` of the kept units get the widest width, and the rest the narrowest.

    As many units are kept as that mix allows, and what is left over raises the next ones by rank.
    """

    top_share: float = 0.6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("allocator.top_share", self.top_share, 0, 1, "the share of the kept units that are widest")

    def __call__(self, weights: Tensor, distortion: Tensor, rates: Tensor, budget: Tensor) -> Tensor:
        units, steps, evicts = weights.shape[1], len(rates) - 1, self.widths[0] == 0
        rank = weights.argsort(dim=-1, descending=True, stable=True).argsort(-1)[..., None]
        kept = torch.full_like(budget, units)[:, None, None]
        if evicts:
            kept = kept.minimum(
                (budget / rates[1].double().lerp(rates[-1].double(), self.top_share)).long()[:, None, None]
            )
        step = torch.arange(steps, device=weights.device)
        turn = torch.where(rank < kept, torch.where(rank < (self.top_share * kept).round(), 1, 2) * (step >= evicts), 3)
        order = ((turn * steps + step) * units + rank).flatten(1).argsort(-1)
        return _affordable(order, rates.diff().expand_as(turn), (budget - units * rates[0])[:, None]).sum(-1)


def continuous_widths(weights: Tensor, beta: float, mean: float, low: float = 0, high: float = 16) -> Tensor:
    """The closed form: real widths log_beta(weight) + level, clipped to the bounds, whose mean is `mean`.

    The mean is piecewise linear in the level, so the level is found exactly between two of its corners.
    """
    logs = (weights.double().clamp(min=1e-300).log() / math.log(beta)).flatten()
    corners, order = torch.cat([low - logs, high - logs]).sort()
    rising = torch.where(order < len(logs), 1, -1).cumsum(0)[:-1]
    totals = torch.cat([logs.new_zeros(1), (rising * corners.diff()).cumsum(0)])
    wanted = (mean - low) * len(logs)
    at = (torch.searchsorted(totals, wanted) - 1).clamp(0, len(rising) - 1)
    return (logs + corners[at] + (wanted - totals[at]) / rising[at].clamp(min=1)).clamp(low, high).view_as(weights)
