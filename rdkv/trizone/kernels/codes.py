"""From the planes of a uniform segment to float16 levels, two numbers an instruction.

The planes of a tile are first woven into words that hold whole codes: four nibbles each for widths up to 4,
else two bytes. A code is then set into the mantissa of 1024.0, or looked up in a codebook.
"""

import triton
import triton.language as tl

from rdkv.kernel_tools import INTERPRETED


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
def load_codes(words, width, groups, first, j, c, channels, D: tl.constexpr, PLANES: tl.constexpr):
    """Woven words for groups `first + j` and the channels `c` below `channels`; j and c broadcast to the tile."""
    planes = ()
    for plane in tl.static_range(PLANES):
        inside = (j < groups - first) & (c < channels)
        if plane < PLANES // 2:
            planes += (tl.load(words + (plane * groups + first) * D + (j * D + c), inside, other=0),)
        else:
            half = (width == 2 * plane + 1).to(tl.int32)
            at = words + (plane * groups + (first >> half)) * D + ((j >> half) * D + c)
            high = (j & half) * 0x5555
            low = tl.where(half == 1, 0x5555 - high, 0xFFFF)
            planes += (
                _pick(tl.load(at, inside & (width > 2 * plane), other=0), low.to(tl.uint16), high.to(tl.uint16)),
            )
    even, odd = _weave(planes[0], planes[1], 2, 0x3333), _weave(planes[1], planes[0], -2, 0xCCCC)
    if PLANES == 2:
        woven = (even, odd)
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


@triton.jit
def levels(woven, width, codebooks, FIELD: tl.constexpr, PLANES: tl.constexpr, LEVELS: tl.constexpr):
    """The float16 levels of the tokens 8 j + FIELD."""
    SHIFT: tl.constexpr = FIELD // PLANES * 2 * PLANES
    MASK: tl.constexpr = 4**PLANES - 1
    words = woven[FIELD % PLANES]
    if LEVELS == "gaussian":
        codebook = codebooks + (1 << width)
        if INTERPRETED:
            x = tl.load(codebook + ((words >> SHIFT) & MASK).to(tl.int32))
        else:
            x = tl.inline_asm_elementwise(
                _lookup_ptx(SHIFT, MASK), "=r,r,l,l", [words, codebook.to(tl.int64)], tl.float16, True, 2
            )
    else:
        zero = ((1 << (width - 1)) - 1) * (LEVELS == "symmetric")
        if INTERPRETED:
            x = (((words >> SHIFT) & MASK).to(tl.int32) - zero).to(tl.float16)
        else:
            origin = (-zero - (1024 >> SHIFT % 8)).to(tl.float16)
            x = tl.inline_asm_elementwise(_step_ptx(SHIFT, MASK), "=r,r,r", [words, origin], tl.float16, True, 2)
    return x
