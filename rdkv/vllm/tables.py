"""The decode kernels' tables at addresses that never change, for steps of one token, captured or not.

Each of the runner's request slots has its lines on the device, which are rewritten only when its buffers change. A
step gathers those of its rows, so that the host's work does not grow with rows times layers.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rdkv.cache.batch import Batch
from rdkv.cache.layers import HeadShape, Layer
from rdkv.cache.store import GRAIN, Store
from rdkv.cache.tables import segment_lines
from rdkv.compress import Method
from rdkv.devices import to_device
from rdkv.trizone.layout import RECENT_FIELDS, TABLE_FIELDS, RecentLine
from rdkv.trizone.sight import Scoring
from rdkv.vllm.sequence import PacedSequence
from rdkv.vllm.settings import Settings

LENGTH = RecentLine._fields.index("length")


@dataclass
class Request:
    sequence: PacedSequence
    lines_end: int = 0  # its slot's lines hold for as long as the sequence is shorter than this


def block_kinds(method: Method) -> list[Hashable]:
    """Of the segments in a block that this method packs, but for a 16-bit tail."""
    if method.unit == "token_channel":
        return ["mixed"]
    if method.whole_heads:
        return [method.quantizer.grids]
    return ["dense" if width == 16 else method.quantizer.grids for width in method.widths if width]


def most_kinds(settings: Settings) -> tuple[Hashable, ...]:
    """Enough for any request, in the kernels' order."""
    method, later_method = settings.policy.method, settings.policy.later_method
    kinds: list[Hashable] = []
    if method is not None:
        blocks = 1 if method.merges else math.ceil(settings.longest / settings.chunk_size)
        kinds += block_kinds(method) * blocks
        if method.quantizer.tail:
            kinds.append("dense")
    if later_method is not None:
        kinds += block_kinds(later_method)
    return tuple(sorted(kinds, key=lambda kind: (kind != "mixed", kind != "dense")))


class SlotTables:
    def __init__(
        self, settings: Settings, shape: HeadShape, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers = settings.layers
        self.places = {layer.number: place for place, layer in enumerate(self.layers)}
        self.kinds = most_kinds(settings)
        self.heads = shape.heads
        self.device = device
        # One more slot serves the rows that pad a captured step: it has no segments, and writes to scratch.
        self.idle_slot = slots
        lines = (len(self.layers), slots + 1)
        self.segments = torch.zeros(*lines, len(self.kinds), self.heads, TABLE_FIELDS, dtype=torch.long, device=device)
        self.recent = torch.zeros(*lines, RECENT_FIELDS, dtype=torch.long, device=device)  # lengths less the sequence's
        self.scratch = Store(torch.zeros(2, shape.heads, GRAIN, shape.dim, dtype=dtype, device=device))
        self.recent[:, self.idle_slot] = torch.tensor(self.scratch.line(0, None), device=device)
        self.step_segments = torch.zeros_like(self.segments)
        self.step_recent = torch.zeros_like(self.recent)

    def point_at(self, rows: int, stepping: dict[int, tuple[int, Request]]) -> None:
        """For a step of this many rows. `stepping` has the slot and the request of each row that is not idle."""
        slots, lengths = numbers = np.zeros((2, rows), np.int64)
        slots[:] = self.idle_slot
        for row, (slot, request) in stepping.items():
            if request.sequence.length >= request.lines_end:
                self._write(slot, request)
            slots[row] = slot
            lengths[row] = request.sequence.length
        device_slots, device_lengths = to_device(numbers, self.device)
        self.step_segments[:, :rows] = self.segments.index_select(1, device_slots)
        self.step_recent[:, :rows] = self.recent.index_select(1, device_slots)
        self.step_recent[:, :rows, LENGTH] += device_lengths

    def _write(self, slot: int, request: Request) -> None:
        sequence = request.sequence
        batch = Batch(self.layers, "triton")
        batch.sequences = [sequence]
        lines, rooms = zip(*(batch.recent_lines(layer, 1) for layer in self.layers), strict=True)
        recent = np.concatenate(lines)
        recent[:, LENGTH] -= sequence.length
        self.recent[:, slot] = to_device(recent, self.device)
        packs = [sequence.stores[layer.number].packs for layer in self.layers]
        self.segments[:, slot] = to_device(segment_lines(packs, self.kinds, self.heads), self.device)
        request.lines_end = sequence.length + min(rooms)

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """For one token of each row, [rows, heads, D]."""
        from rdkv.trizone.kernels.launch import attend

        place = self.places[layer.number]
        tokens = queries[:, None], keys[:, None], values[:, None]
        tables = self.step_segments[place], self.step_recent[place], self.kinds
        return attend(*tokens, *tables, scoring.scale, softcap=scoring.softcap, sinks=scoring.sinks)[:, 0]
