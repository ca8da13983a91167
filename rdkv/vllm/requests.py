"""The running requests of one worker, and a pass of the model over some of them. This file needs no vLLM."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from rdkv.cache.batch import Batch
from rdkv.cache.layers import HeadShape, Layer
from rdkv.cache.rows import Arrived
from rdkv.cache.stopwatch import Stopwatch
from rdkv.compress.rotation import Rotation
from rdkv.compress.states import Engine
from rdkv.devices import resolve_backend
from rdkv.trizone.sight import Scoring
from rdkv.vllm.sequence import PacedSequence
from rdkv.vllm.settings import Settings
from rdkv.vllm.tables import Request, SlotTables

CLOSING_ROWS = 16  # answers that are compressed at once, which bounds the memory that it takes


class Attending(Protocol):
    """What the attention layers of one pass are given. Tensors are [tokens of all rows, heads, D]."""

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor) -> None: ...


@dataclass
class ServingEngine(Engine):
    backend: str
    rotations: dict[int, Rotation] = field(default_factory=dict)  # by layer; found once the model can run

    def uses_triton(self, device: torch.device) -> bool:
        return self.backend == "triton"

    def rotation(self, layer: int) -> Rotation:
        return self.rotations[layer]


class Requests:
    """Also the `Host` of their batches."""

    keep_widths = False

    def __init__(
        self,
        settings: Settings,
        shape: HeadShape,
        scorings: dict[int, Scoring],
        slots: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.shape = shape
        self.scorings = scorings
        self.dtype = dtype
        self.device = device
        self.backend = resolve_backend(settings.backend, device)
        self.tables = SlotTables(settings, shape, slots, dtype, device) if self.backend == "triton" else None
        self.serving_engine = ServingEngine(self.backend)
        self.stopwatch = Stopwatch()
        self.by_id: dict[str, Request] = {}

    def engine(self, rows: list[int], tokens: int) -> Engine:
        return self.serving_engine

    def add(self, request_id: str, prompt_length: int, computed: int = 0) -> None:
        """A request with streamed input is added again for each piece, and goes on from its `computed` tokens."""
        if not computed:
            self.by_id[request_id] = Request(PacedSequence(self.settings, self.shape, prompt_length))
            return
        sequence = self.by_id[request_id].sequence
        if computed < sequence.length:  # a step was scheduled before the last piece's answer was known to have ended
            sequence.crop(computed)
        self.by_id[request_id] = Request(sequence)

    def remove(self, request_id: str) -> None:
        self.by_id.pop(request_id, None)  # it may have ended while it was waiting

    def close_due(self, requests: list[Request]) -> None:
        due = [request for request in requests if not request.sequence.until_due]
        answers = []
        for request in due:
            if request.sequence.length > request.sequence.prompt_length:
                answers.append(request)
            else:
                self._close([request])
        for first in range(0, len(answers), CLOSING_ROWS):
            self._close(answers[first : first + CLOSING_ROWS])

    def _close(self, requests: list[Request]) -> None:
        batch = Batch(self.settings.layers, self.backend)
        batch.sequences = [request.sequence for request in requests]
        batch.scorings = self.scorings
        batch.close_due(self)
        for request in requests:
            request.lines_end = 0


@dataclass
class Row:
    request: Request | None  # None pads a captured step, or is one of vLLM's dummies
    slot: int
    count: int  # of its tokens in the pass


class Pass:
    """The leading rows of one token go through the tables together. Any other row is attended to alone."""

    def __init__(self, requests: Requests, rows: list[Row]) -> None:
        self.requests = requests
        self.members = [row.request for row in rows if row.request is not None]
        self.table_rows = 0
        self.alone: list[tuple[PacedSequence, slice]] = []  # with their tokens
        stepping: dict[int, tuple[int, Request]] = {}  # by row: its slot and its request
        end = 0
        for number, row in enumerate(rows):
            start, end = end, end + row.count
            is_in_tables = requests.tables is not None and row.count <= 1 and number == self.table_rows
            if is_in_tables:
                self.table_rows += 1
            if row.request is None:
                continue
            sequence = row.request.sequence
            assert row.count <= sequence.until_due
            sequence.arriving = row.count
            if is_in_tables and sequence.length:  # a first token has no stores yet, so its row there is idle
                stepping[number] = row.slot, row.request
            else:
                self.alone.append((sequence, slice(start, end)))
                row.request.lines_end = 0
        if requests.tables is not None and self.table_rows:
            requests.tables.point_at(self.table_rows, stepping)

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor) -> None:
        """A captured step does not come here: it repeats the tables' part, as it was for the rows of its capture."""
        tables, scoring = self.requests.tables, self.requests.scorings[layer.number]
        if not self.members:
            output[self.table_rows :].zero_()
        if tables is not None and self.table_rows:
            rows = slice(self.table_rows)
            output[rows] = tables.attend(layer, queries[rows], keys[rows], values[rows], scoring)
        for sequence, tokens in self.alone:
            new = Arrived(queries[tokens], keys[tokens], values[tokens])
            output[tokens] = sequence.attend(layer, new, scoring, self.requests.backend)

    def end(self) -> None:
        for request in self.members:
            request.sequence.advance()
