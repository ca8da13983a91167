"""From the planes of a uniform segment to float16 levels, two numbers an instruction.

The planes of a tile are first woven into words that hold whole codes: four nibbles each for widths up to 4,
else two bytes. A code is then set into the mantissa of 1024.0, or looked up in a codebook.

All this must run in the tensor cores' own layout, or every field would pass through shared memory. Triton arranges
that only for arithmetic whose inputs are all constants or loads, so any other input goes through `as_loaded`.
"""

import triton
import triton.language as tl

from rdkv.kernel_tools import INTERPRETED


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
def _pick(words, low, high):
    """The bits under `low`, and those just above `high` moved down: a full plane, or one row of a half plane."""
    if INTERPRETED:
        picked = (words & low) | ((words >> 1) & high)
    else:
        picked = tl.inline_asm_elementwise(
            "{ .reg .b32 t; shr.u32 t, $1, 1; and.b32 t, t, $3; lop3.b32 $0, $1, $2, t, 0xEA; }",
            "=r,r,r,r", [words, low, high], tl.uint16, True, 2,
        )  # fmt: skip
    return picked


@triton.jit
def plane_masks(words, width, j, PLANES: tl.constexpr):
    """For `_pick`, of each plane that may be a half one. `j` is the column or the row of a tile's groups."""
    masks = ()
    for plane in tl.static_range(1 if PLANES == 2 else 2, PLANES):
        half = (width == 2 * plane + 1).to(tl.int32)
        high = (j & half) * 0x5555
        low = tl.where(half == 1, 0x5555 - high, 0xFFFF)
        masks += (as_loaded(low.to(tl.uint16), words, width), as_loaded(high.to(tl.uint16), words, width))
    return masks


@triton.jit
def load_codes(words, width, groups, first, j, c, channels, masks, D: tl.constexpr, PLANES: tl.constexpr):
    """Woven words for groups `first + j` and the channels `c` below `channels`; j and c broadcast to the tile.

    2 planes serve the widths 2 to 4, and 3 or 4 planes those from 5 up.
    """
    WHOLE: tl.constexpr = PLANES - len(masks) // 2
    planes, inside = (), (j < groups - first) & (c < channels)
    for plane in tl.static_range(WHOLE):
        planes += (tl.load(words + (plane * groups + first) * D + (j * D + c), inside, other=0),)
    for upper in tl.static_range(PLANES - WHOLE):
        place = WHOLE + upper
        half = (width == 2 * place + 1).to(tl.int32)
        at = words + (place * groups + (first >> half)) * D + ((j >> half) * D + c)
        planes += (_pick(tl.load(at, inside & (width > 2 * place), other=0), masks[2 * upper], masks[2 * upper + 1]),)
    even, odd = _weave(planes[0], planes[1], 2, 0x3333), _weave(planes[1], planes[0], -2, 0xCCCC)
    if PLANES == 2:
        woven = (even, odd)
    elif PLANES == 3:  # the top two bits of each byte are left over, and no reader looks at them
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
def _step_ptx(shift, mask):
    """A byte's high nibble stays where it is, as 1024 + 16 code, so that it shares the low nibble's shift."""
    field = f"shr.u32 t, $1, {shift // 8 * 8}; lop3.b32 t, t, {(mask << shift % 8) * 0x10001}, 0x64006400, 0xEA;"
    unit = 0x2C002C00 if shift % 8 else 0x3C003C00
    return f"{{ .reg .b32 t, u; {field} mov.b32 u, {unit}; fma.rn.f16x2 $0, t, u, $2; }}"


@triton.constexpr_function
def _lookup_ptx(shift, mask):
    loads = "".join(
        f"shr.u32 t, $1, {shift + 16 * i}; and.b32 t, t, {mask}; mad.wide.u32 p, t, 2, $2; ld.global.nc.b16 h{i}, [p]; "
        for i in range(2)
    )
    return f"{{ .reg .b32 t; .reg .b64 p; .reg .b16 h0, h1; {loads}mov.b32 $0, {{h0, h1}}; }}"


@triton.constexpr_function
def _shuffle_ptx(shift):
    """A codebook of 64 held by the warp, two levels in each lane."""
    lines = ["mov.u32 t, %laneid", "mad.wide.u32 p, t, 4, $2", "ld.global.nc.b32 pair, [p]"]
    for lane in range(2):
        lines += [f"shr.u32 t, $1, {shift + 16 * lane + 1}", f"shfl.sync.idx.b32 x{lane}, pair, t, 31, -1"]
    lines += ["and.b32 t, $1, 0x01010101", f"prmt.b32 t, t, 0, {0x4431 if shift else 0x4420}"]
    lines += ["mad.lo.u32 t, t, 0x22, 0x5410", "prmt.b32 $0, x0, x1, t"]
    return f"{{ .reg .b32 t, pair, x<2>; .reg .b64 p; {'; '.join(lines)}; }}"


@triton.constexpr_function
def _permute_ptx(nibble):
    """A codebook of 16 held in registers. A word's four nibbles repeat most of this, which the assembler shares."""
    lines = ["and.b32 s0, $1, 0x77777777", "shr.u32 m0, $1, 3", "and.b32 m0, m0, 0x11111111"]
    lines += ["shr.u32 s1, s0, 16", "shr.u32 m1, m0, 16"]
    for k in range(4):  # the low and the high bytes of four levels
        lines += [f"mov.b64 {{a, b}}, ${2 + 2 * k}", f"prmt.b32 l{k}, a, b, 0x6420", f"prmt.b32 h{k}, a, b, 0x7531"]
    for lane in range(2):
        lines.append(f"prmt.b32 upper, 0xFF00, 0, m{lane}")
        for byte in "lh":
            lines += [f"prmt.b32 a, {byte}0, {byte}1, s{lane}", f"prmt.b32 b, {byte}2, {byte}3, s{lane}"]
            lines.append(f"lop3.b32 {byte}, a, b, upper, 0xD8")
        lines.append(f"prmt.b32 p{lane}, l, h, {0x7362 if nibble // 2 else 0x5140}")
    lines.append(f"prmt.b32 $0, p0, p1, {0x7632 if nibble % 2 else 0x5410}")
    return f"{{ .reg .b32 a, b, l, h, upper, s<2>, m<2>, p<2>, l<4>, h<4>; {'; '.join(lines)}; }}"


@triton.jit
def level_table(words, width, codebooks, PLANES: tl.constexpr, LEVELS: tl.constexpr):
    """What `levels` needs: the level of code 0 for each nibble of a byte, a whole codebook, or its address."""
    one, table = tl.zeros([1, 1], tl.int32), ()
    if LEVELS != "gaussian":
        zero = one + ((1 << (width - 1)) - 1) * (LEVELS == "symmetric")
        for nibble in tl.static_range(2):
            table += (as_loaded((-zero - (1024 >> 4 * nibble)).to(tl.float16), words, width),)
    elif PLANES == 2 and not INTERPRETED:
        for k in tl.static_range(4):
            table += (tl.load((codebooks + (1 << width)).to(tl.pointer_type(tl.int64)) + (one + k)),)
    else:
        table += (as_loaded((codebooks + (1 << width)).to(tl.int64) + one, words, width),)
    return table


@triton.jit
def levels(woven, table, FIELD: tl.constexpr, PLANES: tl.constexpr, LEVELS: tl.constexpr):
    """The float16 levels of the tokens 8 j + FIELD."""
    SHIFT: tl.constexpr = FIELD // len(woven) * 2 * len(woven)
    MASK: tl.constexpr = 4**PLANES - 1
    words = woven[FIELD % len(woven)]
    if INTERPRETED:
        codes = ((words >> SHIFT) & MASK).to(tl.int32)
        if LEVELS == "gaussian":
            x = tl.load(table[0].to(tl.pointer_type(tl.float16)) + codes)
        else:
            x = codes.to(tl.float16) + (table[0] + 1024)
    elif LEVELS != "gaussian":
        origin = table[SHIFT % 8 // 4]
        x = tl.inline_asm_elementwise(_step_ptx(SHIFT, MASK), "=r,r,r", [words, origin], tl.float16, True, 2)
    elif PLANES == 2:
        operands = [words, table[0], table[1], table[2], table[3]]
        x = tl.inline_asm_elementwise(_permute_ptx(SHIFT // 4), "=r,r,l,l,l,l,l,l,l,l", operands, tl.float16, True, 2)
    elif PLANES == 3:
        x = tl.inline_asm_elementwise(_shuffle_ptx(SHIFT), "=r,r,l,l", [words, table[0]], tl.float16, True, 2)
    else:
        x = tl.inline_asm_elementwise(_lookup_ptx(SHIFT, MASK), "=r,r,l,l", [words, table[0]], tl.float16, True, 2)
    return x
