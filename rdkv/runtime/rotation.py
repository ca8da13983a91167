"""Finding how each layer rotates its keys, from the model itself.

A token that is alone in its sequence has the same hidden states at any position, so its keys at two positions differ
by the layer's rotation and by nothing else. Each set of frequencies that the model holds is tried against those keys.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rdkv.compress.rotation import UNROTATED, Rotation
from rdkv.errors import RdkvError
from rdkv.runtime.attention import AttendingCache, Call
from rdkv.runtime.media import placeholders
from rdkv.runtime.models import cache_argument, decoder_of, has_rope, most_positions, rope_switch, takes, text_config

POSITIONS = (0, 1, 3, 10, 30, 100, 300, 1000)
TOLERANCE = 0.1  # relative error; bfloat16 gives about 0.01, and a wrong rotation 0.3 or more
ROUNDING = 0.01  # values that differ by more than this between positions have them added in
FIRST_ROPE_BASE = 10000.0

_found: "WeakKeyDictionary[Any, dict[bool, dict[int, Rotation | None]]]" = WeakKeyDictionary()


class Recorder(AttendingCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.states: dict[int, Tensor] = {}

    def attend(self, call: Call) -> Tensor:
        self.states[call.layer.number] = torch.stack([call.keys[:, 0], call.values[:, 0]]).float().cpu()
        # Every position goes on from the first one's output. Their own differ by rounding, which experts can amplify.
        output = call.attend_alone()
        return output[:1].expand_as(output).contiguous()


def rotation_of(model: Any, layer: int, length: int) -> Rotation:
    """In a sequence of this length. The model is tried once."""
    config = text_config(model.config)
    switch = rope_switch(config)
    is_long = switch is not None and length > switch
    known = _found.setdefault(model, {})
    if is_long not in known:
        known[is_long] = _find(model, is_long)
    rotation = known[is_long][layer]
    if rotation is None:
        raise RdkvError(
            f"the keys of {config.model_type}'s layer {layer} change with their position, but not by a rotation of "
            "pairs of channels, so probes cannot be turned; use weighting.earlier=0, or method=rdkv"
        )
    return rotation


@torch.no_grad()
def lone_tokens(model: Any, positions: list[int]) -> dict[int, Tensor]:
    """By layer, the keys and values [2, positions, H, D] of one token at each of these positions."""
    config, embedding = text_config(model.config), model.get_input_embeddings()
    ids = torch.full((len(positions), 1), config.vocab_size // 2, device=model.device)
    recorder = Recorder(config)
    inputs: dict[str, Any] = {cache_argument(model): recorder, "use_cache": True}
    if takes(model, "position_ids"):
        inputs["position_ids"] = ids.new_tensor(positions)[:, None]
    needs_ids = placeholders(model.config) or getattr(config, "hidden_size_per_layer_input", None)
    if takes(model, "inputs_embeds") and not needs_ids:
        inputs["inputs_embeds"] = embedding.forward(ids)  # past any hook with which a caller counts its own tokens
    else:
        inputs["input_ids"] = ids
    model(**inputs)
    return recorder.states


def _find(model: Any, is_long: bool) -> dict[int, Rotation | None]:
    config = text_config(model.config)
    switch = rope_switch(config)
    limit = switch or most_positions(config) or POSITIONS[-1]
    positions = [position for position in POSITIONS if position < limit] + ([limit] if is_long else [])
    states = lone_tokens(model, positions)
    frequencies = _frequencies(model)  # read after the pass, which has set a long RoPE's
    _, first_values = next(iter(states.values()))
    has_added_positions = _error(UNROTATED, first_values, positions) > ROUNDING
    if not frequencies and has_added_positions and not has_rope(config):
        return dict.fromkeys(states, UNROTATED)
    return {layer: fitting_rotation(frequencies, keys, positions) for layer, (keys, _) in states.items()}


def frequencies_in(module: nn.Module) -> list[Tensor]:
    buffers = module.named_buffers()
    return [buffer.float().cpu() for name, buffer in buffers if name.endswith("inv_freq") and buffer.ndim == 1]


def _frequencies(model: Any) -> list[Tensor]:
    held = frequencies_in(decoder_of(model))
    if channels := getattr(text_config(model.config), "rotary_dim", None):  # GPT-J holds a table of sines instead
        held.append(FIRST_ROPE_BASE ** (-torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels))
    return held


def fitting_rotation(frequencies: list[Tensor], keys: Tensor, positions: list[int]) -> Rotation | None:
    """Which of the model's sets of frequencies, if any, explains one token's keys [positions, H, D]."""
    candidates = [UNROTATED, *_candidates(frequencies)]
    errors = [_error(candidate, keys, positions) for candidate in candidates]
    best = min(range(len(candidates)), key=errors.__getitem__)
    return candidates[best] if errors[best] < TOLERANCE else None


def _candidates(frequencies: list[Tensor]) -> Iterator[Rotation]:
    for one_set in frequencies:
        for interleaved in (False, True):
            yield Rotation(one_set, interleaved)
            yield Rotation(-one_set, interleaved)


def _error(rotation: Rotation, keys: Tensor, positions: list[int]) -> float:
    if 2 * len(rotation.frequencies) > keys.shape[2]:
        return torch.inf
    steps = torch.tensor(positions, dtype=torch.float64, device="cpu")[:, None]
    turned = rotation.turn_(keys[:1].expand_as(keys).clone(), rotation.turns(steps))
    return float((turned - keys).norm() / keys.norm().clamp(min=1e-30))
