"""Attention over the packed bytes in plain PyTorch, for machines without CUDA."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rdkv.trizone.layout import GROUP, Packed, Sections


def _fields(words: Tensor) -> Tensor:
    """[groups, C] words -> [8 * groups, C] 2-bit codes."""
    shifts = torch.arange(0, 2 * GROUP, 2, dtype=torch.int16, device=words.device)[:, None]
    return (words[:, None] >> shifts).bitwise_and_(3).flatten(0, 1)


def segment_logits(queries: Tensor, segment: Sections[Tensor], tokens: int) -> Tensor:
    """queries [M, D] . keys: the steps fold into the queries, so the codes are used as they are."""
    folded = queries.index_select(1, segment.key_channels[0].int()) * segment.key_steps
    codes = _fields(segment.key_words)[:tokens].float()
    return torch.addmm(queries @ segment.key_offsets.T.float(), folded, codes.T)


def segment_output(probabilities: Tensor, segment: Sections[Tensor]) -> Tensor:
    """probabilities [M, tokens] . values: the steps fold into the probabilities."""
    coded = probabilities.shape[1] - len(segment.exact_values)
    steps, offsets = segment.value_scales[:coded].float().T
    weights = probabilities[:, :coded]
    output = torch.addmm((weights @ offsets)[:, None], probabilities[:, coded:], segment.exact_values.float())
    weights = weights * steps
    for plane, words in enumerate(segment.value_planes):
        if len(words):
            codes = _fields(words)[:coded].float()
            output.addmm_(weights[:, : len(codes)], codes, alpha=0.25**plane)
    return output


def attend(queries: Tensor, packs: Sequence[Packed], keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """One row's last Q queries [H * G, Q, D] over its packs and zone C [H, T, D], which ends with their own keys."""
    heads, length, dim = keys.shape
    count = queries.shape[1]
    grouped = queries.reshape(heads, -1, dim)  # [H, G * Q, D]
    visible = None
    if count > 1:
        visible = torch.ones(count, length, dtype=torch.bool, device=keys.device).tril(length - count)
        visible = visible.repeat(len(queries) // heads, 1)
    if not packs:
        output = F.scaled_dot_product_attention(grouped[None], keys[None], values[None], visible, scale=scale)
        return output.reshape(queries.shape)

    grouped = grouped.float() * scale
    tail_logits = grouped @ keys.float().mT
    if visible is not None:
        tail_logits.masked_fill_(~visible, -torch.inf)
    outputs = []
    for head in range(heads):
        segments = [(pack.segments[head], pack.extents[head].tokens) for pack in packs]
        logits = [segment_logits(grouped[head], *segment) for segment in segments] + [tail_logits[head]]
        *shares, tail_share = torch.cat(logits, 1).softmax(1).split([part.shape[1] for part in logits], 1)
        output = tail_share @ values[head].float()
        for share, (segment, _) in zip(shares, segments, strict=True):
            output += segment_output(share, segment)
        outputs.append(output)
    return torch.stack(outputs).view(queries.shape).to(queries.dtype)
