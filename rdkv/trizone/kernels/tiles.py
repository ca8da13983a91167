"""One tile of a uniform segment: its keys times the queries, and its probabilities times its values.

Fields are as in `mixed`, and channels are read BLOCK at a time. The tensor cores take at least 8 columns, so where
a head's queries fill at most half of them they are held twice, on two SIDES: the first side attends to the low
fields and the second to the high ones. A tile's logits are then 4 tensors of [GROUPS, BG], and otherwise 8.
"""

import triton
import triton.language as tl

from rdkv.compress import quantizer
from rdkv.kernel_tools import dot
from rdkv.trizone.kernels.codes import (
    GROUPS,
    as_loaded,
    level_table,
    levels,
    load_codes,
    plane_shifts,
    tile_groups,
    zero_code,
)
from rdkv.trizone.kernels.mixed import CODE_UNIT

BLOCK = tl.constexpr(quantizer.BLOCK)


@triton.constexpr_function
def _holder(field, sides):
    """Which of a tile's tensors holds a field."""
    return field if sides == 1 else field % 2 + field // 4 * 2


@triton.jit
def column_fields(BG: tl.constexpr, SIDES: tl.constexpr):
    """For each of a tile's tensors, the field in each column: [BG]."""
    fields = ()
    for f in tl.static_range(8):
        if _holder(f, SIDES) == len(fields):
            fields += (f + 2 * (tl.arange(0, BG) // (BG // SIDES)),)
    return fields


@triton.jit
def _shares(BG: tl.constexpr, SIDES: tl.constexpr, PLANES: tl.constexpr, LEVELS: tl.constexpr):
    """What a product of a low field and one of a high field count for in each column: two of [1, BG]."""
    HIGH: tl.constexpr = 1 / 16 if PLANES == 2 and LEVELS != "gaussian" else 1.0
    side = tl.arange(0, BG)[None, :] // (BG // SIDES)
    return tl.where(side == 0, 1.0, 0.0), tl.where(side == SIDES - 1, HIGH, 0.0)


@triton.jit
def key_products(
    words, width, groups, steps, offsets, first, step_unit, folded, group, codebooks,
    D: tl.constexpr, BG: tl.constexpr, SIDES: tl.constexpr, LEVELS: tl.constexpr, KEY_GROUP: tl.constexpr,
    PLANES: tl.constexpr,
):  # fmt: skip
    """levels . folded queries, as a tile's tensors; and for keys in groups, offsets . queries.

    The steps of keys in groups change within a tile, so they multiply the levels, times `step_unit`.
    """
    bias = tl.zeros([GROUPS, BG], tl.float32)
    products, j, c = (bias,) * (8 // SIDES), tile_groups(), tl.arange(0, BLOCK)
    shifts, table = plane_shifts(words, width, j[:, None], PLANES), level_table(words, width, codebooks, LEVELS)
    low, high = _shares(BG, SIDES, PLANES, LEVELS)
    shares = as_loaded(low.to(tl.float16), words, width), as_loaded(high.to(tl.float16), words, width)
    step_unit = as_loaded(tl.full([1, 1], step_unit, tl.float32), words, width)
    for start in tl.range(0, D, BLOCK, num_stages=3):
        channels = BLOCK if D // BLOCK * BLOCK == D else D - start
        woven = load_codes(words + start, width, groups, first, j[:, None], c[None, :], channels, shifts, D, PLANES)
        queries = tl.load(folded[None, :] + start + c[:, None])
        if KEY_GROUP:
            at = start + ((first + j) // (KEY_GROUP // 8))[:, None] * D + c[None, :]
            inside = (j < groups - first)[:, None] & (c < channels)[None, :]
            step = (tl.load(steps + at, inside, other=0.0).to(tl.float32) * step_unit).to(tl.float16)
            exact = tl.load(group[None, :] + start + c[:, None], (c < channels)[:, None], other=0.0)
            bias = dot(tl.load(offsets + at, inside, other=0.0).to(exact.dtype), exact, bias)
        summed = ()
        for i in tl.static_range(len(products)):
            product = products[i]
            for f in tl.static_range(8):
                if _holder(f, SIDES) == i:
                    x = levels(woven, table, f, PLANES, LEVELS)
                    product = dot(x * step if KEY_GROUP else x, queries * shares[f // 2 % 2], product)
            summed += (product,)
        products = summed
    return products, bias


@triton.jit
def token_scales(scales, groups, first, EACH: tl.constexpr):
    """The EACH 16-bit numbers that every token of a tile has, in the first columns of [GROUPS, 16]."""
    j, k = tile_groups()[:, None], tl.arange(0, 16)[None, :]
    return tl.load(scales + 8 * EACH * first + (8 * EACH * j + k), (j < groups - first) & (k < 8 * EACH), other=0.0)


@triton.jit
def scale_pickers(fields, EACH: tl.constexpr, HALF: tl.constexpr):
    """A one-hot [16, BG] for each of a tile's tensors and each of a token's EACH numbers.

    `token_scales` times one of them is those numbers in float32, in the lanes that hold their tokens' logits.
    They are built transposed, or Triton would shuffle them into place anew for every block.
    """
    pickers = ()
    for i in tl.static_range(EACH * len(fields)):
        picked = tl.arange(0, 16)[None, :] == EACH * fields[i // EACH][:, None] + i % EACH
        pickers += (tl.where(picked, 1.0, 0.0).to(HALF).T,)
    return pickers


@triton.jit
def _fold_scales(p, numbers, pickers, width, LEVELS: tl.constexpr):
    """Probabilities times steps in float16; and what code 0 adds to every channel, [1, BG]."""
    EACH: tl.constexpr = len(pickers) // len(p)
    weights, offsets = (), tl.zeros(p[0].shape, tl.float32)
    for i in tl.static_range(len(p)):
        weights += ((p[i] * dot(numbers, pickers[EACH * i], None)).to(tl.float16),)
        if LEVELS == "min_max":
            offsets += p[i] * dot(numbers, pickers[EACH * i + 1], None)
        elif LEVELS == "symmetric":
            offsets -= weights[i].to(tl.float32) * zero_code(width, LEVELS)
    return weights, tl.sum(offsets, 0)[None, :] * (1 / CODE_UNIT)


@triton.jit
def add_values(
    words, width, groups, scales, first, accs, p, numbers, pickers, codebooks,
    D: tl.constexpr, BG: tl.constexpr, SIDES: tl.constexpr, LEVELS: tl.constexpr, VALUE_GROUP: tl.constexpr,
    PLANES: tl.constexpr,
):  # fmt: skip
    """Add levels . (p * steps) + p . offsets, in the unit of `levels`, to `accs`: a [BLOCK, BG] for each block.

    `numbers` is the tile's `token_scales`, unless the channels have groups.
    """
    EACH: tl.constexpr = len(pickers) // len(p)
    j, c, shares = tile_groups(), tl.arange(0, BLOCK), _shares(BG, SIDES, PLANES, LEVELS)
    shifts, table = plane_shifts(words, width, j[None, :], PLANES), level_table(words, width, codebooks, LEVELS)
    if not VALUE_GROUP:
        weights, offset = _fold_scales(p, numbers, pickers, width, LEVELS)
    for start in tl.range(0, D, BLOCK, num_stages=3):
        channels = BLOCK if D // BLOCK * BLOCK == D else D - start
        woven = load_codes(words + start, width, groups, first, j[None, :], c[:, None], channels, shifts, D, PLANES)
        if VALUE_GROUP:
            own = token_scales(scales + start // VALUE_GROUP * groups * 8 * EACH, groups, first, EACH)
            weights, offset = _fold_scales(p, own, pickers, width, LEVELS)
        low, high = (tl.zeros([BLOCK, BG], tl.float32),) * 2
        for f in tl.static_range(8):
            x = levels(woven, table, f, PLANES, LEVELS)
            if f // 2 % 2:
                high = dot(x, weights[_holder(f, SIDES)], high)
            else:
                low = dot(x, weights[_holder(f, SIDES)], low)
        part, summed = offset + low * shares[0] + high * shares[1], ()
        for block in tl.static_range(len(accs)):
            summed += (accs[block] + part * tl.where(start == block * BLOCK, 1.0, 0.0),)
        accs = summed
    return accs
