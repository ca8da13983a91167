"""What compression sees of one layer and one prompt."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rdkv.devices import fetch
from rdkv.errors import RdkvError

T = TypeVar("T")


class Memo:
    """Results by key. Keys are compared with ==, so a user's part need not be hashable."""

    def __init__(self) -> None:
        self.results: list[tuple[Any, Any]] = []

    def get(self, key: Any, compute: Callable[[], T]) -> T:
        for known, result in self.results:
            if known == key:
                return result
        self.results.append((key, result := compute()))
        return result


class Rereading(NamedTuple):
    """Over the queries that repeat the prompt, of the attention that each token gets: [H, T]. Sinks are infinite."""

    peak: Tensor
    norm: Tensor


def _not_reread() -> Rereading:
    raise RdkvError("states.reread() is for a weighting that sets `rereads = True`, in a TriZoneCache")


@dataclass
class LayerStates:
    """Post-RoPE states without padding: H key-value heads, G queries a head, T tokens, D channels."""

    queries: Tensor  # [H * G, T, D]
    keys: Tensor  # [H, T, D]
    values: Tensor  # [H, T, D]
    scale: float  # multiplies q.k before the softmax
    layer: int = 0
    prompt_memo: Memo = field(default_factory=Memo, repr=False)  # shared by all layers of this prompt
    frequencies: Tensor | None = None  # [pairs]: RoPE turns channels c and c + pairs by this much a token; or unknown
    reread: Callable[[], Rereading] = _not_reread
    _memo: Memo = field(default_factory=Memo, repr=False)

    def measure(self, part: Callable[..., T], *args: Any) -> T:
        """`part(self, *args)`, computed once however many methods and budgets share this prefill."""
        return self._memo.get((part, *args), lambda: part(self, *args))


def value_peak(states: LayerStates) -> Callable[[], float]:
    """Start finding the largest |value|. The returned function gives it, and refuses NaN and infinity."""
    layer, sides = states.layer, (states.keys, states.values)
    extremes = fetch(lambda: torch.stack([end for x in sides for end in x.transpose(0, 1).aminmax()]), sides[0].device)

    def result() -> float:
        ends = extremes().tolist()
        if not all(map(math.isfinite, ends)):
            raise RdkvError(
                f"layer {layer} has NaN or infinite keys or values; if the model is in float16, use bfloat16"
            )
        return max(map(abs, ends[2:]))

    return result
