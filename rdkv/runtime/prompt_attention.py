"""Exact attention over a prompt, with no T x T mask."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from rdkv.runtime.attention import Padding
from rdkv.trizone.torch_attention import band

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
BAND_QUERIES = 256  # at once, where a mask is needed


def _causal(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    if queries.is_cuda and queries.dtype == torch.float32:  # the one fused float32 kernel has no query groups
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    attend, length = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True), keys.shape[2]
    follows = 1 < queries.shape[2] < length  # earlier keys
    if 0 < window < length or (follows and not queries.is_cuda):
        outputs, end, reach = [], length - queries.shape[2], window or length
        visible = band(BAND_QUERIES, BAND_QUERIES + reach, reach, keys.device)  # every block's mask is a corner of it
        bias = torch.zeros_like(visible, dtype=queries.dtype).masked_fill_(~visible, -torch.inf)
        for some in queries.split(BAND_QUERIES, 2):
            start, end = max(0, end - reach + 1), end + some.shape[2]
            mask = bias[-some.shape[2] :, start - end :].contiguous()
            outputs.append(attend(some, keys[:, :, start:end], values[:, :, start:end], mask))
        return torch.cat(outputs, 2).transpose(1, 2)
    if follows:
        return attend(queries, keys, values, causal_lower_right(queries.shape[2], length)).transpose(1, 2)
    with sdpa_kernel(CUDNN_FIRST, set_priority=True) if queries.is_cuda else nullcontext():
        return attend(queries, keys, values, is_causal=queries.shape[2] > 1).transpose(1, 2)


def prompt_attention(
    queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float, window: int = 0
) -> Tensor:
    """queries [B, T, H * G, D], or only the last ones', over keys and values [B, T, H, D]."""
    if padding is None:
        return _causal(queries, keys, values, scale, window)
    output = torch.zeros_like(queries)
    for row, real in enumerate(padding.real):
        real = real.to(keys.device)
        asked = real if queries.shape[1] > 1 else slice(None)
        states = queries[row, asked][None], keys[row, real][None], values[row, real][None]
        output[row, asked] = _causal(*states, scale, window)[0]
    return output
