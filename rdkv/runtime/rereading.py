"""Have the model repeat a prompt from its dense cache, a chunk at a time, as KVzip does (arXiv 2505.23416)."""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache

from rdkv.compress.reread import attention_drawn
from rdkv.compress.states import LayerStates, Rereading
from rdkv.compress.units import SINK_TOKENS
from rdkv.errors import RdkvError
from rdkv.runtime.attention import Padding
from rdkv.runtime.handle_layer import HandleLayer
from rdkv.runtime.model_facts import layer_windows
from rdkv.runtime.prompt_attention import prompt_attention
from rdkv.templates import user_turn

CHUNK = 2048
LEAD = 8  # tokens of the chunk before, which show the model where to go on
REQUESTS = (  # KVzip's, for the first chunk and for the others
    "\n\nRepeat the previous context exactly.",
    "\n\nRepeat the part of the previous context exactly, starting with",
)

Run = Callable[[Tensor, Cache], object]  # feeds ids [1, T] to the model, after those that the cache has seen


class Wording(NamedTuple):
    """The tokens around a repeat."""

    opening: tuple[int, ...]  # of a user's turn; where a prompt starts with these, they are sinks
    first_request: tuple[int, ...]
    next_request: tuple[int, ...]
    closing: tuple[int, ...]  # of a user's turn, up to the model's answer

    @classmethod
    def of(cls, tokenizer: Any) -> "Wording":
        opening, closing = user_turn(tokenizer, "\0").split("\0") if tokenizer.chat_template else ("", "\n")
        return cls(*(tuple(tokenizer.encode(x, add_special_tokens=False)) for x in (opening, *REQUESTS, closing)))

    @classmethod
    def for_model(cls, config: PreTrainedConfig) -> "Wording":
        from transformers import AutoTokenizer

        try:
            return cls.of(AutoTokenizer.from_pretrained(config.name_or_path))
        except (OSError, ValueError):
            raise RdkvError(
                f"this method re-reads the prompt, and found no tokenizer at {config.name_or_path!r}; pass tokenizer="
            ) from None


class RereadLayer(HandleLayer):
    """Attends over the whole prompt, and stores nothing. The weights come from a softmax over sinks and chunk."""

    chunk: slice

    def __init__(self, states: LayerStates, window: int, sinks: int) -> None:
        super().__init__()
        self.states, self.window, self.sinks, self.seen = states, window, sinks, states.keys.shape[1]
        self.found = states.keys.new_full((2, *states.keys.shape[:2]), torch.inf, dtype=torch.float32)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Padding | None, scale: float) -> Tensor:
        held, own = self.states, keys[0].transpose(0, 1)
        some = torch.cat([held.keys[:, : self.sinks], held.keys[:, self.chunk], own], 1)
        drawn = attention_drawn(queries[0].transpose(0, 1), some, scale)
        self.found[..., self.chunk] = torch.stack(list(drawn))[..., self.sinks :]
        keys, values = (
            torch.cat([old[None], new.transpose(1, 2)], 2).transpose(1, 2)
            for old, new in ((held.keys, keys), (held.values, values))
        )
        return prompt_attention(queries, keys, values, None, scale, self.window)


def reread(
    run: Run, config: PreTrainedConfig, wording: Wording, ids: list[int], prompt: Sequence[LayerStates]
) -> list[Rereading]:
    """For each layer of one row."""
    sinks = max(SINK_TOKENS, len(commonprefix([ids, list(wording.opening)])))  # type: ignore[type-var]
    layers = [RereadLayer(*layer, sinks) for layer in zip(prompt, layer_windows(config), strict=True)]
    for start in range(sinks, len(ids), CHUNK):
        chunk = slice(start, start + CHUNK)
        request = wording.first_request if start == sinks else (*wording.next_request, *ids[start - LEAD : start])
        repeat = [*request, *wording.closing, *ids[chunk]]
        if not getattr(config, "rope_parameters", None) and len(ids) + len(repeat) > config.max_position_embeddings:
            raise RdkvError(
                f"re-reading this prompt needs {len(ids) + len(repeat)} positions, "
                f"but the model has {config.max_position_embeddings}"
            )
        for layer in layers:
            layer.chunk = chunk
        run(torch.tensor([repeat]), Cache(layers=list(layers)))
    return [Rereading(*layer.found) for layer in layers]
