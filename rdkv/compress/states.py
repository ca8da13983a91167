"""What compression sees of one layer and one span of tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdkv.compress.rotation import UNROTATED, Rotation
from rdkv.devices import triton_runs_on
from rdkv.errors import RdkvError

NO_POSITION = -1  # of padding, and of a packed prompt's tokens, whose positions are not stored
TURN_QUERIES = 128


class Memo:
    """Results by key. Keys are compared with ==, so a user's part need not be hashable."""

    def __init__(self) -> None:
        self.results: list[tuple[Any, Any]] = []

    def get[T](self, key: Any, compute: Callable[[], T]) -> T:
        for known, result in self.results:
            if known == key:
                return result
        result = compute()
        self.results.append((key, result))
        return result


class Rereading(NamedTuple):
    """Over the queries that repeat a span, of the attention that each token gets: [H, T]. Sinks are infinite."""

    peak: Tensor
    norm: Tensor


class Repeat(NamedTuple):
    """All that a repeat of a span shows of one layer."""

    statistics: Rereading
    # [H, G, T]: for each query head, the peak of its attention over the norm of the attention module's input.
    relative_peaks: Tensor | None = None


class Inputs(NamedTuple):
    """What the model gave a layer's attention module for the fresh tokens."""

    hidden_states: Tensor  # [fresh, hidden size]
    position_embeddings: tuple[Tensor, ...] | None  # RoPE's cosines and sines [fresh, ...], where the model passes them


class Engine:
    """What only the code that runs the model can tell a weighting. This one stands for no model at all."""

    counts_positions = True  # whether the n-th token is rotated to position n, which is not so after an image

    def uses_triton(self, device: torch.device) -> bool:
        return triton_runs_on(device)

    def rotation(self, layer: int) -> Rotation:
        return UNROTATED

    def repeat(self, layer: int) -> Repeat:
        """Of the fresh tokens."""
        raise RdkvError("states.reread() is for a weighting that sets `rereads = True`, in a TriZoneCache")

    def attention_module(self, layer: int) -> torch.nn.Module:
        raise RdkvError("states.module is known only in a TriZoneCache")

    def attention_inputs(self, layer: int) -> Inputs:
        raise RdkvError("states.inputs is for a weighting that sets `reads_inputs = True`, in a TriZoneCache")


class Earlier(NamedTuple):
    """Describes the columns of a span that follows others: first the tokens that are still held, then its own.

    Each head's tokens are in the order in which they came. A head that holds fewer starts with columns of zeros.
    """

    present: Tensor  # [H, T] false for those zeros
    positions: Tensor  # [H, T]
    carried: Tensor  # [H, T] what the weighting's `carry` last gave for a token, or 0
    fresh: int  # the span's own tokens


@dataclass
class LayerStates:
    """States after RoPE: H key-value heads, G queries a head, T tokens, D channels."""

    queries: Tensor  # [H * G, Q, D] of the last Q tokens; for a prompt, Q is T
    keys: Tensor  # [H, T, D]
    values: Tensor  # [H, T, D]
    scale: float  # multiplies q.k before the softmax
    layer: int = 0
    span_memo: Memo = field(default_factory=Memo, repr=False)  # shared by all layers of this span
    engine: Engine = field(default_factory=Engine, repr=False)
    softcap: float = 0.0  # logits become softcap * tanh(logit / softcap)
    sinks: Tensor | None = None  # [H * G] logits that join the softmax's total and have no value
    earlier: Earlier | None = None  # None for a sequence's first span
    rows: int = 1  # sequences whose heads are stacked here; more than one only for rdkv's own parts
    _memo: Memo = field(default_factory=Memo, repr=False, init=False)

    def measure[T](self, part: Callable[..., T], *args: Any) -> T:
        """`part(self, *args)`, computed once however many methods and budgets share this prefill."""
        return self._memo.get((part, *args), lambda: part(self, *args))

    @property
    def fresh(self) -> int:
        """How many of the last tokens are the span's own."""
        return self.keys.shape[1] if self.earlier is None else self.earlier.fresh

    @property
    def is_turn(self) -> bool:
        """Whether the span follows others and was read in, as a turn or a chunk is. Generated ones keep few queries."""
        return self.earlier is not None and self.queries.shape[1] >= TURN_QUERIES

    @property
    def present(self) -> Tensor | None:
        return None if self.earlier is None else self.earlier.present

    @property
    def positions(self) -> Tensor:
        """[H, T]: how many tokens came before each, or NO_POSITION."""
        if self.earlier is not None:
            return self.earlier.positions
        heads, length, _ = self.keys.shape
        return torch.arange(length, device=self.keys.device).expand(heads, -1)

    @property
    def rotation(self) -> Rotation:
        return self.engine.rotation(self.layer)

    @property
    def frequencies(self) -> Tensor:
        """[pairs]: the angle by which RoPE turns each pair of channels from one position to the next."""
        return self.rotation.frequencies

    @property
    def module(self) -> torch.nn.Module:
        """The model's attention module of this layer."""
        return self.engine.attention_module(self.layer)

    @property
    def inputs(self) -> Inputs:
        return self.engine.attention_inputs(self.layer)

    def keys_before_rope(self) -> Tensor:
        """Of the fresh tokens: [H, fresh, D]."""
        if not self.engine.counts_positions:
            raise RdkvError(
                "this weighting undoes RoPE, for which positions must count the tokens: no images, and "
                "position_ids for a padded batch"
            )
        by_row = self.keys[:, -self.fresh :].unflatten(0, (self.rows, -1)).clone()
        positions = self.positions.unflatten(0, (self.rows, -1))[:, :1, -self.fresh :]
        turns = self.rotation.turns(-positions.float())  # in float32, as the model's own angles are
        return self.rotation.turn_(by_row, turns).flatten(0, 1)

    def reread(self) -> Rereading:
        """Of the fresh tokens: [H, fresh]."""
        return self.engine.repeat(self.layer).statistics

    def mean(self, tokens: Tensor) -> Tensor:
        """Each head's mean of keys or values [H, T, D], without its padding: [H, 1, D]."""
        mean = tokens.mean(1, keepdim=True)
        if self.earlier is None:
            return mean
        share_present = self.earlier.present.mean(1, dtype=torch.float32)
        return mean / share_present[:, None, None].to(mean.dtype)

    def with_earlier(self, fresh: Tensor) -> Tensor:
        """[H, T]: what was carried for the earlier tokens, then `fresh` [H, fresh]."""
        if self.earlier is None:
            return fresh
        return torch.cat([self.earlier.carried[:, : -self.fresh], fresh], dim=1)
