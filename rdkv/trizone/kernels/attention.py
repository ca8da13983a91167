"""Decode attention over all three zones: fold the queries, attend in splits, merge the splits.

Sizes and addresses are read from tables on the device, so no launch depends on the prompt.
B rows, Q new tokens, H key-value heads, G queries a head, D channels, S slots for segments in each head.
Every kernel starts with the same arguments. `scratch` holds the folded queries, then from `parts` the output
of each of the `splits`, then from `totals` the logarithms of their softmax totals.
"""

import triton
import triton.language as tl

from rdkv.kernel_tools import LOG2_E, dot, start_next_kernel, wait_for_inputs
from rdkv.trizone import layout, mixed
from rdkv.trizone.kernels.mixed import CODE_UNIT, FOLDED_PEAK, as_words, attend_segment, prefetch_tile, read_entry

TABLE_FIELDS = tl.constexpr(layout.TABLE_FIELDS)
TAIL_FIELDS = tl.constexpr(layout.TAIL_FIELDS)
KEY_PLANES = tl.constexpr(mixed.KEY_PLANES)
FOLDED_EXTRA = tl.constexpr(16)  # floats; keeps the next query aligned
EMPTY = tl.constexpr(float("-inf"))


@triton.jit
def _read_tail(tails, row, head, H: tl.constexpr, D: tl.constexpr, DTYPE: tl.constexpr):
    """A head's keys and values in zone C, and the tokens that it held before this step."""
    start = tl.load(tails + TAIL_FIELDS * row).to(tl.pointer_type(DTYPE))
    head_size = tl.load(tails + TAIL_FIELDS * row + 1) * D
    keys = tl.multiple_of(start + head * head_size, 16)
    values = tl.multiple_of(start + (H + head) * head_size, 16)
    return keys, values, tl.load(tails + TAIL_FIELDS * row + 2).to(tl.int32)


@triton.jit
def folded_query(folded, slot, BD: tl.constexpr):
    """A query folded for one segment: a float16 coefficient for each key row, then its unit and its bias."""
    start = slot.to(tl.int64) * (KEY_PLANES * BD // 2 + FOLDED_EXTRA)
    return folded.to(tl.pointer_type(tl.float16)) + 2 * start, folded + start + KEY_PLANES * BD // 2


@triton.jit(do_not_specialize=["Q", "splits"])
def fold_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, MIXED: tl.constexpr,
):  # fmt: skip
    """Fold a mixed segment's key steps and offsets into one query. One more program appends the token to zone C."""
    start_next_kernel(HOPPER)
    program, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, d, r = token // Q, tl.arange(0, BD), tl.arange(0, KEY_PLANES * BD)
    if program < G * MIXED:
        s, g = program // G, program % G
        query = queries + ((token * H + head) * G + g) * D
        start, _, rows = read_entry(segments + ((row * S + s) * H + head) * TABLE_FIELDS, HALF)
        offsets = tl.load(start + d, (d < D) & (rows > 0), other=0.0).to(tl.float32)
        steps = tl.load(start + D + r, r < rows, other=0.0).to(tl.float32)
        channels = tl.load(as_words(start + D + rows) + r, r < rows, other=0).to(tl.int32)
        wait_for_inputs(HOPPER)
        products = tl.load(query + channels, r < rows, other=0.0).to(tl.float32) * steps
        bias = tl.sum(tl.load(query + d, d < D, other=0.0).to(tl.float32) * offsets)
        unit = tl.maximum(tl.max(tl.abs(products)), 1e-30) / FOLDED_PEAK
        coefficients, affine = folded_query(scratch, ((token * S + s) * H + head) * G + g, BD)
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
def _attend_rows(
    peak, total, acc, group, keys, values, length, scale, first_tile, tile_stride,
    D: tl.constexpr, BD: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Add every `tile_stride`-th tile of `length` unpacked rows to the running softmax."""
    d = tl.arange(0, BD)
    queries = tl.load(group[None, :] + d[:, None], (d < D)[:, None], other=0.0)
    for first in range(first_tile * TOKENS, length, tile_stride * TOKENS):
        t = first + tl.arange(0, TOKENS)
        tile = tl.load(keys + t[:, None] * D + d[None, :], (t < length)[:, None] & (d < D)[None, :], other=0.0)
        logits = dot(tile.to(queries.dtype), queries, None)
        logits = tl.where((t < length)[:, None], logits * (scale * LOG2_E), EMPTY)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        decay = tl.exp2(peak - new_peak)
        p = tl.exp2(logits - new_peak[None, :])
        tile = tl.load(values + t[None, :] * D + d[:, None], (t < length)[None, :] & (d < D)[:, None], other=0.0)
        acc = dot(tile.to(queries.dtype), p.to(queries.dtype), acc * decay[None, :])
        total = total * decay + tl.sum(p, 0)
        peak = new_peak
    return peak, total, acc


@triton.jit
def store_total(scratch, totals, slot, peak, total, real):
    """Returns 1 / total, by which the split's output is to be multiplied."""
    total = tl.maximum(total, 1e-30)  # a split with no tile keeps a peak of -inf
    tl.store(scratch + totals + slot, peak + tl.log2(total), real)
    return 1 / total


@triton.jit
def _first_tile(split, stride, s, SEGMENTS: tl.constexpr):
    """Each of a head's segments starts at another split, so that short ones do not all fall to the first."""
    return split if SEGMENTS == 1 else (split + s * tl.maximum(stride // SEGMENTS, 1)) % stride


@triton.jit(do_not_specialize=["Q", "splits"])
def attend_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, MIXED: tl.constexpr, DENSE: tl.constexpr,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """One split of one head for one token. Splits take tiles in turn, so each gets its share of the wide ones."""
    split, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    stride, row = tl.num_programs(0), token // Q
    entries = segments + (row * S * H + head) * TABLE_FIELDS
    for s in range(MIXED):
        first = _first_tile(split, stride, s, MIXED)
        prefetch_tile(entries + s * H * TABLE_FIELDS, first * GROUPS, D, GROUPS, HALF, HOPPER)
    wait_for_inputs(HOPPER)
    start_next_kernel(HOPPER)

    g, d = tl.arange(0, BG), tl.arange(0, BD)
    peak, total = tl.full([BG], EMPTY, tl.float32), tl.zeros([BG], tl.float32)
    acc = tl.zeros([BD, BG], tl.float32)
    tail_keys, tail_values, held = _read_tail(tails, row, head, H, D, queries.dtype.element_ty)
    window = tl.load(tails + TAIL_FIELDS * row + 3).to(tl.int32)
    for s in range(MIXED):
        entry, first = entries + s * H * TABLE_FIELDS, _first_tile(split, stride, s, MIXED)
        if first * GROUPS * 8 < tl.load(entry + 1):
            coefficients, affine = folded_query(scratch, ((token * S + s) * H + head) * G + tl.minimum(g, G - 1), BD)
            unit, bias = tl.load(affine), tl.load(affine + 1)
            peak, total, acc = attend_segment(
                peak, total, acc, entry, coefficients, unit, bias, first, stride, D, BD, BG, GROUPS, ROWS, HALF, HOPPER
            )

    group = queries + ((token * H + head) * G + tl.minimum(g, G - 1)) * D
    for s in range(MIXED, MIXED + DENSE):
        start, tokens, _ = read_entry(entries + s * H * TABLE_FIELDS, HALF)
        first = _first_tile(split, stride, s - MIXED, DENSE)
        if first * TOKENS < tokens:
            dense_values = tl.multiple_of(start + tokens * D, 16)
            peak, total, acc = _attend_rows(
                peak, total, acc, group, start, dense_values, tokens, scale, first, stride, D, BD, TOKENS
            )

    # Zone C is dealt out from the last split down: those have the fewest packed tiles.
    first_tile, length = stride - 1 - split, held + token % Q + 1
    past = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    if first_tile * TOKENS < length - past:
        peak, total, acc = _attend_rows(
            peak, total, acc, group, tail_keys + past * D, tail_values + past * D, length - past, scale,
            first_tile, stride, D, BD, TOKENS,
        )  # fmt: skip

    slot = (((token * H + head) * G + g) * splits + split).to(tl.int64)
    acc *= store_total(scratch, totals, slot, peak, total, g < G)[None, :]
    tl.store(scratch + parts + slot[None, :] * BD + d[:, None], acc, (g < G)[None, :])


@triton.jit(do_not_specialize=["Q", "splits"])
def merge_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Weigh the splits by their softmax totals, and count the new tokens into zone C."""
    start_next_kernel(HOPPER)
    query, part = tl.program_id(0), tl.program_id(1)
    s, d = tl.arange(0, SPLITS), part * WIDTH + tl.arange(0, WIDTH)
    slot = query.to(tl.int64) * splits + s
    wait_for_inputs(HOPPER)
    logs = tl.load(scratch + totals + slot, s < splits, other=EMPTY)
    outputs = tl.load(scratch + parts + slot[:, None] * BD + d[None, :], (s < splits)[:, None], other=0.0)
    shares = tl.exp2(logs - tl.max(logs))
    outputs = tl.where((logs != EMPTY)[:, None], outputs, 0.0)  # an unused split has written no output
    tl.store(output + query * D + d, tl.sum(outputs * shares[:, None], 0) / tl.sum(shares), d < D)
    if query % (Q * H * G) == 0 and part == 0:
        tl.atomic_add(tails + TAIL_FIELDS * (query // (Q * H * G)) + 2, Q.to(tl.int64), sem="relaxed")
