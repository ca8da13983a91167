"""Rate-distortion bit allocation: tensors in, widths and codes out."""

from rdkv.compress.allocator import Allocator, Greedy, Uniform, WaterFilling
from rdkv.compress.budget import Accounting, Budget, Payload
from rdkv.compress.distortion import Calibrated, Curves, Distortion, Fixed
from rdkv.compress.method import PRESETS, Allocation, Method, preset
from rdkv.compress.quantizer import MinMax, Quantized, Quantizer
from rdkv.compress.states import LayerStates
from rdkv.compress.weighting import AttentionMass, Weighting, Weights

__all__ = [
    "PRESETS",
    "Accounting",
    "Allocation",
    "Allocator",
    "AttentionMass",
    "Budget",
    "Calibrated",
    "Curves",
    "Distortion",
    "Fixed",
    "Greedy",
    "LayerStates",
    "Method",
    "MinMax",
    "Payload",
    "Quantized",
    "Quantizer",
    "Uniform",
    "WaterFilling",
    "Weighting",
    "Weights",
    "preset",
]
