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


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def fetch(compute: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Compute a small tensor and copy it to the host, beside the device's other work.

    The returned function waits for that alone. It holds `compute`, and so keeps the inputs from being reused.
    """
    if device.type != "cuda":
        return compute().cpu
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        pending: list[Any] = [compute().to("cpu", non_blocking=True), stream.record_event(), compute]

    def result() -> Tensor:
        pending[1].synchronize()
        del pending[2:]
        return pending[0]

    return result
