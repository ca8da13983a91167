"""Decode attention over all three zones: fold the queries, attend in splits, merge the splits.

Sizes and addresses are read from tables on the device, so no launch depends on the prompt.
B rows, Q new tokens, H key-value heads, G queries a head, D channels, S segments a head.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdkv.trizone import layout
from rdkv.kernel_tools import (
    LOG2_E,
    Launch,
    dot,
    is_hopper,
    multiprocessors,
    next_power_of_2,
    start_next_kernel,
    wait_for_inputs,
)
from rdkv.trizone.kernels.packed import (
    CODE_UNIT,
    FOLDED_PEAK,
    as_words,
    attend_segment,
    prefetch_tile,
    read_entry,
)

TABLE_FIELDS = tl.constexpr(layout.TABLE_FIELDS)
TAIL_FIELDS = tl.constexpr(layout.TAIL_FIELDS)
KEY_PLANES = tl.constexpr(layout.KEY_PLANES)
FOLDED_EXTRA = tl.constexpr(16)  # floats; keeps the next query aligned
EMPTY = tl.constexpr(float("-inf"))

TILE_GROUPS = 16
TILE_ROWS = 32
TAIL_TOKENS = 16
STAGES = 2
AHEAD = 0
KS = 2
VS = 3
EARLY = True
MAX_REGISTERS = None
PROGRAMS_PER_SM = 8
MOST_SPLITS = 256
MERGE_ELEMENTS = 8192


@triton.jit
def _read_tail(tails, row, head, H: tl.constexpr, D: tl.constexpr, DTYPE: tl.constexpr):
    """A head's keys and values in zone C, and the tokens that it held before this step."""
    start = tl.load(tails + TAIL_FIELDS * row).to(tl.pointer_type(DTYPE))
    head_size = tl.load(tails + TAIL_FIELDS * row + 1) * D
    keys = tl.multiple_of(start + head * head_size, 16)
    values = tl.multiple_of(start + (H + head) * head_size, 16)
    return keys, values, tl.load(tails + TAIL_FIELDS * row + 2).to(tl.int32)


@triton.jit
def _folded_query(folded, slot, BD: tl.constexpr):
    """A query folded for one segment: a float16 coefficient for each key row, then its unit and its bias."""
    start = slot.to(tl.int64) * (KEY_PLANES * BD // 2 + FOLDED_EXTRA)
    return folded.to(tl.pointer_type(tl.float16)) + 2 * start, folded + start + KEY_PLANES * BD // 2


@triton.jit(do_not_specialize=["Q"])
def fold_kernel(
    queries, keys, values, segments, tails, folded, scale, Q,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Fold each segment's key steps and offsets into one query. One more program appends the token to zone C."""
    start_next_kernel(HOPPER)
    g, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, d, r = token // Q, tl.arange(0, BD), tl.arange(0, KEY_PLANES * BD)
    if g < tl.num_programs(0) - 1:
        query = queries + ((token * H + head) * G + g) * D
        for s in range(S):
            start, _, rows = read_entry(segments + ((row * S + s) * H + head) * TABLE_FIELDS, HALF)
            offsets = tl.load(start + d, (d < D) & (rows > 0), other=0.0).to(tl.float32)
            steps = tl.load(start + D + r, r < rows, other=0.0).to(tl.float32)
            channels = tl.load(as_words(start + D + rows) + r, r < rows, other=0).to(tl.int32)
            wait_for_inputs(HOPPER)
            products = tl.load(query + channels, r < rows, other=0.0).to(tl.float32) * steps
            bias = tl.sum(tl.load(query + d, d < D, other=0.0).to(tl.float32) * offsets)
            unit = tl.maximum(tl.max(tl.abs(products)), 1e-30) / FOLDED_PEAK
            coefficients, affine = _folded_query(folded, ((token * S + s) * H + head) * G + g, BD)
            tl.store(coefficients + r, products * (1 / unit), r < tl.cdiv(rows, 128) * 128)
            tl.store(affine, unit * CODE_UNIT * scale * LOG2_E)
            tl.store(affine + 1, bias * scale * LOG2_E)
    else:
        wait_for_inputs(HOPPER)
        tail_keys, tail_values, held = _read_tail(tails, row, head, H, D, keys.dtype.element_ty)
        source, target = (token * H + head) * D + d, (held + token % Q).to(tl.int64) * D + d
        tl.store(tail_keys + target, tl.load(keys + source, d < D), d < D)
        tl.store(tail_values + target, tl.load(values + source, d < D), d < D)


@triton.jit
def _attend_tail(
    peak, total, acc, group, keys, values, length, scale, first_tile, tile_stride,
    D: tl.constexpr, BD: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    d = tl.arange(0, BD)
    queries = tl.load(group[None, :] + d[:, None], (d < D)[:, None], other=0.0)
    for first in range(first_tile * TOKENS, length, tile_stride * TOKENS):
        t = first + tl.arange(0, TOKENS)
        tile = tl.load(keys + t[:, None] * D + d[None, :], (t < length)[:, None] & (d < D)[None, :], other=0.0)
        logits = dot(tile, queries, None)
        logits = tl.where((t < length)[:, None], logits * (scale * LOG2_E), EMPTY)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        decay = tl.exp2(peak - new_peak)
        p = tl.exp2(logits - new_peak[None, :])
        tile = tl.load(values + t[None, :] * D + d[:, None], (t < length)[None, :] & (d < D)[:, None], other=0.0)
        acc = dot(tile, p.to(tile.dtype), acc * decay[None, :])
        total = total * decay + tl.sum(p, 0)
        peak = new_peak
    return peak, total, acc


@triton.jit(do_not_specialize=["Q"])
def attend_kernel(
    queries, segments, tails, folded, partial, log_totals, scale, Q,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, BG: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, AHEAD: tl.constexpr, KS: tl.constexpr, VS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One split of one head for one token. Splits take tiles in turn, so each gets its share of the wide ones."""
    split, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits, row = tl.num_programs(0), token // Q
    entries = segments + (row * S * H + head) * TABLE_FIELDS
    for s in range(S):
        prefetch_tile(entries + s * H * TABLE_FIELDS, split * GROUPS, D, GROUPS, HALF, HOPPER)
    wait_for_inputs(HOPPER)
    start_next_kernel(HOPPER)

    g, d = tl.arange(0, BG), tl.arange(0, BD)
    peak, total = tl.full([BG], EMPTY, tl.float32), tl.zeros([BG], tl.float32)
    acc = tl.zeros([BD, BG], tl.float32)
    keys, values, held = _read_tail(tails, row, head, H, D, queries.dtype.element_ty)
    for s in range(S):
        entry = entries + s * H * TABLE_FIELDS
        if split * GROUPS * 8 < tl.load(entry + 1):
            coefficients, affine = _folded_query(folded, ((token * S + s) * H + head) * G + tl.minimum(g, G - 1), BD)
            unit, bias = tl.load(affine), tl.load(affine + 1)
            peak, total, acc = attend_segment(
                peak, total, acc, entry, coefficients, unit, bias, split, splits,
                D, BD, BG, GROUPS, ROWS, HALF, HOPPER, AHEAD, KS, VS, EARLY,
            )  # fmt: skip

    # Zone C is dealt out from the last split down: those have the fewest packed tiles.
    first_tile, length = splits - 1 - split, held + token % Q + 1
    if first_tile * TOKENS < length:
        group = queries + ((token * H + head) * G + tl.minimum(g, G - 1)) * D
        peak, total, acc = _attend_tail(
            peak, total, acc, group, keys, values, length, scale, first_tile, splits, D, BD, TOKENS
        )

    slot = (((token * H + head) * G + g) * splits + split).to(tl.int64)
    total = tl.maximum(total, 1e-30)  # a split with no tile keeps a peak of -inf
    tl.store(log_totals + slot, peak + tl.log2(total), g < G)
    tl.store(partial + slot[None, :] * BD + d[:, None], acc * (1 / total)[None, :], (g < G)[None, :])


@triton.jit(do_not_specialize=["Q", "splits"])
def merge_kernel(
    partial, log_totals, tails, output, splits, Q,
    HEADS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """Weigh the splits by their softmax totals, and count the new tokens into zone C."""
    start_next_kernel(HOPPER)
    query, part = tl.program_id(0), tl.program_id(1)
    s, d = tl.arange(0, SPLITS), part * WIDTH + tl.arange(0, WIDTH)
    slot = query.to(tl.int64) * splits + s
    wait_for_inputs(HOPPER)
    logs = tl.load(log_totals + slot, s < splits, other=EMPTY)
    parts = tl.load(partial + slot[:, None] * BD + d[None, :], (s < splits)[:, None], other=0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(output + query * D + d, tl.sum(parts * shares[:, None], 0) / tl.sum(shares), d < D)
    if query % (Q * HEADS) == 0 and part == 0:
        tl.atomic_add(tails + TAIL_FIELDS * (query // (Q * HEADS)) + 2, Q.to(tl.int64), sem="relaxed")


class Plan(NamedTuple):
    scratch: list[int]  # floats for the folded queries, the splits' outputs and their totals
    fold: Launch
    attend: Launch
    merge: Launch


@lru_cache(maxsize=256)
def _plan(queries: torch.Size, segments: torch.Size, dtype: torch.dtype, device: torch.device) -> Plan:
    (rows, count, query_heads, dim), (_, packs, heads, _) = queries, segments
    tokens, group, hopper = rows * count, query_heads // heads, is_hopper(device)
    columns, width = max(8, next_power_of_2(group)), max(16, next_power_of_2(dim))
    splits = min(MOST_SPLITS, max(1, PROGRAMS_PER_SM * multiprocessors(device) // (tokens * heads)))
    padded_splits = next_power_of_2(splits)
    merge_width = min(width, MERGE_ELEMENTS // padded_splits)
    shape = (count, packs, heads, group, dim, width, tl.float16 if dtype == torch.float16 else tl.bfloat16, hopper)
    folded = max(1, packs) * (layout.KEY_PLANES * width // 2 + FOLDED_EXTRA.value)
    return Plan(
        [tokens * query_heads * floats for floats in (folded, splits * width, splits)],
        Launch(fold_kernel, (group * bool(packs) + 1, heads, tokens), *shape, launch_pdl=hopper),
        Launch(
            attend_kernel, (splits, heads, tokens), *shape, columns, TILE_GROUPS, TILE_ROWS, TAIL_TOKENS, AHEAD, KS, VS, EARLY,
            num_warps=1, num_stages=STAGES, maxnreg=MAX_REGISTERS, launch_pdl=hopper,
        ),
        Launch(
            merge_kernel, (tokens * query_heads, width // merge_width, 1),
            splits, count, query_heads, dim, width, padded_splits, merge_width, hopper,
            num_warps=8 if padded_splits > 16 else 2, launch_pdl=hopper,
        ),
    )  # fmt: skip


def attend(queries: Tensor, keys: Tensor, values: Tensor, segments: Tensor, tails: Tensor, scale: float) -> Tensor:
    """Append keys and values [B, Q, H, D] to zone C and attend causally with queries [B, Q, H * G, D].

    `segments` is [B, S, H, TABLE_FIELDS]. `tails` is [B, TAIL_FIELDS]: the address, capacity and length of each
    row's zone C [2, H, capacity, D], which must have room for Q more tokens. The lengths are advanced in place.
    """
    plan = _plan(queries.shape, segments.shape, queries.dtype, queries.device)
    queries, keys, values, scale = queries.contiguous(), keys.contiguous(), values.contiguous(), float(scale)
    folded, partial, log_totals = queries.new_empty(sum(plan.scratch), dtype=torch.float32).split_with_sizes(plan.scratch)
    output = torch.empty_like(queries)
    plan.fold(queries, keys, values, segments, tails, folded, scale)
    plan.attend(queries, segments, tails, folded, partial, log_totals, scale)
    plan.merge(partial, log_totals, tails, output)
    return output
