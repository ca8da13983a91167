"""Perplexity and fidelity: the end of a window of text, predicted through the compressed rest of it.

The prefill's own logits never read the cache, so none of them is scored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rdkv.bench import data
from rdkv.bench.base import Cell, Job, Record, Setup, as_list, check_limits
from rdkv.bench.cells import held_tokens, kept_shares, run_cells
from rdkv.bench.scored import Scored
from rdkv.bench.statistics import Estimate, mean_of_means
from rdkv.bench.texts import RETRIEVAL, answered_prompts, corpus, windows
from rdkv.compress import Budget
from rdkv.errors import check_count
from rdkv.files import user_path
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.compressor import Compressor
from rdkv.runtime.forward import cache_argument
from rdkv.runtime.generation import prefill

LOGITS_AT_ONCE = 2**27
MEASURES = ("loss", "kl", "top1")


@torch.no_grad()
def log_probabilities(model: Any, tokens: Sequence[int], cache: TriZoneCache) -> Iterator[tuple[Tensor, Tensor]]:
    """Feed all of `tokens` but the last to every row. Yields pieces: [rows, N, vocabulary], and N next tokens."""
    ids = torch.tensor(tokens, device=model.device)
    at_once = max(1, LOGITS_AT_ONCE // (cache.batch_size * model.config.vocab_size))
    while len(ids) > 1:
        count = min(len(ids) - 1, at_once, cache.contents.until_roll)  # blocks are packed when decoding would pack them
        fed, following, ids = ids[:count], ids[1 : count + 1], ids[count:]
        logits = model(fed.expand(cache.batch_size, -1), use_cache=True, **{cache_argument(model): cache}).logits
        yield logits.log_softmax(-1, dtype=torch.float32), following.to(logits.device)


@dataclass(frozen=True)
class Likelihood(Scored):
    """conf/bench/wikitext.yaml explains the settings."""

    difference_scale = 1
    also = (*MEASURES, "held_tokens")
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
            text = None if task == RETRIEVAL and not self.path else corpus(task, self.path, setup.data_dir)
            for length in lengths:
                if text is None:
                    found = answered_prompts(setup, tokenizer, length, self.scored, self.samples)
                else:
                    found = [(one, self.scored) for one in windows(tokenizer, text, length, self.stride, self.samples)]
                for number, (tokens, scored) in enumerate(found):
                    key = {"task": task, "length": length, "sample": number}
                    jobs.append(Job(key, partial(self._run, setup, tokens, scored), data.fingerprint(tokens)))
        return jobs

    def _run(self, setup: Setup, tokens: list[int], scored: int, model: Any, cells: Sequence[Cell]) -> list[Record]:
        prefix = len(tokens) - scored - 1

        def measure(cells: Sequence[Cell]) -> list[Record]:
            compressors = [cell.compressor for cell in cells]
            if all(one.method for one in compressors):
                compressors.append(Compressor(None, Budget(1)))
            full = next(row for row, one in enumerate(compressors) if not one.method)
            cache, pieces, held = TriZoneCache.of(setup.config, compressors, setup.backend), [], []
            prefill(model, torch.tensor([tokens[:prefix]]), cache)
            for logs, following in log_probabilities(model, tokens[prefix:], cache):
                loss, top = -logs[:, range(len(following)), following], logs.argmax(-1)
                exact = logs[full].exp()
                kl = torch.stack([(exact * (logs[full] - row)).sum(-1) for row in logs])
                pieces.append(torch.stack([loss, kl, 100.0 * (top == top[full])], 1))
                held.append(held_tokens(cache))
            means = [dict(zip(MEASURES, row, strict=True)) for row in torch.cat(pieces, 2).mean(2).tolist()]
            return [
                {"score": row[self.measure], **row, "kept": kept, "held_tokens": most, "backend": cache.backend}
                for row, kept, most in zip(
                    means[: len(cells)], kept_shares(cache, prefix), np.max(held, 0), strict=False
                )
            ]

        return run_cells(measure, cells, setup, len(tokens), prefix)

    def summarize(self, records: pd.DataFrame) -> pd.DataFrame:
        summary = super().summarize(records).assign(protocol=f"compressed prefix; last {self.scored} tokens scored")
        summary.loc[(summary["task"] == RETRIEVAL) & (not self.path), "protocol"] = "compressed prompt; answer scored"
        return summary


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
