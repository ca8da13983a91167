"""The working memory of attention and compression, which belongs to no request and is set aside at start-up."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rdkv.cache.compression import GPU_STACK
from rdkv.vllm.requests import Pass, Requests, Row

STACK_BYTES = 24 * GPU_STACK  # a full stack of answers, which one request alone may not fill
NAME = "rehearsal"


class Gauge:
    """The most that any stage takes on a GPU beyond what is held before or after it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.most = 0

    @contextmanager
    def stage(self) -> Iterator[None]:
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        yield
        held = max(before, torch.cuda.memory_allocated(self.device))
        self.most = max(self.most, torch.cuda.max_memory_allocated(self.device) - held)


def working_bytes(requests: Requests, step_tokens: int) -> int:
    gauge = Gauge(requests.device)
    rehearse(requests, step_tokens, gauge)
    torch.cuda.empty_cache()
    return max(gauge.most, STACK_BYTES)


def rehearse(requests: Requests, step_tokens: int, gauge: Gauge) -> None:
    """Run the longest prompt on random states, whose flat weights keep the most tokens. This compiles kernels too."""
    settings, shape = requests.settings, requests.shape
    if settings.policy.holds(settings.longest, settings.longest):
        length = min(settings.longest, 2 * step_tokens)  # a longer one would take more time, and no more memory
    else:
        length = settings.longest
    generator = torch.Generator(requests.device).manual_seed(0)
    query_shape = (step_tokens, shape.heads * shape.group, shape.dim)
    queries = torch.empty(query_shape, dtype=requests.dtype, device=requests.device)
    keys, values = queries.new_empty(2, step_tokens, shape.heads, shape.dim)
    output = torch.empty_like(queries)

    requests.add(NAME, length)
    request = requests.by_id[NAME]
    while request.sequence.length < length:
        count = min(step_tokens, request.sequence.until_due)
        for states in (queries, keys, values):
            states.normal_(generator=generator)
        with gauge.stage():
            one_pass = Pass(requests, [Row(request, 0, count)])
            for layer in settings.layers:
                one_pass.attend(layer, queries[:count], keys[:count], values[:count], output[:count])
            one_pass.end()
        with gauge.stage():
            requests.close_due([request])
    requests.remove(NAME)
