"""A sequence whose spans do not depend on how the scheduler shares a step among the requests."""

import sys

from torch import Tensor

from rdkv.cache.layers import HeadShape, Layer
from rdkv.cache.rows import Arrived, store_and_attend
from rdkv.cache.sequence import Sequence
from rdkv.cache.span import Span, chunk_span, prompt_span
from rdkv.cache.store import Due, WindowStore
from rdkv.trizone.sight import Scoring
from rdkv.vllm.settings import Settings


class PacedSequence(Sequence):
    """The end of each of the prompt's chunks is `due`, as that of a later span is, and its queries are kept till then.

    No pass goes beyond `due`, and spans close between passes. So they are the spans of `rdkv.generate`.
    """

    shape: HeadShape

    def __init__(self, settings: Settings, shape: HeadShape, prompt_length: int) -> None:
        super().__init__(settings.policy, settings.layers)
        self.shape = shape
        self.prompt_length = prompt_length
        self.chunk_size = settings.chunk_size
        self.set_due()

    @property
    def until_due(self) -> int:
        return sys.maxsize if self.due is None else self.due.length - self.length

    def attend(self, layer: Layer, new: Arrived, scoring: Scoring, backend: str) -> Tensor:
        """For the tokens that are `arriving`."""
        if layer.number not in self.stores:
            self.open_store(layer, new.keys[:0].transpose(0, 1), new.values[:0].transpose(0, 1))
        store = self.stores[layer.number]
        output = store_and_attend(self, layer, new, scoring, backend, store.packs, ahead=None)
        if isinstance(store, WindowStore):  # at once, so that the layers do not all hold a whole pass
            store.trim(self.new_length)
        return output

    def advance(self) -> None:
        """After a pass."""
        self.length = self.new_length
        self.arriving = 0

    # What a batch asks when it closes the span that is due

    def decide(self, shape: HeadShape) -> Span | None:
        if self.length > self.prompt_length:
            return super().decide(shape)
        if self.keeps_prompt_whole:
            return None
        if self.prompt_length <= self.chunk_size:
            return prompt_span(self.policy, self.prompt_length, 0, shape.dim)
        return chunk_span(self.policy, self.lead.offset, self.length, self.prompt_length, shape.dim)

    def end(self, closed_span: bool) -> None:
        super().end(closed_span=True)  # the next one is due, even if this one was not worth packing

    def set_due(self) -> None:
        super().set_due()
        if self.length >= self.prompt_length:
            return
        if self.keeps_prompt_whole:
            self.due = Due(self.prompt_length, 0, self.shape.group)
            return
        chunk_ends = range(self.prompt_length, self.length, -self.chunk_size)  # the first chunk is the short one
        self.due = Due(chunk_ends[-1], chunk_ends[-1] - self.length, self.shape.group)
