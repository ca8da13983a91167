"""What `--additional-config` asks for, and what is refused before the model is loaded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rdkv.cache.layers import Layer
from rdkv.cache.notes import MOST_TOKENS
from rdkv.cache.policy import Policy
from rdkv.cache.span import chunk_span
from rdkv.compress import CriticalKV, preset
from rdkv.errors import RdkvError, check_choice, check_count
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.models import has_changing_rope, head_size

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CACHE_SETTINGS = (
    *("method", "budget", "budget_tokens", "bits", "min_tokens"),
    *("later", "new_budget_tokens", "new_bits", "backend"),
)
DEFAULT_CHUNK_SIZE = 8192
LEAST_CHUNK_SIZE = 32
WITHOUT_RDKV = "serve this model without rdkv"


@dataclass(frozen=True)
class Settings:
    policy: Policy
    layers: tuple[Layer, ...]
    chunk_size: int  # rdkv.generate's `prefill_chunk_size`
    longest: int  # the most tokens of a request
    backend: str

    @classmethod
    def of(cls, config: "VllmConfig") -> "Settings":
        given = _given(config.additional_config)
        chunk_size = given.pop("prefill_chunk_size", DEFAULT_CHUNK_SIZE)
        check_count("prefill_chunk_size", chunk_size, least=LEAST_CHUNK_SIZE)
        _check_engine(config)
        _check_model(config.model_config)
        _check_method(given.get("method"))
        cache = TriZoneCache(config.model_config.hf_text_config, **given)  # for its defaults and its checks
        if cache.anatomy.has_recurrent_layers or cache.anatomy.calls > len(cache.anatomy.layers):
            raise RdkvError(f"rdkv's plug-in has no recurrent layers, and none that share keys; {WITHOUT_RDKV}")
        longest = config.model_config.max_model_len
        layers = _reachable_windows(cache.anatomy.layers, longest)
        settings = cls(cache.policies[0], layers, chunk_size, longest, cache.batch.backend)
        settings.check_lengths(head_size(cache.config))
        return settings

    def check_lengths(self, dim: int) -> None:
        """An error in a step would stop the server, so raise now what any request could raise."""
        policy, chunk_size = self.policy, self.chunk_size
        if self.longest > MOST_TOKENS:
            raise RdkvError(f"a sequence can have {MOST_TOKENS:,} tokens; lower --max-model-len")
        if policy.later_method is not None and not policy.later_method.merges:
            raise RdkvError(
                "this method adds a block for each span of an answer, and a captured step reads a fixed number; "
                'add "later": "exact", or "new_budget_tokens": 512 and "new_bits": 4'
            )
        # The fixed costs weigh most in a short prompt, and a constant budget is thinnest in the longest.
        for length in (*range(1, min(self.longest, 2 * chunk_size)), self.longest):
            policy.check(length, dim)
            if length > chunk_size and not policy.holds(length, length):
                chunk_span(policy, length - chunk_size, length, length, dim)


def _given(additional_config: Any) -> dict[str, Any]:
    given = additional_config.get("rdkv") if isinstance(additional_config, dict) else None
    if not isinstance(given, dict):
        raise RdkvError("""rdkv's worker needs its settings, as in --additional-config '{"rdkv": {"budget": 0.25}}'""")
    for name in given:
        check_choice("a setting of rdkv under vLLM", name, (*CACHE_SETTINGS, "prefill_chunk_size"))
    return dict(given)


def _check_engine(config: "VllmConfig") -> None:
    parallel, attention = config.parallel_config, config.attention_config
    is_used = {
        "--speculative-config": config.speculative_config is not None,
        "--kv-transfer-config or --kv-offloading-size": config.kv_transfer_config is not None,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "--attention-backend": attention.backend is not None or bool(attention.backend_per_kind),
        "--enable-lora": config.lora_config is not None,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--aux-output-config": config.aux_output_config.enabled,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
    }
    for option, used in is_used.items():
        if used:
            raise RdkvError(f"rdkv's cache cannot go with {option}; leave that out")


def _check_model(model: Any) -> None:
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise RdkvError(f"rdkv serves decoders that generate token by token; {WITHOUT_RDKV}")
    if model.supports_multimodal_inputs:
        raise RdkvError("rdkv serves text alone; add --language-model-only")
    if has_changing_rope(model.hf_text_config):
        raise RdkvError(f"this model's RoPE changes with the length; {WITHOUT_RDKV}, or use rdkv.generate")


def _check_method(name: Any) -> None:
    method = None if name is None else preset(name)
    if method is None:
        return
    if method.rereads:
        raise RdkvError(f"{name} reads the prompt again, for which vLLM's steps have no place; use rdkv_plus")
    if method.reads_inputs or isinstance(method.weighting, CriticalKV):
        raise RdkvError(f"{name} looks into the attention module of a transformers model; use rdkv_plus")
    if method.profiled_parts:
        raise RdkvError(f"{name} needs a profile, which cannot be checked against vLLM's weights; use rdkv_plus")


def _reachable_windows(layers: tuple[Layer, ...], longest: int) -> tuple[Layer, ...]:
    """Packed tokens cannot leave a window, so a budgeted layer may have one only if no request can fill it."""
    for layer in layers:
        if layer.window < 0:
            raise RdkvError(f"rdkv's plug-in has no chunked attention; {WITHOUT_RDKV}")
        if layer.budgeted and 0 < layer.window < longest:
            raise RdkvError(f"every layer of this model has a sliding window; add --max-model-len {layer.window}")
    return tuple(layer._replace(window=0) if layer.budgeted else layer for layer in layers)
