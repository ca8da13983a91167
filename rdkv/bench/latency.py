"""Time and memory of each engine and method, on random tokens."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from rdkv.bench import timing
from rdkv.bench.base import Benchmark, Cell, Job, Record, Setup, as_list
from rdkv.bench.cells import OUT_OF_MEMORY, is_out_of_memory, kept_shares
from rdkv.errors import RdkvError, check_choice, check_count
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.generation import generate
from rdkv.runtime.model_facts import head_size
from rdkv.runtime.prompt_attention import prompt_attention

GIB = 2**30
SPARE_BYTES = 2 * GIB  # left free by `max` for activations, scratch and the graph
MOST_ROWS = 512
WARM_UP_TOKENS = 2048
MEASURES = [
    "ttft_ms",
    "compress_ms",
    "tpot_ms",
    "tokens_per_s",
    "peak_gib",
    "first_step_ms",
    "capture_ms",
    *timing.STAGES,
]


@dataclass(frozen=True)
class Latency(Benchmark):
    """conf/bench/latency.yaml explains the settings."""

    name = "latency"
    lengths: Any
    batches: Any
    engines: Any
    new_tokens: int

    def jobs(self, setup: Setup) -> list[Job]:
        lengths, engines = as_list("bench.lengths", self.lengths), as_list("bench.engines", self.engines)
        check_count("bench.new_tokens", self.new_tokens)
        for length in lengths:
            check_count("a length", length)
            setup.check_length(length + self.new_tokens, length)
        for engine in engines:
            check_choice("engine", engine, ("rdkv", "transformers"))
        if "transformers" in engines and any(cell.compressor.rereads for cell in setup.cells):
            raise RdkvError("stock generate cannot re-read a prompt; for this method set bench.engines=[rdkv]")
        for batch in as_list("bench.batches", self.batches):
            if batch != "max":
                check_count("a batch size other than `max`", batch)
            elif not torch.cuda.is_available():
                raise RdkvError("bench.batches=max fills a GPU's memory, and there is no GPU; give numbers")
        return [
            Job(
                {"length": length, "engine": engine, "cell": cell.labels["cell"]},
                partial(self._run, setup, length, engine, index),
            )
            for length in lengths
            for engine in engines
            for index, cell in enumerate(setup.cells)
        ]

    def _run(
        self, setup: Setup, length: int, engine: str, index: int, model: Any, cells: Sequence[Cell]
    ) -> list[Record]:
        cell, generator = cells[index], torch.Generator().manual_seed(setup.seed)
        ids = torch.randint(model.config.vocab_size, (1, length), generator=generator).to(model.device)
        records: list[Record] = []

        def attempt(batch: int | None, measure: Callable[[], Record]) -> None:
            gc.collect()
            try:
                record: Record = {"batch": batch, **measure(), "error": None}
                record["tokens_per_s"] = 1e3 * record["batch"] / record["tpot_ms"]
                record["peak_gib"] = torch.cuda.max_memory_allocated() / GIB if ids.is_cuda else None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                record = {"error": OUT_OF_MEMORY}
            records.append({**cell.labels, "batch": batch, "device": timing.device_name(model.device), **record})

        if engine == "transformers":
            compressor = cell.compressor if cell.compressor.method else None

            def stock() -> Record:
                _warm_up(model, setup, cell, ids)
                return timing.time_stock(model, ids, compressor, setup.backend, self.new_tokens)

            attempt(1, stock)
            return records

        filled: list[Any] = []

        def ours(batch: int | str) -> Record:
            if not filled:
                _warm_up(model, setup, cell, ids)
                filled.extend(timing.prefill_ours(model, ids, cell.compressor, setup.backend))
            cache, logits, times = filled
            rows = batch if isinstance(batch, int) else _most_rows(cache, self.new_tokens)
            facts = {"batch": rows, "backend": cache.backend, "kept": kept_shares(cache, length)[0]}
            return times | facts | timing.decode_ours(model, cache, logits, rows, self.new_tokens)

        # Rising, so that the peak so far is each batch's own, and the first that does not fit ends the numbers.
        batches = as_list("bench.batches", self.batches)
        for batch in sorted(batch for batch in batches if batch != "max"):
            attempt(batch, partial(ours, batch))
            if records[-1]["error"]:
                break
        if "max" in batches and (filled or not records):
            failed = bool(records and records[-1]["error"])
            if failed:
                torch.cuda.reset_peak_memory_stats()
            attempt(None, partial(ours, "max"))
        return list({record["batch"]: record for record in reversed(records)}.values())[::-1]

    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        columns = ["engine", "cell", "length", "batch", *MEASURES, "kept", "backend", "device", "error"]
        summary = records.reindex(columns=columns).astype({"batch": "Int64", **dict.fromkeys(MEASURES, float)})
        # New tokens after which faster steps have repaid compression, against the same engine's full cache.
        same = ["engine", "length", "batch"]
        full = summary[summary["cell"] == "full"][[*same, "tpot_ms"]]
        saving = summary[same].merge(full, on=same, how="left")["tpot_ms"] - summary["tpot_ms"]
        repaid = (summary["compress_ms"] * summary["batch"] / saving.where(saving > 0)).astype(float)
        return summary.assign(break_even_tokens=repaid.round().astype("Int64"))

    def table(self, summary: pd.DataFrame) -> str:
        shown = summary[["length", "engine", "cell", "batch", *MEASURES[:5], "break_even_tokens", "error"]]
        lines = [shown.round(2).astype(object).where(shown.notna(), "").to_string(index=False), ""]
        compressed = summary[(summary["batch"] == 1) & (summary["cell"] != "full")]
        if "full" in set(summary["cell"]):
            for (engine, cell), rows in compressed.groupby(["engine", "cell"], sort=False):
                paying = rows.loc[rows["break_even_tokens"].notna(), "length"]
                verdict = f"from {paying.min()} tokens" if len(paying) else "at none of these lengths"
                lines.append(f"{cell} on {engine}: at batch 1, a token is faster than with the full cache {verdict}")
        return "\n".join(lines)


def _warm_up(model: Any, setup: Setup, cell: Cell, ids: Tensor) -> None:
    """Compile the kernels and plan cuDNN's attention for this length, then start the peak from the weights."""
    if not ids.is_cuda:
        return
    config, length = model.config, ids.shape[1]
    dense = 2 * config.num_hidden_layers * config.num_key_value_heads * head_size(config) + config.hidden_size
    torch.cuda.empty_cache()
    if cell.compressor.method is None and length * dense * model.dtype.itemsize > torch.cuda.mem_get_info()[0]:
        raise torch.OutOfMemoryError  # a long prefill would only end in the same error
    generate(model, ids[:, :WARM_UP_TOKENS], setup.cache([cell]), 1)
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    q, k, v = (torch.randn(1, length, n, head_size(config), dtype=model.dtype, device=ids.device) for n in heads)
    for queries in (q, q[:, -1:]):
        prompt_attention(queries, k, v, None, 1.0)
    del q, k, v, queries
    torch.cuda.reset_peak_memory_stats()


def _most_rows(cache: TriZoneCache, new_tokens: int) -> int:
    for zones in cache.zones:
        zones.tail_table(new_tokens + timing.DECODE_ROUNDS)
    torch.cuda.empty_cache()
    # PyTorch's allocator rounds blocks up; a twentieth covers that.
    more = (torch.cuda.mem_get_info()[0] - SPARE_BYTES) // (1.05 * (cache.nbytes + cache.new_token_bytes))
    return min(MOST_ROWS, 1 + max(0, int(more)))
