"""Perplexity and fidelity: the end of a window of text, predicted through the compressed rest of it.

The prefill's own logits never read the cache, so none of them is scored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rdkv.bench import data
from rdkv.bench.base import Cell, Job, Record, Setup, as_list, check_limits
from rdkv.bench.cells import kept_shares, run_cells
from rdkv.bench.prompts import encode, with_bos
from rdkv.bench.scored import Scored
from rdkv.bench.statistics import Estimate, mean_of_means
from rdkv.compress import Budget
from rdkv.errors import RdkvError, check_count
from rdkv.files import read_text, user_path
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.forward import cache_argument
from rdkv.runtime.generation import prefill

LOGITS_AT_ONCE = 2**27


@torch.no_grad()
def log_probabilities(model: Any, tokens: Sequence[int], cache: TriZoneCache) -> Iterator[tuple[Tensor, Tensor]]:
    """Feed all of `tokens` but the last to every row. Yields pieces: [rows, N, vocabulary], and N next tokens."""
    ids = torch.tensor(tokens, device=model.device)
    at_once = max(1, LOGITS_AT_ONCE // (cache.batch_size * model.config.vocab_size))
    for fed, following in zip(ids[:-1].split(at_once), ids[1:].split(at_once), strict=True):
        logits = model(fed.expand(cache.batch_size, -1), use_cache=True, **{cache_argument(model): cache}).logits
        yield logits.log_softmax(-1, dtype=torch.float32), following.to(logits.device)


def corpus(task: str, path: str | None, data_dir: Path | None) -> str:
    if path:
        return read_text(user_path(path))
    if task == "wikitext2":
        return data.wikitext(data_dir, "test")
    if data_dir is None:
        raise RdkvError(f"the corpus {task} is read from data_dir/corpora/{task}.txt; set data_dir, or give bench.path")
    return read_text(data_dir / f"corpora/{task}.txt")


def windows(tokenizer: Any, text: str, length: int, stride: int | None, most: int | None) -> list[list[int]]:
    """From the start of the text, each with the tokenizer's start token if it has one. A remainder is dropped."""
    tokens, start = encode(tokenizer, text), with_bos(tokenizer, [])
    size = length - len(start)
    if len(tokens) < size:
        raise RdkvError(f"the text has {len(tokens)} tokens, fewer than one window of {length}; lower bench.lengths")
    return [start + tokens[at : at + size] for at in range(0, len(tokens) - size + 1, stride or size)[:most]]


@dataclass(frozen=True)
class Likelihood(Scored):
    """conf/bench/wikitext.yaml explains the settings."""

    difference_scale = 1
    also = ("loss", "kl", "top1")
    measure: ClassVar[str]  # which of those is the score

    tasks: Any
    lengths: Any
    samples: int | None
    path: str | None
    scored: int
    stride: int | None

    def jobs(self, setup: Setup) -> list[Job]:
        check_count("bench.scored", self.scored)
        check_limits(samples=self.samples, stride=self.stride)
        lengths, tokenizer, jobs = as_list("bench.lengths", self.lengths), setup.load_tokenizer(), []
        for length in lengths:
            check_count(f"with bench.scored={self.scored}, a length", length, least=self.scored + 2)
            setup.check_length(length, length - self.scored - 1)
        for task in [user_path(self.path).stem] if self.path else as_list("bench.tasks", self.tasks):
            text = corpus(task, self.path, setup.data_dir)
            for length in lengths:
                for number, tokens in enumerate(windows(tokenizer, text, length, self.stride, self.samples)):
                    key = {"task": task, "length": length, "sample": number}
                    jobs.append(Job(key, partial(self._run, setup, tokens), data.fingerprint(tokens)))
        return jobs

    def _run(self, setup: Setup, tokens: list[int], model: Any, cells: Sequence[Cell]) -> list[Record]:
        prefix = len(tokens) - self.scored - 1

        def measure(cells: Sequence[Cell]) -> list[Record]:
            compressors = [cell.compressor for cell in cells]
            if all(one.method for one in compressors):
                compressors.append(Compressor(None, Budget(1)))
            full = next(row for row, one in enumerate(compressors) if not one.method)
            cache, pieces = TriZoneCache.of(setup.config, compressors, setup.backend), []
            prefill(model, torch.tensor([tokens[:prefix]]), cache)
            for logs, following in log_probabilities(model, tokens[prefix:], cache):
                loss, top = -logs[:, range(len(following)), following], logs.argmax(-1)
                exact = logs[full].exp()
                kl = torch.stack([(exact * (logs[full] - row)).sum(-1) for row in logs])
                pieces.append(torch.stack([loss, kl, 100.0 * (top == top[full])], 1))
            means = [dict(zip(self.also, row, strict=True)) for row in torch.cat(pieces, 2).mean(2).tolist()]
            return [
                {"score": row[self.measure], **row, "kept": kept, "backend": cache.backend}
                for row, kept in zip(means[: len(cells)], kept_shares(cache, prefix), strict=False)
            ]

        return run_cells(measure, cells, setup, len(tokens), prefix)

    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        return super().summarize(records).assign(protocol=f"compressed prefix; last {self.scored} tokens scored")


class Fidelity(Likelihood):
    """The mean KL divergence from the full cache's next-token distribution, in nats."""

    name, measure, digits = "fidelity", "kl", 4

    def estimate(self, scores: np.ndarray) -> Estimate:
        mean, low, high = mean_of_means([scores])
        return mean, np.maximum(low, 0), high


class Wikitext(Likelihood):
    """A sample scores its mean loss in nats, and a cell its perplexity."""

    name, measure, digits = "wikitext", "loss", 2

    def estimate(self, scores: np.ndarray) -> Estimate:
        mean, low, high = np.exp(mean_of_means([scores]))
        return mean, low, high

    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        """With the spread of the windows' own perplexities."""
        keys = ["task", "length", "cell"]
        each = records.assign(score=np.exp(records["score"].astype(float))).groupby(keys)["score"]
        spread = each.agg(mean="mean", sd="std", p50="median", p95=lambda x: x.quantile(0.95), max="max")
        return super().summarize(records).join(spread.add_prefix("window_"), on=keys)
