"""Segments in which a head's keys have one width and so do its values: 2 to 8 bits on any grid, or 16 bits."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rdkv.compress import Allocation, Grid, Grids, Quantized, Quantizer
from rdkv.compress.grid import half_dtype
from rdkv.devices import constant
from rdkv.trizone.layout import GROUP, Packed, exponent_above, from_words, groups, rows_at, slots, to_words

T = TypeVar("T")


class Sections(NamedTuple, Generic[T]):
    """Planes run from the least significant. An odd width's top bit takes half a plane: group 2 i is in the low
    bits of row i's fields, and group 2 i + 1 in the high ones. Arrays that a grid has no use for are empty."""

    key_steps: T  # [token groups, D], or [1, 8 * groups] for a step on each token
    key_offsets: T  # [token groups, D]
    key_words: T  # [rows of all planes, D]
    value_scales: T  # [channel groups, 8 * groups, step and offset]
    value_balance: T  # [1, D]
    value_words: T


class Extent(NamedTuple):
    tokens: int
    key_width: int
    value_width: int
    key_exponent: int  # every key step is below 2^this
    value_exponent: int


def uniform_shapes(grids: Grids, tokens: int, key_width: int, value_width: int, dim: int) -> Sections[tuple[int, ...]]:
    keys, values, height = *grids, groups(tokens)
    token_groups = -(-tokens // (keys.group or tokens or 1))
    key_rows, value_rows = (width // 2 * height + width % 2 * -(-height // 2) for width in (key_width, value_width))
    return Sections(
        key_steps=(token_groups, dim) if keys.axis == "channel" else (1, GROUP * height),
        key_offsets=(token_groups * (keys.levels == "min_max"), dim),
        key_words=(key_rows, dim),
        value_scales=(-(-dim // (values.group or dim)), GROUP * height, 1 + (values.levels == "min_max")),
        value_balance=(int(values.balanced and tokens > 0), dim),
        value_words=(value_rows, dim),
    )


@dataclass(frozen=True, eq=False)
class UniformPack(Packed):
    layout = "uniform"
    extent_type = Extent
    grids: Grids

    @property
    def kind(self) -> Grids:
        return self.grids

    def shapes(self, extent: Extent) -> Sections[tuple[int, ...]]:
        return uniform_shapes(self.grids, *extent[:3], self.dim)

    def keys(self, head: int) -> Tensor:
        segment, (tokens, width, *_), grid = self.segments[head], self.extents[head], self.grids.keys
        steps = segment.key_steps if grid.axis == "channel" else segment.key_steps.T[:tokens]
        return _restore(grid, segment.key_words, width, tokens, steps, segment.key_offsets, None)

    def values(self, head: int) -> Tensor:
        segment, (tokens, _, width, *_), grid = self.segments[head], self.extents[head], self.grids.values
        scales, balance = segment.value_scales[:, :tokens], segment.value_balance if grid.balanced else None
        return _restore(grid, segment.value_words, width, tokens, scales[..., 0].T, scales[..., -1].T, balance)


def _restore(
    grid: Grid, words: Tensor, width: int, tokens: int, step: Tensor, offset: Tensor, balance: Tensor | None
) -> Tensor:
    if not tokens:
        return words.float()
    planes = list(from_words(words).split(GROUP * groups(tokens)))
    codes = planes[0]
    if width % 2:
        pairs = planes[-1].unflatten(0, (-1, 1, GROUP))
        planes[-1] = torch.cat([pairs & 1, pairs >> 1], 1).flatten(0, 2)[: len(codes)]
    for place, plane in enumerate(planes[1:], 1):
        codes.add_(plane, alpha=4**place)
    bits = constant((width,), words.device, torch.long)
    return Quantized(
        grid, bits, codes[:tokens].float(), step, offset if grid.levels == "min_max" else None, balance
    ).dequantize()


def _members_first(allocation: Allocation, multiple: int) -> tuple[Tensor, list[int]]:
    """Each head's tokens in the prompt's order, padded to the most that any has, and their numbers."""
    members = allocation.tokens > 0
    counts, order = members.sum(1), (~members).to(torch.uint8).argsort(dim=1, stable=True)
    tokens = counts.tolist()
    return slots(order, counts, multiple * max(1, -(-max(tokens) // multiple))), tokens


def _planes(codes: Tensor, widths: list[int], tokens: list[int]) -> list[list[Tensor]]:
    """For each head, the words of its planes. `codes` is [H, a multiple of 16, D]."""
    codes = codes.short()
    words = [to_words(codes >> shift) for shift in range(0, max(widths), 2)]
    heads = []
    for head, (width, count) in enumerate(zip(widths, tokens, strict=True)):
        heads.append([plane[head, : groups(count)] for plane in words[: width // 2]])
        if width % 2:
            top = words[width // 2][head, : 2 * -(-count // (2 * GROUP))]
            heads[-1].append(top[::2] | top[1::2] << 1)
    return heads


def pack_uniform(keys: Tensor, values: Tensor, allocation: Allocation, quantizer: Quantizer) -> UniformPack:
    grids, dim = quantizer.grids, keys.shape[-1]
    kept, tokens = _members_first(allocation, 2 * GROUP)
    widths = torch.stack([allocation.channels[:, 0], allocation.tokens.amax(1)]).clamp(min=2)
    k = quantizer.keys(rows_at(keys, kept), widths[0, :, None, None])
    v = quantizer.values(rows_at(values, kept), widths[1, :, None, None])
    key_widths, value_widths = widths.tolist()
    key_peaks, value_peaks = torch.stack([side.step.amax((1, 2)) for side in (k, v)]).tolist()
    key_planes, value_planes = _planes(k.codes, key_widths, tokens), _planes(v.codes, value_widths, tokens)
    key_steps = k.step if grids.keys.axis == "channel" else k.step.mT
    value_scales = torch.stack([x.mT for x in (v.step, v.offset) if x is not None], -1)
    extents, pieces = [], []
    for head, count in enumerate(tokens):
        exponents = exponent_above(key_peaks[head]), exponent_above(value_peaks[head])
        extents.append(Extent(count, key_widths[head], value_widths[head], *exponents))
        shapes = uniform_shapes(grids, *extents[-1][:3], dim)
        padded = Sections(key_steps, k.offset, None, value_scales, v.balance, None)
        cut = Sections(*([] if x is None else [x[head, : s[0], : s[1]]] for x, s in zip(padded, shapes, strict=True)))
        for arrays in cut._replace(key_words=key_planes[head], value_words=value_planes[head]):
            pieces += [array.view(torch.int16).flatten() for array in arrays]
    return UniformPack(torch.cat(pieces), tuple(extents), dim, half_dtype(keys.dtype), grids)


class DenseExtent(NamedTuple):
    tokens: int


class DenseSections(NamedTuple, Generic[T]):
    exact_keys: T  # [tokens, D]
    exact_values: T


@dataclass(frozen=True, eq=False)
class DensePack(Packed):
    layout = "dense"
    extent_type = DenseExtent

    @classmethod
    def of(cls, heads: list[tuple[Tensor, Tensor]], half: torch.dtype) -> "DensePack":
        pool = torch.cat([rows for head in heads for rows in head]).to(half)
        return cls(pool.view(torch.int16).flatten(), tuple(DenseExtent(len(k)) for k, _ in heads), pool.shape[1], half)

    def shapes(self, extent: DenseExtent) -> DenseSections[tuple[int, int]]:
        return DenseSections(*[(extent.tokens, self.dim)] * 2)

    def keys(self, head: int) -> Tensor:
        return self.segments[head].exact_keys.float()

    def values(self, head: int) -> Tensor:
        return self.segments[head].exact_values.float()


def pack_dense(keys: Tensor, values: Tensor, allocation: Allocation, quantizer: Quantizer) -> DensePack:
    kept, tokens = _members_first(allocation, 1)
    heads = zip(rows_at(keys, kept), rows_at(values, kept), tokens, strict=True)
    return DensePack.of([(k[:count], v[:count]) for k, v, count in heads], half_dtype(keys.dtype))


def unpacked(pack: Packed) -> DensePack:
    """The same numbers as 16-bit rows."""
    return DensePack.of([(pack.keys(head), pack.values(head)) for head in range(len(pack.extents))], pack.half)
