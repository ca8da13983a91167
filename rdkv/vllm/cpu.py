"""`--worker-cls rdkv.vllm.cpu.Worker`: the same for vLLM's CPU build."""

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.cpu_worker import CPUWorker

from rdkv.vllm import worker


class Worker(worker.Worker, CPUWorker):
    def load_model(self, **keywords: Any) -> None:
        """vLLM's CPU platform chooses its own backend whatever is asked for, so that name stands for rdkv's."""
        register_backend(AttentionBackendEnum.CPU_ATTN, worker.BACKEND_PATH)
        try:
            super().load_model(**keywords)
        finally:
            AttentionBackendEnum.CPU_ATTN.clear_override()

    def usable_bytes(self, available: int) -> int:
        """Working memory comes from the rest of the host's, as the model's activations do."""
        return available
