"""Running many cells on one prefill."""

from collections.abc import Callable, Sequence

import torch

from rdkv.bench.base import Cell, Record, Setup
from rdkv.compress.budget import dense_bits
from rdkv.errors import RdkvError
from rdkv.runtime.cache import TriZoneCache

OUT_OF_MEMORY = "out of memory"

Run = Callable[[Sequence[Cell]], list[Record]]


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _failed(cell: Cell, cause: str) -> Record:
    return {**cell.labels, "score": None, "kept": None, "backend": None, "error": cause}


def _in_batches(run: Run, cells: Sequence[Cell]) -> list[Record]:
    try:
        return [{**cell.labels, **record, "error": None} for cell, record in zip(cells, run(cells), strict=True)]
    except (RuntimeError, MemoryError) as error:  # leaving the handler frees the tensors that its traceback holds
        if not is_out_of_memory(error):
            raise
    if len(cells) == 1:
        return [_failed(cells[0], OUT_OF_MEMORY)]
    return _in_batches(run, cells[: len(cells) // 2]) + _in_batches(run, cells[len(cells) // 2 :])


def run_cells(run: Run, cells: Sequence[Cell], setup: Setup, length: int, compressed: int) -> list[Record]:
    """A record for each cell: from one batch if that fits in memory, else from halves, else as a failure.

    A cell whose budget cannot hold this one sample fails too, and the run goes on.
    """
    records, possible = {}, []
    for cell in cells:
        try:
            setup.check_length(length, compressed, [cell])
            possible.append(cell)
        except RdkvError as error:
            records[cell.labels["cell"]] = _failed(cell, str(error))
    records |= {record["cell"]: record for record in (_in_batches(run, possible) if possible else [])}
    return [records[cell.labels["cell"]] for cell in cells]


def kept_shares(cache: TriZoneCache, length: int) -> list[float]:
    """For each row, stored bytes over those of its `length` prompt tokens at 16 bits; 1 if it is kept whole."""
    shares = []
    for layers in zip(*(zones.rows for zones in cache.zones), strict=True):
        rows = [row for row in layers if row.packs]  # sliding layers beside full ones are not under the budget
        dense = sum(row.tail.shape[1] * dense_bits(length, row.tail.shape[3]) // 8 for row in rows)
        shares.append(sum(pack.nbytes for row in rows for pack in row.packs) / dense if rows else 1.0)
    return shares


def held_tokens(cache: TriZoneCache) -> list[float]:
    """For each row, all the bytes of the prompt and of later tokens, in 16-bit tokens for each head."""
    held = []
    for layers in zip(*(zones.rows for zones in cache.zones), strict=True):
        size = sum(row.tail.nbytes + sum(pack.nbytes for pack in row.packs + row.blocks) for row in layers)
        held.append(size / sum(row.tail.shape[1] * dense_bits(1, row.tail.shape[3]) // 8 for row in layers))
    return held
