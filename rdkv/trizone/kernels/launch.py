"""The launches of one attention step."""

import math
from collections.abc import Hashable
from functools import lru_cache

import torch
import triton.language as tl
from torch import Tensor

from rdkv.compress import Grids
from rdkv.compress.quantizer import BLOCK
from rdkv.compress.transforms import codebooks, rotation
from rdkv.kernel_tools import Launch, Launches, is_hopper, multiprocessors, next_power_of_2
from rdkv.trizone.kernels.attention import FOLDED_EXTRA, attend_kernel, fold_kernel, merge_kernel
from rdkv.trizone.kernels.uniform import turn_kernel, uniform_kernel
from rdkv.trizone.mixed import KEY_PLANES

TILE_GROUPS = 16
TILE_ROWS = 32
TAIL_TOKENS = 16
PROGRAMS_PER_SM = 8
UNIFORM_PROGRAMS_PER_SM = 24
SPLIT_ROOM = 1.4  # the most splits that a head of wide codes may take, over the mean
MOST_SPLITS = 256
MERGE_ELEMENTS = 8192


@lru_cache(maxsize=256)
def plan(
    queries: torch.Size, heads: int, slots: tuple[Hashable, ...], dtype: torch.dtype, device: torch.device
) -> tuple[int, Launches]:
    """The floats of scratch memory, and the launches."""
    (rows, count, query_heads, dim), hopper = queries, is_hopper(device)
    tokens, group, width = rows * count, query_heads // heads, max(BLOCK, next_power_of_2(dim))
    mixed, dense = slots.count("mixed"), slots.count("dense")
    uniform = len(slots) - mixed - dense

    main_programs = PROGRAMS_PER_SM if mixed or dense or not uniform else PROGRAMS_PER_SM // 4
    main_splits = min(MOST_SPLITS, max(1, main_programs * multiprocessors(device) // (tokens * heads)))
    # Of one row and slot. Several waves of short programs even out what the estimate of work misses.
    programs = UNIFORM_PROGRAMS_PER_SM * multiprocessors(device) // (tokens * max(1, uniform))
    programs = min(MOST_SPLITS // 2 * heads, max(heads, programs))
    room = math.ceil(SPLIT_ROOM * programs / heads)
    splits = main_splits + uniform * room
    parts = tokens * query_heads * len(slots) * (KEY_PLANES * width // 2 + FOLDED_EXTRA.value)
    totals = parts + tokens * query_heads * splits * width
    half, columns = tl.float16 if dtype == torch.float16 else tl.bfloat16, max(8, next_power_of_2(group))
    shared = (count, splits, parts, totals, len(slots), heads, group, dim, width, columns, half, hopper)

    def launch(kernel: object, grid: tuple[int, int, int], *own: object, **options: object) -> Launch:
        return Launch(kernel, grid, *shared, *own, launch_pdl=hopper, **options)

    launches = [
        launch(fold_kernel, (group * mixed + 1, heads, tokens), mixed),
        launch(
            attend_kernel, (main_splits, heads, tokens), mixed, dense, TILE_GROUPS, TILE_ROWS, TAIL_TOKENS,
            num_warps=1, num_stages=2,
        ),
    ]  # fmt: skip
    for grids in dict.fromkeys(slots[mixed + dense :]):
        assert isinstance(grids, Grids)
        first, (keys, values) = slots.index(grids), grids
        key_turn, value_turn = (grid.rotation and rotation(grid.rotation, dim, device) for grid in grids)
        key_grid = (keys.axis == "channel", keys.levels, keys.group)
        launches += [
            launch(turn_kernel, (slots.count(grids) * group, heads, tokens), key_turn, first, *key_grid),
            launch(
                uniform_kernel, (tokens, slots.count(grids), programs), value_turn, codebooks(device),
                first, main_splits + (first - mixed - dense) * room, room,
                *key_grid, values.levels, values.group, values.balanced,
                num_warps=1, num_stages=1,
            ),
        ]  # fmt: skip
    padded_splits = next_power_of_2(splits)
    merge_width = min(width, max(4, MERGE_ELEMENTS // padded_splits))
    merge_grid = (tokens * query_heads, width // merge_width, 1)
    launches.append(launch(merge_kernel, merge_grid, padded_splits, merge_width, num_warps=8 if splits > 16 else 2))
    return totals + tokens * query_heads * splits, Launches(device, *launches)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Tensor,
    tails: Tensor,
    slots: tuple[Hashable, ...],
    scale: float,
) -> Tensor:
    """Append keys and values [B, Q, H, D] to zone C and attend causally with queries [B, Q, H * G, D].

    `segments` is [B, S, H, TABLE_FIELDS], with the kind of each of the S in `slots`. `tails` is [B, TAIL_FIELDS]
    and describes each row's zone C [2, H, capacity, D], which must have room for Q more tokens. Its lengths are
    advanced in place.
    """
    floats, launches = plan(queries.shape, keys.shape[2], slots, queries.dtype, queries.device)
    queries = queries.contiguous()
    scratch, output = queries.new_empty(floats, dtype=torch.float32), torch.empty_like(queries)
    launches((queries, keys.contiguous(), values.contiguous(), segments, tails, scratch, output), float(scale))
    return output
