"""Dense float64 attention that never looks at packed bytes, and inputs to compare with it."""

import torch

from rdkv.compress import Allocation, LayerStates, MinMax
from rdkv.compress.quantizer import half_dtype

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = ["torch", "triton"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def random_states(length, heads=2, group=2, dim=32, dtype=torch.float32, device=DEVICE):
    """Keys with uneven, off-centre channels and values with uneven tokens, as in real models."""
    keys = torch.randn(heads, length, dim) * torch.rand(heads, 1, dim) * 2 + torch.randn(heads, 1, dim)
    values = torch.randn(heads, length, dim) * torch.rand(heads, length, 1) * 2 + 0.3
    queries = torch.randn(heads * group, length, dim)
    return LayerStates(*(x.to(device, dtype) for x in (queries, keys, values)), dim**-0.5)


def random_allocation(states, token_widths, channel_widths):
    """Each head draws from the widths with odds of its own, so the heads are ragged."""
    heads, length, dim = states.keys.shape

    def draw(widths, count):
        odds = torch.rand(heads, len(widths)) + 0.1
        return torch.tensor(widths)[odds.multinomial(count, replacement=True)].to(states.keys.device)

    return Allocation(draw(token_widths, length), draw(channel_widths, dim))


def restored(states, allocation):
    """For each head, the kept keys and values as the quantizer rebuilds them, in float64."""

    def rebuild(quantized):
        return quantized.codes.double() * quantized.step.double() + quantized.offset.double()

    heads = []
    for keys, values, tokens, channels in zip(states.keys, states.values, *allocation, strict=True):
        keys, values, widths = keys[tokens > 0], values[tokens > 0], tokens[tokens > 0, None]
        if len(keys):
            keys = rebuild(MinMax().keys(keys, channels[None])) * (channels > 0)
            exact = values.to(half_dtype(values.dtype)).double()
            values = torch.where(widths == 16, exact, rebuild(MinMax().values(values, widths)))
        heads.append((keys.double(), values.double()))
    return heads


def dense_attention(queries, held, new_keys, new_values, scale):
    """queries [Q, H * G, D] over held[h] = (keys, values), then causally over the last Q of [N, H, D]."""
    count, query_heads, _ = queries.shape
    output = torch.empty_like(queries, dtype=torch.float64)
    for query_head in range(query_heads):
        head = query_head * len(held) // query_heads
        keys = torch.cat([held[head][0], new_keys[:, head].double()])
        values = torch.cat([held[head][1], new_values[:, head].double()])
        logits = queries[:, query_head].double() @ keys.T * scale
        future = torch.ones_like(logits, dtype=torch.bool).triu(len(keys) - count + 1)
        output[:, query_head] = logits.masked_fill(future, -torch.inf).softmax(-1) @ values
    return output


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def tolerance(backend, dtype):
    """One rounding of the output; the kernel also rounds its operands to 16 bits."""
    output = max(torch.finfo(dtype).eps, 2e-5)
    return output if backend == "torch" else output + (2e-3 if dtype == torch.float16 else 5e-3)
