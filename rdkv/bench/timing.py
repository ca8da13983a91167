"""Timing one engine on one prompt. Times are in milliseconds."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import DynamicCache
from transformers.generation import BaseStreamer

from rdkv.bench.base import Record
from rdkv.compress import LayerStates, Plan
from rdkv.compress.states import value_peak
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.compressor import Compressor, Finish
from rdkv.runtime.decoder import decoder_for
from rdkv.runtime.forward import cache_argument
from rdkv.runtime.generation import forward_for, prefill
from rdkv.runtime.prompt_attention import CUDNN_FIRST
from rdkv.runtime.sampling import Sampler
from rdkv.trizone.zones import Zones

T = TypeVar("T")
REPEAT_FOR_MS = 2500  # a prefill is repeated while it has taken less than this in all
MOST_REPEATS = 6
DECODE_ROUNDS = 4
STAGES = ("weighting_ms", "distortion_ms", "allocation_ms", "packing_ms")


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({torch.get_num_threads()} threads)"


def _warm_runs(work: Callable[[], T]) -> Iterator[tuple[T, float]]:
    """Results with their times. The first, which may compile, is left out unless it alone took long."""
    spent = 0.0
    for run in range(MOST_REPEATS):
        began, result = now(), work()
        spent += (took := now() - began)
        if run or spent >= REPEAT_FOR_MS:
            yield result, took
        if spent >= REPEAT_FOR_MS:
            return
        del result


def median_time(work: Callable[[], T]) -> tuple[T, float]:
    if torch.cuda.is_initialized():
        work()
    results, times = zip(*_warm_runs(work), strict=True)
    return results[-1], statistics.median(times)


@dataclass(frozen=True)
class TimedCompressor(Compressor):
    """On a GPU it marks the stream, so the time includes any wait for the host but adds no wait of its own."""

    spans: list[tuple[str, Callable[[], float]]] = field(default_factory=list)

    def begin(self, states: LayerStates, plan: Plan | None, window: int) -> Finish:
        if plan is None or states.layer not in plan.layers:
            return super().begin(states, plan, window)
        method, ended = plan.method, self._start(states)
        states.measure(value_peak)
        states.measure(method.weighting)
        ended("weighting_ms")
        states.measure(method.distortion, method.quantizer, method.widths)
        ended("distortion_ms")
        ready = plan.add(states)
        ended("allocation_ms")
        finish = self.begin_packing(states, ready, window)
        ended("packing_ms")

        def timed_finish() -> Iterator[Any]:
            ended, rows = self._start(states), list(finish())
            ended("packing_ms")
            return iter(rows)

        return timed_finish

    def _start(self, states: LayerStates) -> Callable[[str], None]:
        """The returned function counts the time since its last call, or since now, to a stage."""
        on_gpu = states.keys.is_cuda

        def mark() -> Any:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if on_gpu else now()

        marks = [mark()]

        def ended(stage: str) -> None:
            marks.append(mark())
            start, end = marks[-2:]
            self.spans.append((stage, lambda: start.elapsed_time(end) if on_gpu else end - start))

        return ended


def time_prefill(
    model: Any, compressor: Compressor | None, backend: str, first_token: Callable[[Any], Tensor]
) -> tuple[Any, Tensor, Record]:
    """The filled cache, `first_token(cache)` and the median times. No compressor means transformers' own cache."""
    latest: dict[str, Any] = {}

    def work() -> list[tuple[str, Callable[[], float]]]:
        latest.clear()  # so that two caches are never held at once
        timed = TimedCompressor(**vars(compressor)) if compressor else None
        cache = TriZoneCache.of(model.config, [timed], backend) if timed else DynamicCache(config=model.config)
        latest.update(cache=cache, result=first_token(cache))
        return timed.spans if timed else []

    runs = []
    for spans, total in _warm_runs(work):
        stages = {stage: sum(span() for name, span in spans if name == stage) for stage in STAGES}
        runs.append({"ttft_ms": total, "compress_ms": sum(stages.values()), **stages})
    return latest["cache"], latest["result"], {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def prefill_ours(model: Any, ids: Tensor, compressor: Compressor, backend: str) -> tuple[Any, Tensor, Record]:
    return time_prefill(model, compressor, backend, lambda cache: prefill(model, ids, cache))


@contextmanager
def copied_rows(cache: TriZoneCache, batch: int) -> Iterator[None]:
    """Widen a cache of one row to `batch`, each in memory of its own, as different prompts would be."""
    seen, originals = cache.get_seq_length(), [(zones, zones.rows[0].length) for zones in cache.zones]
    try:
        for layer, (zones, _) in zip(cache.layers, originals, strict=True):
            copies = [zones.rows[0].to(zones.device, copy=True) for _ in range(batch - 1)]
            layer.zones = Zones(zones.rows + copies, zones.backend)
        yield
    finally:  # packing a block makes new rows, so the first one still starts as it did
        for layer, (zones, length) in zip(cache.layers, originals, strict=True):
            zones.advance(length - zones.rows[0].length)
            layer.zones, layer.seen = zones, seen


@torch.no_grad()
def decode_ours(model: Any, cache: TriZoneCache, logits: Tensor, batch: int, new_tokens: int) -> Record:
    with copied_rows(cache, batch), decoder_for(model, cache, forward_for(model, cache), Sampler()) as decoder:
        decoder.start(logits.expand(batch, -1), torch.full((batch,), cache.get_seq_length()))
        for zones in cache.zones:
            zones.tail_table(new_tokens + DECODE_ROUNDS)
        fresh, began = decoder.capture_seconds == 0, now()
        decoder.run(model, cache, 1)
        capture = 1e3 * decoder.capture_seconds * fresh
        first_step, steps, rounds = now() - began - capture, -(-new_tokens // DECODE_ROUNDS), []
        for _ in range(DECODE_ROUNDS):
            began = now()
            decoder.run(model, cache, steps)
            rounds.append((now() - began) / steps)
    return {"tpot_ms": statistics.median(rounds), "first_step_ms": first_step, "capture_ms": capture}


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(1e3 * time.perf_counter())  # `generate` has already waited for the token

    def end(self) -> None:
        """Nothing is left to record."""


def time_stock(model: Any, ids: Tensor, compressor: Compressor | None, backend: str, new_tokens: int) -> Record:
    """`model.generate`, with SDPA's best backend for each phase: cuDNN would plan anew at every decode length."""

    def generate(ids: Tensor, cache: Any, count: int, **options: Any) -> Tensor:
        options |= {cache_argument(model): cache, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        return model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=[], **options)

    model.set_attn_implementation("rdkv" if compressor else "sdpa")
    try:
        with sdpa_kernel(CUDNN_FIRST, set_priority=True):
            cache, ids, record = time_prefill(model, compressor, backend, lambda cache: generate(ids, cache, 1))
        with sdpa_kernel(CUDNN_FIRST[1:], set_priority=True):
            generate(ids, cache, new_tokens + 1, streamer=(clock := _Clock()))
    finally:
        model.set_attn_implementation("rdkv")
    first, *steps = (end - start for start, end in zip(clock.times, clock.times[1:], strict=False))
    used = cache.backend if compressor else "sdpa"
    return record | {"tpot_ms": statistics.median(steps), "first_step_ms": first, "backend": used}
