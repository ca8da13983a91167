"""Quantize a layer's kept tokens and write them in the packed layout, all heads at once."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rdkv.compress import Allocation, LayerStates, Quantizer
from rdkv.compress.quantizer import half_dtype
from rdkv.devices import constant
from rdkv.errors import RdkvError
from rdkv.trizone.layout import GROUP, Extent, Packed, Sections, aligned, count_tokens, groups, storage_rank

LEAST_EXPONENT = -40  # keeps the kernel's rescaling inside float32 when all values are nearly 0


def pack(states: LayerStates, allocation: Allocation, quantizer: Quantizer) -> Packed:
    return begin_pack(states, allocation, quantizer)()


def begin_pack(states: LayerStates, allocation: Allocation, quantizer: Quantizer) -> Callable[[], Packed]:
    """Start sending the sizes to the host, and return the function that packs once they are there.

    That is the only wait in a layer's compression. A caller that queues other work first never idles the GPU.
    """
    keys, values, layer = states.keys, states.values, states.layer
    counts = count_tokens(allocation.tokens)
    peaks = torch.stack([torch.linalg.vector_norm(x, torch.inf, dim=(1, 2)) for x in (keys, values)], 1)
    sizes = torch.cat([peaks.double(), allocation.channels.sum(-1, keepdim=True), counts], 1)
    sizes = sizes.to("cpu", non_blocking=keys.is_cuda)
    arrived = torch.cuda.current_stream(keys.device).record_event() if keys.is_cuda else None

    def finish() -> Packed:
        if arrived:
            arrived.synchronize()
        extents = tuple(_extent(layer, *head) for head in sizes.tolist())
        return _write(keys, values, allocation, quantizer, extents, counts[:, 0], counts[:, 1:2])

    return finish


def _extent(layer: int, key_peak: float, value_peak: float, *counts: float) -> Extent:
    if not math.isfinite(key_peak + value_peak):
        raise RdkvError(f"layer {layer} has NaN or infinite keys or values; if the model is in float16, use bfloat16")
    width_sum, tokens, plane0, plane1, plane2, plane3 = map(int, counts)
    exponent = max(math.frexp(value_peak)[1], LEAST_EXPONENT)
    return Extent(tokens, aligned(width_sum // 2), plane0, plane1, plane2, plane3, exponent)


def _write(
    keys: Tensor,
    values: Tensor,
    allocation: Allocation,
    quantizer: Quantizer,
    extents: tuple[Extent, ...],
    tokens: Tensor,
    coded_tokens: Tensor,
) -> Packed:
    dim, half = keys.shape[-1], half_dtype(keys.dtype)
    order = storage_rank(allocation.tokens).argsort(dim=-1, descending=True, stable=True)
    largest = Extent(*map(max, zip(*extents, strict=True)))

    # Heads are padded to the largest while they are worked on, and cut to size as they enter the pool.
    kept = _slots(order, 0, tokens, GROUP * max(1, groups(largest.tokens)))
    coded = kept[:, : GROUP * groups(largest.plane0_tokens)]
    most_exact = max(extent.tokens - extent.plane0_tokens for extent in extents)
    exact = _slots(order, coded_tokens, tokens, most_exact)
    widths = allocation.tokens.gather(1, coded)
    is_coded = torch.arange(coded.shape[1], device=order.device) < coded_tokens
    padded = Sections(
        *_key_sections(_rows(keys, kept), allocation.channels, largest.key_rows, quantizer),
        *_value_sections(_rows(values, coded), widths * is_coded, largest, quantizer),
        _rows(values, exact).to(half),
    )
    shapes = zip(*(extent.shapes(dim) for extent in extents), strict=True)
    cut = [_cut(section.view(torch.int16), by_head) for section, by_head in zip(padded, shapes, strict=True)]
    pieces = [piece for head in zip(*cut, strict=True) for piece in head]
    return Packed(torch.cat(pieces), extents, dim, half)


def _cut(section: Tensor, shapes: Sequence[tuple[int, int]]) -> Sequence[Tensor]:
    """Each head's own corner of a padded section [H, height, width], flat."""
    _, most_height, most_width = section.shape
    if all(width == most_width or height <= 1 for height, width in shapes):  # each corner is a run: one call
        sizes = [n for height, width in shapes for n in (height * width, most_height * most_width - height * width)]
        return section.flatten().split_with_sizes(sizes)[::2]
    return [head[:height, :width].flatten() for head, (height, width) in zip(section, shapes, strict=True)]


def _slots(order: Tensor, start: Tensor | int, tokens: Tensor, count: int) -> Tensor:
    """Positions of `count` tokens in storage order. Spare slots repeat the first, so no range changes."""
    slot = torch.arange(count, device=order.device) + start
    return order.gather(1, slot * (slot < tokens[:, None]))


def _rows(x: Tensor, positions: Tensor) -> Tensor:
    return x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1]))


def _words(fields: Tensor) -> Tensor:
    """The low 2 bits of [H, 8 * groups, C] -> [H, groups, C], with the group's first token lowest."""
    shifts = constant(tuple(range(0, 2 * GROUP, 2)), fields.device, torch.int16)[:, None]
    return ((fields & 3).unflatten(1, (-1, GROUP)) << shifts).sum(2, dtype=torch.int16)


def _key_sections(keys: Tensor, widths: Tensor, rows: int, quantizer: Quantizer) -> tuple[Tensor, ...]:
    codes, step, offset = quantizer.keys(keys, widths[:, None])
    planes = widths // 2
    ends = planes.cumsum(-1)
    row = torch.arange(rows, device=keys.device).repeat(len(keys), 1)
    is_real = row < ends[:, -1:]
    channel = torch.searchsorted(ends, row, right=True) * is_real
    shift = 2 * (row - (ends - planes).gather(1, channel)) * is_real
    steps = (step[:, 0].gather(1, channel).float() * (is_real.long() << shift)).to(step.dtype)
    # 16-bit codes wrap around in int16, which keeps their bits.
    row_codes = codes.int().short().gather(2, channel[:, None].expand(-1, keys.shape[1], -1))
    words = _words(row_codes >> shift[:, None].short())
    return offset * (widths[:, None] > 0), steps[:, None], channel[:, None].short(), words


def _value_sections(values: Tensor, widths: Tensor, largest: Extent, quantizer: Quantizer) -> tuple[Tensor, ...]:
    """Slots of width 0 fill the last group: their step and offset are 0, so they add nothing."""
    is_coded = widths[..., None] > 0
    bits = widths[..., None].clamp(min=2)
    codes, step, offset = quantizer.values(values, bits)
    scales = torch.cat([step * (1 << (bits - 2)), offset], dim=-1) * is_coded
    top_aligned = codes.short() << (8 - bits).short()
    planes = [
        _words(top_aligned[:, : GROUP * groups(tokens)] >> (6 - 2 * plane))
        for plane, tokens in enumerate(largest.plane_tokens)
    ]
    return scales, *planes
