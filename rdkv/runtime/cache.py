"""The compressed cache for transformers models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, get_layer_types_and_kwargs

from rdkv.compress import Allocator, Budget, Distortion, Method, Quantizer, Weighting, preset
from rdkv.errors import RdkvError, check_choice
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.layer import TriZoneLayer
from rdkv.trizone.zones import BACKENDS, Zones

DEFAULT_SHARE = 0.025


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def attention_window(config: PreTrainedConfig) -> int | None:
    """The length past which some layer stops attending to every earlier token, if there is one."""
    kinds = set(get_layer_types_and_kwargs(config)[0])
    others = kinds - {"full_attention", "sliding_attention"}
    if others or config.is_encoder_decoder or getattr(config, "num_kv_shared_layers", 0):
        what = f"{', '.join(sorted(others))} layers" if others else "cross-attention or shared keys and values"
        raise RdkvError(f"{config.model_type} has {what}, which rdkv does not support")
    return config.sliding_window if "sliding_attention" in kinds else None


class TriZoneCache(Cache):
    """Compresses the first tokens that pass through it, layer by layer, and keeps later ones exact.

    Give at most one of `budget` (the share of the 16-bit cache that is kept; 0.025 if none is given),
    `budget_tokens` and `bits`. A head may always hold `min_tokens` tokens' worth, so short prompts stay whole.
    `weighting`, `distortion`, `allocator` and `quantizer` replace that part of the method.
    """

    layers: list[TriZoneLayer]  # type: ignore[assignment]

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
        backend: str = "auto",
        weighting: Weighting | None = None,
        distortion: Distortion | None = None,
        allocator: Allocator | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        chosen = preset(method) if isinstance(method, str) else method
        given = {"weighting": weighting, "distortion": distortion, "allocator": allocator, "quantizer": quantizer}
        parts: dict[str, Any] = {name: part for name, part in given.items() if part is not None}
        for name, part in parts.items():
            if chosen is None or isinstance(part, str | type):
                raise RdkvError(f"{name} takes an object, such as those in rdkv.compress, and a method that compresses")
        if budget is None and budget_tokens is None and bits is None:
            budget = DEFAULT_SHARE
        limit = Budget(budget, budget_tokens, bits, min_tokens)
        self._build(config, [Compressor(chosen and replace(chosen, **parts), limit, accounting)], backend)

    @classmethod
    def of(cls, config: PreTrainedConfig, compressors: Sequence[Compressor], backend: str = "auto") -> "TriZoneCache":
        """A cache in which each row of the prompt becomes one row for each compressor, from one prefill."""
        cache = cls.__new__(cls)
        cache._build(config, compressors, backend)
        return cache

    def _build(self, config: PreTrainedConfig, compressors: Sequence[Compressor], backend: str) -> None:
        check_choice("backend", backend, BACKENDS)
        config = config.get_text_config(decoder=True)
        self.window = attention_window(config)
        super().__init__(layers=[TriZoneLayer(i, compressors, backend) for i in range(config.num_hidden_layers)])

    def check_room(self, count: int) -> None:
        """Raise before any layer changes, if `count` more tokens cannot be taken."""
        seen = self.layers[0].seen
        if seen != self.layers[-1].seen:
            raise RdkvError("the cache's layers disagree: an earlier pass failed, or was another model's; call reset()")
        if self.window is not None and seen + count > self.window:
            raise RdkvError(
                f"this model has a sliding window of {self.window} tokens, and rdkv cannot go past it "
                f"({seen + count} tokens asked for); use a shorter input or a model with full attention"
            )

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if layer_idx == 0:
            self.check_room(key_states.shape[-2])
        return self.layers[layer_idx].update(key_states, value_states)

    @property
    def zones(self) -> list[Zones]:
        """Each layer's storage; empty before the prompt."""
        return [layer.zones for layer in self.layers if layer.zones is not None]

    @property
    def batch_size(self) -> int:
        return len(self.zones[0].rows) if self.zones else -1

    @property
    def backend(self) -> str:
        """`triton` or `torch`, once the prompt has shown where the model runs."""
        return "+".join(sorted({zones.backend for zones in self.zones})) or self.layers[0].backend

    @property
    def nbytes(self) -> int:
        """All that is held for the prompt: codes, scales, maps, tables and padding."""
        return sum(zones.nbytes for zones in self.zones)

    @property
    def new_token_bytes(self) -> int:
        """All that is held for the tokens after the prompt, spare room included."""
        return sum(zones.new_token_bytes for zones in self.zones)

    def __repr__(self) -> str:
        return (
            f"TriZoneCache(layers={len(self.layers)}, rows={max(self.batch_size, 0)}, tokens={self.get_seq_length()}, "
            f"nbytes={self.nbytes:,}, new_token_bytes={self.new_token_bytes:,}, backend={self.backend!r})"
        )
