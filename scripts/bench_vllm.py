"""Serve long prompts through vLLM on one GPU, and add the result to the table in --out.

The model has Llama-3.1-8B's shape and random weights. Without --rdkv, vLLM runs its own Triton attention on a full
cache. The engine is given as many requests at once as its memory holds, up to --requests. docs/vllm.md explains the
columns.
"""

import argparse
import json
import math
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import vllm_stand_ins as stand_ins
from measuring import make_parser, report

from rdkv.bench.timing import StageClock

VOCABULARY = 128256
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "dtype": "bfloat16",
}
FULL = {"method": "full", "budget": 1}
FREE_SHARE = 0.3  # with a given cache, vLLM only checks that this much of the card is free
WARM_UP_LENGTH = 17000  # more than one step
WARM_UP_TOKENS = 8
PACKED_ANSWER_TOKENS = 640  # enough for two spans
GAINS = {  # over the full cache, by the column that is compared
    "batch": "batch_gain",
    "tokens_per_s": "gain",
    "prefill_tokens_per_s": "prefill_gain",
    "decode_tokens_per_s": "decode_gain",
}
GIB = 1 << 30


@dataclass
class Phase:
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0  # that its steps gave out


def start(options: argparse.Namespace) -> Any:
    from vllm import LLM

    arguments = stand_ins.engine_arguments()
    arguments |= {"max_model_len": options.length + options.new_tokens, "max_num_seqs": options.requests}
    if options.cache_gib:
        arguments |= {"kv_cache_memory_bytes": int(options.cache_gib * GIB), "gpu_memory_utilization": FREE_SHARE}
    if options.rdkv:
        arguments |= {"worker_cls": stand_ins.WORKER, "additional_config": {"rdkv": options.rdkv}}
    else:
        arguments |= {"attention_backend": "TRITON_ATTN"}
    stand_ins.load_llama_here()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        return LLM(folder, load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False, **arguments)


def fitting(engine: stand_ins.Engine, options: argparse.Namespace) -> int:
    """How many finished requests the scheduler's blocks hold, of which the last must be able to prefill."""
    manager, length = engine.manager, options.length
    at_end = in_prompt = length + options.new_tokens
    if options.rdkv:
        in_prompt = manager.reservation.tokens(length, length, in_prompt=True)
        at_end = manager.reservation.tokens(length, at_end, in_prompt=False)
    blocks_at_end = math.ceil(at_end / manager.block_size)
    most_blocks = math.ceil(max(at_end, in_prompt) / manager.block_size)
    return 1 + (engine.free_blocks - most_blocks) // blocks_at_end


def submit(engine: stand_ins.Engine, requests: int, length: int, new_tokens: int) -> None:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
    )
    prompts = torch.randint(VOCABULARY, (requests, length), generator=torch.Generator().manual_seed(0))
    for number, prompt in enumerate(prompts.tolist()):
        engine.front.add_request(f"{length}-{number}", {"prompt_token_ids": prompt}, sampling)


def serve(engine: stand_ins.Engine, requests: int, length: int, new_tokens: int) -> dict[str, Any]:
    """A step belongs to the prefill if a running request has no token yet. It decodes for the others too."""
    submit(engine, requests, length, new_tokens)
    submitted = list(engine.scheduler.requests.values())
    prefill, decode = Phase(), Phase()
    answering: set[str] = set()
    most_running = 0
    before = time.perf_counter()
    while engine.front.has_unfinished_requests():
        outputs = engine.front.step()
        now = time.perf_counter()
        running = engine.scheduler.running
        gave_first_token = any(output.request_id not in answering for output in outputs)
        is_prefill = gave_first_token or any(not request.num_output_tokens for request in running)
        phase = prefill if is_prefill else decode
        phase.seconds += now - before
        phase.steps += 1
        phase.tokens += sum(len(output.outputs[0].token_ids) for output in outputs)
        before = now
        answering.update(output.request_id for output in outputs)
        most_running = max(most_running, len(running))
    assert prefill.tokens + decode.tokens == requests * new_tokens
    seconds = prefill.seconds + decode.seconds
    return {
        "batch": most_running,
        "ttft_ms": 1000 * prefill.seconds / requests,
        "tpot_ms": 1000 * decode.seconds / decode.steps,
        "tokens_per_s": requests * new_tokens / seconds,
        "prefill_tokens_per_s": requests * length / prefill.seconds,
        "decode_tokens_per_s": decode.tokens / decode.seconds,
        "seconds": seconds,
        "preemptions": sum(request.num_preemptions for request in submitted),
    }


def measure(engine: stand_ins.Engine, options: argparse.Namespace) -> dict[str, Any]:
    """After a warm-up. The stages of compression are timed for each request."""
    packs_answers = options.rdkv and options.rdkv.get("later") != "exact"
    warm_up_tokens = PACKED_ANSWER_TOKENS if packs_answers else WARM_UP_TOKENS
    serve(engine, 2, min(WARM_UP_LENGTH, options.length), min(warm_up_tokens, options.new_tokens))

    fits = fitting(engine, options)
    requests = min(fits, options.requests)
    print(f"serving {requests} requests, of {fits} that fit", flush=True)
    clock = StageClock(on_gpu=True)
    if options.rdkv:
        engine.worker.requests.stopwatch = clock
    torch.cuda.reset_peak_memory_stats()
    measured = serve(engine, requests, options.length, options.new_tokens)
    torch.cuda.synchronize()
    stages = {name: total / requests for name, total in clock.totals().items()}
    return {
        **measured,
        "compress_ms": sum(stages.values()),
        **stages,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "requests": requests,
        "fits": fits,
    }


def labels(options: argparse.Namespace) -> dict[str, Any]:
    others = dict(options.rdkv or FULL)
    method, budget = others.pop("method"), others.pop("budget")
    return {
        "model": "Llama-3.1-8B-Instruct-random",
        "bench": "vllm",
        "engine": "vllm",
        "length": options.length,
        "new_tokens": options.new_tokens,
        "cache_gib": options.cache_gib,
        "method": method,
        "variant": " ".join(f"{name}={value}" for name, value in others.items()),
        "budget": budget,
        "backend": "triton" if options.rdkv else "TRITON_ATTN",
        "device": torch.cuda.get_device_name(),
    }


def with_gains(table: pd.DataFrame) -> pd.DataFrame:
    """Over the last row of the full cache that had the same lengths, memory and card."""
    same = ["length", "new_tokens", "cache_gib", "device"]
    table = table.astype({"cache_gib": float})
    full = table[table["method"] == "full"].drop_duplicates(same, keep="last")
    beside = table[same].merge(full, on=same, how="left")
    return table.assign(**{gain: table[column] / beside[column] for column, gain in GAINS.items()})


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rdkv", type=json.loads, help="rdkv's settings as JSON, with a method and a budget")
    parser.add_argument("--requests", type=int, default=256, help="the most that are served")
    parser.add_argument("--cache-gib", type=float, help="the cache's memory, in place of all that the card has left")
    parser.add_argument("--length", type=int, default=32768)
    parser.add_argument("--new-tokens", type=int, default=1024)
    options = parser.parse_args()
    if not stand_ins.ON_GPU:
        parser.error("this needs a GPU")
    if options.rdkv is not None and not FULL.keys() <= options.rdkv.keys():
        parser.error("--rdkv needs a method and a budget")
    os.environ["HF_HUB_OFFLINE"] = "1"

    engine = stand_ins.Engine(start(options))
    table = pd.DataFrame([labels(options) | measure(engine, options)])
    if options.out and options.out.exists():
        table = pd.concat([pd.read_csv(options.out), table], ignore_index=True)
    report(with_gains(table).round(3), options.out)


if __name__ == "__main__":
    main()
