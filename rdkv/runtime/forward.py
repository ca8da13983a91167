"""One pass of a model over new tokens, giving the last token's logits: fused where possible, else generic."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from rdkv.runtime.attention import find_padding
from rdkv.runtime.layer import TriZoneLayer
from rdkv.runtime.prompt_attention import prompt_attention

FUSED_MODELS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
MLP_TOKENS = 8192  # at once, so that the widest activations stay small

# (model, ids [B, T], positions [B, T], cache, mask [B, seen + T] or None) -> logits [B, vocabulary]
Forward = Callable[[Any, Tensor, Tensor, Cache, Tensor | None], Tensor]


def cache_argument(model: Any) -> str:
    """transformers renamed it, and swallows the wrong name without a word."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def single_device(model: Any) -> bool:
    return len({parameter.device for parameter in model.parameters()}) == 1


def can_fuse(model: Any) -> bool:
    """Only the stock architectures with plain weights: adapters, quantized layers and hooks must run."""
    if type(model).__name__ not in FUSED_MODELS or model.config.hidden_act != "silu" or not single_device(model):
        return False
    for name, module in model.named_modules():
        stock = type(module).__module__.startswith(("transformers.models.", "transformers.activations", "torch.nn."))
        if not stock or module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return False
        if (
            isinstance(module, nn.Linear)
            and module.bias is not None
            and name[-6:] not in ("q_proj", "k_proj", "v_proj")
        ):
            return False
    return all(type(p) is nn.Parameter and p.dtype == model.dtype and p.is_contiguous() for p in model.parameters())


def choose_forward(model: Any, backend: str) -> Forward:
    return fused_forward if backend == "triton" and can_fuse(model) else generic_forward


def generic_forward(model: Any, ids: Tensor, positions: Tensor, cache: Cache, mask: Tensor | None) -> Tensor:
    arguments = {"attention_mask": mask, "position_ids": positions, cache_argument(model): cache}
    return model(ids, use_cache=True, logits_to_keep=1, **arguments).logits[:, -1]


def fused_forward(model: Any, ids: Tensor, positions: Tensor, cache: Cache, mask: Tensor | None) -> Tensor:
    from rdkv.runtime import fused_ops as ops

    rows, count = ids.shape
    padding, blocks = find_padding(mask, count), model.model.layers
    hidden = model.model.embed_tokens(ids).flatten(0, 1)
    cos, sin = (x.contiguous() for x in model.model.rotary_emb(hidden, positions))
    layer: Any
    with torch.cuda.device_of(hidden):
        for block, layer in zip(blocks, cache.layers, strict=True):
            attention, mlp, finish = block.self_attn, block.mlp, None
            projected = ops.project(
                hidden, block.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k, v = (x.view(rows, count, -1, attention.head_dim) for x in projected)
            ops.rotate(q, k, cos, sin, getattr(attention, "q_norm", None), getattr(attention, "k_norm", None))
            layer.bind(attention)
            if isinstance(layer, TriZoneLayer) and layer.zones is None:
                finish = layer.begin_prompt(q, k, v, padding, attention.scaling)
                if block is blocks[-1]:  # nothing reads the other tokens' output of the last block
                    q, hidden = q[:, -1:], hidden.view(rows, count, -1)[:, -1].contiguous()
                attended = prompt_attention(q, k, v, padding, attention.scaling, layer.contents.windows[layer.index])
            else:
                attended = layer.attend(q, k, v, padding, attention.scaling)
            del projected, q, k, v
            ops.add_projection(hidden, attended.reshape(len(hidden), -1), attention.o_proj)
            del attended
            for chunk in hidden.split(MLP_TOKENS):
                gated = ops.gated(chunk, block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
                ops.add_projection(chunk, gated, mlp.down_proj)
                del gated
            if finish:  # the sizes reached the host while the MLP was queued
                finish()
        last = hidden.view(rows, -1, hidden.shape[1])[:, -1].contiguous()
        return ops.project(last, model.model.norm, (model.lm_head,))[0]
