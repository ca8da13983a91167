"""The splits of attention that read uniform segments: any width from 2 to 8, on any grid.

Tiles and fields are as in `mixed`, and channels are read BLOCK at a time. Scales on tokens fold into the logits
or the probabilities; scales on key channels multiply the levels, since they change with the token group.
"""

import triton
import triton.language as tl

from rdkv.compress import quantizer
from rdkv.kernel_tools import LOG2_E, dot, prefetch, start_next_kernel, wait_for_inputs
from rdkv.trizone.kernels.attention import EMPTY, TABLE_FIELDS, folded_query, store_total
from rdkv.trizone.kernels.codes import as_loaded, level_table, levels, load_codes, plane_masks
from rdkv.trizone.kernels.mixed import FOLDED_PEAK, as_words, read_entry, split_pair

BLOCK = tl.constexpr(quantizer.BLOCK)
GROUPS = tl.constexpr(16)
STEP_PEAK = tl.constexpr(2.0**7)  # times a level of 8 bits, this stays inside float16


@triton.jit(do_not_specialize=["Q", "splits"])
def turn_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, rotation, SLOT: tl.constexpr,
):  # fmt: skip
    """Turn one query as the keys were turned, and scale it into float16."""
    start_next_kernel(HOPPER)
    g, head, token, d = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, BD)
    if rotation is not None:
        matrix = tl.load(rotation + d[:, None] * D + d[None, :], (d < D)[:, None] & (d < D)[None, :], other=0.0)
    wait_for_inputs(HOPPER)
    query = tl.load(queries + ((token * H + head) * G + g) * D + d, d < D, other=0.0).to(tl.float32)
    if rotation is not None:
        query = tl.sum(query[:, None] * matrix.to(tl.float32), 0)
    unit = tl.maximum(tl.max(tl.abs(query)), 1e-30) / FOLDED_PEAK
    coefficients, affine = folded_query(scratch, ((token * S + SLOT) * H + head) * G + g, BD)
    tl.store(coefficients + d, query * (1 / unit))
    tl.store(affine, unit * scale * LOG2_E)


@triton.jit
def _work(entry, LEVELS: tl.constexpr):
    """A segment's tokens times the rough cost of its two widths."""
    cost = 0.0
    for side in tl.static_range(2):
        width = tl.load(entry + 2 + side)
        cost += tl.where(width <= 4, 1.0, tl.where(width <= 6, 1.2, 2.5) if LEVELS == "gaussian" else 1.4)
    return cost * tl.load(entry + 1).to(tl.float32)


@triton.jit
def _assignment(entries, H: tl.constexpr, LEVELS: tl.constexpr):
    """This program's head, its split, and that head's number of splits.

    A row's heads share its programs by their work, so that all of them end together. This is done in scalars, so
    that the compiler knows that all lanes loop alike.
    """
    total, program, spare = 1e-9, tl.program_id(0), tl.num_programs(0) - H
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
def _key_products(
    words, width, groups, first, steps, offsets, step_unit, folded, group, codebooks,
    D: tl.constexpr, BG: tl.constexpr, PLANES: tl.constexpr, BY_CHANNEL: tl.constexpr, LEVELS: tl.constexpr,
    KEY_GROUP: tl.constexpr,
):  # fmt: skip
    """levels . folded queries for each field, 8 of [GROUPS, BG], and offsets . queries."""
    products, bias = (tl.zeros([GROUPS, BG], tl.float32),) * 8, tl.zeros([GROUPS, BG], tl.float32)
    j, c = tl.arange(0, GROUPS), tl.arange(0, BLOCK)
    masks, table = plane_masks(words, width, j[:, None], PLANES), level_table(words, width, codebooks, PLANES, LEVELS)
    step_unit = as_loaded(tl.full([1, 1], step_unit, tl.float32), words, width)
    for start in tl.range(0, D, BLOCK, num_stages=2 if KEY_GROUP else 3):
        channels = BLOCK if D // BLOCK * BLOCK == D else D - start
        woven = load_codes(words + start, width, groups, first, j[:, None], c[None, :], channels, masks, D, PLANES)
        queries = tl.load(folded[None, :] + start + c[:, None])
        if BY_CHANNEL:
            token_group = (first + j) // (KEY_GROUP // 8) if KEY_GROUP else j * 0
            at, inside = (
                start + token_group[:, None] * D + c[None, :],
                (j < groups - first)[:, None] & (c < channels)[None, :],
            )
            step = (tl.load(steps + at, inside, other=0.0).to(tl.float32) * step_unit).to(tl.float16)
            if LEVELS == "min_max":
                exact = tl.load(group[None, :] + start + c[:, None], (c < channels)[:, None], other=0.0)
                bias = dot(tl.load(offsets + at, inside, other=0.0).to(exact.dtype), exact, bias)
        summed = ()
        for f in tl.static_range(8):
            x = levels(woven, table, f, PLANES, LEVELS)
            summed += (dot(x * step if BY_CHANNEL else x, queries, products[f]),)
        products = summed
    return products, bias


@triton.jit
def _token_scales(scales, height, COUNT: tl.constexpr, HALF: tl.constexpr):
    """The COUNT 16-bit numbers that each of `height` groups has: COUNT of [GROUPS] in float32, loaded four at once."""
    j, numbers = tl.arange(0, GROUPS), ()
    for k in tl.static_range(COUNT // 4):
        four = tl.load(scales.to(tl.pointer_type(tl.uint64)) + (COUNT // 4 * j + k), j < height, other=0)
        numbers += split_pair(four.to(tl.uint32), HALF) + split_pair((four >> 32).to(tl.uint32), HALF)
    return numbers


@triton.jit
def _fold_scales(p, scales, height, BG: tl.constexpr, HALF: tl.constexpr, LEVELS: tl.constexpr):
    """For each field, probabilities times steps in float16; and the sum of probabilities times offsets, [BG]."""
    EACH: tl.constexpr = 2 if LEVELS == "min_max" else 1
    numbers, weights, offsets = _token_scales(scales, height, 8 * EACH, HALF), (), tl.zeros([GROUPS, BG], tl.float32)
    for f in tl.static_range(8):
        if LEVELS == "min_max":
            offsets += p[f] * numbers[2 * f + 1][:, None]
        weights += ((p[f] * numbers[EACH * f][:, None]).to(tl.float16),)
    return weights, tl.sum(offsets, 0) if LEVELS == "min_max" else tl.zeros([BG], tl.float32)


@triton.jit
def _add_values(
    accs, p, words, width, groups, first, scales, step_unit, codebooks,
    D: tl.constexpr, BG: tl.constexpr, HALF: tl.constexpr, PLANES: tl.constexpr, LEVELS: tl.constexpr,
    VALUE_GROUP: tl.constexpr,
):  # fmt: skip
    """`accs` has a [BLOCK, BG] for each block of channels. The probabilities `p` come times `step_unit`."""
    j, c = tl.arange(0, GROUPS), tl.arange(0, BLOCK)
    masks, table = plane_masks(words, width, j[None, :], PLANES), level_table(words, width, codebooks, PLANES, LEVELS)
    SCALES: tl.constexpr = 16 if LEVELS == "min_max" else 8  # for a group of tokens
    if not VALUE_GROUP:
        weights, offset = _fold_scales(p, scales + first * SCALES, groups - first, BG, HALF, LEVELS)
    for start in tl.range(0, D, BLOCK, num_stages=2 if VALUE_GROUP else 3):
        channels = BLOCK if D // BLOCK * BLOCK == D else D - start
        woven = load_codes(words + start, width, groups, first, j[None, :], c[:, None], channels, masks, D, PLANES)
        if VALUE_GROUP:
            own = scales + (start // VALUE_GROUP * groups + first) * SCALES
            weights, offset = _fold_scales(p, own, groups - first, BG, HALF, LEVELS)
        part = tl.zeros([BLOCK, BG], tl.float32)
        for f in tl.static_range(8):
            part = dot(levels(woven, table, f, PLANES, LEVELS), weights[f], part)
        part, summed = (part + offset[None, :]) * (1 / step_unit), ()
        for block in tl.static_range(len(accs)):
            summed += (tl.where(start == block * BLOCK, accs[block] + part, accs[block]),)
        accs = summed
    return accs


@triton.jit(do_not_specialize=["Q", "splits", "first_split", "room"])
def uniform_kernel(
    queries, keys, values, segments, tails, scratch, output, scale, Q, splits, parts, totals,
    S: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    HALF: tl.constexpr, HOPPER: tl.constexpr, rotation, codebooks, SLOT: tl.constexpr, first_split, room,
    BY_CHANNEL: tl.constexpr, KEY_LEVELS: tl.constexpr, KEY_GROUP: tl.constexpr,
    VALUE_LEVELS: tl.constexpr, VALUE_GROUP: tl.constexpr, BALANCED: tl.constexpr,
):  # fmt: skip
    """One split of one segment for one token. A head has `room` for so many splits of each segment.

    The segments of one pair of grids start at SLOT, and their splits at `first_split`.
    """
    segment, token = tl.program_id(1), tl.program_id(2)
    entries = segments + (token // Q * S + SLOT + segment) * H * TABLE_FIELDS
    head, split, stride = _assignment(entries, H, KEY_LEVELS)
    entry, stride = entries + head * TABLE_FIELDS, tl.minimum(stride, room)
    key_steps, tokens, _ = read_entry(entry, HALF)
    key_width, value_width = tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    key_unit = STEP_PEAK * tl.exp2(-tl.load(entry + 4).to(tl.float32))
    value_unit = FOLDED_PEAK * tl.exp2(-tl.load(entry + 5).to(tl.float32))
    groups = tl.cdiv(tokens, 8)
    key_scales = (tl.cdiv(tokens, KEY_GROUP) if KEY_GROUP else 1) * D if BY_CHANNEL else 8 * groups
    key_offsets = tl.multiple_of(key_steps + key_scales, 16)
    key_words = key_offsets + key_scales * (KEY_LEVELS == "min_max")
    scales = tl.multiple_of(key_words + _word_rows(key_width, groups) * D, 16)
    VALUE_SCALES: tl.constexpr = 16 if VALUE_LEVELS == "min_max" else 8
    CHANNEL_GROUPS: tl.constexpr = (D + VALUE_GROUP - 1) // VALUE_GROUP if VALUE_GROUP else 1
    balance = scales + CHANNEL_GROUPS * VALUE_SCALES * groups
    key_words, value_words = as_words(key_words), as_words(balance + D * BALANCED)
    first_tile = tl.where(split < stride, split, tl.cdiv(groups, GROUPS))
    _prefetch_planes(key_words, key_width, groups, first_tile * GROUPS, D, HOPPER)
    wait_for_inputs(HOPPER)
    start_next_kernel(HOPPER)

    g, j, c = tl.arange(0, BG), tl.arange(0, GROUPS), tl.arange(0, BLOCK)
    group = queries + ((token * H + head) * G + tl.minimum(g, G - 1)) * D
    folded, affine = folded_query(scratch, ((token * S + SLOT) * H + head) * G + tl.minimum(g, G - 1), BD)
    unit = tl.load(affine)
    peak, sums = tl.full([BG], EMPTY, tl.float32), tl.zeros([GROUPS, BG], tl.float32)
    BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    accs = ()
    for _block in tl.static_range(BLOCKS):
        accs += (tl.zeros([BLOCK, BG], tl.float32),)
    for first in range(first_tile * GROUPS, groups, stride * GROUPS):
        _prefetch_planes(value_words, value_width, groups, first, D, HOPPER)
        for block in tl.static_range(CHANNEL_GROUPS):
            height = tl.minimum(groups - first, GROUPS)
            prefetch(scales + (block * groups + first) * VALUE_SCALES, height * VALUE_SCALES * 2, HOPPER)
        if not BY_CHANNEL:
            token_steps = _token_scales(key_steps + 8 * first, groups - first, 8, HALF)
        tile = (key_words, key_width, groups, first, key_steps, key_offsets, key_unit, folded, group, codebooks)
        if key_width <= 4:
            products, bias = _key_products(*tile, D, BG, 2, BY_CHANNEL, KEY_LEVELS, KEY_GROUP)
        elif KEY_LEVELS == "gaussian" and key_width <= 6:  # elsewhere a third loop costs more than it saves
            products, bias = _key_products(*tile, D, BG, 3, BY_CHANNEL, KEY_LEVELS, KEY_GROUP)
        else:
            products, bias = _key_products(*tile, D, BG, 4, BY_CHANNEL, KEY_LEVELS, KEY_GROUP)
        following = first + stride * GROUPS
        _prefetch_planes(key_words, key_width, groups, following, D, HOPPER)
        if KEY_GROUP:
            at = 8 * following // KEY_GROUP * D
            size = 2 * tl.minimum(key_scales - at, (8 * GROUPS + KEY_GROUP - 1) // KEY_GROUP * D)
            prefetch(key_steps + at, size, HOPPER)
            prefetch(key_offsets + at, size, HOPPER)

        logits, highest = (), tl.full([GROUPS, BG], EMPTY, tl.float32)
        for f in tl.static_range(8):
            if BY_CHANNEL:
                logit = products[f] * (unit / key_unit)[None, :] + bias * (scale * LOG2_E)
            else:
                logit = products[f] * unit[None, :] * token_steps[f][:, None]
            logits += (tl.where((8 * j < tokens - 8 * first - f)[:, None], logit, EMPTY),)
            highest = tl.maximum(highest, logits[f])
        new_peak = tl.maximum(peak, tl.max(highest, 0))
        decay, peak, p, decayed = tl.exp2(peak - new_peak)[None, :], new_peak, (), ()
        sums *= decay
        for f in tl.static_range(8):
            probabilities = tl.exp2(logits[f] - peak[None, :])
            sums += probabilities
            p += (probabilities * value_unit,)
        for block in tl.static_range(BLOCKS):
            decayed += (accs[block] * decay,)
        read = (value_words, value_width, groups, first, scales, value_unit, codebooks)
        if value_width <= 4:
            accs = _add_values(decayed, p, *read, D, BG, HALF, 2, VALUE_LEVELS, VALUE_GROUP)
        elif VALUE_LEVELS == "gaussian" and value_width <= 6:
            accs = _add_values(decayed, p, *read, D, BG, HALF, 3, VALUE_LEVELS, VALUE_GROUP)
        else:
            accs = _add_values(decayed, p, *read, D, BG, HALF, 4, VALUE_LEVELS, VALUE_GROUP)

    first_slot = (((token * H + head) * G + g) * splits + first_split + segment * room).to(tl.int64)
    if split == 0:
        for unused in range(stride, room):
            tl.store(scratch + totals + first_slot + unused, EMPTY, g < G)
    slot, real = first_slot + split, (g < G) & (split < stride)
    share = store_total(scratch, totals, slot, peak, tl.sum(sums, 0), real)[None, :]
    target, d, worked = scratch + parts + slot[None, :] * BD, tl.arange(0, BD), first_tile * GROUPS < groups
    turned = tl.zeros([BD, BG], tl.float32)
    for block in tl.static_range(BLOCKS):
        channel = block * BLOCK + c
        part = accs[block] * share
        if BALANCED:
            part *= tl.load(balance + channel, (channel < D) & worked, other=0.0).to(tl.float32)[:, None]
        if rotation is None:
            tl.store(target + channel[:, None], part, real[None, :])
        elif worked:
            matrix = tl.load(
                rotation + d[:, None] * D + channel[None, :], (d < D)[:, None] & (channel < D)[None, :], other=0.0
            )
            size = tl.maximum(tl.max(tl.abs(part), 0), 1e-30)[None, :]
            turned += dot(matrix, (part / size).to(tl.float16), None) * size
    if rotation is not None:
        tl.store(target + d[:, None], turned, real[None, :])
