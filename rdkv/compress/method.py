"""A method is four parts; a preset is a named choice of them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rdkv.compress.allocator import Allocator, WaterFilling
from rdkv.compress.budget import Accounting, Budget, dense_bits
from rdkv.compress.distortion import Calibrated, Distortion
from rdkv.compress.quantizer import MinMax, Quantizer
from rdkv.compress.states import LayerStates
from rdkv.compress.weighting import AttentionMass, Weighting
from rdkv.devices import constant
from rdkv.errors import RdkvError, check_choice

SINK_TOKENS = 4


class Allocation(NamedTuple):
    tokens: Tensor  # [H, T] value widths; 0 evicts the token's key too
    channels: Tensor  # [H, D] key widths; 0 drops the channel


def _ends_first(x: Tensor) -> Tensor:
    """The first tokens, then the rest from newest to oldest, which is how ties fall. Its own inverse."""
    return torch.cat([x[:, :SINK_TOKENS], x[:, SINK_TOKENS:].flip(1)], dim=1)


@dataclass(frozen=True)
class Method:
    """The defaults are RDKV as published."""

    weighting: Weighting = AttentionMass()
    distortion: Distortion = Calibrated()
    allocator: Allocator = WaterFilling()
    quantizer: Quantizer = MinMax()

    def check_budget(self, budget: Budget, accounting: Accounting, length: int, dim: int) -> None:
        """Refuse a budget below the least that this method can store, and name that least."""
        widths, key_share = self.allocator.widths, self.allocator.key_share
        narrowest = min(width for width in widths if width)
        tokens, channels = (1, 1) if widths[0] == 0 else (length, dim)
        values = tokens * accounting.value_rate(narrowest, dim)
        keys = accounting.key_cost(channels * narrowest, tokens)
        least = accounting.reserve(widths, dim) + math.ceil(max(values / (1 - key_share), keys / key_share))
        least = min(least, dense_bits(length, dim))
        if budget.head_bits(length, dim) < least:
            share = math.ceil(least / dense_bits(length, dim) * 1e6) / 1e6
            raise RdkvError(
                f"{budget} is too small for a prompt of {length} tokens with widths {list(widths)}; the least is "
                f"budget={share:g} (budget_tokens={math.ceil(least / dense_bits(1, dim))})"
            )

    def allocate(self, states: LayerStates, budget: Budget, accounting: Accounting) -> Allocation:
        """Value tokens first, on their share of each head's budget; then key channels, on all that is left."""
        heads, length, dim = states.keys.shape
        self.check_budget(budget, accounting, length, dim)
        device, widths = states.keys.device, self.allocator.widths
        weights = states.measure(self.weighting)
        curves = states.measure(self.distortion, self.quantizer, widths)
        bits = constant(widths, device, torch.long)
        head_bits = budget.head_bits(length, dim)

        value_bits = int((head_bits - accounting.reserve(widths, dim)) * (1 - self.allocator.key_share) + 1e-6)
        value_rates = constant(tuple(accounting.value_rate(width, dim) for width in widths), device, torch.long)
        value_budget = torch.full((heads,), value_bits, device=device)
        levels = self.allocator(_ends_first(weights.tokens), curves.values, value_rates, value_budget)
        tokens = bits[_ends_first(levels)]

        allowance = accounting.key_allowance(tokens, dim, head_bits)
        return Allocation(tokens, bits[self.allocator(weights.channels, curves.keys, bits, allowance)])


PRESETS: dict[str, Method | None] = {
    "rdkv": Method(),
    "full": None,  # no compression
}


def preset(name: str) -> Method | None:
    check_choice("method", name, PRESETS)
    return PRESETS[name]
