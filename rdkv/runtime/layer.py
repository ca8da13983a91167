"""One layer of the cache, as transformers sees it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rdkv.compress.states import LayerStates, value_peak
from rdkv.errors import RdkvError
from rdkv.runtime.attention import Padding
from rdkv.runtime.contents import Contents
from rdkv.runtime.handle_layer import HandleLayer
from rdkv.runtime.prompt_attention import prompt_attention
from rdkv.trizone.zones import Zones


class TriZoneLayer(HandleLayer):
    """The first tokens that it is given are the prompt, and are compressed. All later ones join zone C."""

    is_croppable = True

    def __init__(self, index: int, contents: Contents) -> None:
        super().__init__()
        self.index, self.contents = index, contents
        self.fixed = 0  # `crop` cannot go below this many tokens

    @property
    def zones(self) -> Zones | None:
        return self.contents.zones[self.index]

    @zones.setter
    def zones(self, zones: Zones) -> None:
        self.contents.zones[self.index] = zones

    def bind(self, attention: nn.Module) -> None:
        if self.index == 0:
            self.contents.bind(attention)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float) -> Tensor:
        zones = self.zones
        if zones is None:
            self.begin_prompt(queries, keys, values, padding, scale)()
            return prompt_attention(queries, keys, values, padding, scale, self.contents.windows[self.index])
        if len(queries) != len(zones.rows) or keys.device != zones.device or keys.dtype != zones.dtype:
            zones = self._moved_to(zones, keys)
        # A single token on a GPU is not checked: that would wait for the device in every layer of every step.
        if (keys.shape[1] > 1 or not keys.is_cuda) and not math.isfinite((keys + values).detach().sum()):
            value_peak(LayerStates(queries, keys.flatten(0, 1), values.flatten(0, 1), scale, self.index))()
        if padding is None:
            output = zones.attend(queries, keys, values, scale)
        else:
            output = torch.zeros_like(queries)
            for row, real in enumerate(padding.real):
                if len(real):
                    q, k, v = (x[row, real.to(x.device)][None] for x in (queries, keys, values))
                    output[row, real.to(output.device)] = zones.select([row]).attend(q, k, v, scale)[0]
            zones.advance(0)
            self.fixed = self.seen + queries.shape[1]
        self.seen += queries.shape[1]
        if self.index == len(self.contents.windows) - 1:
            self.contents.roll()
        return output

    def _moved_to(self, zones: Zones, keys: Tensor) -> Zones:
        """A loaded cache follows the model to its device. Any other difference is a mistake."""
        if len(keys) != len(zones.rows):
            raise RdkvError(
                f"the cache holds {len(zones.rows)} rows but got {len(keys)}; "
                "for beams or several samples of a filled cache, call cache.batch_repeat_interleave(n) first"
            )
        if keys.dtype != zones.dtype:
            raise RdkvError(f"the cache was filled in {zones.dtype}, but the model now runs in {keys.dtype}")
        self.zones = zones = Zones([row.to(keys.device) for row in zones.rows], self.contents.backend)
        return zones

    def begin_prompt(
        self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float
    ) -> Callable[[], None]:
        """Allocate now; the returned function packs."""
        pack, length = self.contents.begin(self.index, (queries, keys, values), padding, scale), keys.shape[1]

        def finish() -> None:
            pack()
            self.seen, self.fixed, self.is_initialized = length, length if padding else 0, True

        return finish

    @property
    def droppable(self) -> int:
        return min([self.seen - self.fixed, *(row.droppable for row in (self.zones.rows if self.zones else ()))])

    def advance(self, count: int) -> None:
        """Count tokens that a captured graph wrote to zone C or, if negative, forget the newest."""
        if self.zones is not None:
            self.zones.advance(count)
            self.seen += count

    def crop(self, tokens_to_remove: int) -> None:
        self.advance(tokens_to_remove)

    def reset(self) -> None:
        self.contents.reset()
        self.seen, self.fixed, self.is_initialized = 0, 0, False

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.zones is not None:
            rows = torch.arange(len(self.zones.rows))[torch.as_tensor(indices).cpu()]
            self.zones = self.zones.select(rows.tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.zones is not None:
            self.batch_select_indices(torch.arange(len(self.zones.rows)).repeat_interleave(repeats))
