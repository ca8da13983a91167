"""The uses of transformers' `generate` that would fill a compressed cache wrongly.

`generate` tells a cache neither where the prompt ends nor its own settings, so they are read from its frames.
"""

import inspect

from rdkv.errors import RdkvError


def check_caller() -> None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_assisted_decoding":  # a draft would be compressed with the prompt
            raise RdkvError("TriZoneCache does not support generate's assisted decoding or prompt lookup")
        if frame.f_code.co_name != "_prefill":
            continue
        settings, unseen = (frame.f_locals.get(name) for name in ("generation_config", "next_sequence_length"))
        if getattr(settings, "prefill_chunk_size", None):  # only the first chunk would be compressed
            raise RdkvError("TriZoneCache does not support prefill_chunk_size; for a low peak, use rdkv.generate")
        if getattr(settings, "use_cache", None) is False:
            raise RdkvError("generate was given a TriZoneCache, but use_cache is False; pass use_cache=True")
        if unseen is not None and unseen < 1:
            raise RdkvError(
                "input_ids must hold the tokens that the cache has seen, and at least one more; "
                "for a new prompt, call cache.reset() first"
            )
