"""Runs vLLM's Python without its compiled extension, for tests and measurements. Import this before vLLM.

With a GPU, two of the extension's fused kernels have stand-ins. Without one, vLLM's x86 platform runs the same model
runner as on a GPU, with its Triton kernels in Triton's interpreter. Nothing is reported, and sockets are on loopback.
"""

import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
GATE_BLOCK = 2048
# vLLM takes these operations for optional, and would use them if they were declared.
OPTIONAL_OPERATIONS = "fp4|rms_norm_per_block|per_token_group|minimax|muse"

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_USE_FLASHINFER_SAMPLER="0")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
if not ON_GPU:  # with an empty list of devices, vLLM keeps Triton though it has no driver
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind")

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

library = torch.library.Library("_C", "FRAGMENT")


@triton.jit
def gate_kernel(output, both, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """output [tokens, width] = silu(gates) * ups, which lie side by side in `both`."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    gate = tl.load(both + 2 * token * width + column, inside).to(tl.float32)
    up = tl.load(both + (2 * token + 1) * width + column, inside).to(tl.float32)
    tl.store(output + token * width + column, gate * tl.sigmoid(gate) * up, inside)


def silu_and_mul(output: Tensor, both: Tensor) -> None:
    width = output.shape[-1]
    grid = (output.numel() // width, triton.cdiv(width, GATE_BLOCK))
    gate_kernel[grid](output, both.contiguous(), width, GATE_BLOCK)


def rms_norm(output: Tensor, x: Tensor, weight: Tensor | None, epsilon: float) -> None:
    output.copy_(torch.nn.functional.rms_norm(x, x.shape[-1:], weight, epsilon))


def _define(schema: str, function: Any) -> None:
    library.impl(library.define(schema), function, "CompositeExplicitAutograd")


def _stand_in_for_cuda_extension() -> None:
    """The operations that vLLM only names on import are declared with no kernel, so that a call would fail."""
    spec = importlib.util.find_spec("vllm")
    assert spec is not None and spec.origin is not None
    passes = "".join(path.read_text() for path in (Path(spec.origin).parent / "compilation/passes").rglob("*.py"))
    for name in set(re.findall(r"torch.ops._C.(\w+).default", passes)) - {"rms_norm", "silu_and_mul"}:
        if not re.search(OPTIONAL_OPERATIONS, name):
            library.define(f"{name}(Tensor x) -> ()")
    for kind in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "scaled_mm_supports_fp4"):
        setattr(torch.ops._C, f"cutlass_{kind}", lambda capability: False)
    torch.ops._C.cutlass_group_gemm_supported = lambda capability: False  # type: ignore[attr-defined]
    for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))

    from vllm.utils import platform_utils, torch_utils

    platform_utils.is_uva_available = lambda: False
    torch_utils.weak_ref_tensor = lambda tensor: tensor


def load_llama_here() -> None:
    """vLLM would look at the model's class in a child process, which has no stand-ins."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.transformers import TransformersForCausalLM

    ModelRegistry.register_model("TransformersForCausalLM", TransformersForCausalLM)
    ModelRegistry.register_model("LlamaForCausalLM", TransformersForCausalLM)


def engine_arguments() -> dict[str, Any]:
    """For `vllm.LLM`. Its torch.compile mode is left off, since that fails on the torch that rdkv is timed with."""
    if not ON_GPU:
        kernels: dict[str, Any] = {"enable_jit_warmup": False}
        return {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "kernel_config": kernels}
    priorities = {"rms_norm": ["vllm_c", "native"], "fused_add_rms_norm": ["native"]}
    kernels = {"enable_jit_warmup": False, "ir_op_priority": priorities}
    compilation = {"custom_ops": ["none", "+silu_and_mul"], "mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return {"compilation_config": compilation, "kernel_config": kernels}


class Engine:
    """The parts of a `vllm.LLM` that runs in this process."""

    def __init__(self, llm: Any) -> None:
        self.front = llm.llm_engine
        core = self.front.engine_core.engine_core
        self.scheduler = core.scheduler
        self.worker = core.model_executor.driver_worker.worker
        (self.manager,) = self.scheduler.kv_cache_manager.coordinator.single_type_managers

    @property
    def free_blocks(self) -> int:
        return self.manager.block_pool.get_num_free_blocks()


class Extension:
    """Adds nothing to a worker. Named as its extension, it makes the worker's process import this file."""


WORKER = "rdkv.vllm.worker.Worker" if ON_GPU else "rdkv.vllm.cpu.Worker"

_define("silu_and_mul(Tensor! output, Tensor both) -> ()", silu_and_mul)
_define("rms_norm(Tensor! output, Tensor x, Tensor? weight, float epsilon) -> ()", rms_norm)
if ON_GPU:
    _stand_in_for_cuda_extension()
else:
    _define("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None)
