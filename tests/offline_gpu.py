"""Turn every Triton launch into a compilation for sm_90, which needs no GPU. Use in a process of its own."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from rdkv import kernel_tools


def compile_launches():
    """Call before the kernels are imported. Returns the list that collects the compiled kernels."""
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        compiled.append(run(self, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    kernel_tools.is_hopper = lambda device: True
    kernel_tools.multiprocessors = lambda device: 132
    return compiled
