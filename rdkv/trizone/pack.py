"""From an allocation to packed bytes, whatever its layout."""

from collections.abc import Callable

from torch import Tensor

from rdkv.compress import Allocation, Quantizer
from rdkv.trizone.layout import Packed
from rdkv.trizone.pack_mixed import begin_mixed
from rdkv.trizone.uniform import pack_dense, pack_uniform


def begin_pack(keys: Tensor, values: Tensor, allocation: Allocation, quantizer: Quantizer) -> Callable[[float], Packed]:
    """Do what needs no wait for the device. The returned function packs, given a bound on |value|."""
    if allocation.layout == "mixed":
        return begin_mixed(keys, values, allocation, quantizer)
    write = pack_dense if allocation.layout == "dense" else pack_uniform
    return lambda value_peak: write(keys, values, allocation, quantizer)


def pack(keys: Tensor, values: Tensor, allocation: Allocation, quantizer: Quantizer) -> Packed:
    return begin_pack(keys, values, allocation, quantizer)(values.abs().max().item())
