"""Facts and constants that are looked up once for each device."""

import importlib.util
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor


@cache
def triton_runs_on(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    return on_nvidia and torch.cuda.get_device_capability(device)[0] >= 8 and bool(importlib.util.find_spec("triton"))


@lru_cache(maxsize=1024)
def constant(numbers: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A small table on the device; never write to it. Cached, because each copy from the host waits for the GPU."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)


def fetch(tensor: Tensor) -> Callable[[], Any]:
    """Start copying a tensor to the host. The returned function waits for that copy alone and gives a list."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def result() -> Any:
        if arrived:
            arrived.synchronize()
        return copy.tolist()

    return result
