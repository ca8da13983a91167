"""What the layers of one cache share: their storage, and what fills it."""

import sys
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rdkv.errors import RdkvError, check_choice
from rdkv.runtime.attention import Padding
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.model_facts import layer_windows, weights_mark
from rdkv.runtime.prompt import Prompt
from rdkv.runtime.rereading import Run
from rdkv.trizone.row import Row, rolled
from rdkv.trizone.zones import BACKENDS, Zones, resolve_backend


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
        self.prompt: Prompt | None = None  # while it is on its way in
        self.can_reread = False  # only `rdkv.prefill` and `rdkv.generate` can run the model again

    def bind(self, attention: nn.Module) -> None:
        """Note whose first layer this is, and refuse any other model's."""
        if id(attention) != self._model:
            mark = weights_mark(attention)
            if mark and self.weights and mark != self.weights:
                raise RdkvError("this cache, or its profile, was made with another model: the weights differ")
            self.weights, self._model = self.weights or mark, id(attention)

    def begin(self, layer: int, tensors: Sequence[Tensor], padding: Padding | None, scale: float) -> Callable[[], None]:
        """Allocate for each row and compressor. The returned function packs the layers that are ready."""
        rows, count, _, dim = tensors[1].shape
        resolve_backend(self.backend, tensors[1].device)  # refuses before any work
        if layer == 0:
            lengths = [count] * rows if padding is None else [len(real) for real in padding.real]
            if 0 in lengths:
                raise RdkvError(f"row {lengths.index(0)} of the prompt is all padding")
            if not self.compressors:
                raise RdkvError("a loaded cache has no method, so it cannot take a new prompt; make a new TriZoneCache")
            if not self.can_reread and any(one.rereads for one in self.compressors):
                raise RdkvError(
                    "this method re-reads the prompt, which a plain forward pass cannot do; "
                    "call rdkv.prefill(model, context_ids, cache) first, or use rdkv.generate"
                )
            self.prompt = Prompt(self.config, self.compressors, lengths, dim, self.keep_widths)
        assert self.prompt is not None
        pack = self.prompt.begin(layer, tensors, padding, scale)
        return lambda: self._take(pack())

    def reread(self, run: Run, ids: Tensor, mask: Tensor) -> None:
        """Finish a prompt whose rows wait to be re-read."""
        if self.prompt is not None:
            self._take(self.prompt.reread(run, ids, mask))

    @property
    def until_roll(self) -> int:
        """The tokens after which some row has a block to pack."""
        zones = self.zones[self.windows.index(min(self.windows))]  # all layers without a window are alike
        return min(row.until_roll for row in zones.rows) if zones else sys.maxsize

    @torch.no_grad()
    def roll(self) -> None:
        """Between two passes: bring every row back within its bound on new tokens."""
        if self.until_roll <= 0:
            rows = iter(rolled([row for zones in self.zones if zones for row in zones.rows]))
            self.zones = [zones and Zones([next(rows) for _ in zones.rows], self.backend) for zones in self.zones]

    @torch.no_grad()
    def _take(self, layers: Iterable[tuple[int, list[Row]]]) -> None:
        for layer, rows in layers:
            self.zones[layer] = Zones(rows, self.backend)
        if self.prompt and None not in self.zones:
            prompt, self.prompt = self.prompt, None
            prompt.check_held([zones.rows for zones in self.zones if zones])
