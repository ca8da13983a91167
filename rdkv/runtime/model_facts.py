"""What rdkv needs to know of a model, and how a profile or a saved cache recognises it again."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rdkv.errors import RdkvError

SHAPE = ("model_type", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size", "vocab_size")
# Every layer of these turns the first half of its rotary channels against the second.
PLAIN_ROPE = ("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_frequencies(config: PreTrainedConfig, length: int) -> Tensor | None:
    """The angle a token of each pair of channels, in a prompt of this length; None for other kinds of model."""
    if config.model_type not in PLAIN_ROPE:
        return None
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length)[0]
    channels = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    return rope["rope_theta"] ** (torch.arange(0, channels, 2) / -channels)


def layer_windows(config: PreTrainedConfig) -> list[int]:
    """Each layer's sliding window, or 0. Refuses kinds of attention that rdkv would get wrong."""
    kinds = get_layer_types_and_kwargs(config)[0]
    others = sorted(set(kinds) - {"full_attention", "sliding_attention"})
    unsupported = {
        f"{', '.join(others)} layers": others,
        "cross-attention": config.is_encoder_decoder,
        "layers that share keys and values": getattr(config, "num_kv_shared_layers", 0),
        "soft-capped logits": getattr(config, "attn_logit_softcapping", None),
    }
    for what, present in unsupported.items():
        if present:
            raise RdkvError(f"{config.model_type} has {what}, which rdkv does not support")
    return [config.sliding_window if kind == "sliding_attention" else 0 for kind in kinds]


def identity(config: PreTrainedConfig, weights: str | None = None) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    shape = {name: getattr(config, name, None) for name in SHAPE}
    shape |= {"head_dim": head_size(config), "windows": layer_windows(config), "rope": rope}
    return {"name": config.name_or_path, "shape": json.loads(json.dumps(shape)), "weights": weights}


def check_shape(what: str, made_for: dict[str, Any], config: PreTrainedConfig) -> None:
    saved, here = made_for["shape"], identity(config)["shape"]
    if changed := [name for name in saved if saved[name] != here.get(name)]:
        raise RdkvError(
            f"{what} is for another model ({made_for['name'] or 'unnamed'}): its {', '.join(changed)} differs"
        )


def weights_mark(attention: nn.Module) -> str | None:
    """A hash of the signs of the first layer's first weights, which no dtype changes and fine-tuning does."""
    weight = next(attention.parameters()).detach()
    if weight.is_meta or not weight.is_floating_point():  # offloaded or quantized
        return None
    return hashlib.sha256(bytes(weight[:4].flatten()[:4096].float().signbit().tolist())).hexdigest()[:16]
