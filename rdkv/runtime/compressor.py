"""A method, a budget and an accounting: all that turns a layer's states into a row of the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rdkv.compress import Accounting, Budget, LayerStates, Method, Payload
from rdkv.compress.budget import dense_bits
from rdkv.errors import RdkvError, check_choice
from rdkv.trizone.layout import ALIGN, Stored
from rdkv.trizone.pack import begin_pack
from rdkv.trizone.zones import Row

ACCOUNTINGS: dict[str, Accounting] = {"stored": Stored(), "payload": Payload()}


@dataclass(frozen=True)
class Compressor:
    method: Method | None  # None keeps the full cache
    budget: Budget
    accounting: str = "stored"

    def __post_init__(self) -> None:
        check_choice("accounting", self.accounting, ACCOUNTINGS)

    def keeps_whole(self, length: int, dim: int) -> bool:
        return self.method is None or self.budget.head_bits(length, dim) >= dense_bits(length, dim)

    def check(self, length: int, dim: int) -> None:
        """Raise now what compressing a prompt of this length would raise."""
        if dim % ALIGN:
            raise RdkvError(f"the head size must be a multiple of {ALIGN}, but this model's is {dim}")
        if self.method is not None:
            self.method.check_budget(self.budget, ACCOUNTINGS[self.accounting], length, dim)

    def begin(self, states: LayerStates) -> Callable[[], Row]:
        """Allocate now; the returned function packs."""
        _, length, dim = states.keys.shape
        self.check(length, dim)
        if self.method is None or self.keeps_whole(length, dim):
            return partial(Row.whole, states.keys, states.values)
        allocation = self.method.allocate(states, self.budget, ACCOUNTINGS[self.accounting])
        finish, dtype = begin_pack(states, allocation, self.method.quantizer), states.keys.dtype
        return lambda: Row.packed([finish()], dtype)
