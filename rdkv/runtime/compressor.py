"""A method, a budget and an accounting: all that turns a prompt's states into rows of the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rdkv.compress import Accounting, Allocation, Budget, LayerStates, Method, Payload, Plan
from rdkv.compress.budget import dense_bits
from rdkv.compress.plan import Planned, price_units
from rdkv.compress.states import value_peak
from rdkv.errors import RdkvError, check_choice
from rdkv.runtime.rereading import Wording
from rdkv.trizone.accounting import Stored
from rdkv.trizone.layout import ALIGN, Packed
from rdkv.trizone.pack import begin_pack, pack
from rdkv.trizone.rolling import Rolling
from rdkv.trizone.row import Row
from rdkv.trizone.uniform import unpacked

ACCOUNTINGS: dict[str, Accounting] = {"stored": Stored(), "payload": Payload()}

Finish = Callable[[], Iterator[tuple[int, Row, list[Allocation]]]]  # gives the layers that are ready, by number


@dataclass(frozen=True)
class Compressor:
    method: Method | None  # None keeps the full cache
    budget: Budget
    accounting: str = "stored"
    unpack: bool = False  # hold the dequantized numbers as 16-bit rows, to measure what packing gains
    rolling: Rolling | None = None  # a bound on the tokens after the prompt
    wording: Wording | None = None  # for a method that re-reads

    def __post_init__(self) -> None:
        check_choice("accounting", self.accounting, ACCOUNTINGS)

    @property
    def rereads(self) -> bool:
        return bool(self.method and self.method.rereads)

    def holds(self, tokens: int, length: int, dim: int) -> bool:
        """Whether the budget for a prompt of `length` covers this many tokens as they are."""
        return self.method is None or self.budget.head_bits(length, dim) >= dense_bits(tokens, dim)

    def check(self, length: int, dim: int) -> None:
        """Raise now what compressing a prompt of this length would raise."""
        if dim % ALIGN:
            raise RdkvError(f"the head size must be a multiple of {ALIGN}, but this model's is {dim}")
        if self.method is not None:
            price_units(self.method, self.budget, ACCOUNTINGS[self.accounting], length, dim)

    def plan(self, windows: Sequence[int], length: int, dim: int) -> Plan | None:
        """For one prompt; None keeps every layer whole, or its whole window.

        Packed tokens have no positions, so a window cannot slide over them. Sliding layers are therefore
        compressed only where the model has no others and the prompt ends inside the window.
        """
        layers = [layer for layer, window in enumerate(windows) if not window]
        exact = length if layers else min(length, max(windows))
        if not layers and length >= min(windows) and not self.holds(exact, length, dim):
            raise RdkvError(
                f"every layer of this model has a sliding window, of {exact} tokens, and the prompt fills it. A full "
                f"window is not compressed, so the least is budget_tokens={exact}"
            )
        self.check(length, dim)
        if self.method is None or self.holds(exact, length, dim):
            return None
        return Plan(self.method, self.budget, ACCOUNTINGS[self.accounting], layers or range(len(windows)))

    def check_held(self, layers: Sequence[Row], length: int) -> None:
        """The budget is a hard bound for a user's allocator too."""
        packs = [pack for row in layers for pack in row.packs]
        if packs and self.accounting == "stored" and not self.unpack:
            heads = sum(row.tail.shape[1] for row in layers if row.packs)
            held, most = sum(pack.nbytes for pack in packs), heads * self.budget.head_bits(length, packs[0].dim) // 8
            if held > most:
                raise RdkvError(f"the allocator spent {held:,} bytes, but {self.budget} allows {most:,}")

    def begin(self, states: LayerStates, plan: Plan | None, window: int) -> Finish:
        """Allocate now; the returned function packs."""
        states.measure(value_peak)  # first, so that it runs beside the allocation
        return self.begin_packing(states, plan.add(states) if plan and states.layer in plan.layers else None, window)

    def begin_packing(self, states: LayerStates, ready: Iterable[Planned] | None, window: int) -> Finish:
        """Start on the layers that the plan has answered; None keeps this layer whole."""
        peak, layer, keys, values = states.measure(value_peak), states.layer, states.keys, states.values
        quantizer = (self.method or Method()).quantizer
        # A list is this layer alone, and its packing can start now. Held layers come one by one, to keep the peak low.
        segments = ready[0].segments if isinstance(ready, list) and ready else []
        begun = [begin_pack(keys, values, segment, quantizer) for segment in segments]

        def row(packs: list[Packed]) -> Row:
            return Row.packed(list(map(unpacked, packs)) if self.unpack else packs, keys.dtype)

        def finish() -> Iterator[tuple[int, Row, list[Allocation]]]:
            bound = peak()
            if ready is None:
                yield layer, Row.whole(keys, values, window), []
            elif begun:
                yield layer, row([write(bound) for write in begun]), segments
            else:
                for held in ready:
                    packs = [pack(held.keys, held.values, segment, quantizer) for segment in held.segments]
                    yield held.layer, row(packs), held.segments

        return finish
