"""vLLM's attention backend. Its builder begins a pass, and each layer hands that pass its tensors."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from rdkv.cache.layers import HeadShape, Layer
from rdkv.errors import RdkvError
from rdkv.trizone.sight import Scoring
from rdkv.vllm.requests import Attending, Pass, Requests, Row
from rdkv.vllm.settings import WITHOUT_RDKV, Settings

NAME = "RDKV"


class Passes:
    """Where the worker, which knows the requests, meets the builder, which learns the order of their rows."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.ids_by_slot: dict[int, str] | None = None  # None outside a step, when vLLM runs dummies
        self.current: Pass | None = None

    def begin(self, slots: list[int], counts: list[int]) -> Pass:
        """Rows that pad a captured step have a count and no slot."""
        rows = [Row(None, 0, count) for count in counts]
        if self.ids_by_slot is not None:
            for row, slot in zip(rows, slots, strict=False):
                row.request = self.requests.by_id[self.ids_by_slot[slot]]
                row.slot = slot
        self.current = Pass(self.requests, rows)
        return self.current


class RdkvImpl(AttentionImpl):
    # Set by `connect`:
    layer: Layer
    passes: Passes

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        unknown = others | {"ALiBi": alibi_slopes, "another layer's keys": kv_sharing_target_layer_name}
        if attn_type != AttentionType.DECODER:
            unknown[f"the kind {attn_type}"] = attn_type
        for what, given in unknown.items():
            if given is not None:
                raise RdkvError(f"this model's attention has {what}, which rdkv's plug-in lacks; {WITHOUT_RDKV}")
        if kv_cache_dtype != "auto":
            raise RdkvError(f"this checkpoint asks for a cache in {kv_cache_dtype}; use one that does not")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.scoring = Scoring(scale, logits_soft_cap or 0.0, sinks)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Attending | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring the model's own memory
            return output.zero_()
        attn_metadata.attend(self.layer, query, key, value, output)
        return output


class RdkvBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.passes = _passes_of(vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        if _passes_of(vllm_config).requests.tables is None:
            return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Pass:
        counts = np.diff(common_attn_metadata.query_start_loc_cpu.numpy())
        return self.passes.begin(common_attn_metadata.req_idx.tolist(), counts.tolist())


class RdkvBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[RdkvImpl]:
        return RdkvImpl

    @staticmethod
    def get_builder_cls() -> type[RdkvBuilder]:
        return RdkvBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False


def attention_layers(config: VllmConfig) -> dict[str, Any]:
    """By name, in the model's order."""
    return get_layers_from_vllm_config(config, AttentionLayerBase)


def _passes_of(config: VllmConfig) -> Passes:
    return next(iter(attention_layers(config).values())).impl.passes


def connect(config: VllmConfig, settings: Settings, device: torch.device) -> Passes:
    """Give the loaded model's layers their cache. Under tensor parallelism they have this rank's heads alone."""
    modules = list(attention_layers(config).values())
    if len(modules) != len(settings.layers) or any(one.get_attn_backend() is not RdkvBackend for one in modules):
        raise RdkvError(f"vLLM runs this model with layers that keep a cache of their own; {WITHOUT_RDKV}")
    sizes = {(one.num_kv_heads, one.num_heads, one.head_size, one.head_size_v) for one in modules}
    heads, query_heads, dim, value_dim = sizes.pop()
    if sizes or dim != value_dim:
        raise RdkvError(f"this model's heads differ in their number or size; {WITHOUT_RDKV}")
    impls = dict(zip(settings.layers, (module.impl for module in modules), strict=True))
    longest = settings.longest
    for layer, impl in impls.items():
        if min(impl.window or longest, longest) != min(layer.window or longest, longest):
            raise RdkvError(f"vLLM and transformers differ on the window of layer {layer.number}; {WITHOUT_RDKV}")

    dtype = config.model_config.dtype
    shape = HeadShape(heads, dim, query_heads // heads, dtype.itemsize)
    scorings = {layer.number: impl.scoring for layer, impl in impls.items()}
    passes = Passes(Requests(settings, shape, scorings, config.scheduler_config.max_num_seqs, dtype, device))
    for layer, impl in impls.items():
        impl.layer = layer
        impl.passes = passes
    return passes
