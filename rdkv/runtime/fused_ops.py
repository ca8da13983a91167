"""What surrounds attention in a Llama-style block, fused, on the model's own weights.

One token takes a matrix-vector kernel that includes the norm, the activation and the residual. More
tokens take cuBLAS, with the rest in small kernels around it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from rdkv.kernel_tools import is_hopper, next_power_of_2, start_next_kernel, wait_for_inputs

MATVEC_ELEMENTS = 32768  # weights that one program holds in registers
MATVEC_WARPS = 8
GATE_BLOCK = 2048


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _load_rows(matrix, rows, k, N, K: tl.constexpr):
    inside = (rows < N)[:, None] & (k < K)[None, :]
    return tl.load(matrix + rows[:, None].to(tl.int64) * K + k[None, :], inside, 0.0, eviction_policy="evict_first")


@triton.jit
def matvec_kernel(
    x, norm, eps, first, second, third, first_bias, second_bias, third_bias, output,
    N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, ROWS: tl.constexpr,
    MODE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """MODE "stack": up to three products, end to end; "gate": silu(first) * second; "add": output += first."""
    start_next_kernel(HOPPER)
    k, start = tl.arange(0, BK), tl.program_id(0) * ROWS
    matrix, bias, local, count = first, first_bias, start, N1
    if MODE == "stack" and N2 > 0:  # the launcher makes ROWS divide every size
        if start >= N1 + N2:
            matrix, local, count = third, start - N1 - N2, N3
        elif start >= N1:
            matrix, local, count = second, start - N1, N2
        if first_bias is not None:
            bias = tl.where(start >= N1 + N2, third_bias, tl.where(start >= N1, second_bias, first_bias))
    rows = local + tl.arange(0, ROWS)
    weights = _load_rows(tl.multiple_of(matrix, 16), rows, k, count, K)
    if MODE == "gate":
        up_weights = _load_rows(second, rows, k, count, K)
    if norm is not None:
        gain = tl.load(norm + k[None, :], (k < K)[None, :], 0.0)

    wait_for_inputs(HOPPER)
    vector = tl.load(x + k[None, :], (k < K)[None, :], 0.0).to(tl.float32)
    rescale = 1.0
    if norm is not None:
        rescale = tl.rsqrt(tl.sum(vector * vector, 1) / K + eps)
        vector *= gain.to(tl.float32)
    y = tl.sum(weights.to(tl.float32) * vector, 1) * rescale
    if first_bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    target = output + start + tl.arange(0, ROWS)
    if MODE == "gate":
        y = _silu(y) * tl.sum(up_weights.to(tl.float32) * vector, 1) * rescale
    if MODE == "add":
        y += tl.load(target).to(tl.float32)
    tl.store(target, y)


@triton.jit
def norm_kernel(x, gain, output, eps, K: tl.constexpr, BK: tl.constexpr, HOPPER: tl.constexpr):
    k = tl.arange(0, BK)
    at = tl.program_id(0).to(tl.int64) * K + k
    wait_for_inputs(HOPPER)
    row = tl.load(x + at, k < K, 0.0).to(tl.float32)
    tl.store(output + at, row * tl.rsqrt(tl.sum(row * row) / K + eps) * tl.load(gain + k, k < K).to(tl.float32), k < K)


@triton.jit
def gate_kernel(gate, up, count, BLOCK: tl.constexpr, HOPPER: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(HOPPER)
    product = _silu(tl.load(gate + at, at < count).to(tl.float32)) * tl.load(up + at, at < count).to(tl.float32)
    tl.store(gate + at, product, at < count)


@triton.jit
def _rotate_heads(x, gain, eps, cos, sin, d, HEADS: tl.constexpr, BH: tl.constexpr, D: tl.constexpr):
    h = tl.arange(0, BH)[:, None]
    at, inside = x + h * D + d, (h < HEADS) & (d < D // 2)
    low, high = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + D // 2, inside, 0.0).to(tl.float32)
    if gain is not None:
        rescale = tl.rsqrt(tl.sum(low * low + high * high, 1) / D + eps)[:, None]
        low *= rescale * tl.load(gain + d, d < D // 2).to(tl.float32)
        high *= rescale * tl.load(gain + D // 2 + d, d < D // 2).to(tl.float32)
    tl.debug_barrier()  # threads that hold the same element all read it before one writes it
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + D // 2, high * cos + low * sin, inside)


@triton.jit
def rope_kernel(
    queries, keys, query_gain, key_gain, eps, cosines, sines,
    HQ: tl.constexpr, BHQ: tl.constexpr, H: tl.constexpr, BH: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    start_next_kernel(HOPPER)
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD // 2)[None, :]
    wait_for_inputs(HOPPER)
    cos = tl.load(cosines + token * D + d, d < D // 2).to(tl.float32)
    sin = tl.load(sines + token * D + d, d < D // 2).to(tl.float32)
    _rotate_heads(queries + token * HQ * D, query_gain, eps, cos, sin, d, HQ, BHQ, D)
    _rotate_heads(keys + token * H * D, key_gain, eps, cos, sin, d, H, BH, D)


def _matvec(mode: str, x: Tensor, norm: Any, linears: Sequence[nn.Linear], output: Tensor) -> Tensor:
    inputs, hopper = x.shape[1], is_hopper(x.device)
    sizes = [linear.out_features for linear in linears] + [0] * (3 - len(linears))
    three = [*linears, linears[-1], linears[-1]][:3]
    block = next_power_of_2(inputs)
    rows = max(1, MATVEC_ELEMENTS // block // (2 if mode == "gate" else 1))
    while any(size % rows for size in sizes):
        rows //= 2
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
    matvec_kernel[(output.shape[1] // rows,)](
        x, gain, eps, *(linear.weight for linear in three), *(linear.bias for linear in three), output,
        *sizes, inputs, block, rows, mode, hopper, num_warps=MATVEC_WARPS, launch_pdl=hopper,
    )  # fmt: skip
    return output


def _normalize(x: Tensor, norm: Any) -> Tensor:
    output, width, hopper = torch.empty_like(x), x.shape[1], is_hopper(x.device)
    norm_kernel[(len(x),)](
        x, norm.weight, output, norm.variance_epsilon, width, next_power_of_2(width), hopper, launch_pdl=hopper
    )
    return output


def project(x: Tensor, norm: nn.Module, linears: Sequence[nn.Linear]) -> Sequence[Tensor]:
    """linear(norm(x)) for each of up to three layers; x is [tokens, width]."""
    if len(x) == 1:
        sizes = [linear.out_features for linear in linears]
        return _matvec("stack", x, norm, linears, x.new_empty(1, sum(sizes))).split(sizes, dim=1)
    normalized = _normalize(x, norm)
    return [F.linear(normalized, linear.weight, linear.bias) for linear in linears]


def gated(x: Tensor, norm: nn.Module, gate: nn.Linear, up: nn.Linear) -> Tensor:
    """silu(gate(norm(x))) * up(norm(x)), for layers without a bias."""
    if len(x) == 1:
        return _matvec("gate", x, norm, (gate, up), x.new_empty(1, gate.out_features))
    (gates, ups), hopper = project(x, norm, (gate, up)), is_hopper(x.device)
    gate_kernel[(-(-gates.numel() // GATE_BLOCK),)](gates, ups, gates.numel(), GATE_BLOCK, hopper, launch_pdl=hopper)
    return gates


def add_projection(hidden: Tensor, x: Tensor, linear: nn.Linear) -> None:
    """hidden += linear(x), for a layer without a bias."""
    if len(x) == 1:
        _matvec("add", x, None, (linear,), hidden)
    else:
        hidden.addmm_(x, linear.weight.T)


def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, query_norm: Any, key_norm: Any) -> None:
    """RoPE in place on [B, T, heads, D], after Qwen3's norm of each head where there is one."""
    rows, count, query_heads, dim = queries.shape
    heads, hopper = keys.shape[2], is_hopper(keys.device)
    norms = (query_norm.weight, key_norm.weight, key_norm.variance_epsilon) if query_norm else (None, None, 0.0)
    sizes = [size for n in (query_heads, heads, dim) for size in (n, next_power_of_2(n))]
    rope_kernel[(rows * count,)](queries, keys, *norms, cos, sin, *sizes, hopper, launch_pdl=hopper)
