"""One layer's cache for a batch: each row's packed zones A and B, its dense zone C, and attention over them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rdkv.devices import triton_runs_on
from rdkv.errors import RdkvError, check_choice
from rdkv.trizone import torch_attention
from rdkv.trizone.layout import TABLE_FIELDS, Packed

BACKENDS = ("auto", "triton", "torch")
TAIL_GRAIN = 64  # zone C grows by an eighth, and by at least this many tokens
TOKENS_AT_ONCE = 512  # new tokens of all rows in one pass; bounds the scratch memory of a long turn


def resolve_backend(backend: str, device: torch.device) -> str:
    """`auto` is Triton wherever it can run; asking for Triton where it cannot is an error."""
    check_choice("backend", backend, BACKENDS)
    if backend == "auto":
        return "triton" if triton_runs_on(device) else "torch"
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if backend == "triton" and not (triton_runs_on(device) or interpreted):
        raise RdkvError(
            "backend=triton needs an NVIDIA GPU (Ampere or later) and the triton package, but the model runs on "
            f"{device}; use backend=torch"
        )
    return backend


@dataclass
class Row:
    packs: tuple[Packed, ...]
    tail: Tensor  # zone C: keys and values [2, H, capacity, D] in the model's dtype
    length: int = 0  # tokens in the tail
    whole_prompt: int = 0  # of those, the leading ones that are a prompt kept uncompressed

    @classmethod
    def packed(cls, packs: Sequence[Packed], dtype: torch.dtype) -> "Row":
        first = packs[0]
        return cls(tuple(packs), first.pool.new_empty(2, len(first.extents), 0, first.dim, dtype=dtype))

    @classmethod
    def whole(cls, keys: Tensor, values: Tensor) -> "Row":
        return cls((), torch.stack([keys, values]), keys.shape[1], keys.shape[1])

    @property
    def whole_prompt_bytes(self) -> int:
        return self.tail[:, :, : self.whole_prompt].nbytes

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens."""
        needed = self.length + count
        if needed <= self.tail.shape[2]:
            return
        _, heads, _, dim = self.tail.shape
        grown = self.tail.new_empty(2, heads, needed + max(TAIL_GRAIN, (needed - self.whole_prompt) // 8), dim)
        grown[:, :, : self.length] = self.tail[:, :, : self.length]
        self.tail = grown


def _to_device(numbers: list[Any], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64).to(device, non_blocking=True)


class Zones:
    def __init__(self, rows: Sequence[Row], backend: str) -> None:
        self.rows = list(rows)
        self.device = self.rows[0].tail.device
        self.backend = resolve_backend(backend, self.device)
        heads, most = self.rows[0].tail.shape[1], max(len(row.packs) for row in self.rows)
        empty = [[0] * TABLE_FIELDS] * heads
        table = [[pack.table() for pack in row.packs] + [empty] * (most - len(row.packs)) for row in self.rows]
        self.segments = _to_device(table, self.device).view(len(self.rows), most, heads, TABLE_FIELDS)
        self._tails: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The tables hold addresses, so a copy builds its own."""
        return Zones, (self.rows, self.backend)

    @property
    def nbytes(self) -> int:
        """All that is held for the prompt. Rows that share a pack, as beams do, count it once."""
        pools = sum(pack.pool.nbytes for pack in {pack for row in self.rows for pack in row.packs})
        return pools + self.segments.nbytes + sum(row.whole_prompt_bytes for row in self.rows)

    @property
    def new_token_bytes(self) -> int:
        """The rest: zone C with its spare room, and the kernel's table of it."""
        table = 0 if self._tails is None else self._tails.nbytes
        return table + sum(row.tail.nbytes - row.whole_prompt_bytes for row in self.rows)

    def select(self, indices: Iterable[int]) -> "Zones":
        """These rows, for use in place of this object. A row that repeats gets a zone C of its own."""
        rows, used = [], set()
        for index in indices:
            row = self.rows[index]
            rows.append(replace(row, tail=row.tail.clone()) if index in used else row)
            used.add(index)
        return Zones(rows, self.backend)

    def tail_table(self, count: int) -> list[list[int]]:
        """Make room for `count` more tokens in every row, and describe zone C for the kernel."""
        for row in self.rows:
            row.reserve(count)
        return [[row.tail.data_ptr(), row.tail.shape[2], row.length, 0] for row in self.rows]

    def advance(self, count: int) -> None:
        """Count tokens that were written (or, if negative, dropped) without `attend`."""
        for row in self.rows:
            row.length += count
            row.whole_prompt = min(row.whole_prompt, row.length)
        self._tails = None

    @torch.no_grad()
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Append keys and values [B, Q, H, D]; return causal attention for queries [B, Q, H * G, D]."""
        count, at_once = queries.shape[1], max(1, TOKENS_AT_ONCE // len(self.rows))
        if count > at_once:
            chunks = zip(*(x.split(at_once, dim=1) for x in (queries, keys, values)), strict=True)
            return torch.cat([self.attend(q, k, v, scale) for q, k, v in chunks], dim=1)
        if self.backend == "triton":
            from rdkv.trizone.kernels.attention import attend

            if self._tails is None or any(row.length + count > row.tail.shape[2] for row in self.rows):
                self._tails = _to_device(self.tail_table(count), self.device)
            with torch.cuda.device_of(queries):  # Triton launches on the current device
                output = attend(queries, keys, values, self.segments, self._tails, scale)
        else:
            output = torch.stack([_attend_row(*x, scale) for x in zip(self.rows, queries, keys, values, strict=True)])
        for row in self.rows:
            row.length += count
        return output


def _attend_row(row: Row, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    row.reserve(len(keys))
    tail_keys, tail_values = row.tail[0, :, : row.length + len(keys)], row.tail[1, :, : row.length + len(keys)]
    with torch.inference_mode():  # the only mode that may write to a tail, whichever mode made it
        tail_keys[:, row.length :], tail_values[:, row.length :] = keys.transpose(0, 1), values.transpose(0, 1)
    return torch_attention.attend(queries.transpose(0, 1), row.packs, tail_keys, tail_values, scale).transpose(0, 1)
