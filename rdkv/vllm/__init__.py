"""rdkv behind vLLM's extension points; docs/vllm.md has the command. vLLM imports none of this unless it is asked to.

In reading order: the `worker` reads the `settings` and keeps the running `requests`, each with a `sequence`. It cuts
`steps` where spans close, and the attention `backend` runs them, single tokens from `tables`. The bytes are rdkv's
own tensors. vLLM's blocks only stand for them: the `manager` takes as many as a request's `reservation` needs.
"""
