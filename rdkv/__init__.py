"""KV-cache compression by rate-distortion bit allocation.

Importing this package registers the attention implementation "rdkv" with transformers.
"""

from importlib import import_module
from typing import Any

from rdkv import compress
from rdkv.compress import Profile
from rdkv.errors import RdkvError
from rdkv.runtime.cache import TriZoneCache
from rdkv.runtime.calibration import calibrate
from rdkv.runtime.feeding import prefill
from rdkv.runtime.generation import generate

__all__ = ["Profile", "RdkvError", "TriZoneCache", "calibrate", "compress", "generate", "prefill"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    if name == "bench":  # on first use, since it loads pandas
        return import_module("rdkv.bench")
    raise AttributeError(f"module 'rdkv' has no attribute {name!r}")
