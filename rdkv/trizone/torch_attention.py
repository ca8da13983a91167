"""Attention over the packed bytes in plain PyTorch, for machines without CUDA."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rdkv.trizone.layout import Packed

FEW_QUERIES = 64  # up to here a head's logits are cheaper to hold than its keys are to rebuild


def band(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """[queries, keys]: what the last `queries` of `keys` tokens may see. A window of 0 is no limit."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible.triu(keys - queries - window + 1) if window else visible


def attend(queries: Tensor, packs: Sequence[Packed], keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    """One row's last Q queries [H * G, Q, D] over its packs and zone C [H, T, D], which ends with their own keys."""
    heads, length, dim = keys.shape
    count = queries.shape[1]
    grouped = queries.reshape(heads, -1, dim)  # [H, G * Q, D]
    visible = band(count, length, window, keys.device).repeat(len(queries) // heads, 1) if count > 1 or window else None
    if not packs:
        output = F.scaled_dot_product_attention(grouped[None], keys[None], values[None], visible, scale=scale)
        return output.reshape(queries.shape)
    by_head = zip(grouped.float() * scale, keys.float(), values.float(), strict=True)
    outputs = [_attend_head(head, packs, *tensors, visible) for head, tensors in enumerate(by_head)]
    return torch.stack(outputs).view(queries.shape).to(queries.dtype)


def _attend_head(
    head: int, packs: Sequence[Packed], queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None
) -> Tensor:
    packs = [pack for pack in packs if pack.extents[head].tokens]
    all_values = torch.cat([pack.values(head) for pack in packs] + [values])
    if visible is not None:
        visible = F.pad(visible, (len(all_values) - len(values), 0), value=True)
    if len(queries) > FEW_QUERIES:
        all_keys = torch.cat([pack.keys(head) for pack in packs] + [keys])
        q, k, v = (x[None, None] for x in (queries, all_keys, all_values))
        return F.scaled_dot_product_attention(q, k, v, visible, scale=1.0)[0, 0]
    logits = torch.cat([pack.logits(head, queries) for pack in packs] + [queries @ keys.T], 1)
    return (logits if visible is None else logits.where(visible, -torch.inf)).softmax(1) @ all_values
