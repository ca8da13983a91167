"""Timing one engine on one prompt. Times are in milliseconds."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import DynamicCache
from transformers.generation import BaseStreamer

from rdkv.bench.base import Record
from rdkv.compress import LayerStates
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.decoder import decoder_for
from rdkv.runtime.forward import cache_argument
from rdkv.runtime.generation import forward_for, prefill
from rdkv.runtime.prompt_attention import CUDNN_FIRST
from rdkv.runtime.sampling import Sampler
from rdkv.trizone.zones import Row, Zones

T = TypeVar("T")
REPEAT_FOR_MS = 2500  # a prefill is repeated while it has taken less than this in all
MOST_REPEATS = 6
DECODE_ROUNDS = 4


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


@dataclass(frozen=True)
class TimedCompressor(Compressor):
    """On a GPU it marks the stream, so the time includes any wait for the host but adds no wait of its own."""

    spans: list[Callable[[], float]] = field(default_factory=list)

    def begin(self, states: LayerStates) -> Callable[[], Row]:
        on_gpu = states.keys.is_cuda
        finish = self._timed(lambda: Compressor.begin(self, states), on_gpu)
        return lambda: self._timed(finish, on_gpu)

    def _timed(self, work: Callable[[], T], on_gpu: bool) -> T:
        if on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            result = work()
            end.record()
            self.spans.append(lambda: start.elapsed_time(end))
        else:
            began, result = time.perf_counter(), work()
            elapsed = 1e3 * (time.perf_counter() - began)
            self.spans.append(lambda: elapsed)
        return result


def time_prefill(
    model: Any, compressor: Compressor | None, backend: str, first_token: Callable[[Any], Tensor]
) -> tuple[Any, Tensor, Record]:
    """The filled cache, `first_token(cache)` and the median times. No compressor means transformers' own cache."""
    runs: list[tuple[float, float]] = []
    while len(runs) < MOST_REPEATS and sum(total for total, _ in runs) < REPEAT_FOR_MS:
        timed = TimedCompressor(**vars(compressor)) if compressor else None
        cache = TriZoneCache.of(model.config, [timed], backend) if timed else DynamicCache(config=model.config)
        began, result = now(), first_token(cache)
        runs.append((now() - began, sum(span() for span in timed.spans) if timed and timed.method else 0.0))
    totals, compressing = zip(*(runs[1:] or runs), strict=True)
    return cache, result, {"ttft_ms": statistics.median(totals), "compress_ms": statistics.median(compressing)}


def prefill_ours(model: Any, ids: Tensor, compressor: Compressor, backend: str) -> tuple[Any, Tensor, Record]:
    return time_prefill(model, compressor, backend, lambda cache: prefill(model, ids, cache))


@contextmanager
def copied_rows(cache: TriZoneCache, batch: int) -> Iterator[None]:
    """Widen a cache of one row to `batch`, each in memory of its own, as different prompts would be."""
    length, originals = cache.get_seq_length(), cache.zones

    def copy(row: Row) -> Row:
        return replace(row, packs=tuple(replace(p, pool=p.pool.clone()) for p in row.packs), tail=row.tail.clone())

    try:
        for layer, zones in zip(cache.layers, originals, strict=True):
            layer.zones = Zones(zones.rows + [copy(zones.rows[0]) for _ in range(batch - 1)], zones.backend)
        yield
    finally:
        for layer, zones in zip(cache.layers, originals, strict=True):
            layer.zones = zones
        cache.crop(length - cache.get_seq_length())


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
