"""The part of the attention kernel that reads mixed segments.

A tile is GROUPS words tall, so it holds 8 * GROUPS tokens. Field f of the tile's words is the tokens
8 j + f. Each field is masked in place and read as a float16 subnormal, code * 4^(f % 4) * 2^-24, so
unpacking costs one instruction for two codes. Codes are the left operand of each product and the head's
queries are its columns.
"""

import triton
import triton.language as tl

from rdkv.kernel_tools import INTERPRETED, dot, prefetch

FOLDED_PEAK = tl.constexpr(2.0**15)  # folded operands are scaled to at most this, inside float16's range
CODE_UNIT = tl.constexpr(2.0**24)


@triton.jit
def read_entry(entry, HALF: tl.constexpr):
    """A segment's start, tokens and key rows, from its line of the table."""
    start = tl.multiple_of(tl.load(entry).to(tl.pointer_type(HALF)), 16)
    return start, tl.load(entry + 1).to(tl.int32), tl.multiple_of(tl.load(entry + 2).to(tl.int32), 8)


@triton.jit
def as_words(pointer):
    return tl.multiple_of(pointer.to(tl.pointer_type(tl.uint16)), 16)


@triton.jit
def split_pair(pair, HALF: tl.constexpr):
    """A step and an offset that were loaded as one 32-bit number."""
    low, high = pair.to(tl.uint16), (pair >> 16).to(tl.uint16)
    return low.to(HALF, bitcast=True).to(tl.float32), high.to(HALF, bitcast=True).to(tl.float32)


@triton.constexpr_function
def _field_ptx(field):
    mask = 0x00030003 << 2 * (field % 4)
    return f"{{ .reg .b32 t; shr.u32 t, $1, {field // 4 * 8}; and.b32 $0, t, {mask}; }}"


@triton.jit
def _field(words, FIELD: tl.constexpr):
    if INTERPRETED:
        codes = ((words >> (FIELD // 4 * 8)) & (3 << 2 * (FIELD % 4))).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        codes = tl.inline_asm_elementwise(_field_ptx(FIELD), "=r,r", [words], tl.float16, is_pure=True, pack=2)
    return codes


@triton.jit
def prefetch_tile(entry, first, D: tl.constexpr, GROUPS: tl.constexpr, HALF: tl.constexpr, HOPPER: tl.constexpr):
    """Start fetching the tile that begins at group `first`, if the segment has one."""
    start, tokens, rows = read_entry(entry, HALF)
    groups = tl.cdiv(tokens, 8)
    section = start + D + 2 * rows
    prefetch(section + first * rows, tl.minimum(groups - first, GROUPS) * rows * 2, HOPPER)
    section += groups * rows
    for plane in tl.static_range(4):
        groups = tl.cdiv(tl.load(entry + 3 + plane).to(tl.int32), 8)
        height = tl.minimum(groups - first, GROUPS)
        if plane == 0:
            prefetch(section + first * 16, height * 32, HOPPER)
            section += groups * 16
        prefetch(section + first * D, height * D * 2, HOPPER)
        section += groups * D
    coded_tokens = tl.load(entry + 3).to(tl.int32)
    first_exact = tl.maximum(8 * first, coded_tokens)
    height = tl.minimum(8 * (first + GROUPS), tokens) - first_exact
    prefetch(section + (first_exact - coded_tokens) * D, height * D * 2, HOPPER)


@triton.jit
def _tile_logits(key_words, folded, height, rows, GROUPS: tl.constexpr, ROWS: tl.constexpr, BG: tl.constexpr):
    """codes . folded queries, for each field: 8 of [GROUPS, BG]."""
    logits = (tl.zeros([GROUPS, BG], tl.float32),) * 8
    j, r = tl.arange(0, GROUPS), tl.arange(0, ROWS)
    for first in tl.range(0, rows, ROWS, num_stages=3):
        inside = (j < height)[:, None] & (r < rows - first)[None, :]
        words = tl.load(key_words + first + (j[:, None] * rows + r[None, :]), inside, other=0)
        queries = tl.load(folded[None, :] + first + r[:, None])
        summed = ()
        for f in tl.static_range(8):
            summed += (dot(_field(words, f), queries, logits[f]),)
        logits = summed
    return logits


@triton.jit
def attend_segment(
    peak, total, acc, entry, folded, unit, bias, first_tile, tile_stride,
    D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Add every `tile_stride`-th tile of a segment to the running softmax: peak, total [BG] and acc [BD, BG].

    A token's logit in base 2 is unit * (codes . folded) + bias. `peak` leaves `bias` out while the loop runs.
    """
    start, tokens, rows = read_entry(entry, HALF)
    groups = tl.cdiv(tokens, 8)
    coded_tokens = tl.load(entry + 3).to(tl.int32)
    coded_groups = tl.cdiv(coded_tokens, 8)
    groups1 = tl.cdiv(tl.load(entry + 4).to(tl.int32), 8)
    groups2 = tl.cdiv(tl.load(entry + 5).to(tl.int32), 8)
    groups3 = tl.cdiv(tl.load(entry + 6).to(tl.int32), 8)
    key_words = as_words(start + D + 2 * rows)
    scales = tl.multiple_of(start + D + (2 + groups) * rows, 16)
    planes = scales + 16 * coded_groups
    exact = tl.multiple_of(planes + (coded_groups + groups1 + groups2 + groups3) * D, 16)

    step_to_folded = FOLDED_PEAK * tl.exp2(-tl.load(entry + 7).to(tl.float32))
    acc_unit = CODE_UNIT / step_to_folded
    acc = acc / acc_unit
    peak -= bias
    totals = tl.zeros([GROUPS, BG], tl.float32)
    offsets = tl.zeros([GROUPS, BG], tl.float32)  # sum of probability * value offset
    total_peak = peak
    j, d = tl.arange(0, GROUPS), tl.arange(0, BD)
    for first in range(first_tile * GROUPS, groups, tile_stride * GROUPS):
        tile_scales, pairs = scales.to(tl.pointer_type(tl.uint32)) + 8 * first, ()
        for f in tl.static_range(8):  # asked for now, so that they arrive while the keys are read
            pairs += (tl.load(tile_scales + (8 * j + f), j < coded_groups - first, other=0),)
        raw = _tile_logits(key_words + first * rows, folded, groups - first, rows, GROUPS, ROWS, BG)

        logits = ()
        highest = tl.full([GROUPS, BG], float("-inf"), tl.float32)
        for f in tl.static_range(8):
            logit = tl.where(
                (8 * j < tokens - 8 * first - f)[:, None], raw[f] * (unit * 0.25 ** (f % 4))[None, :], float("-inf")
            )
            highest = tl.maximum(highest, logit)
            logits += (logit,)
        new_peak = tl.maximum(peak, tl.max(highest, 0))
        decay = tl.exp2(peak - new_peak)[None, :]
        peak = new_peak
        acc *= decay
        totals *= decay
        offsets *= decay

        weights = ()
        for f in tl.static_range(8):
            p = tl.exp2(logits[f] - peak[None, :])
            step, offset = split_pair(pairs[f], HALF)
            totals += p
            offsets += p * offset[:, None]
            weights += ((p * (step * (step_to_folded * 0.25 ** (f % 4)))[:, None]).to(tl.float16),)

        if 8 * (first + GROUPS) > coded_tokens and tokens > coded_tokens:  # zone B
            acc *= acc_unit
            for field in range(8):  # a real loop: unrolled, this rare path would set the kernel's register count
                logit = logits[0]
                for f in tl.static_range(1, 8):
                    logit = tl.where(field == f, logits[f], logit)
                row = 8 * first + field - coded_tokens
                inside = (d < D)[:, None] & ((8 * j >= -row) & (8 * j < tokens - coded_tokens - row))[None, :]
                values = tl.load(exact + row * D + (j[None, :] * (8 * D) + d[:, None]), inside, other=0.0)
                acc = dot(values, tl.exp2(logit - peak[None, :]).to(HALF), acc)
            acc /= acc_unit

        prefetch_tile(entry, first + tile_stride * GROUPS, D, GROUPS, HALF, HOPPER)
        plane_start, plane_groups = planes, coded_groups
        depth = (first < coded_groups).to(tl.int32) + (first < groups1) + (first < groups2) + (first < groups3)
        for plane in tl.range(depth, num_stages=3):
            inside = (d < D)[:, None] & (j < plane_groups - first)[None, :]
            words = tl.load(as_words(plane_start + first * D) + (j[None, :] * D + d[:, None]), inside, other=0)
            finer = ()
            for f in tl.static_range(8):
                acc = dot(_field(words, f), weights[f], acc)
                finer += (weights[f] * 0.25,)
            weights = finer
            plane_start += plane_groups * D
            plane_groups = tl.where(plane == 0, groups1, tl.where(plane == 1, groups2, groups3))

    total = total * tl.exp2(total_peak - peak) + tl.sum(totals, 0)
    return peak + bias, total, acc * acc_unit + tl.sum(offsets, 0)[None, :]
