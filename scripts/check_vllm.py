"""Check the vLLM plug-in against rdkv.generate on a tiny random model, on a GPU with full decode graphs.

Requests join while others run, one is aborted, and the blocks are so few that some are preempted. Prompts come in
chunks, and the answers outgrow their bound. rdkv.generate is then fed each answer, and must choose its tokens.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import vllm_stand_ins as stand_ins
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, LogitsProcessor

import rdkv

SETTINGS = {"budget": 0.1, "new_budget_tokens": 256, "prefill_chunk_size": 128}
PROMPT_LENGTHS = (300, 129, 20, 1, 257, 520, 90)
NEW_TOKENS = 200
JOIN_EVERY = 5  # steps
BLOCKS = 17  # of 32 tokens
VOCABULARY = 128
LEAST_AGREEMENT = 0.97  # rounding can move a code or a token's width, and so now and then a close choice


def tiny_model(kind: str = "llama", **changes: Any) -> Any:
    """Its weights are large enough for mistakes to show in the tokens."""
    torch.manual_seed(1)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 4096}
    config = AutoConfig.for_model(kind, initializer_range=0.2, bos_token_id=None, eos_token_id=None, **shape | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="rdkv").eval()


def random_prompts(lengths: tuple[int, ...]) -> dict[str, list[int]]:
    generator = torch.Generator().manual_seed(0)
    return {
        f"prompt{length}": torch.randint(1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths
    }


def start(folder: str, settings: dict[str, Any], **changes: Any) -> Any:
    from vllm import LLM

    arguments = stand_ins.engine_arguments() | {"worker_cls": stand_ins.WORKER, "additional_config": {"rdkv": settings}}
    arguments |= {"dtype": "float32", "skip_tokenizer_init": True, "block_size": 32, "max_model_len": 768}
    arguments |= {"max_num_seqs": 8, "max_num_batched_tokens": 100, "kv_cache_memory_bytes": 1 << 26}
    return LLM(folder, **arguments | changes)


@dataclass
class Served:
    answers: dict[str, list[int]] = field(default_factory=dict)  # without the aborted one's
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    events: list[str] = field(default_factory=list)


class Watched(stand_ins.Engine):
    """An engine in this process, whose requests' bytes are compared with their blocks after each step."""

    def __init__(self, llm: Any) -> None:
        super().__init__(llm)
        self.served = Served()
        self.preemptions: Counter[str] = Counter()
        self._count(self.worker.model_runner, "execute_model", "passes")
        self._count(self.worker.model_runner.cudagraph_manager, "run_fullgraph", "replays")
        self._count(self.scheduler, "schedule", "steps")

    def _count(self, owner: Any, method: str, name: str) -> None:
        original = getattr(owner, method)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            self.served.counts[name] += 1
            return original(*arguments, **keywords)

        setattr(owner, method, counted)

    def serve(self, prompts: dict[str, list[int]], new_tokens: int, preempt_at: int) -> Served:
        """At the step `preempt_at` all running requests are preempted, however many blocks are free."""
        from vllm import SamplingParams

        served = self.served = Served()
        free_before = self.free_blocks
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, detokenize=False)
        waiting = [("aborted", max(prompts.values(), key=len)), *prompts.items()]
        step = 0
        while waiting or self.front.has_unfinished_requests() or self.scheduler.has_requests():
            if waiting and step % JOIN_EVERY == 0:
                name, prompt = waiting.pop(0)
                self.front.add_request(name, {"prompt_token_ids": prompt}, sampling)
            if step == 2 * JOIN_EVERY - 1:
                self.front.abort_request(["aborted"])
            if step == preempt_at:
                self.front.reset_prefix_cache(reset_running_requests=True)
            for output in self.front.step():
                if output.finished and output.request_id in prompts:
                    served.answers[output.request_id] = list(output.outputs[0].token_ids)
            self._look(step)
            step += 1
        if self.free_blocks != free_before:
            served.faults.append(f"{self.free_blocks} blocks are free at the end, and {free_before} were at the start")
        if left := [*self.worker.requests.by_id, *self.manager.claims]:
            served.faults.append(f"still held at the end: {left}")
        return served

    def _look(self, step: int) -> None:
        served = self.served
        served.counts["most running"] = max(served.counts["most running"], len(self.scheduler.running))
        for name, request in self.scheduler.requests.items():
            if request.num_preemptions > self.preemptions[name]:
                self.preemptions[name] = request.num_preemptions
                served.counts["preemptions"] += 1
                served.events.append(f"step {step}: {name} is preempted at {request.num_output_tokens} new tokens")
        for request in self.scheduler.running:
            sequence = self.worker.requests.by_id[request.request_id].sequence
            stores = sequence.stores.values()
            held = sum(store.buffer_bytes + sum(pack.nbytes for pack in store.packs) for store in stores)
            blocks = len(self.manager.req_to_blocks[request.request_id])
            reserved = blocks * self.manager.block_size * self.worker.reservation.token_bytes
            if held > reserved:
                served.faults.append(f"step {step}: {request.request_id} holds {held} bytes of {reserved} reserved")
            if sequence.lead.later:
                served.counts["steps of a packed answer"] += 1


class Forcing(LogitsProcessor):
    """Makes `generate` follow an answer, and notes by how much each of its tokens was behind the best."""

    def __init__(self, answer: list[int]) -> None:
        self.answer = answer
        self.gaps: list[float] = []

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        token = self.answer[min(len(self.gaps), len(self.answer) - 1)]  # the loop may run one step ahead
        self.gaps.append(float(scores.max() - scores[0, token]))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced


def gaps_from_generate(model: Any, prompt: list[int], answer: list[int], settings: dict[str, Any]) -> list[float]:
    """0 wherever rdkv.generate, after the same tokens, would have chosen the answer's."""
    cache_settings = dict(settings)
    chunk_size = cache_settings.pop("prefill_chunk_size")
    cache = rdkv.TriZoneCache(model.config, **cache_settings)
    ids = torch.tensor([prompt], device=model.device)
    forcing = Forcing(answer)
    options = {"prefill_chunk_size": chunk_size, "logits_processor": [forcing], "eos_token_id": []}
    rdkv.generate(model, ids, cache, len(answer), attention_mask=torch.ones_like(ids), **options)
    return forcing.gaps[: len(answer)]


def compare(model: Any, prompts: dict[str, list[int]], served: Served) -> None:
    for name, answer in served.answers.items():
        gaps = gaps_from_generate(model, prompts[name], answer, SETTINGS)
        differing = [place for place, gap in enumerate(gaps) if gap]
        print(
            f"{name}: {len(differing)} of {len(gaps)} differ, at {differing[:20]}, by up to {max(gaps):.3g}", flush=True
        )
        if len(differing) > (1 - LEAST_AGREEMENT) * len(gaps):
            served.faults.append(f"{name} is not rdkv.generate's answer; it starts {answer[:12]}")
    name = next(iter(prompts))
    control = gaps_from_generate(
        model, prompts[name], served.answers[name], {"method": "full", "prefill_chunk_size": None}
    )
    agreement = control.count(0) / len(control)
    print(f"{name} agrees with the full cache on {agreement:.0%}")
    if agreement >= LEAST_AGREEMENT:
        served.faults.append("the check cannot tell the compressed cache from the full one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-gib", type=int, help="in place of the memory that vLLM finds by profiling")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    began = time.perf_counter()
    device = "cuda" if stand_ins.ON_GPU else "cpu"
    model, prompts = tiny_model(), random_prompts(PROMPT_LENGTHS)
    memory = {"kv_cache_memory_bytes": options.cache_gib and options.cache_gib << 30, "gpu_memory_utilization": 0.1}
    stand_ins.load_llama_here()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        watched = Watched(start(folder, SETTINGS, num_gpu_blocks_override=BLOCKS, **memory))
    print(f"started on {device} after {time.perf_counter() - began:.0f} s", flush=True)
    try:
        served = watched.serve(prompts, NEW_TOKENS, preempt_at=NEW_TOKENS - 20)
    finally:
        print(*watched.served.events, dict(watched.served.counts), sep="\n", flush=True)
    print(f"served after {time.perf_counter() - began:.0f} s", flush=True)

    expected = ["preemptions", "steps of a packed answer"] + (["replays"] if stand_ins.ON_GPU else [])
    served.faults += [f"there were no {name}" for name in expected if not served.counts[name]]
    served.faults += [f"{name} has no answer" for name in prompts if name not in served.answers]
    print(*served.faults[:20], sep="\n", flush=True)
    compare(model.to(device), prompts, served)
    verdict = "FAILED" if served.faults else "PASSED"
    print(*served.faults[-10:], f"{verdict} after {time.perf_counter() - began:.0f} s", sep="\n", flush=True)
    sys.exit(1 if served.faults else 0)


if __name__ == "__main__":
    main()
