"""The attention that some of a prompt's queries pay to each key, with no T x T tensor."""

import torch
from torch import Tensor

from rdkv.compress.states import LayerStates
from rdkv.devices import triton_runs_on

PROBE_ELEMENTS = 1 << 25  # attention probabilities held at once (128 MiB)


def last_queries(states: LayerStates, window: int) -> Tensor:
    """[H, G, W, D]."""
    return states.queries[:, -window:].unflatten(0, (len(states.keys), -1))


def attention_received(
    probes: Tensor, keys: Tensor, scale: float, decay: float = 1.0, squared: bool = False, causal: bool = True
) -> Tensor:
    """The attention that W queries [H, G, W, D] pay to each key, or its square, summed: [H, T].

    Each query counts `decay` times as much as the one after it. Causal queries are those of the last W keys.
    """
    if keys.dtype != torch.float32 and triton_runs_on(keys.device):
        from rdkv.compress import probe_kernel

        return probe_kernel.attention_received(probes, keys, scale, decay, squared, causal)
    _, group, window, _ = probes.shape
    length = keys.shape[1]
    future = torch.ones(window, window, dtype=torch.bool, device=keys.device).triu(1).repeat(group, 1)
    heads_at_once = max(1, PROBE_ELEMENTS // (group * window * length))
    scaled = probes.flatten(1, 2).float() * scale
    counts, sums = (decay ** torch.arange(window - 1, -1, -1.0, device=keys.device)).repeat(group), []
    for some_probes, some_keys in zip(scaled.split(heads_at_once), keys.split(heads_at_once), strict=True):
        logits = some_probes @ some_keys.float().mT  # [h, G * W, T]
        if causal:
            logits[..., -window:].masked_fill_(future, -torch.inf)
        attention = logits.softmax(-1)
        sums.append(counts @ (attention.square_() if squared else attention))
    return torch.cat(sums)


def probed(states: LayerStates, window: int, decay: float = 1.0, squared: bool = False) -> Tensor:
    """`attention_received` from the prompt's last `window` queries, as a part for `states.measure`."""
    return attention_received(last_queries(states, window), states.keys, states.scale, decay, squared)


def probed_ahead(states: LayerStates, window: int, earlier: int, decay: float, squared: bool) -> Tensor:
    """The same from the last `window` queries and `earlier` more, each turned to the position after the prompt."""
    key = (probed_ahead, window, earlier, states.keys.device)
    positions, turns = states.prompt_memo.get(key, lambda: _turns(states, window, earlier))
    probes, turned = states.queries[:, positions], 2 * turns.shape[1]
    pairs = torch.complex(*probes[..., :turned].float().chunk(2, -1)) * turns
    probes[..., :turned].unflatten(-1, (2, -1)).copy_(torch.view_as_real(pairs).mT)
    return attention_received(
        probes.unflatten(0, (len(states.keys), -1)), states.keys, states.scale, decay, squared, False
    )


def _turns(states: LayerStates, window: int, earlier: int) -> tuple[Tensor, Tensor]:
    """The probes' positions [W], whose gaps widen towards the prompt's start, and their rotations [W, pairs]."""
    assert states.frequencies is not None
    length, steps = states.keys.shape[1], torch.arange(earlier)
    skipped = steps.square() * max(0, length - window - earlier) // earlier**2
    ages = (torch.cat([torch.arange(window), window + steps + skipped])[:length] + 1).flip(0)
    turns = (1j * ages[:, None] * states.frequencies.double()).exp().to(torch.complex64)
    return (length - ages).to(states.keys.device, non_blocking=True), turns.to(states.keys.device, non_blocking=True)
