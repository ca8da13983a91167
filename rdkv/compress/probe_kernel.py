"""`attention_received` on a GPU: two passes over the keys, and no probability ever reaches memory."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdkv.kernel_tools import LOG2_E, dot, next_power_of_2

TILE = 64  # keys
PROBES = 128  # at once
CHUNKS = 64  # programs for each head


@triton.jit(do_not_specialize=["length", "window", "count", "span"])
def probe_kernel(
    probes, keys, log_totals, received, head_stride, token_stride, scale, log_decay, length, window, count, span,
    D: tl.constexpr, BD: tl.constexpr, TILE: tl.constexpr, PROBES: tl.constexpr, CHUNKS: tl.constexpr,
    SECOND_PASS: tl.constexpr, POWER: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """The first pass gives each chunk's softmax total; the second sums the probabilities over the probes."""
    chunk, head, block = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    p, d = block * PROBES + tl.arange(0, PROBES), tl.arange(0, BD)
    queries = tl.load(
        probes + (head * count + p[None, :]) * D + d[:, None], (p < count)[None, :] & (d < D)[:, None], 0.0
    )
    position = length - window + p % window
    block_index = head * tl.num_programs(2) + block
    slots = log_totals + block_index * CHUNKS * PROBES + tl.arange(0, PROBES)
    peak, total = tl.full([PROBES], -1e30, tl.float32), tl.zeros([PROBES], tl.float32)
    if SECOND_PASS:
        logs = tl.load(slots[None, :] + tl.arange(0, CHUNKS)[:, None] * PROBES)
        peak = tl.max(logs, 0)
        peak += tl.log2(tl.sum(tl.exp2(logs - peak[None, :]), 0))
        total = tl.where(p < count, tl.exp2(log_decay * (length - 1 - position)), 0.0)  # what each probe counts for
    for first in range(chunk * span, tl.minimum((chunk + 1) * span, length), TILE):
        t = first + tl.arange(0, TILE)
        at = keys + head * head_stride + t[:, None].to(tl.int64) * token_stride + d[None, :]
        logits = dot(tl.load(at, (t < length)[:, None] & (d < D)[None, :], 0.0), queries, None) * (scale * LOG2_E)
        logits = tl.where(t[:, None] <= (position[None, :] if CAUSAL else length - 1), logits, float("-inf"))
        if SECOND_PASS:
            mass = tl.sum(tl.exp2(POWER * (logits - peak[None, :])) * total[None, :], 1)
            tl.store(received + block_index * length + t, mass, t < length)
        else:
            new_peak = tl.maximum(peak, tl.max(logits, 0))
            total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[None, :]), 0)
            peak = new_peak
    if not SECOND_PASS:
        tl.store(slots + chunk * PROBES, peak + tl.log2(tl.maximum(total, 1e-30)))


def attention_received(probes: Tensor, keys: Tensor, scale: float, decay: float, squared: bool, causal: bool) -> Tensor:
    heads, group, window, dim = probes.shape
    length, count = keys.shape[1], group * window
    blocks, span = -(-count // PROBES), -(-length // (CHUNKS * TILE)) * TILE
    probes, keys = probes.contiguous(), keys if keys.stride(2) == 1 else keys.contiguous()
    log_totals = torch.empty(heads, blocks, CHUNKS, PROBES, device=keys.device, dtype=torch.float32)
    received = log_totals.new_empty(heads, blocks, length)
    with torch.cuda.device_of(keys):
        for second_pass in (False, True):
            probe_kernel[CHUNKS, heads, blocks](
                probes, keys, log_totals, received, *keys.stride()[:2], scale, math.log2(decay), length, window, count,
                span, dim, max(16, next_power_of_2(dim)), TILE, PROBES, CHUNKS, second_pass, 1 + squared, causal,
                num_stages=2,
            )  # fmt: skip
    return received[:, 0] if blocks == 1 else received.sum(1)
