"""What the Triton kernels share: cheap and overlapped launches, and the interpreter's work-arounds."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOG2_E = tl.constexpr(1.4426950408889634)


class Launch:
    """A kernel with its grid and trailing arguments fixed."""

    def __init__(self, kernel: Any, grid: tuple[int, int, int], *fixed: Any, **options: Any) -> None:
        self.kernel, self.grid, self.fixed, self.options = kernel, grid, fixed, options


class Launches:
    """Kernels that all start with the same tensors and one number.

    After the first call they skip Triton's dispatch, which takes longer than they run, so every call must pass
    the same types and 16-byte aligned tensors.
    """

    def __init__(self, device: torch.device, *launches: Launch) -> None:
        self.device, self.launches = device, launches
        self.compiled: list[Any] = [None]

    def __call__(self, tensors: tuple[torch.Tensor, ...], number: float) -> None:
        if self.compiled[0] is None or torch.cuda.current_device() != self.device.index:  # the interpreter gives None
            with torch.cuda.device_of(tensors[0]):
                self.compiled = [x.kernel[x.grid](*tensors, number, *x.fixed, **x.options) for x in self.launches]
            return
        stream = triton.runtime.driver.active.get_current_stream(self.device.index)
        shared = (None, None, None, *[tensor.data_ptr() for tensor in tensors], number)  # no metadata and no hooks
        for launch, kernel in zip(self.launches, self.compiled, strict=True):
            kernel.run(*launch.grid, stream, kernel.function, kernel.packed_metadata, *shared, *launch.fixed)


def next_power_of_2(n: int) -> int:
    """Triton's own goes through its constexpr wrapper, which is slow on the launch path."""
    return 1 << (n - 1).bit_length()


@cache
def is_hopper(device: torch.device) -> bool:
    """Compute capability 9.0 and later: a kernel may start before the one ahead of it ends."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@triton.jit
def start_next_kernel(HOPPER: tl.constexpr):
    if HOPPER:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(HOPPER: tl.constexpr):
    """Every kernel calls this. Before it, a kernel writes nothing and reads only weights and packed bytes."""
    if HOPPER:
        gdc_wait()


@triton.jit
def prefetch(pointer, nbytes, HOPPER: tl.constexpr):
    """Ask for a 16-byte aligned range to be brought into L2, and do not wait for it."""
    if HOPPER:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [pointer.to(tl.int64), nbytes],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def dot(a, b, acc):
    if INTERPRETED:  # the interpreter has no bfloat16 arithmetic
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")
