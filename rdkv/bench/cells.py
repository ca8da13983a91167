"""Running many cells on one prefill."""

from collections.abc import Callable, Sequence

import torch

from rdkv.bench.base import Cell, Record
from rdkv.compress.budget import dense_bits
from rdkv.runtime.cache import TriZoneCache

OUT_OF_MEMORY = "out of memory"


def in_batches(run: Callable[[Sequence[Cell]], list[Record]], cells: Sequence[Cell]) -> list[Record]:
    """A record for each cell: from one batch if that fits in memory, else from halves, else as a failure."""
    try:
        return [{**cell.labels, **record, "error": None} for cell, record in zip(cells, run(cells), strict=True)]
    except torch.OutOfMemoryError:
        pass  # leaving the handler frees the tensors that its traceback holds
    if len(cells) == 1:
        return [{**cells[0].labels, "score": None, "kept": None, "backend": None, "error": OUT_OF_MEMORY}]
    return in_batches(run, cells[: len(cells) // 2]) + in_batches(run, cells[len(cells) // 2 :])


def kept_shares(cache: TriZoneCache, length: int) -> list[float]:
    """For each row, stored bytes over those of its `length` prompt tokens at 16 bits; 1 if it is kept whole."""
    shares = []
    for rows in zip(*(zones.rows for zones in cache.zones), strict=True):
        dense = sum(row.tail.shape[1] * dense_bits(length, row.tail.shape[3]) // 8 for row in rows)
        shares.append(sum(pack.nbytes for row in rows for pack in row.packs) / dense if rows[0].packs else 1.0)
    return shares
