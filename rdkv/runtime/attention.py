"""The attention and mask functions that transformers calls for `attn_implementation="rdkv"`.

transformers does not give the attention function the cache, so our cache's `update` returns a `Handle` in
place of the keys and values. With any other cache, or none, both functions are transformers' own SDPA.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface

from rdkv.errors import RdkvError

NO_DENSE_KEYS = 0  # the key length by which our cache makes itself known to the mask function
WRONG_ATTENTION = 'rdkv needs its own attention function: load the model with attn_implementation="rdkv"'
UNSUPPORTED = {"softcap": "soft-capped logits", "s_aux": "attention sinks", "position_bias": "a position bias"}


class Padding(NamedTuple):
    """For each row, which of the new tokens are real. Stands in for a T x T mask."""

    real: list[Tensor]


def find_padding(mask: Tensor | None, count: int) -> Padding | None:
    """From the last `count` columns of a [B, T] mask; None if all of those tokens are real."""
    if mask is None or mask[:, -count:].all():
        return None
    return Padding([row.nonzero()[:, 0] for row in mask[:, -count:]])


@dataclass
class Handle:
    """New keys and values [B, H, T, D] on their way to the cache layer that will store them."""

    layer: Any  # a HandleLayer
    keys: Tensor
    values: Tensor

    def __getattr__(self, name: str) -> NoReturn:
        raise RdkvError(
            f"{WRONG_ATTENTION}. If you did, this model changes its keys after caching them, which is not supported"
        )


def check_attention(model: Any) -> None:
    if model.config.get_text_config(decoder=True)._attn_implementation != "rdkv":
        raise RdkvError(WRONG_ATTENTION)


def mask_function(*, q_length: int, kv_length: int, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    if kv_length == NO_DENSE_KEYS:
        return find_padding(attention_mask, q_length)
    return sdpa_mask(q_length=q_length, kv_length=kv_length, attention_mask=attention_mask, **kwargs)


def attention_function(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    for name, feature in UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise RdkvError(f"this model's attention uses {feature}, which rdkv does not support")
    if not isinstance(key, Handle):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if isinstance(attention_mask, Tensor):
        raise RdkvError("TriZoneCache takes a 2D padding mask, not a 4D attention mask")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    key.layer.bind(module)
    states = query.transpose(1, 2), key.keys.transpose(1, 2), key.values.transpose(1, 2)
    return key.layer.attend(*states, attention_mask, scale), None


AttentionInterface.register("rdkv", attention_function)
AttentionMaskInterface.register("rdkv", mask_function)
