"""One prompt under one method: it is shown the layers in turn, and says how each is to be stored.

Where heads or layers have budgets of their own, or all is known beforehand, a layer is answered at once.
Where the whole model shares a budget, the rows that can still survive are held until the last layer.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rdkv.compress.budget import Accounting, Budget, dense_bits
from rdkv.compress.distortion import Curves
from rdkv.compress.head_weighting import HeadWeighting
from rdkv.compress.method import Method
from rdkv.compress.states import LayerStates
from rdkv.compress.units import Allocation, HeadUnits, TokenUnits, ends_first
from rdkv.compress.weighting import Weights
from rdkv.errors import RdkvError

SLACK = 1.2  # held rows are sifted once there are this many for each that can survive


class Planned(NamedTuple):
    layer: int
    keys: Tensor  # [H, T, D]; rows that no segment keeps may be zeros
    values: Tensor
    segments: list[Allocation]


def price_units(
    method: Method, budget: Budget, accounting: Accounting, length: int, dim: int
) -> TokenUnits | HeadUnits:
    """Refuses a budget below the least that the method can store, and names that least."""
    head_bits, whole = budget.head_bits(length, dim), dense_bits(length, dim)
    kind = HeadUnits if method.whole_heads else TokenUnits
    units = kind(method, accounting, head_bits, length, dim)
    if head_bits >= min(units.least, whole):
        return units
    least = units.least
    while least < (needed := kind(method, accounting, least, length, dim).least):  # a tail grows with the budget
        least = needed
    share = math.ceil(min(least / whole, 1) * 1e6) / 1e6
    raise RdkvError(
        f"{budget} is too small for a prompt of {length} tokens with widths {list(method.widths)}; the least is "
        f"budget={share:g} (bits={math.ceil(16e3 * share) / 1e3:g}, budget_tokens={math.ceil(share * length)})"
    )


@dataclass
class _Held:
    layer: int
    present: Tensor  # [H, T]
    rows: Tensor  # [2, present rows, D]
    weights: Weights

    def sift(self, alive: Tensor) -> None:
        alive = alive.to(self.present.device)
        self.rows, self.present = self.rows[:, alive[self.present]], alive

    def planned(self, segments: list[Allocation]) -> Planned:
        dense = self.rows.new_zeros(2, *self.present.shape, self.rows.shape[-1])
        dense[:, self.present] = self.rows
        moved = [Allocation(s.tokens.to(dense.device), s.channels.to(dense.device), s.layout) for s in segments]
        return Planned(self.layer, dense[0], dense[1], moved)


class Plan:
    def __init__(self, method: Method, budget: Budget, accounting: Accounting, layers: Sequence[int]) -> None:
        self.method, self.budget, self.accounting, self.layers = method, budget, accounting, list(layers)
        self.units: TokenUnits | HeadUnits | None = None
        self.held: list[_Held] = []
        self.curves: list[Curves] = []
        self.known_widths: Tensor | None = None

    def add(self, states: LayerStates) -> Iterable[Planned]:
        """The layers that can now be packed. Each must be packed before the next is taken, to keep the peak low."""
        method, (heads, length, dim) = self.method, states.keys.shape
        units = self.units = self.units or price_units(method, self.budget, self.accounting, length, dim)
        curves = states.measure(method.distortion, method.quantizer, method.widths)
        if isinstance(units, HeadUnits):
            return self._add_heads(units, states, curves)
        weights = states.measure(method.weighting)
        if not isinstance(weights, Weights) or [x.shape for x in weights] != [(heads, length), (heads, dim)]:
            raise RdkvError(f"a weighting must return Weights of the shapes [{heads}, {length}] and [{heads}, {dim}]")
        if method.scope == "model":
            return self._add_shared_tokens(units, states, weights, curves)
        pool, priorities = heads if method.scope == "layer" else 1, units.priorities(weights.tokens)
        if pool == 1:
            levels = units.spend(priorities, curves, pool)
        else:  # token by token, so that ties spread over the heads
            levels = units.spend(priorities.T.reshape(1, -1), curves, pool).view(-1, heads).T
        segments = units.segments(levels, weights.channels, curves, units.head_budgets(levels, pool))
        return [Planned(states.layer, states.keys, states.values, segments)]

    def _add_heads(self, units: HeadUnits, states: LayerStates, curves: Curves) -> Iterable[Planned]:
        method, heads = self.method, len(states.keys)
        weighting = method.weighting
        if method.scope != "model":
            widths = units.spend(self._head_weights([states.layer], [states.measure(weighting)]), curves)[:, 0]
        elif method.needs_no_prompt and isinstance(weighting, HeadWeighting):
            if self.known_widths is None:
                self.known_widths = units.spend(weighting.heads(self.layers, heads).to(states.keys.device), curves)
            widths = self.known_widths[:, self.layers.index(states.layer)].to(states.keys.device)
        else:
            curves = self._hold(states, states.measure(weighting), curves)
            if len(self.held) < len(self.layers):
                return []
            widths = units.spend(self._head_weights(self.layers, [held.weights for held in self.held]), curves)
            return self._release(units.segments(layer) for layer in widths.unbind(1))
        return [Planned(states.layer, states.keys, states.values, units.segments(widths))]

    def _head_weights(self, layers: list[int], weights: list[Weights]) -> Tensor:
        """[2, L, H]. Token and channel weights have no common scale, so each side is scaled to a mean of 1."""
        first = weights[0].tokens
        if isinstance(self.method.weighting, HeadWeighting):
            return self.method.weighting.heads(layers, len(first)).to(first.device)
        means = torch.stack([torch.stack([w.channels.mean(1), w.tokens.mean(1)]).to(first.device) for w in weights], 1)
        return means / means.mean((1, 2), keepdim=True).clamp(min=1e-30)

    def _add_shared_tokens(
        self, units: TokenUnits, states: LayerStates, weights: Weights, curves: Curves
    ) -> Iterable[Planned]:
        """Spend the whole model's budget on the tokens seen so far. The water only rises, so no token returns."""
        heads, done, priorities = len(states.keys), len(self.held), units.priorities(weights.tokens).T
        if not done:
            self.priorities = priorities.new_zeros(len(priorities), len(self.layers), heads)  # [T, L, H]
            self.alive = torch.zeros_like(self.priorities, dtype=torch.bool)
        curves = self._hold(states, weights._replace(tokens=weights.tokens[:, :0].clone()), curves)
        self.priorities[:, done], self.alive[:, done] = priorities, True
        pool, places = len(self.layers) * heads, self.alive.flatten().nonzero()[:, 0]
        levels = torch.zeros_like(self.alive, dtype=torch.uint8)
        chosen = units.spend(self.priorities.flatten()[places][None], curves, pool)[0]
        levels.view(-1)[places] = chosen.to(torch.uint8)
        if self.method.widths[0] == 0:
            self.alive = levels > 0
        by_layer = levels.permute(1, 2, 0)
        if len(self.held) < len(self.layers):
            alive = (self.alive.sum((0, 2)) + heads * units.tail).tolist()
            for index, held in enumerate(self.held):
                if held.rows.shape[1] > SLACK * alive[index]:
                    held.sift(F.pad(ends_first(self.alive[:, index].T), (0, units.tail), value=True))
            return []
        budgets = torch.as_tensor(units.head_budgets(by_layer.flatten(0, 1), pool), device=levels.device)
        channels = [held.weights.channels.to(levels.device) for held in self.held]
        layers = zip(by_layer, channels, budgets.expand(pool).split(heads), strict=True)
        return self._release(units.segments(level, weight, curves, bits) for level, weight, bits in layers)

    def _hold(self, states: LayerStates, weights: Weights, curves: Curves) -> Curves:
        """Returns the mean curves of the layers held, on the first one's device."""
        present = states.keys.new_ones(states.keys.shape[:2], dtype=torch.bool)
        self.held.append(_Held(states.layer, present, torch.stack([states.keys, states.values]).flatten(1, 2), weights))
        self.curves.append(Curves(*(curve.to(self.held[0].present.device) for curve in curves)))
        return Curves(*(torch.stack(side).mean(0) for side in zip(*self.curves, strict=True)))

    def _release(self, layers: Iterable[list[Allocation]]) -> Iterator[Planned]:
        for segments in layers:
            yield self.held.pop(0).planned(segments)


def allocate(method: Method, states: LayerStates, budget: Budget, accounting: Accounting) -> list[Allocation]:
    """The segments of one layer, as if it were the whole model."""
    (planned,) = Plan(method, budget, accounting, [states.layer]).add(states)
    return planned.segments
