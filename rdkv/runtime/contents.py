"""What the layers of one cache share: their storage, and the prompt on its way in."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rdkv.compress import Allocation, LayerStates, Plan
from rdkv.compress.states import Memo
from rdkv.errors import RdkvError, check_choice
from rdkv.runtime.attention import Padding
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.model_facts import layer_windows, rope_frequencies, weights_mark
from rdkv.trizone.zones import BACKENDS, Row, Zones, resolve_backend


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


class Contents:
    def __init__(
        self, config: PreTrainedConfig, compressors: Sequence[Compressor], backend: str, keep_widths: bool
    ) -> None:
        check_choice("backend", backend, BACKENDS)
        self.config, self.windows = config, layer_windows(config)
        self.compressors, self.backend, self.keep_widths = compressors, backend, keep_widths
        self.profile_weights: str | None = None  # the mark of the model that a profile was measured on
        self.reset()

    def reset(self) -> None:
        self.zones: list[Zones | None] = [None] * len(self.windows)
        self.weights, self._model = self.profile_weights, 0
        self._rows: list[dict[int, Row]] = [{} for _ in self.windows]
        self._plans: list[Plan | None] = []
        self._shared: list[tuple[Memo, Tensor | None]] = []  # by the layers of a row: a memo, and RoPE

    def bind(self, attention: nn.Module) -> None:
        """Note whose first layer this is, and refuse any other model's."""
        if id(attention) != self._model:
            mark = weights_mark(attention)
            if mark and self.weights and mark != self.weights:
                raise RdkvError("this cache, or its profile, was made with another model: the weights differ")
            self.weights, self._model = self.weights or mark, id(attention)

    @torch.no_grad()
    def begin(self, layer: int, tensors: Sequence[Tensor], padding: Padding | None, scale: float) -> Callable[[], None]:
        """Allocate for each row and compressor. The returned function packs the layers that are ready."""
        rows, count, _, dim = tensors[1].shape
        resolve_backend(self.backend, tensors[1].device)  # refuses before any work
        lengths = [count] * rows if padding is None else [len(real) for real in padding.real]
        if layer == 0:
            if 0 in lengths:
                raise RdkvError(f"row {lengths.index(0)} of the prompt is all padding")
            if not self.compressors:
                raise RdkvError("a loaded cache has no method, so it cannot take a new prompt; make a new TriZoneCache")
            self._plans = [one.plan(self.windows, length, dim) for length in lengths for one in self.compressors]
            self._shared = [(Memo(), rope_frequencies(self.config, max(lengths))) for _ in lengths]
        pending: list[Any] = []
        for row in range(rows):
            real = slice(None) if padding is None else padding.real[row].to(tensors[1].device)
            q, k, v = (x[row, real].detach().transpose(0, 1) for x in tensors)
            states = LayerStates(q, k, v, scale, layer, *self._shared[row])
            for compressor in self.compressors:
                pending.append(compressor.begin(states, self._plans[len(pending)], self.windows[layer]))

        @torch.no_grad()
        def finish() -> None:
            for place, finish_row in enumerate(pending):
                for index, made, segments in finish_row():
                    if self.keep_widths:
                        made.widths = Widths.of(segments, made, lengths[place // len(self.compressors)])
                    self._rows[index][place] = made
                    if len(self._rows[index]) == len(pending):
                        self.zones[index] = Zones([self._rows[index].pop(i) for i in range(len(pending))], self.backend)
            if layer == len(self.windows) - 1:
                self._plans, self._shared = [], []
                by_row = zip(*(zones.rows for zones in self.zones if zones), strict=True)
                for (length, compressor), layers in zip(product(lengths, self.compressors), by_row, strict=True):
                    compressor.check_held(layers, length)

        return finish
