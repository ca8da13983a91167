"""One batch row of one layer: the packed prompt, the packed blocks of later tokens, and the exact newest ones."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rdkv.trizone.layout import Packed
from rdkv.trizone.rolling import RECENT, Rolling

TAIL_GRAIN = 64  # a tail grows by an eighth, and by at least this many tokens


@dataclass
class Row:
    packs: tuple[Packed, ...]
    tail: Tensor  # zone C: keys and values [2, H, capacity, D] in the model's dtype
    length: int = 0  # tokens in the tail
    whole_prompt: int = 0  # of those, the leading ones that are a prompt kept uncompressed
    window: int = 0  # a sliding window, for a row without packs; 0 is none
    slid: bool = False  # whether tokens that left the window were let go
    widths: Any = None  # for inspection, if asked for
    rolling: Rolling | None = None  # a bound on the tokens after the prompt; None keeps them all, exact
    blocks: tuple[Packed, ...] = ()  # of those tokens, the ones that it has packed, oldest first

    @classmethod
    def packed(cls, packs: Sequence[Packed], dtype: torch.dtype) -> "Row":
        first = packs[0]
        return cls(tuple(packs), first.pool.new_empty(2, len(first.extents), 0, first.dim, dtype=dtype))

    @classmethod
    def whole(cls, keys: Tensor, values: Tensor, window: int = 0) -> "Row":
        tail = torch.stack([keys[:, -window:], values[:, -window:]])
        return cls((), tail, tail.shape[2], tail.shape[2], window, tail.shape[2] < keys.shape[1])

    @property
    def whole_prompt_bytes(self) -> int:
        return self.tail[:, :, : self.whole_prompt].nbytes

    @property
    def droppable(self) -> int:
        """How many of the newest tokens can be forgotten while the window before them is still held."""
        return self.length - (self.window - 1) * self.slid - self.whole_prompt * bool(self.blocks)

    @property
    def most_blocks(self) -> int:
        return self.rolling.most_blocks(self.tail.shape[3], self.tail.itemsize) if self.rolling else 0

    @property
    def kinds(self) -> list[Hashable]:
        """Of each segment that this row may come to hold, so that its table never changes shape."""
        later = [self.rolling.layout] * self.most_blocks if self.rolling else []
        return [*(pack.kind for pack in self.packs), *later]

    @property
    def until_roll(self) -> int:
        """The tokens after which a block is due."""
        return self.whole_prompt + self.rolling.exact_tokens - self.length if self.rolling else sys.maxsize

    def _due(self) -> slice:
        """The tail's whole blocks after the prompt and before the RECENT tokens."""
        assert self.rolling is not None
        start, block = self.whole_prompt, self.rolling.block
        return slice(start, start + (self.length - start - RECENT) // block * block)

    def _without_due(self, blocks: Sequence[Packed]) -> "Row":
        assert self.rolling is not None
        due, (_, heads, _, dim) = self._due(), self.tail.shape
        tail = self.tail.new_empty(2, heads, due.start + self.rolling.exact_tokens, dim)
        length = self.length - (due.stop - due.start)
        tail[:, :, :length] = torch.cat([self.tail[:, :, : due.start], self.tail[:, :, due.stop : self.length]], 2)
        return replace(self, tail=tail, length=length, blocks=(*self.blocks, *blocks)[-self.most_blocks :])

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens."""
        if self.length + count <= self.tail.shape[2]:
            return
        old = max(0, self.length - self.window - TAIL_GRAIN) if self.window else 0
        self.length, self.whole_prompt, self.slid = (
            self.length - old,
            max(0, self.whole_prompt - old),
            self.slid or old > 0,
        )
        (_, heads, _, dim), needed = self.tail.shape, self.length + count
        spare = min(max(TAIL_GRAIN, (needed - self.whole_prompt) // 8), max(0, self.until_roll - count))
        grown = self.tail.new_empty(2, heads, needed + spare, dim)
        grown[:, :, : self.length] = self.tail[:, :, old : old + self.length]
        self.tail = grown

    def to(self, device: torch.device, copy: bool = False) -> "Row":
        packs, blocks = (
            tuple(replace(pack, pool=pack.pool.to(device, copy=copy)) for pack in some)
            for some in (self.packs, self.blocks)
        )
        return replace(self, packs=packs, blocks=blocks, tail=self.tail.to(device, copy=copy))


def rolled(rows: Sequence[Row]) -> list[Row]:
    """These rows with the blocks that are due packed, all that are alike at once, and the oldest let go."""
    alike: dict[tuple[Rolling, torch.device], list[tuple[int, Tensor]]] = defaultdict(list)
    for place, row in enumerate(rows):
        if row.rolling and row.until_roll <= 0:
            blocks = row.tail[:, :, row._due()].split(row.rolling.block, 2)[-row.most_blocks :]
            alike[row.rolling, row.tail.device] += [(place, block) for block in blocks]
    packed: dict[int, list[Packed]] = defaultdict(list)
    for (rolling, _), due in alike.items():
        for (place, _), pack in zip(due, rolling.pack([block for _, block in due]), strict=True):
            packed[place].append(pack)
    return [row._without_due(packed[place]) if place in packed else row for place, row in enumerate(rows)]
