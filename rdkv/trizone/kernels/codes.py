"""From the planes of a uniform segment to float16 operands, two numbers an instruction.

The planes of a tile are first woven into words that hold whole codes: four nibbles each for widths up to 4,
else two bytes. A code is then masked and read as a float16 subnormal, as in `mixed`, or looked up in a codebook.

All this must run in the tensor cores' own layout, or every field would pass through shared memory. Triton arranges
that only for arithmetic whose inputs are all constants or loads, so any other input goes through `as_loaded`.
"""

import triton
import triton.language as tl

from rdkv.kernel_tools import INTERPRETED

GROUPS = tl.constexpr(16)  # in a tile


@triton.jit
def as_loaded(x, words, width):
    """A small 2D tensor, as the result of a load that reads nothing: no width is negative."""
    return tl.load(words.to(tl.pointer_type(x.dtype)) + tl.zeros(x.shape, tl.int32), width < 0, other=x)


@triton.constexpr_function
def _weave_ptx(shift, mask):
    move = f"shl.b32 t, $2, {shift}" if shift > 0 else f"shr.u32 t, $2, {-shift}"
    return f"{{ .reg .b32 t; {move}; lop3.b32 $0, $1, t, {mask * 0x10001}, 0xE4; }}"


@triton.jit
def _weave(kept, moved, SHIFT: tl.constexpr, MASK: tl.constexpr):
    """The bits of `kept` under MASK; elsewhere those of `moved`, shifted left by SHIFT."""
    if INTERPRETED:
        woven = ((kept & MASK) | ((moved << SHIFT if SHIFT > 0 else moved >> -SHIFT) & (0xFFFF - MASK))).to(tl.uint16)
    else:
        woven = tl.inline_asm_elementwise(_weave_ptx(SHIFT, MASK), "=r,r,r", [kept, moved], tl.uint16, True, 2)
    return woven


@triton.jit
def _drop(words, bits):
    """`words >> bits` for 0 or 1 bits, with any bit shifted in. Neighbours in a register share their `bits`."""
    if INTERPRETED:
        dropped = (words >> bits).to(tl.uint16)
    else:
        dropped = tl.inline_asm_elementwise("shr.u32 $0, $1, $2;", "=r,r,r,r", [words, bits], tl.uint16, True, 2)
    return dropped


@triton.jit
def tile_groups():
    """The order of a tile's groups: the even ones first, since neighbours must read a half plane alike."""
    row = tl.arange(0, GROUPS)
    return row % (GROUPS // 2) * 2 + row // (GROUPS // 2)


@triton.jit
def plane_shifts(words, width, j, PLANES: tl.constexpr):
    """For each plane that may be a half one, 1 where a group's bits are the high ones of their fields."""
    shifts = ()
    for plane in tl.static_range(1 if PLANES == 2 else 2, PLANES):
        shifts += (as_loaded(j & (width == 2 * plane + 1).to(tl.int32), words, width),)
    return shifts


@triton.jit
def load_codes(words, width, groups, first, j, c, channels, shifts, D: tl.constexpr, PLANES: tl.constexpr):
    """Woven words for groups `first + j` and the channels `c` below `channels`; j and c broadcast to the tile.

    2 planes serve the widths 2 to 4, and 3 or 4 planes those from 5 up. A code's bits past `width` are arbitrary.
    """
    WHOLE: tl.constexpr = PLANES - len(shifts)
    planes, inside = (), (j < groups - first) & (c < channels)
    for plane in tl.static_range(WHOLE):
        planes += (tl.load(words + (plane * groups + first) * D + (j * D + c), inside, other=0),)
    for upper in tl.static_range(PLANES - WHOLE):
        place = WHOLE + upper
        half = (width == 2 * place + 1).to(tl.int32)
        at = words + (place * groups + (first >> half)) * D + ((j >> half) * D + c)
        planes += (_drop(tl.load(at, inside & (width > 2 * place), other=0), shifts[upper]),)
    even, odd = _weave(planes[0], planes[1], 2, 0x3333), _weave(planes[1], planes[0], -2, 0xCCCC)
    if PLANES == 2:
        woven = (even, odd)
    elif PLANES == 3:
        woven = (
            _weave(even, planes[2], 4, 0x0F0F), _weave(odd, planes[2], 2, 0x0F0F),
            _weave(planes[2], even, -4, 0xF0F0), _weave(_weave(odd, odd, -4, 0), planes[2], -2, 0x0F0F),
        )  # fmt: skip
    else:
        top_even, top_odd = _weave(planes[2], planes[3], 2, 0x3333), _weave(planes[3], planes[2], -2, 0xCCCC)
        woven = (
            _weave(even, top_even, 4, 0x0F0F), _weave(odd, top_odd, 4, 0x0F0F),
            _weave(top_even, even, -4, 0xF0F0), _weave(top_odd, odd, -4, 0xF0F0),
        )  # fmt: skip
    return woven


@triton.constexpr_function
def _subnormal_ptx(shift):
    """A byte's high nibble stays where it is, so that it shares the low nibble's shift."""
    field = f"shr.u32 t, $1, {shift // 8 * 8}; mul.lo.u32 m, $2, {0x10001 << shift % 8}; and.b32 $0, t, m;"
    return f"{{ .reg .b32 t, m; {field} }}"


@triton.constexpr_function
def _codebook_ptx(shift, planes):
    """The warp holds a codebook of up to 16 levels one to a lane, and one of up to 64 two to a lane.

    A shuffle reads 5 bits of its index, so the codebook is repeated across the lanes and no code needs a mask.
    Larger codebooks are read from memory.
    """
    lines = []
    if planes == 4:
        for i in range(2):
            lines += [f"shr.u32 t, $1, {shift + 16 * i}", "and.b32 t, t, $2", "mad.wide.u32 p, t, 2, $4"]
            lines.append(f"ld.global.nc.u16 x{i}, [p]")
    else:
        pairs = planes - 2
        lines += ["mov.u32 t, %laneid", f"shl.b32 t, t, {pairs}", "and.b32 t, t, $2", "mad.wide.u32 p, t, 2, $4"]
        lines.append(f"ld.global.nc.u{16 << pairs} held, [p]")
        for i in range(2):
            lines += [f"shr.u32 t, $1, {shift + 16 * i + pairs}", f"shfl.sync.idx.b32 x{i}, held, t, 31, -1"]
    if planes == 3:  # a code's lowest bit picks one of the pair
        lines += ["and.b32 t, $1, 0x01010101", f"prmt.b32 t, t, 0, {0x4431 if shift else 0x4420}"]
        lines += ["mad.lo.u32 t, t, 0x22, 0x5410", "prmt.b32 $0, x0, x1, t"]
    else:
        lines.append("mad.lo.u32 $0, x1, 0x10000, x0")
    return f"{{ .reg .b32 t, held, x<2>; .reg .b64 p; {'; '.join(lines)}; }}"


@triton.jit
def zero_code(width, LEVELS: tl.constexpr):
    """The code that symmetric levels count from."""
    return ((1 << (width - 1)) - 1).to(tl.float32) if LEVELS == "symmetric" else 0.0


@triton.jit
def level_table(words, width, codebooks, LEVELS: tl.constexpr):
    """What `levels` needs: the mask of a code, and the address of any codebook."""
    one = tl.zeros([1, 1], tl.int32)
    table = (as_loaded(one + (1 << width) - 1, words, width),)
    if LEVELS == "gaussian":
        table += (as_loaded((codebooks + (1 << width)).to(tl.int64) + one, words, width),)
    return table


@triton.jit
def levels(woven, table, FIELD: tl.constexpr, PLANES: tl.constexpr, LEVELS: tl.constexpr):
    """The tokens 8 j + FIELD in float16: a codebook's levels, or else codes / CODE_UNIT.

    With 2 planes, the codes of the *high* fields 2, 3, 6 and 7 come times 16.
    """
    SHIFT: tl.constexpr = FIELD // len(woven) * 2 * len(woven)
    words = woven[FIELD % len(woven)]
    if INTERPRETED:
        codes = (words >> SHIFT).to(tl.int32) & table[0]
        if LEVELS == "gaussian":
            x = tl.load(table[1].to(tl.pointer_type(tl.float16)) + codes)
        else:
            x = (codes << SHIFT % 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif LEVELS != "gaussian":
        x = tl.inline_asm_elementwise(_subnormal_ptx(SHIFT), "=r,r,r,r", [words, table[0]], tl.float16, True, 2)
    else:
        operands = [words, table[0], table[1]]
        x = tl.inline_asm_elementwise(_codebook_ptx(SHIFT, PLANES), "=r,r,r,r,l,l", operands, tl.float16, True, 2)
    return x
