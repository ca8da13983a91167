"""One layer of the cache, as transformers sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from rdkv.compress import LayerStates
from rdkv.errors import RdkvError
from rdkv.runtime.attention import NO_DENSE_KEYS, Handle, Padding
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.prompt_attention import prompt_attention
from rdkv.trizone.zones import Row, Zones, resolve_backend


class HandleLayer(CacheLayerMixin):
    """A layer that does its own attention. Subclasses give `attend`."""

    is_sliding = False
    supports_early_init = False
    seen = 0  # tokens fed so far, padding and evicted ones included: the next token's position

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float) -> Tensor:
        """Store keys and values [B, T, H, D], and return the attention output for queries [B, T, H * G, D]."""
        raise NotImplementedError

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        handle = Handle(self.attend, key_states, value_states)
        return handle, handle

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing can be allocated before the prompt is seen."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return NO_DENSE_KEYS, self.seen

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return -1


class TriZoneLayer(HandleLayer):
    """The first tokens that it is given are the prompt, and are compressed. All later ones join zone C."""

    is_croppable = True

    def __init__(self, index: int, compressors: Sequence[Compressor], backend: str) -> None:
        super().__init__()
        self.index, self.compressors, self.backend = index, compressors, backend
        self.zones: Zones | None = None
        self.fixed = 0  # `crop` cannot go below this many tokens

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float) -> Tensor:
        if self.zones is None:
            self.begin_prompt(queries, keys, values, padding, scale)()
            return prompt_attention(queries, keys, values, padding, scale)
        if len(queries) != len(self.zones.rows):
            raise RdkvError(
                f"the cache holds {len(self.zones.rows)} rows but got {len(queries)}; "
                "for beams or several samples of a filled cache, call cache.batch_repeat_interleave(n) first"
            )
        if padding is None:
            output = self.zones.attend(queries, keys, values, scale)
        else:
            output = torch.zeros_like(queries)
            for row, real in enumerate(padding.real):
                if len(real):
                    turn = (x[row, real.to(x.device)][None] for x in (queries, keys, values))
                    output[row, real.to(output.device)] = self.zones.select([row]).attend(*turn, scale)[0]
            self.zones.advance(0)
            self.fixed = self.seen + queries.shape[1]
        self.seen += queries.shape[1]
        return output

    @torch.no_grad()
    def begin_prompt(
        self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float
    ) -> Callable[[], None]:
        """Allocate for each row and compressor; the returned function packs them and fills the layer."""
        backend, length = resolve_backend(self.backend, keys.device), keys.shape[1]
        pending: list[Callable[[], Row]] = []
        for row in range(len(keys)):
            real = slice(None) if padding is None else padding.real[row].to(keys.device)
            q, k, v = (x[row, real].detach().transpose(0, 1) for x in (queries, keys, values))
            if k.shape[1] == 0:
                raise RdkvError(f"row {row} of the prompt is all padding")
            states = LayerStates(q, k, v, scale, self.index)
            pending += [compressor.begin(states) for compressor in self.compressors]

        def finish() -> None:
            self.zones = Zones([make_row() for make_row in pending], backend)
            self.seen, self.is_initialized = length, True
            self.fixed = length if padding or any(row.packs for row in self.zones.rows) else 0

        return finish

    def advance(self, count: int) -> None:
        """Count tokens that a captured graph wrote to zone C or, if negative, forget the newest."""
        if self.zones is not None:
            self.zones.advance(count)
            self.seen += count

    def crop(self, tokens_to_remove: int) -> None:
        if not self.fixed - self.seen <= tokens_to_remove <= 0:
            raise RdkvError(
                f"crop({tokens_to_remove}) is not possible: pass -n to drop the last n tokens, where n is at most "
                f"{self.seen - self.fixed}; earlier tokens are compressed or padded"
            )
        self.advance(tokens_to_remove)

    def reset(self) -> None:
        self.zones, self.seen, self.fixed, self.is_initialized = None, 0, 0, False

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.zones is not None:
            rows = torch.arange(len(self.zones.rows))[torch.as_tensor(indices).cpu()]
            self.zones = self.zones.select(rows.tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.zones is not None:
            self.batch_select_indices(torch.arange(len(self.zones.rows)).repeat_interleave(repeats))
