"""The base of every cache layer that does its own attention."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin

from rdkv.runtime.attention import NO_DENSE_KEYS, Handle, Padding


class HandleLayer(CacheLayerMixin):
    """Subclasses give `attend`."""

    is_sliding = False
    supports_early_init = False
    seen = 0  # tokens fed so far, padding and evicted ones included: the next token's position

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float) -> Tensor:
        """Store keys and values [B, T, H, D], and return the attention output for queries [B, T, H * G, D]."""
        raise NotImplementedError

    def bind(self, attention: nn.Module) -> None:
        """Told of the attention module that is about to call `attend`."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        handle = Handle(self, key_states, value_states)
        return handle, handle

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing can be allocated before the prompt is seen."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return NO_DENSE_KEYS, self.seen

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return -1
