"""Exact attention over a prompt, with no T x T mask."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rdkv.runtime.attention import Padding

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _causal(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    if queries.is_cuda and queries.dtype == torch.float32:  # the one fused float32 kernel has no query groups
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    causal = queries.shape[2] > 1
    with sdpa_kernel(CUDNN_FIRST, set_priority=True) if queries.is_cuda else nullcontext():
        output = F.scaled_dot_product_attention(queries, keys, values, is_causal=causal, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)


def prompt_attention(queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float) -> Tensor:
    """queries [B, T, H * G, D], or only the last token's, over keys and values [B, T, H, D]."""
    if padding is None:
        return _causal(queries, keys, values, scale)
    output = torch.zeros_like(queries)
    for row, real in enumerate(padding.real):
        real = real.to(keys.device)
        asked = real if queries.shape[1] > 1 else slice(None)
        output[row, asked] = _causal(queries[row, asked][None], keys[row, real][None], values[row, real][None], scale)[
            0
        ]
    return output
