"""KV-cache compression by rate-distortion bit allocation.

Importing this package registers the attention implementation "rdkv" with transformers. It loads nothing
heavy itself: the names below are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rdkv._after_import import after_import
from rdkv.errors import RdkvError

if TYPE_CHECKING:
    from rdkv.compress import Profile
    from rdkv.runtime.cache import TriZoneCache
    from rdkv.runtime.calibration import calibrate
    from rdkv.runtime.generation import generate, prefill

__all__ = ["Profile", "RdkvError", "TriZoneCache", "calibrate", "generate", "prefill"]
__version__ = "0.2.0"

_HOMES = {
    "Profile": "compress",
    "TriZoneCache": "runtime.cache",
    "calibrate": "runtime.calibration",
    "generate": "runtime.generation",
    "prefill": "runtime.generation",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rdkv.{_HOMES[name]}"), name)
    if name in ("bench", "compress"):
        return import_module(f"rdkv.{name}")
    raise AttributeError(f"module 'rdkv' has no attribute {name!r}")


after_import("transformers.modeling_utils", "rdkv.runtime.attention")
