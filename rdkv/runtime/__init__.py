"""The transformers cache and attention function, prefill, and the decode loop."""
