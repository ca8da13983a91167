"""The sequences that are running together. A batch owns none of their bytes, only the tables that point to them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rdkv.cache.closing import Closing, Host
from rdkv.cache.finite import check_finite, peaks_of
from rdkv.cache.layers import HeadShape, Layer
from rdkv.cache.rows import Arrived, Sight, ahead_in, arrived_in, attend_alone, padded_output, store_and_attend
from rdkv.cache.sequence import Sequence
from rdkv.cache.store import Store
from rdkv.cache.tables import Segments, segments_of
from rdkv.devices import resolve_backend, to_device
from rdkv.errors import RdkvError
from rdkv.trizone.attention import attend_span
from rdkv.trizone.sight import Scoring
from rdkv.trizone.torch_attention import Unpacked

STEP_TOKENS = 32  # up to this many a row go through the decode kernels, which read the packed bytes once for each
STEP_ROWS_AND_TOKENS = 1024  # bounds their scratch memory
UNPACKED_BYTES = 1 << 30


class Batch:
    def __init__(self, layers: tuple[Layer, ...], backend: str) -> None:
        self.layers = layers
        self.backend = backend  # as it was asked for; each layer's follows from its device
        self.sequences: list[Sequence] = []
        self.segments: dict[int, Segments] = {}  # by layer
        self.call_layers: dict[int, Layer] = {}  # whose keys each attention call of a pass reads, from 1
        self.scorings: dict[int, Scoring] = {}  # by layer, as of the last pass
        self.recent_tables: dict[int, Tensor] = {}  # by attention call within a pass; the kernels advance them
        self.table_room = 0  # tokens that those tables can still take
        self.unpacked: dict[tuple, Unpacked] | None = None
        # Of the pass that is under way:
        self.sources: list[int] = []
        self.calls = 0
        self.closing: Closing | None = None
        self.peaks: dict[int, list[Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The tables hold addresses, so a copy builds its own."""
        return vars(self) | {"segments": {}, "recent_tables": {}, "table_room": 0, "unpacked": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.refresh()

    # Rows

    def set_rows(self, sequences: Iterable[Sequence]) -> None:
        """Between two passes, sequences join, leave or change places."""
        self.sequences = list(sequences)
        self.refresh()

    def select(self, rows: Iterable[int]) -> None:
        """A row that repeats becomes a copy."""
        chosen: list[Sequence] = []
        used = set()
        for row in rows:
            chosen.append(self.sequences[row].copy() if row in used else self.sequences[row])
            used.add(row)
        self.set_rows(chosen)

    def refresh(self) -> None:
        """After any change to the rows or to their packs."""
        self.recent_tables = {}
        self.segments = {}
        for layer in self.layers:
            stores = [sequence.stores.get(layer.number) for sequence in self.sequences]
            some = next((store for store in stores if store is not None), None)
            if some is not None:
                packs = [[] if store is None else store.packs for store in stores]
                self.segments[layer.number] = segments_of(packs, some.recent.shape[1], some.recent.device)
        if self.unpacked:
            current = {tuple(store.packs) for one in self.sequences for store in one.stores.values()}
            self.unpacked = {packs: rows for packs, rows in self.unpacked.items() if packs in current}

    @property
    def until_due(self) -> int:
        """The tokens after which some row has a span to close."""
        waits = [one.due.length - one.length for one in self.sequences if one.due is not None]
        return min(waits, default=sys.maxsize)

    @contextmanager
    def keeping_unpacked(self) -> Iterator[None]:
        """For a loop of steps on the PyTorch backend, which otherwise unpacks every segment in every step."""
        outer, self.unpacked = self.unpacked, {}
        try:
            yield
        finally:
            self.unpacked = outer

    # A pass of the model

    def check_settled(self) -> None:
        if self.calls:
            raise RdkvError("the cache's layers disagree: an earlier pass failed, or was another model's; call reset()")

    def begin(self, counts: list[int], prompt_lengths: list[int], sources: list[int] | None = None) -> None:
        """For each sequence: its new tokens, its prompt's length if these are its first, and its row in the pass.

        Forks are the sequences that share such a row, which they can in their first pass alone.
        """
        self.check_settled()
        for sequence, count in zip(self.sequences, counts, strict=True):
            sequence.check_room(count)
        for sequence, count, prompt_length in zip(self.sequences, counts, prompt_lengths, strict=True):
            sequence.begin(count, prompt_length)
        self.sources = sources or list(range(len(counts)))
        self.closing = None
        self.peaks = {}

    def attend(
        self,
        layer: Layer,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
        sight: Sight,
        host: Host,
        is_own: bool = True,
        last_only: bool = False,
    ) -> Tensor:
        """Store keys and values [B, T, H, D], and return the attention output for queries [B, T, H * G, D].

        A layer that shares another's keys is not `is_own`. With `last_only`, only the last token's output is needed.
        """
        backend = resolve_backend(self.backend, keys.device)
        if is_own:
            self._check_fit(layer, keys)
        if layer.budgeted and is_own:
            self._decide(HeadShape.of(queries, keys), host, keys.device)
        is_first = not any(sequence.length for sequence in self.sequences)
        closing = self.closing if layer.budgeted and is_own and self.closing and self.closing.groups else None
        if is_own:
            self.scorings[layer.number] = scoring
            # A single token on a GPU is not checked: that would wait for the device in every step.
            if (keys.shape[1] > 1 or not keys.is_cuda or is_first) and not (closing and closing.covers_all):
                self.peaks[layer.number] = peaks_of(keys, values)
        self.calls += 1
        self.call_layers[self.calls] = layer

        rows, count = keys.shape[:2]
        is_step = count == 1 or (count <= STEP_TOKENS and rows * count <= STEP_ROWS_AND_TOKENS)
        if is_first:
            is_plain = sight.real is None and sight.ahead is None
            asking = queries[:, -1:] if last_only and is_plain else queries
            output = attend_alone(asking, keys, values, scoring, sight, layer, backend)
        elif backend == "triton" and is_step and sight.real is None and sight.ahead is None and self._all_begun():
            output = self._attend_step(layer, queries, keys, values, scoring)
        else:
            output = self._attend_rows(layer, queries, keys, values, scoring, sight, backend)
        if closing or (is_first and is_own):
            arrived = [arrived_in(queries, keys, values, sight, source) for source in self.sources]
            if is_first:
                self._open_stores(layer, arrived, closing)
            if closing:
                closing.add(layer, arrived, scoring)
        return output[:, -1:] if last_only else output

    def end(self) -> None:
        """After the last layer: finish the spans that closed, and count the new tokens."""
        check_finite(self.peaks)
        closing, self.closing, self.peaks = self.closing, None, {}
        spans = closing.spans if closing else [None] * len(self.sequences)
        if closing:
            closing.finish(self.scorings)
        is_plain_step = all(one.length and one.arriving == 1 for one in self.sequences)
        for sequence, span in zip(self.sequences, spans, strict=True):
            sequence.end(closed_span=span is not None)
        self.calls = 0
        self.table_room -= 1
        if not self.segments or any(span is not None for span in spans):
            self.refresh()
        elif not is_plain_step or self.table_room <= 0:
            self.recent_tables = {}

    def _all_begun(self) -> bool:
        return all(sequence.length for sequence in self.sequences)

    def _decide(self, shape: HeadShape, host: Host, device: torch.device) -> None:
        if self.closing is None:
            self.closing = Closing(self.sequences, self.sources, shape, host, self.backend, device)
            return
        first = self.sequences[0].shape
        if first is not None and (shape.heads, shape.dim) != (first.heads, first.dim):
            raise RdkvError("this model's full-attention layers differ in their heads, which rdkv does not support")

    def _check_fit(self, layer: Layer, keys: Tensor) -> None:
        """A loaded cache follows the model to its device. Any other difference is a mistake."""
        store = self.sequences[-1].stores.get(layer.number)
        if store is None:
            return
        if keys.dtype != store.recent.dtype:
            raise RdkvError(f"the cache was filled in {store.recent.dtype}, but the model now runs in {keys.dtype}")
        if keys.device != store.recent.device:
            for sequence in self.sequences:
                sequence.stores[layer.number] = sequence.stores[layer.number].copy(keys.device, own_packs=False)
            packs = [sequence.stores[layer.number].packs for sequence in self.sequences]
            self.segments[layer.number] = segments_of(packs, keys.shape[2], keys.device)

    def _open_stores(self, layer: Layer, arrived: list[Arrived], closing: Closing | None) -> None:
        waiting: dict[int, Store] = {}  # forks whose tokens wait to be compressed never write, so they share a buffer
        for row, (sequence, source) in enumerate(zip(self.sequences, self.sources, strict=True)):
            keys, values = arrived[row].keys.transpose(0, 1), arrived[row].values.transpose(0, 1)
            waits = closing is not None and closing.waits(row)
            if waits and source in waiting:
                sequence.stores[layer.number] = Store(waiting[source].recent)
            elif closing is not None and closing.takes_prompt(row):
                sequence.open_store(layer, keys[:, :0], values[:, :0])
            elif waits:
                waiting[source] = sequence.open_store(layer, keys, values)
            else:
                sequence.open_store(layer, keys, values)

    def recent_lines(self, layer: Layer, count: int) -> tuple[np.ndarray, int]:
        """Make room for `count` more tokens. Returns each row's RecentLine, and how many tokens all have room for."""
        lines, room = [], sys.maxsize
        for sequence in self.sequences:
            store, due = sequence.stores[layer.number], sequence.due if layer.budgeted else None
            store.reserve(sequence.length, count, due)
            lines.append(store.line(sequence.length, due))
            room = min(room, store.offset + store.capacity - sequence.length)
        return np.array(lines, np.int64), room

    def _attend_step(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """A layer that shares another's keys has a table of its own, and writes the same tokens to the same place."""
        from rdkv.trizone.kernels.launch import attend

        count = keys.shape[1]
        if count > 1 or self.calls not in self.recent_tables:
            lines, room = self.recent_lines(layer, count)
            self.table_room = min(room, self.table_room) if self.recent_tables else room
            self.recent_tables[self.calls] = to_device(lines, keys.device)
        kinds, table = self.segments[layer.number]
        recent = self.recent_tables[self.calls]
        return attend(
            queries, keys, values, table, recent, kinds, scoring.scale, softcap=scoring.softcap, sinks=scoring.sinks
        )

    def _attend_rows(
        self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, sight: Sight, backend: str
    ) -> Tensor:
        self.recent_tables = {}
        outputs = []
        for row, sequence in enumerate(self.sequences):
            new = arrived_in(queries, keys, values, sight, row)
            if layer.number not in sequence.stores:
                sequence.open_store(layer, new.keys[:0].transpose(0, 1), new.values[:0].transpose(0, 1))
            if not sequence.arriving:
                outputs.append(new.queries)
                continue
            packs = self._readable(sequence.stores[layer.number], backend)
            outputs.append(store_and_attend(sequence, layer, new, scoring, backend, packs, ahead_in(sight, row)))
        return padded_output(outputs, queries, sight)

    def _readable(self, store: Store, backend: str) -> list:
        packs = store.packs
        if self.unpacked is None or backend != "torch" or not packs:
            return packs
        key = tuple(packs)
        if key not in self.unpacked:
            if sum(rows.nbytes for rows in self.unpacked.values()) >= UNPACKED_BYTES:
                return packs
            self.unpacked[key] = Unpacked(packs)
        return [self.unpacked[key]]

    def peek(self, row: int, layer: Layer, new: Arrived, scoring: Scoring) -> Tensor:
        """The output for tokens that would follow a row's, which are not stored."""
        sequence = self.sequences[row]
        store = sequence.stores[layer.number]
        held_keys, held_values = store.exact(sequence.new_length)
        keys = torch.cat([held_keys, new.keys.transpose(0, 1)], 1).transpose(0, 1)
        values = torch.cat([held_values, new.values.transpose(0, 1)], 1).transpose(0, 1)
        backend = resolve_backend(self.backend, keys.device)
        return attend_span(new.queries[None], keys[None], values[None], scoring, store.reach(), backend, store.packs)

    # Steps that a captured graph takes, from copies of the tables

    def advance(self, count: int) -> None:
        for sequence in self.sequences:
            sequence.length += count
        self.recent_tables = {}

    def close_due(self, host: Host) -> None:
        """Compress the spans that those steps have filled."""
        if self.until_due > 0:
            return
        rows = len(self.sequences)
        self.begin([0] * rows, [0] * rows)
        first = self.sequences[0]
        assert first.shape is not None
        self.closing = Closing(self.sequences, self.sources, first.shape, host, self.backend, first.lead.recent.device)
        self.calls = 1
        for layer in first.budgeted:
            self.closing.add(layer, None, self.scorings[layer.number])
        self.end()
