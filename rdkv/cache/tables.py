"""The tables from which the decode kernels learn where each sequence's bytes are."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rdkv.devices import to_device
from rdkv.trizone.layout import TABLE_FIELDS, Packed, tables_of


class Segments(NamedTuple):
    """Of one layer of a batch. A row that lacks a kind of segment has an empty line for it."""

    kinds: tuple[Hashable, ...]  # of each of the S
    table: Tensor  # [B, S, H, TABLE_FIELDS]


def segment_kinds(rows: Iterable[list[Packed]]) -> tuple[Hashable, ...]:
    """Enough for every row: the mixed ones, the dense ones, and then those of each pair of grids."""
    most: Counter[Hashable] = Counter({"mixed": 0, "dense": 0})
    for kinds in dict.fromkeys(tuple(pack.kind for pack in packs) for packs in rows):
        for kind, count in Counter(kinds).items():
            most[kind] = max(most[kind], count)
    return tuple(most.elements())


def segment_lines(rows: list[list[Packed]], kinds: tuple[Hashable, ...], heads: int) -> np.ndarray:
    """[B, S, H, TABLE_FIELDS], for `kinds` that are enough for every row."""
    first_line = {kind: kinds.index(kind) for kind in set(kinds)}
    places = []
    for row, packs in enumerate(rows):
        next_line = dict(first_line)
        for pack in packs:
            places.append(row * len(kinds) + next_line[pack.kind])
            next_line[pack.kind] += 1
    table = np.zeros((len(rows) * len(kinds), heads, TABLE_FIELDS), np.int64)
    if places:
        table[places] = tables_of([pack for packs in rows for pack in packs])
    return table.reshape(len(rows), len(kinds), heads, TABLE_FIELDS)


def segments_of(rows: list[list[Packed]], heads: int, device: torch.device) -> Segments:
    kinds = segment_kinds(rows)
    return Segments(kinds, to_device(segment_lines(rows, kinds, heads), device))
