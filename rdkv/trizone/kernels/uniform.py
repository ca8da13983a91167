"""The splits of attention that read uniform segments: any width from 2 to 8, on any grid.

Scales that all of a segment's keys share fold into the query, and scales on tokens into the logits or the
probabilities. Each class of widths has loops of its own, in `tiles`.
"""

import triton
import triton.language as tl

from rdkv.kernel_tools import LOG2_E, dot, prefetch, start_next_kernel, wait_for_inputs
from rdkv.trizone.kernels.attention import EMPTY, TABLE_FIELDS, folded_query, store_total
from rdkv.trizone.kernels.codes import GROUPS, tile_groups, zero_code
from rdkv.trizone.kernels.mixed import CODE_UNIT, FOLDED_PEAK, as_words, read_entry
from rdkv.trizone.kernels.tiles import BLOCK, add_values, column_fields, key_products, scale_pickers, token_scales

LOWEST = tl.constexpr(-1e30)  # a peak to start from; finite, since a side of a short tile may have no token


@triton.jit
def _step_unit(exponent):
    """What scales steps into float16, from the table's bound on them."""
    return FOLDED_PEAK * tl.exp2(-tl.load(exponent).to(tl.float32))


@triton.jit(do_not_specialize=["Q", "splits"])
def turn_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, rotation, SLOT: tl.constexpr,
    BY_CHANNEL: tl.constexpr, LEVELS: tl.constexpr, KEY_GROUP: tl.constexpr,
):  # fmt: skip
    """Turn one query as a segment's keys were turned, and fold in the scales that all of those keys share."""
    start_next_kernel(HOPPER)
    g, slot, head, token = tl.program_id(0) % G, SLOT + tl.program_id(0) // G, tl.program_id(1), tl.program_id(2)
    entry, d = segments + ((token // Q * S + slot) * H + head) * TABLE_FIELDS, tl.arange(0, BD)
    start, tokens, _ = read_entry(entry, HALF)
    steps, offsets, zero = 1.0, 0.0, zero_code(tl.load(entry + 2).to(tl.int32), LEVELS)
    level_unit = 1.0 if LEVELS == "gaussian" else CODE_UNIT
    if KEY_GROUP:
        level_unit /= _step_unit(entry + 4)
    elif BY_CHANNEL:
        steps = tl.load(start + d, (d < D) & (tokens > 0), other=0.0).to(tl.float32)
        if LEVELS == "min_max":
            offsets = tl.load(start + D + d, (d < D) & (tokens > 0), other=0.0).to(tl.float32)
    if rotation is not None:
        matrix = tl.load(rotation + d[:, None] * D + d[None, :], (d < D)[:, None] & (d < D)[None, :], other=0.0)
    wait_for_inputs(HOPPER)
    query = tl.load(queries + ((token * H + head) * G + g) * D + d, d < D, other=0.0).to(tl.float32)
    if rotation is not None:
        query = tl.sum(query[:, None] * matrix.to(tl.float32), 0)
    unit = tl.maximum(tl.max(tl.abs(query * steps)), 1e-30) / FOLDED_PEAK
    folded = (query * steps * (1 / unit)).to(tl.float16)
    bias = tl.sum(query * offsets - folded.to(tl.float32) * (zero * unit))  # from `folded`, so its rounding cancels
    coefficients, affine = folded_query(scratch, ((token * S + slot) * H + head) * G + g, BD)
    tl.store(coefficients + d, folded)
    tl.store(affine, unit * level_unit * scale * LOG2_E)
    tl.store(affine + 1, bias * scale * LOG2_E)


@triton.jit
def _work(entry, LEVELS: tl.constexpr):
    """A segment's tokens times the rough cost of its two widths."""
    cost = 0.0
    for side in tl.static_range(2):
        width = tl.load(entry + 2 + side)
        cost += tl.where(width <= 4, 1.0, tl.where(width <= 6, 1.35, 2.5 if LEVELS == "gaussian" else 1.5))
    return cost * tl.load(entry + 1).to(tl.float32)


@triton.jit
def _assignment(entries, H: tl.constexpr, LEVELS: tl.constexpr):
    """This program's head, its split, and that head's number of splits.

    A row's heads share its programs by their work, so that all of them end together. This is done in scalars, so
    that the compiler knows that all lanes loop alike.
    """
    total, program, spare = 1e-9, tl.program_id(2), tl.num_programs(2) - H
    for h in range(H):
        total += _work(entries + h * TABLE_FIELDS, LEVELS)
    done, head, start, end = 0.0, 0, 0, 0
    for h in range(H):
        done += _work(entries + h * TABLE_FIELDS, LEVELS)
        if end <= program:
            head, start, end = h, end, h + 1 + tl.where(h == H - 1, spare, (done / total * spare + 0.5).to(tl.int32))
    return head, program - start, end - start


@triton.jit
def _word_rows(width, groups):
    return width // 2 * groups + width % 2 * tl.cdiv(groups, 2)


@triton.jit
def _prefetch_planes(words, width, groups, first, D: tl.constexpr, HOPPER: tl.constexpr):
    for plane in range(tl.cdiv(width, 2)):
        half = (width == 2 * plane + 1).to(tl.int32)
        height = (tl.minimum(groups - first, GROUPS) + half) >> half
        prefetch(words + (plane * groups + (first >> half)) * D, height * D * 2, HOPPER)


@triton.jit
def _prefetch_keys(
    words, width, groups, steps, offsets, first,
    D: tl.constexpr, BY_CHANNEL: tl.constexpr, KEY_GROUP: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    _prefetch_planes(words, width, groups, first, D, HOPPER)
    if KEY_GROUP:
        row = 8 * first // KEY_GROUP
        height = tl.cdiv(8 * tl.minimum(groups, first + GROUPS), KEY_GROUP) - row
        prefetch(steps + row * D, height * D * 2, HOPPER)
        prefetch(offsets + row * D, height * D * 2, HOPPER)
    elif not BY_CHANNEL:
        prefetch(steps + 8 * first, tl.minimum(groups - first, GROUPS) * 16, HOPPER)


@triton.jit
def _prefetch_values(
    words, width, groups, scales, first,
    D: tl.constexpr, CHANNEL_GROUPS: tl.constexpr, EACH: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    _prefetch_planes(words, width, groups, first, D, HOPPER)
    for block in tl.static_range(CHANNEL_GROUPS):
        prefetch(scales + (block * groups + first) * 8 * EACH, tl.minimum(groups - first, GROUPS) * 16 * EACH, HOPPER)


@triton.jit
def _add_sides(x, SIDES: tl.constexpr):
    return tl.sum(tl.reshape(x, [x.shape[0], SIDES, x.shape[1] // SIDES]), 1)


@triton.jit(do_not_specialize=["Q", "splits", "first_split", "room"])
def uniform_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, rotation, codebooks, SLOT: tl.constexpr, first_split, room,
    BY_CHANNEL: tl.constexpr, KEY_LEVELS: tl.constexpr, KEY_GROUP: tl.constexpr,
    VALUE_LEVELS: tl.constexpr, VALUE_GROUP: tl.constexpr, BALANCED: tl.constexpr,
):  # fmt: skip
    """One split of one segment for one token. A head has `room` for so many splits of each segment.

    The segments of one pair of grids start at SLOT, and their splits at `first_split`. Heads vary slowest in the
    grid, so that few classes of widths run at once: their loops do not all fit in the instruction cache.
    """
    token, segment = tl.program_id(0), tl.program_id(1)
    entries = segments + (token // Q * S + SLOT + segment) * H * TABLE_FIELDS
    head, split, stride = _assignment(entries, H, KEY_LEVELS)
    entry, stride = entries + head * TABLE_FIELDS, tl.minimum(stride, room)
    key_steps, tokens, _ = read_entry(entry, HALF)
    key_width, value_width = tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    key_unit, value_unit, groups = _step_unit(entry + 4), _step_unit(entry + 5), tl.cdiv(tokens, 8)
    key_scales = (tl.cdiv(tokens, KEY_GROUP) if KEY_GROUP else 1) * D if BY_CHANNEL else 8 * groups
    # A symmetric grid's offsets are its steps, times minus the code of zero.
    key_offsets = tl.multiple_of(key_steps + key_scales * (KEY_LEVELS == "min_max"), 16)
    offset_unit = scale * LOG2_E * (1.0 if KEY_LEVELS == "min_max" else -zero_code(key_width, KEY_LEVELS))
    key_words = key_offsets + key_scales
    scales = tl.multiple_of(key_words + _word_rows(key_width, groups) * D, 16)
    EACH: tl.constexpr = 2 if VALUE_LEVELS == "min_max" else 1  # scales of a value
    CHANNEL_GROUPS: tl.constexpr = (D + VALUE_GROUP - 1) // VALUE_GROUP if VALUE_GROUP else 1
    balance = scales + CHANNEL_GROUPS * 8 * EACH * groups
    packed_keys = (as_words(key_words), key_width, groups, key_steps, key_offsets)
    packed_values = (as_words(balance + D * BALANCED), value_width, groups, scales)
    start = GROUPS * tl.where(split < stride, split, tl.cdiv(groups, GROUPS))
    _prefetch_keys(*packed_keys, start, D, BY_CHANNEL, KEY_GROUP, HOPPER)
    wait_for_inputs(HOPPER)
    start_next_kernel(HOPPER)

    SIDES: tl.constexpr = 2 if 2 * G <= BG else 1
    g, j, fields = tl.minimum(tl.arange(0, BG) % (BG // SIDES), G - 1), tile_groups(), column_fields(BG, SIDES)
    key_pickers, value_pickers = scale_pickers(fields, 1, HALF), scale_pickers(fields, EACH, HALF)
    group = queries + ((token * H + head) * G + g) * D
    folded, affine = folded_query(scratch, ((token * S + SLOT + segment) * H + head) * G + g, BD)
    unit, bias = tl.load(affine)[None, :], tl.load(affine + 1)[None, :]
    peak, sums = tl.full([BG], LOWEST, tl.float32), tl.zeros([GROUPS, BG], tl.float32)
    accs = (tl.zeros([BLOCK, BG], tl.float32),) * ((D + BLOCK - 1) // BLOCK)
    for first in range(start, groups, stride * GROUPS):
        _prefetch_values(*packed_values, first, D, CHANNEL_GROUPS, EACH, HOPPER)
        if not BY_CHANNEL:
            token_steps = token_scales(key_steps, groups, first, 1)
        tile = packed_keys + (first, key_unit, folded, group, codebooks)
        if key_width <= 4:
            products, offsets = key_products(*tile, D, BG, SIDES, KEY_LEVELS, KEY_GROUP, 2)
        elif key_width <= 6:
            products, offsets = key_products(*tile, D, BG, SIDES, KEY_LEVELS, KEY_GROUP, 3)
        else:
            products, offsets = key_products(*tile, D, BG, SIDES, KEY_LEVELS, KEY_GROUP, 4)
        numbers = token_scales(scales, groups, first, EACH)  # asked for now, so that they arrive during the softmax
        _prefetch_keys(*packed_keys, first + stride * GROUPS, D, BY_CHANNEL, KEY_GROUP, HOPPER)

        logits, highest = (), tl.full([GROUPS, BG], EMPTY, tl.float32)
        for i in tl.static_range(len(fields)):
            logit = products[i] * unit + (offsets * offset_unit if KEY_GROUP else bias)
            if not BY_CHANNEL:
                logit *= dot(token_steps, key_pickers[i], None)
            logits += (tl.where(8 * j[:, None] + fields[i][None, :] < tokens - 8 * first, logit, EMPTY),)
            highest = tl.maximum(highest, logits[i])
        new_peak = tl.maximum(peak, tl.max(highest, 0))
        decay, peak, p, decayed = tl.exp2(peak - new_peak)[None, :], new_peak, (), ()
        sums *= decay
        for i in tl.static_range(len(fields)):
            probabilities = tl.exp2(logits[i] - peak[None, :])
            sums += probabilities
            p += (probabilities * value_unit,)
        for block in tl.static_range(len(accs)):
            decayed += (accs[block] * decay,)

        read = packed_values + (first, decayed, p, numbers, value_pickers, codebooks)
        if value_width <= 4:
            accs = add_values(*read, D, BG, SIDES, VALUE_LEVELS, VALUE_GROUP, 2)
        elif value_width <= 6:
            accs = add_values(*read, D, BG, SIDES, VALUE_LEVELS, VALUE_GROUP, 3)
        else:
            accs = add_values(*read, D, BG, SIDES, VALUE_LEVELS, VALUE_GROUP, 4)

    g = tl.arange(0, BG // SIDES)
    first_slot = (((token * H + head) * G + g) * splits + first_split + segment * room).to(tl.int64)
    if split == 0:
        for unused in range(stride, room):
            tl.store(scratch + totals + first_slot + unused, EMPTY, g < G)
    slot, real, peaks = first_slot + split, (g < G) & (split < stride), tl.reshape(peak, [SIDES, BG // SIDES])
    share = tl.exp2(peaks - tl.max(peaks, 0)[None, :])
    total = tl.sum(tl.reshape(tl.sum(sums, 0), peaks.shape) * share, 0)
    share = tl.reshape(share * store_total(scratch, totals, slot, tl.max(peaks, 0), total, real)[None, :], [1, BG])
    target, d, worked = scratch + parts + slot[None, :] * BD, tl.arange(0, BD), start < groups
    turned = tl.zeros([BD, BG], tl.float32)
    for block in tl.static_range(len(accs)):
        channel = block * BLOCK + tl.arange(0, BLOCK)
        part = accs[block] * share * ((1.0 if VALUE_LEVELS == "gaussian" else CODE_UNIT) / value_unit)
        if BALANCED:
            part *= tl.load(balance + channel, (channel < D) & worked, other=0.0).to(tl.float32)[:, None]
        if rotation is None:
            tl.store(target + channel[:, None], _add_sides(part, SIDES), real[None, :])
        elif worked:
            matrix = tl.load(
                rotation + d[:, None] * D + channel[None, :], (d < D)[:, None] & (channel < D)[None, :], other=0.0
            )
            size = tl.maximum(tl.max(tl.abs(part), 0), 1e-30)[None, :]
            turned += dot(matrix, (part / size).to(tl.float16), None) * size
    if rotation is not None:
        tl.store(target + d[:, None], _add_sides(turned, SIDES), real[None, :])
