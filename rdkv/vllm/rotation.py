"""Finding how each layer of vLLM's model rotates its keys, by the trial that runtime/rotation.py describes."""

import math

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from rdkv.cache.layers import Layer
from rdkv.compress.rotation import UNROTATED, Rotation
from rdkv.errors import RdkvError
from rdkv.runtime.models import has_rope
from rdkv.runtime.rotation import POSITIONS, fitting_rotation, frequencies_in
from rdkv.vllm.backend import attention_layers
from rdkv.vllm.settings import WITHOUT_RDKV


class LoneTokens:
    """A pass in which each token sees only itself."""

    def __init__(self) -> None:
        self.keys: dict[int, Tensor] = {}  # of the budgeted layers, [positions, H, D]

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor) -> None:
        if layer.budgeted:
            self.keys[layer.number] = keys.to("cpu", torch.float32, copy=True)
        output.copy_(values.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1))


def find_rotations(model: nn.Module, config: VllmConfig, device: torch.device) -> dict[int, Rotation]:
    model_config = config.model_config
    positions = [position for position in POSITIONS if position < model_config.max_model_len]
    ids = torch.full((len(positions),), model_config.get_vocab_size() // 2, device=device)
    lone = LoneTokens()
    by_name = dict.fromkeys(attention_layers(config), lone)
    with set_forward_context(by_name, config, num_tokens=len(ids), skip_compiled=True):
        model(input_ids=ids, positions=ids.new_tensor(positions), intermediate_tensors=None, inputs_embeds=None)

    # vLLM's own models hold tables, and those that it takes from transformers hold the frequencies.
    tables = [buffer for name, buffer in model.named_buffers() if name.endswith("cos_sin_cache") and buffer.ndim == 2]
    frequencies = [*map(frequencies_of, tables), *frequencies_in(model)]
    if not frequencies and not has_rope(model_config.hf_text_config):  # any positions are added to the hidden states
        return dict.fromkeys(lone.keys, UNROTATED)
    rotations = {}
    for layer, keys in lone.keys.items():
        rotation = fitting_rotation(frequencies, keys, positions)
        if rotation is None:
            raise RdkvError(f"the keys of layer {layer} change with their position, but not by RoPE; {WITHOUT_RDKV}")
        rotations[layer] = rotation
    return rotations


def frequencies_of(table: Tensor) -> Tensor:
    """From [positions, cosines and then sines]. The table may have 8 bits of precision, so one line is not enough.

    The frequencies so far tell how many whole turns lie before a position twice as far, whose angle refines them.
    """
    frequencies = torch.zeros(table.shape[1] // 2, dtype=torch.float64, device="cpu")
    position = 1
    while position < len(table):
        cosines, sines = table[position].to("cpu", torch.float64).chunk(2)
        missed = torch.atan2(sines, cosines) - position * frequencies
        frequencies += ((missed + math.pi) % math.tau - math.pi) / position
        position *= 2
    return frequencies.float()
