"""The packed layout of zones A and B, and what it costs. docs/layout.md has the picture.

A *segment* is a set of one head's tokens that share key-channel widths. Every code is cut into 2-bit
*planes*, and a 16-bit *word* holds one plane of one channel for a *group* of 8 tokens. A channel or token
of any width is therefore just more words of the same kind.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rdkv.devices import constant

GROUP = 8  # tokens in a word
ALIGN = 8  # words: every section and every row starts on 16 bytes
VALUE_PLANES = 4  # up to 8 bits; 16-bit values are zone B
KEY_PLANES = 8  # up to 16 bits
TABLE_FIELDS = 8  # int64 entries that describe a segment to the kernel: its address, then its Extent
TAIL_FIELDS = 4  # and a row's zone C: address, capacity, length, and one spare that keeps lines aligned

T = TypeVar("T")
Count = TypeVar("Count", int, Tensor)


def groups(tokens: Count) -> Count:
    return (tokens + (GROUP - 1)) // GROUP


def aligned(words: int) -> int:
    return -(-words // ALIGN) * ALIGN


class Sections(NamedTuple, Generic[T]):
    """A segment's arrays, in storage order. R key rows, each one plane of one channel; D channels."""

    key_offsets: T  # [1, D] half
    key_steps: T  # [1, R] half: the channel's step times the plane's place value
    key_channels: T  # [1, R] int16
    key_words: T  # [groups, R]
    value_scales: T  # [8 * groups of plane 0, 2] half: the step of plane 0, and the offset
    value_plane0: T  # [groups of this plane, D], most significant first; each is worth a quarter of the last
    value_plane1: T
    value_plane2: T
    value_plane3: T
    exact_values: T  # [16-bit tokens, D] half: zone B

    @property
    def value_planes(self) -> tuple[T, ...]:
        return self.value_plane0, self.value_plane1, self.value_plane2, self.value_plane3


class Extent(NamedTuple):
    """A segment's sizes. Tokens run from 8-bit values down to 2-bit ones, then the 16-bit ones."""

    tokens: int
    key_rows: int  # a multiple of ALIGN
    plane0_tokens: int  # each value plane covers this many tokens from the first
    plane1_tokens: int
    plane2_tokens: int
    plane3_tokens: int
    value_exponent: int  # every value step is below 2^this

    @property
    def plane_tokens(self) -> tuple[int, ...]:
        return self.plane0_tokens, self.plane1_tokens, self.plane2_tokens, self.plane3_tokens

    def shapes(self, dim: int) -> Sections[tuple[int, int]]:
        plane0, plane1, plane2, plane3 = ((groups(tokens), dim) for tokens in self.plane_tokens)
        return Sections(
            key_offsets=(1, dim),
            key_steps=(1, self.key_rows),
            key_channels=(1, self.key_rows),
            key_words=(groups(self.tokens), self.key_rows),
            value_scales=(GROUP * groups(self.plane0_tokens), 2),
            value_plane0=plane0,
            value_plane1=plane1,
            value_plane2=plane2,
            value_plane3=plane3,
            exact_values=(self.tokens - self.plane0_tokens, dim),
        )

    def words(self, dim: int) -> int:
        return sum(map(math.prod, self.shapes(dim)))


@dataclass(frozen=True, eq=False)
class Packed:
    """One segment for each head of a layer, back to back in one pool. Never changed, so copies share it."""

    pool: Tensor  # [words] int16
    extents: tuple[Extent, ...]
    dim: int
    half: torch.dtype

    def __deepcopy__(self, memo: dict[int, object]) -> "Packed":
        return self

    @property
    def nbytes(self) -> int:
        """With its lines of the table."""
        return self.pool.nbytes + 8 * TABLE_FIELDS * len(self.extents)

    def table(self) -> list[list[int]]:
        """[H, TABLE_FIELDS]. Addresses, not offsets, so that one captured graph can read any prompt's pools."""
        rows, address = [], self.pool.data_ptr()
        for extent in self.extents:
            rows.append([address, *extent])
            address += 2 * extent.words(self.dim)
        return rows

    @cached_property
    def segments(self) -> list[Sections[Tensor]]:
        """Views of the pool, for each head."""
        segments = []
        pieces = self.pool.split([extent.words(self.dim) for extent in self.extents])
        for extent, piece in zip(self.extents, pieces, strict=True):
            shapes = extent.shapes(self.dim)
            arrays = piece.split([math.prod(shape) for shape in shapes])
            raw = Sections(*(array.view(shape) for array, shape in zip(arrays, shapes, strict=True)))
            halves = ("key_offsets", "key_steps", "value_scales", "exact_values")
            segments.append(raw._replace(**{name: getattr(raw, name).view(self.half) for name in halves}))
        return segments


class Stored:
    """The accounting that counts every bit of the layout: codes, scales, maps, the table and padding."""

    def reserve(self, widths: tuple[int, ...], dim: int) -> int:
        planes = max((width // 2 for width in widths if width < 16), default=0)
        worst_padding = (GROUP - 1) * self.value_rate(2 * planes, dim)
        return self._fixed(dim) + worst_padding

    def value_rate(self, width: int, dim: int) -> int:
        return width * dim + (32 if 0 < width < 16 else 0)

    def key_cost(self, width_sum: int, tokens: int) -> int:
        return aligned(width_sum // 2) * self._key_row(tokens)

    def key_allowance(self, token_widths: Tensor, dim: int, head_bits: int) -> Tensor:
        counts = count_tokens(token_widths)
        # Words for a group of each plane, the first with its scales; zone B is all tokens less those of plane 0.
        prices = constant(((0, dim + 2 * GROUP, dim, dim, dim), (dim, -dim, 0, 0, 0)), counts.device, torch.long)
        tokens, value_words = counts[:, 0], torch.addcmul(groups(counts) * prices[0], counts, prices[1]).sum(-1)
        rows = (head_bits - self._fixed(dim) - 16 * value_words) // self._key_row(tokens)
        return rows // ALIGN * ALIGN * 2

    def _fixed(self, dim: int) -> int:
        return 64 * TABLE_FIELDS + 16 * dim

    def _key_row(self, tokens: Count) -> Count:
        return 16 * (groups(tokens) + 2)  # its words, its step and its channel


def storage_rank(token_widths: Tensor) -> Tensor:
    """Tokens are stored in falling order of this: widest codes first, then zone B; the evicted ones sort last."""
    return constant((*range(16), 1), token_widths.device, torch.uint8)[token_widths]


def count_tokens(token_widths: Tensor) -> Tensor:
    """[H, 1 + VALUE_PLANES]: the tokens kept, and those in each value plane."""
    least = constant(((1,), (2,), (4,), (6,), (8,)), token_widths.device, torch.uint8)
    return (storage_rank(token_widths)[:, None] >= least).sum(-1)
