"""Quantize a layer's kept tokens and write them as mixed segments, all heads at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rdkv.compress import Allocation, Quantizer
from rdkv.compress.grid import half_dtype
from rdkv.devices import constant, fetch
from rdkv.trizone.layout import GROUP, aligned, exponent_above, groups, rows_at, slots, to_words
from rdkv.trizone.mixed import Extent, MixedPack, Sections, count_tokens, storage_rank


def begin_mixed(
    keys: Tensor, values: Tensor, allocation: Allocation, quantizer: Quantizer
) -> Callable[[float], MixedPack]:
    """Start sending the sizes to the host. The returned function packs, given a bound on |value|.

    That is the only wait in a layer's compression. A caller that queues other work first never idles the GPU.
    """
    counts = count_tokens(allocation.tokens)
    sizes = fetch(lambda: torch.cat([counts, allocation.channels], 1), keys.device)

    def finish(value_peak: float) -> MixedPack:
        token_counts, channels = sizes().tensor_split([counts.shape[1]], 1)
        extents = tuple(
            Extent._make((tokens, aligned(width_sum // 2) if tokens else 0, *planes, exponent_above(value_peak)))
            for (tokens, *planes), width_sum in zip(token_counts.tolist(), channels.sum(1).tolist(), strict=True)
        )
        key_rows = _key_rows(channels, max(extent.key_rows for extent in extents)).to(keys.device, non_blocking=True)
        return _write(keys, values, allocation, quantizer, extents, key_rows, counts)

    return finish


def _write(
    keys: Tensor,
    values: Tensor,
    allocation: Allocation,
    quantizer: Quantizer,
    extents: tuple[Extent, ...],
    key_rows: Tensor,
    counts: Tensor,
) -> MixedPack:
    tokens, coded_tokens = counts[:, 0], counts[:, 1:2]
    dim, half = keys.shape[-1], half_dtype(keys.dtype)
    order = storage_rank(allocation.tokens).argsort(dim=-1, descending=True, stable=True)
    largest = Extent(*map(max, zip(*extents, strict=True)))

    # Heads are padded to the largest while they are worked on, and cut to size as they enter the pool.
    kept = slots(order, tokens, GROUP * max(1, groups(largest.tokens)))
    coded = kept[:, : GROUP * max(1, groups(largest.plane0_tokens))]
    most_exact = max(extent.tokens - extent.plane0_tokens for extent in extents)
    exact = slots(order, tokens, most_exact, coded_tokens)
    widths = allocation.tokens.gather(1, coded)
    is_coded = torch.arange(coded.shape[1], device=order.device) < coded_tokens
    padded: Sections[Tensor] = Sections._make(
        [
            *_key_sections(rows_at(keys, kept), allocation.channels, key_rows, quantizer),
            *_value_sections(rows_at(values, coded), widths * is_coded, largest, quantizer),
            rows_at(values, exact).to(half),
        ]
    )
    shapes = zip(*(extent.shapes(dim) for extent in extents), strict=True)
    cut = [_cut(section.view(torch.int16), by_head) for section, by_head in zip(padded, shapes, strict=True)]
    pieces = [piece for head in zip(*cut, strict=True) for piece in head]
    return MixedPack(torch.cat(pieces), extents, dim, half)


def _cut(section: Tensor, shapes: Sequence[tuple[int, int]]) -> Sequence[Tensor]:
    """Each head's own corner of a padded section [H, height, width], flat."""
    _, most_height, most_width = section.shape
    if all(width == most_width or height <= 1 for height, width in shapes):  # each corner is a run: one call
        sizes = [n for height, width in shapes for n in (height * width, most_height * most_width - height * width)]
        return section.flatten().split_with_sizes(sizes)[::2]
    return [head[:height, :width].flatten() for head, (height, width) in zip(section, shapes, strict=True)]


def _key_rows(widths: Tensor, rows: int) -> Tensor:
    """For each key row, [3, H, 1, rows]: its channel, its plane's shift, and its place value, or 0 for padding."""
    planes = widths // 2
    ends, row = planes.cumsum(-1), torch.arange(rows).repeat(len(widths), 1)
    is_real = row < ends[:, -1:]
    channel = torch.searchsorted(ends, row, right=True) * is_real
    shift = 2 * (row - (ends - planes).gather(1, channel)) * is_real
    return torch.stack([channel, shift, is_real.long() << shift])[:, :, None].short()


def _key_sections(keys: Tensor, widths: Tensor, rows: Tensor, quantizer: Quantizer) -> tuple[Tensor, ...]:
    _, _, codes, step, offset, _ = quantizer.keys(keys, widths[:, None])
    assert offset is not None
    channel, shift, place = rows
    index = channel.long()
    # 16-bit codes wrap around in int16, which keeps their bits.
    row_codes = codes.int().short().gather(2, index.expand(-1, keys.shape[1], -1))
    return offset * (widths[:, None] > 0), step.gather(2, index) * place, channel, to_words(row_codes >> shift)


def _value_sections(values: Tensor, widths: Tensor, largest: Extent, quantizer: Quantizer) -> tuple[Tensor, ...]:
    """Slots of width 0 fill the last group: their step and offset are 0, so they add nothing."""
    is_coded = widths[..., None] > 0
    bits = widths[..., None].clamp(min=2)
    _, _, codes, step, offset, _ = quantizer.values(values, bits)
    assert offset is not None
    scales = torch.cat([step * (1 << (bits - 2)), offset], dim=-1) * is_coded
    top_aligned = codes.short() << (8 - bits.short())
    planes: list[Tensor] = []
    for tokens, shifts in zip(largest.plane_tokens[::2], ((6, 4), (2, 0)), strict=True):  # two planes at once
        fields = top_aligned[:, : GROUP * groups(tokens)] >> constant(shifts, values.device, torch.int16).view(
            2, 1, 1, 1
        )
        planes += to_words(fields).unbind()
    return scales, *planes
