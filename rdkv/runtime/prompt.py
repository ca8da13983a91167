"""A batch's prompt on its way into the cache. Each of its rows takes one *place* for each compressor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rdkv.compress import Allocation, LayerStates
from rdkv.compress.states import Memo, Rereading
from rdkv.runtime.attention import Padding
from rdkv.runtime.compressor import Compressor, Finish
from rdkv.runtime.model_facts import layer_windows, rope_frequencies
from rdkv.runtime.rereading import Run, reread
from rdkv.trizone.row import Row

HELD_QUERIES = 32  # the last ones, beside the keys and values that wait to be re-read

Layers = Iterator[tuple[int, list[Row]]]  # those that are packed in every place, by number


class Widths(NamedTuple):
    """Of one layer and row, as uint8 on the CPU. 0 is evicted, or a dropped channel."""

    tokens: Tensor  # [H, T] value widths
    channels: Tensor  # [H, D] key widths; where a head has several segments, the mean over its tokens

    @classmethod
    def of(cls, segments: list[Allocation], row: Row, length: int) -> "Widths":
        _, heads, kept, dim = row.tail.shape
        if not segments:
            return cls(
                (16 * (torch.arange(length) >= length - kept)).byte().expand(heads, -1),
                torch.full((heads, dim), 16).byte(),
            )
        counts = torch.stack([segment.tokens.count_nonzero(1) for segment in segments])[..., None]
        channels = (counts * torch.stack([segment.channels for segment in segments])).sum(0) / counts.sum(0).clamp(
            min=1
        )
        return cls(
            torch.stack([segment.tokens for segment in segments]).sum(0).byte().cpu(), channels.round().byte().cpu()
        )


class Prompt:
    def __init__(
        self,
        config: PreTrainedConfig,
        compressors: Sequence[Compressor],
        lengths: list[int],
        dim: int,
        keep_widths: bool,
    ) -> None:
        self.config, self.windows, self.lengths, self.keep_widths = config, layer_windows(config), lengths, keep_widths
        self.places = list(product(range(len(lengths)), compressors))
        self.plans = [one.plan(self.windows, lengths[row], dim) for row, one in self.places]
        self.memos, self.frequencies = [Memo() for _ in lengths], rope_frequencies(config, max(lengths))
        self.packed: list[dict[int, Row]] = [{} for _ in self.windows]
        self.unread: list[list[LayerStates]] = [[] for _ in lengths]

    def _places_of(self, row: int, waiting: bool) -> list[int]:
        """A row's places that wait for it to be re-read, or the others."""
        each = len(self.places) // len(self.lengths)
        own = range(row * each, (row + 1) * each)
        return [i for i in own if bool(self.plans[i] and self.places[i][1].rereads) == waiting]

    def _allocate(self, states: LayerStates, places: list[int]) -> dict[int, Finish]:
        return {i: self.places[i][1].begin(states, self.plans[i], self.windows[states.layer]) for i in places}

    def _pack(self, pending: dict[int, Finish]) -> Layers:
        for place, finish in pending.items():
            own, compressor = self.places[place]
            for layer, row, segments in finish():
                if compressor.rolling and (not self.windows[layer] or all(self.windows)):  # the budget's layers
                    row.rolling, row.window = compressor.rolling, 0  # `check_room` keeps it inside any window
                if self.keep_widths:
                    row.widths = Widths.of(segments, row, self.lengths[own])
                self.packed[layer][place] = row
                if len(self.packed[layer]) == len(self.places):
                    yield layer, [self.packed[layer].pop(i) for i in range(len(self.places))]

    @torch.no_grad()
    def begin(
        self, layer: int, tensors: Sequence[Tensor], padding: Padding | None, scale: float
    ) -> Callable[[], Layers]:
        """Allocate for queries, keys and values [B, T, heads, D]; the returned function packs."""
        pending: dict[int, Finish] = {}
        for row, memo in enumerate(self.memos):
            real = slice(None) if padding is None else padding.real[row].to(tensors[1].device)
            q, k, v = (x[row, real].detach().transpose(0, 1) for x in tensors)
            shared = scale, layer, memo, self.frequencies
            pending |= self._allocate(LayerStates(q, k, v, *shared), self._places_of(row, waiting=False))
            if self._places_of(row, waiting=True):  # copies, since a view would hold all the queries too
                q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q[:, -HELD_QUERIES:], k, v))
                self.unread[row].append(LayerStates(q, k, v, *shared))
        return partial(self._pack, pending)

    def reread(self, run: Run, ids: Tensor, mask: Tensor) -> Layers:
        """One repeat of each row serves all its places. It runs when a weighting first asks, and is timed with it."""
        for row, held in enumerate(self.unread):
            if not (places := self._places_of(row, waiting=True)):
                continue
            wording, tokens = self.places[places[0]][1].wording, ids[row, mask[row].to(ids.device)].tolist()
            assert wording is not None
            found = cache(partial(reread, run, self.config, wording, tokens, list(held)))
            while held:
                states = replace(held[0], reread=partial(_of_layer, found, held.pop(0).layer))
                yield from self._pack(self._allocate(states, places))

    def check_held(self, layers: Sequence[list[Row]]) -> None:
        for (row, compressor), own in zip(self.places, zip(*layers, strict=True), strict=True):
            compressor.check_held(own, self.lengths[row])


def _of_layer(found: Callable[[], list[Rereading]], layer: int) -> Rereading:
    return found()[layer]
