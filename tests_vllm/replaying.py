"""A CPU worker that vLLM drives as it drives a GPU's: with steps scheduled ahead, and with captured decode steps.

A "graph" here runs the model on the attention metadata from the time of its capture. So, like a CUDA graph, it knows
of later requests only through tensors that were rewritten in place.
"""

from functools import partial
from types import SimpleNamespace

import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.warmup import _warmup_kernels

from rdkv.vllm import cpu


def capture(manager, create_forward_fn, progress_bar_desc):
    for shape in manager._capture_descs[CUDAGraphMode.FULL]:
        create_forward_fn(shape)(CUDAGraphMode.NONE)
        manager.graphs[shape] = SimpleNamespace(replay=partial(create_forward_fn(shape), CUDAGraphMode.FULL))
    manager._graphs_captured = True


class Worker(cpu.Worker):
    def __init__(self, vllm_config, **keywords):
        vllm_config.scheduler_config.async_scheduling = True
        compilation = vllm_config.compilation_config
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        compilation.cudagraph_capture_sizes = compilation.decode_cudagraph_capture_request_sizes = [1, 3]
        compilation.max_cudagraph_capture_size = 3
        current_platform.graph_pool_handle = object
        super().__init__(vllm_config, **keywords)

    @torch.inference_mode()
    def compile_or_warm_up_model(self):
        self.is_warming_up = True
        _warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens, greedy=True)
        original, CudaGraphManager.capture = CudaGraphManager.capture, capture
        try:
            self.model_runner.capture_model(profile_only=True)  # which needs no GPU workspace
        finally:
            CudaGraphManager.capture = original
        return super().compile_or_warm_up_model()
