"""What compression sees of one layer and one prompt."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


@dataclass
class LayerStates:
    """Post-RoPE states without padding: H key-value heads, G queries a head, T tokens, D channels."""

    queries: Tensor  # [H * G, T, D]
    keys: Tensor  # [H, T, D]
    values: Tensor  # [H, T, D]
    scale: float  # multiplies q.k before the softmax
    layer: int = 0
    _results: list[tuple[tuple[Any, ...], Any]] = field(default_factory=list, repr=False)

    def measure(self, part: Callable[..., T], *args: Any) -> T:
        """`part(self, *args)`, computed once however many methods and budgets share this prefill."""
        call = (part, *args)
        for known, result in self._results:
            if known == call:
                return result
        self._results.append((call, part(self, *args)))
        return self._results[-1][1]
