"""From logits to the next token, with no host sync, so that it can be part of a CUDA graph."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rdkv.errors import check_count, check_range


def _argmax(logits: Tensor) -> Tensor:
    """In two stages: PyTorch gives a whole row to one block of threads."""
    block = math.gcd(logits.shape[-1], 256)
    peaks, places = logits.unflatten(-1, (-1, block)).max(-1)
    best = peaks.argmax(-1, keepdim=True)
    return places.gather(1, best).add_(best, alpha=block)[:, 0]


@dataclass(frozen=True)
class Sampler:
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    stop_tokens: tuple[int, ...] = ()
    pad_token: int = 0

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0, math.inf, "the divisor of the logits")
        check_range("top_p", self.top_p, 0, 1, "the probability that is kept")
        check_count("top_k", self.top_k, least=0)

    def __call__(self, logits: Tensor, done: Tensor) -> Tensor:
        """Tokens [B] for logits [B, vocabulary]. Rows that are `done` get the pad token; `done` is updated."""
        tokens = self._draw(logits) if self.do_sample else _argmax(logits)
        if self.stop_tokens:
            tokens.masked_fill_(done, self.pad_token)
        for stop in self.stop_tokens:
            done |= tokens == stop
        return tokens

    def _draw(self, logits: Tensor) -> Tensor:
        logits, ids = logits.float() / self.temperature, None
        if self.top_k:
            logits, ids = logits.topk(min(self.top_k, logits.shape[-1]))
        elif self.top_p < 1:
            logits, ids = logits.sort(descending=True)
        probabilities = logits.softmax(-1)
        if self.top_p < 1:
            probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < self.top_p)
        # The first of independent exponential clocks to ring is a draw from the distribution.
        winner = (probabilities / torch.empty_like(probabilities).exponential_().clamp_(min=1e-30)).argmax(-1)
        return winner if ids is None else ids.gather(1, winner[:, None])[:, 0]
