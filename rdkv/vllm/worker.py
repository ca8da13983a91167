"""`--worker-cls rdkv.vllm.worker.Worker`: vLLM's GPU worker with rdkv's cache."""

import math
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker import gpu_worker

from rdkv.errors import RdkvError
from rdkv.vllm import backend
from rdkv.vllm.manager import ReservingManager
from rdkv.vllm.rehearsal import working_bytes
from rdkv.vllm.reservation import Reservation
from rdkv.vllm.rotation import find_rotations
from rdkv.vllm.settings import Settings
from rdkv.vllm.steps import split

BACKEND_PATH = f"{backend.__name__}.{backend.RdkvBackend.__name__}"
USABLE_SHARE = 0.9  # of the memory for requests; the rest is for the gaps that PyTorch's allocator leaves
GIB = 1 << 30

logger = init_logger("vllm.rdkv")
register_backend(backend.NAME, BACKEND_PATH)


class Worker(gpu_worker.Worker):
    def __init__(self, vllm_config: VllmConfig, *arguments: Any, **keywords: Any) -> None:
        self.settings = Settings.of(vllm_config)
        super().__init__(vllm_config, *arguments, **keywords)
        self.is_warming_up = False

    # Starting

    def load_model(self, **keywords: Any) -> None:
        self.vllm_config.attention_config.backend = AttentionBackendEnum[backend.NAME]
        super().load_model(**keywords)
        self.passes = backend.connect(self.vllm_config, self.settings, self.device)
        self.requests = self.passes.requests
        self.reservation = Reservation(self.settings, self.requests.shape)

    @property
    def page(self) -> AttentionSpec:
        """The smallest there is, since nothing is stored in it."""
        block_size = self.cache_config.block_size
        return AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=self.model_config.dtype)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        config = ReservingManager.layer_config(self.page, reservation=self.reservation)
        return dict.fromkeys(backend.attention_layers(self.vllm_config), config)

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "rdkv keeps its cache in tensors of its own"

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        """For as many of the small pages as there is memory for the blocks that they stand for."""
        available = super().determine_available_memory()
        self.requests.serving_engine.rotations = find_rotations(self.get_model(), self.vllm_config, self.device)
        usable = self.usable_bytes(available)
        page_bytes = self.page.page_size_bytes * len(self.settings.layers)
        block_bytes = self.page.block_size * self.reservation.token_bytes + page_bytes
        blocks = max(0, usable // block_bytes)

        most_tokens = self.reservation.most_tokens(self.settings.longest)
        needed = math.ceil(most_tokens / self.page.block_size) + 1  # vLLM keeps one block back
        fits_length_itself = self.model_config.original_max_model_len == -1
        if blocks < needed and not fits_length_itself:
            raise RdkvError(
                f"a request of {self.settings.longest:,} tokens may hold {needed * block_bytes / GIB:.3g} GiB, but "
                f"{max(0, usable) / GIB:.3g} GiB are left for requests; give the cache more memory, or lower "
                "prefill_chunk_size, the budget or --max-model-len"
            )
        asked = self.vllm_config.additional_config["rdkv"]
        logger.info("rdkv %s, backend %s: %.2f GiB for requests", asked, self.requests.backend, usable / GIB)
        return blocks * page_bytes

    def usable_bytes(self, available: int) -> int:
        """Of the memory that vLLM would give its own cache, that which requests may hold."""
        working = working_bytes(self.requests, self.scheduler_config.max_num_batched_tokens)
        return int((available - working) * USABLE_SHARE)

    def compile_or_warm_up_model(self) -> Any:
        """vLLM's made-up requests have no reservation, so they are dummies here."""
        self.is_warming_up = True
        try:
            return super().compile_or_warm_up_model()
        finally:
            self.is_warming_up = False

    # Steps

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self.is_warming_up:
            return super().execute_model(scheduler_output)
        step = scheduler_output
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.requests.remove(request_id)
        for new in step.scheduled_new_reqs:
            self.requests.add(new.req_id, new.prompt_len, new.num_computed_tokens)

        while early := self._tokens_before_closing(step):
            first, step = split(step, early)
            self._run(first)
            output = super().sample_tokens(None)
            if isinstance(output, AsyncModelRunnerOutput):
                output.get_output()  # the runner has staging buffers only for the steps that the engine knows of
        return self._run(step)

    def _tokens_before_closing(self, step: SchedulerOutput) -> dict[str, int]:
        """Of each request with a span that ends before its last token of this step."""
        early = {}
        for request_id, count in step.num_scheduled_tokens.items():
            until_due = self.requests.by_id[request_id].sequence.until_due
            if until_due < count:
                early[request_id] = until_due
        return early

    def _run(self, step: SchedulerOutput) -> Any:
        passes = self.passes
        passes.current = None
        passes.ids_by_slot = self.model_runner.req_states.index_to_req_id
        output = super().execute_model(step)
        ended, passes.current, passes.ids_by_slot = passes.current, None, None
        if step.total_num_scheduled_tokens:
            assert ended is not None
            ended.end()
            self.requests.close_due(ended.members)
        return output
