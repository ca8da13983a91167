"""Dense float64 attention that never looks at packed bytes, and inputs to compare with it."""

import torch

from rdkv.compress import Allocation, LayerStates, MinMax, transforms
from rdkv.compress.grid import half_dtype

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


def rebuild(quantized):
    """Codes [T, D] to float64, element by element from the definition of a grid."""
    grid, bits, codes, step, offset, balance = quantized
    (length, dim), device = codes.shape, codes.device
    t, c = torch.arange(length, device=device)[:, None], torch.arange(dim, device=device)
    at = (t // (grid.group or length), c) if grid.axis == "channel" else (t, c // (grid.group or dim))
    x = codes.double()
    if grid.levels == "symmetric":
        x = x - (2 ** (bits - 1) - 1)
    elif grid.levels == "gaussian":
        x = transforms.lloyd_max(int(bits.max())).half().double().to(device)[codes.long()]
    x = x * step.double()[at] + (0 if offset is None else offset.double()[at])
    x = x if balance is None else x * balance.double()
    return x @ transforms.rotation(grid.rotation, dim, device).double().T if grid.rotation else x


def restored(states, segments, quantizer=MinMax()):  # noqa: B008
    """For each head, the kept keys and values of all segments as the quantizer rebuilds them, in float64."""
    heads = []
    for head, (all_keys, all_values) in enumerate(zip(states.keys, states.values, strict=True)):
        held = [(all_keys[:0].double(), all_values[:0].double())]
        for tokens, channels, layout in ((s.tokens[head], s.channels[head], s.layout) for s in segments):
            keys, values, widths = all_keys[tokens > 0], all_values[tokens > 0], tokens[tokens > 0, None]
            exact_keys, exact_values = (x.to(half_dtype(x.dtype)).double() for x in (keys, values))
            if layout == "dense" or not len(keys):
                held.append((exact_keys, exact_values))
            else:
                key_widths = channels[None] if layout == "mixed" else channels[None, :1]
                keys = rebuild(quantizer.keys(keys, key_widths)) * (channels > 0)
                held.append((keys, torch.where(widths == 16, exact_values, rebuild(quantizer.values(values, widths)))))
        heads.append(tuple(torch.cat(side) for side in zip(*held, strict=True)))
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
