"""The most that a request can hold, from its lengths alone. So the scheduler need not hear from the workers."""

import math
from dataclasses import dataclass
from functools import cached_property

from rdkv.cache.allowance import Allowance, Room
from rdkv.cache.layers import HeadShape
from rdkv.cache.store import GRAIN
from rdkv.vllm.settings import Settings

PROMPT_RANGES = 512  # of prompt lengths, which are bounded one by one to find the largest request


@dataclass(frozen=True)
class Reservation:
    """Counts in *tokens*: what one token's keys and values take in all layers of vLLM's own cache."""

    settings: Settings
    shape: HeadShape

    @property
    def token_bytes(self) -> int:
        return len(self.settings.layers) * self.shape.heads * self.shape.exact_token_bits // 8

    def tokens(self, prompt_length: int, length: int, in_prompt: bool) -> int:
        """Up to this `length`. While `in_prompt`, a chunk waits to be packed."""
        budgeted_bits = self._prompt_bits(prompt_length, in_prompt) + self._later_bits(length - prompt_length)
        return self._in_all_layers(budgeted_bits, max(length, prompt_length))

    def most_tokens(self, length: int) -> int:
        """Of any request of up to this length. Both parts grow with their own lengths."""
        stride = math.ceil(length / PROMPT_RANGES)
        budgeted_bits = max(
            self._prompt_bits(min(shortest + stride, length), True) + self._later_bits(length - shortest)
            for shortest in range(0, length, stride)
        )
        return self._in_all_layers(budgeted_bits, length)

    def _in_all_layers(self, budgeted_bits: int, length: int) -> int:
        """From the bits of one head of a budgeted layer."""
        layers, token_bits = self.settings.layers, self.shape.exact_token_bits
        bits = 0
        for layer in layers:
            bits += budgeted_bits if layer.budgeted else (min(length, layer.window) + 3 * GRAIN) * token_bits
        return math.ceil(bits / (len(layers) * token_bits))

    def _prompt_bits(self, length: int, in_prompt: bool) -> int:
        policy, shape = self.settings.policy, self.shape
        if policy.method is None or policy.holds(length, length):
            return length * shape.exact_token_bits
        budget_bits = policy.budget.head_bits(length, shape.dim)
        if not in_prompt:
            return budget_bits
        # The first chunks stay exact for as long as the budget covers them, or if they are too short for the method.
        covered = math.ceil(budget_bits / shape.token_bits)
        chunk = min(length, self.settings.chunk_size)
        waiting = chunk if policy.method.merges else min(length, 2 * chunk)
        return (covered + waiting) * shape.exact_token_bits + chunk * shape.query_bits

    def _later_bits(self, later: int) -> int:
        if later <= 0:
            return 0
        shape = self.shape
        capacity = later + max(GRAIN, later // 8)
        if self._allowance is None or capacity <= self._first_room.tokens - self._first_room.queries:
            return capacity * shape.exact_token_bits
        first_bits = self._first_room.tokens * shape.exact_token_bits + self._first_room.queries * shape.query_bits
        return max(first_bits, self._allowance.bits(later))

    @cached_property
    def _allowance(self) -> Allowance | None:
        policy = self.settings.policy
        return None if policy.later_method is None else Allowance(policy, policy.later_method, self.shape)

    @cached_property
    def _first_room(self) -> Room:
        assert self._allowance is not None
        return self._allowance.first_room()
