"""The compressed cache for transformers models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.cache_utils import Cache

from rdkv.compress import Allocator, Budget, Distortion, Method, Profile, Quantizer, Weighting, preset
from rdkv.errors import RdkvError
from rdkv.runtime import saving
from rdkv.runtime.attention import WRONG_ATTENTION
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.contents import Contents
from rdkv.runtime.layer import TriZoneLayer
from rdkv.runtime.model_facts import check_shape, identity
from rdkv.runtime.prompt import Widths
from rdkv.runtime.rereading import Wording
from rdkv.runtime.stock_generate import check_caller
from rdkv.trizone.rolling import Rolling
from rdkv.trizone.zones import Zones

DEFAULT_SHARE = 0.025


def _checked(config: PreTrainedConfig) -> PreTrainedConfig:
    if not isinstance(config, PreTrainedConfig):
        raise RdkvError(f"TriZoneCache takes model.config, not a {type(config).__name__}")
    return config


class TriZoneCache(Cache):
    """Compresses the first tokens that pass through it, layer by layer.

    Give at most one of `budget` (the share of the 16-bit cache that is kept; 0.025 if none is given),
    `budget_tokens` and `bits`. A head may always hold `min_tokens` tokens' worth, so short prompts stay whole.
    Later tokens stay exact, unless `new_budget_tokens` bounds them: then they are packed in blocks at `new_bits` (4).
    `weighting`, `distortion`, `allocator` and `quantizer` replace that part of the method. `profile` comes from
    `rdkv.calibrate`. `keep_widths` records each token's width for `widths` and `plot`, at a byte a token and head.
    A method that re-reads the prompt uses `tokenizer`, or else loads the model's own.
    """

    layers: list[TriZoneLayer]

    def __init__(
        self,
        config: PreTrainedConfig,
        method: str | Method = "rdkv",
        budget: float | None = None,
        *,
        budget_tokens: int | None = None,
        bits: float | None = None,
        accounting: str = "stored",
        min_tokens: int = 32,
        new_budget_tokens: int | None = None,
        new_bits: int | None = None,
        backend: str = "auto",
        profile: Profile | None = None,
        tokenizer: Any = None,
        keep_widths: bool = False,
        weighting: Weighting | None = None,
        distortion: Distortion | None = None,
        allocator: Allocator | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        chosen = method if isinstance(method, Method) else preset(method)
        given = {"weighting": weighting, "distortion": distortion, "allocator": allocator, "quantizer": quantizer}
        parts: dict[str, Any] = {name: part for name, part in given.items() if part is not None}
        for name, part in parts.items():
            if chosen is None or isinstance(part, str | type):
                raise RdkvError(f"{name} takes an object, such as those in rdkv.compress, and a method that compresses")
        if not isinstance(profile, Profile | None):
            raise RdkvError("profile takes what rdkv.calibrate or rdkv.Profile.load returns")
        if budget is None and budget_tokens is None and bits is None:
            budget = DEFAULT_SHARE
        rolling = Rolling.of(new_budget_tokens, new_bits)
        chosen = chosen and replace(chosen, **parts).with_profile(profile)
        compressor = Compressor(chosen, Budget(budget, budget_tokens, bits, min_tokens), accounting, rolling=rolling)
        if compressor.rereads:
            wording = Wording.of(tokenizer) if tokenizer is not None else Wording.for_model(_checked(config))
            compressor = replace(compressor, wording=wording)
        self._build(config, [compressor], backend, keep_widths)

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        compressors: Sequence[Compressor],
        backend: str = "auto",
        keep_widths: bool = False,
    ) -> "TriZoneCache":
        """A cache in which each row of the prompt becomes one row for each compressor, from one prefill."""
        cache = cls.__new__(cls)
        cache._build(config, compressors, backend, keep_widths)
        return cache

    def _build(
        self, config: PreTrainedConfig, compressors: Sequence[Compressor], backend: str, keep_widths: bool
    ) -> None:
        self.config = config = _checked(config).get_text_config(decoder=True)
        self.model, self.contents = identity(config), Contents(config, compressors, backend, keep_widths)
        for part in (part for one in compressors if one.method for part in one.method.profiled_parts.values()):
            check_shape("the profile", part.measured.model, config)
            self.contents.weights = self.contents.profile_weights = part.measured.model["weights"]
        super().__init__(layers=[TriZoneLayer(index, self.contents) for index in range(config.num_hidden_layers)])

    def check_room(self, count: int) -> None:
        """Raise before any layer changes, if `count` more tokens cannot be taken."""
        first, window = self.layers[0], self.contents.windows[0]
        if first.seen != self.layers[-1].seen or (first.seen and self.contents.prompt):
            raise RdkvError("the cache's layers disagree: an earlier pass failed, or was another model's; call reset()")
        if window and first.seen + count > window and first.zones and first.zones.slots:
            raise RdkvError(
                f"this model's sliding window of {window} tokens cannot move over a compressed prompt or blocks "
                f"({first.seen + count} tokens asked for); stay inside it, or use budget=1 and no new_budget_tokens"
            )

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if layer_idx == 0:
            self.check_room(key_states.shape[-2])
        elif layer_idx >= len(self.layers):
            raise RdkvError(f"the cache was made for another model, with {len(self.layers)} layers")
        return self.layers[layer_idx].update(key_states, value_states)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """This is the first that a cache hears of a forward pass."""
        check_caller()
        if self.config._attn_implementation == "flex_attention":  # it would fail on the mask, before a `Handle` could
            raise RdkvError(WRONG_ATTENTION)
        return super().get_mask_sizes(query_length, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` forgets the last n tokens, which must have come after the compressed prompt."""
        most = min(layer.droppable for layer in self.layers)
        if not -most <= tokens_to_remove <= 0:
            raise RdkvError(
                f"crop({tokens_to_remove}) is not possible: pass -n to drop the last n tokens, where n is at most "
                f"{most}; earlier tokens are compressed, padded or out of the window"
            )
        if tokens_to_remove:
            super().crop(int(tokens_to_remove))

    @property
    def zones(self) -> list[Zones]:
        """Each layer's storage; empty before the prompt."""
        return [zones for zones in self.contents.zones if zones is not None]

    @property
    def batch_size(self) -> int:
        return len(self.zones[0].rows) if self.zones else -1

    @property
    def backend(self) -> str:
        """`triton` or `torch`, once the prompt has shown where the model runs."""
        return "+".join(sorted({zones.backend for zones in self.zones})) or self.contents.backend

    @property
    def nbytes(self) -> int:
        """All that is held for the prompt: codes, scales, maps, tables and padding."""
        return sum(zones.nbytes for zones in self.zones)

    @property
    def new_token_bytes(self) -> int:
        """All that is held for the tokens after the prompt, spare room included."""
        return sum(zones.new_token_bytes for zones in self.zones)

    @property
    def zone_bytes(self) -> dict[str, int]:
        """A: codes with their scales and tables. B: the prompt's unquantized rows. C: `new_token_bytes`."""
        exact = sum(zones.exact_bytes for zones in self.zones)
        return {"A": self.nbytes - exact, "B": exact, "C": self.new_token_bytes}

    def widths(self, layer: int, row: int = 0) -> Widths:
        """The width of each of the prompt's tokens, padding left out, and of each key channel."""
        if not self.zones or self.zones[layer].rows[row].widths is None:
            raise RdkvError("widths are recorded by a TriZoneCache(..., keep_widths=True), once it has seen its prompt")
        return self.zones[layer].rows[row].widths

    def plot(self, row: int = 0) -> Any:
        """A matplotlib figure of `widths` for every layer and head."""
        from rdkv.width_map import width_map

        return width_map([self.widths(layer, row) for layer in range(len(self.layers))])

    def save(self, path: str | Path) -> None:
        """Write one safetensors file. An earlier file at `path` is replaced only once the new one is whole."""
        self.check_room(0)
        saving.save(Path(path), self.model, self.contents, self.layers)

    @classmethod
    def load(cls, path: str | Path, config: PreTrainedConfig, backend: str = "auto") -> "TriZoneCache":
        """The cache moves to the model's device when it is first used."""
        cache = cls.of(config, [], backend)
        saving.load(Path(path), cache.config, cache.contents, cache.layers)
        return cache

    def __repr__(self) -> str:
        zones = ", ".join(f"zone {name} {size:,} B" for name, size in self.zone_bytes.items())
        shape = f"layers={len(self.layers)}, rows={max(self.batch_size, 0)}, tokens={self.get_seq_length()}"
        return f"TriZoneCache({shape}, nbytes={self.nbytes:,} ({zones}), backend={self.backend!r})"
