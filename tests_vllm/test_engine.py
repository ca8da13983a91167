"""vLLM's scheduler and model runner, against rdkv.generate."""

from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from check_vllm import BLOCKS, SETTINGS, Watched, gaps_from_generate, random_prompts, start, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

import rdkv

TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()


def saved(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def assert_answers_are_those_of_generate(served, model, prompts, settings):
    assert not served.faults
    assert served.answers.keys() == prompts.keys()
    for name, answer in served.answers.items():
        assert not any(gaps_from_generate(model, prompts[name], answer, settings)), name


def test_smollm_gives_the_tokens_of_generate_and_every_block_comes_back(smollm):
    settings = {"budget": 0.2, "prefill_chunk_size": 128}
    ids = AutoTokenizer.from_pretrained(smollm)(TEXT).input_ids
    prompts = {"two chunks": ids[:190], "one chunk": ids[40:150]}
    served = Watched(start(smollm, settings)).serve(prompts, 12, preempt_at=14)
    assert served.counts["preemptions"] == 2
    assert not served.faults
    model = AutoModelForCausalLM.from_pretrained(smollm, attn_implementation="rdkv", dtype=torch.float32)
    for name, prompt in prompts.items():
        cache = rdkv.TriZoneCache(model.config, budget=0.2)
        expected = rdkv.generate(model, torch.tensor([prompt]), cache, 12, prefill_chunk_size=128, eos_token_id=[])
        assert served.answers[name] == expected[0, len(prompt) :].tolist()


def test_captured_steps_follow_joins_preemptions_and_bounded_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("rdkv.cache.policy.LEAST_NEW_BUDGET", 48)  # rdkv's kernels are slow in the interpreter
    model = tiny_model(num_attention_heads=2, num_key_value_heads=1)
    prompts = random_prompts((42, 1))  # 42 is cut after 10 tokens, and its last one comes in a step of its own
    settings = {"budget": 0.5, "min_tokens": 16, "new_budget_tokens": 48, "prefill_chunk_size": 32}
    small = {"max_num_seqs": 3, "max_num_batched_tokens": 42}
    llm = start(saved(model, tmp_path), settings | {"backend": "triton"}, worker_cls="replaying.Worker", **small)
    served = Watched(llm).serve(prompts, 28, preempt_at=31)
    assert served.counts["replays"] > 20
    assert served.counts["passes"] > served.counts["steps"]
    assert served.counts["preemptions"] == 2
    assert served.counts["steps of a packed answer"]
    assert_answers_are_those_of_generate(served, model, prompts, settings)


def test_too_few_blocks_preempt_requests_and_change_no_answer(tmp_path):
    model, prompts = tiny_model(), random_prompts((300, 20, 30, 40))
    served = Watched(start(saved(model, tmp_path), SETTINGS, num_gpu_blocks_override=BLOCKS)).serve(prompts, 70, -1)
    assert served.counts["preemptions"]
    assert_answers_are_those_of_generate(served, model, prompts, SETTINGS)


def test_more_requests_run_than_a_full_cache_holds(tmp_path):
    model, prompts = tiny_model(), random_prompts((700, 701, 702, 703))
    settings = {"budget": 0.1, "later": "exact", "prefill_chunk_size": 64}
    llm = start(
        saved(model, tmp_path), settings, num_gpu_blocks_override=32, max_num_batched_tokens=256, max_model_len=730
    )
    served = Watched(llm).serve(prompts, 24, -1)
    assert served.counts["most running"] == 4  # of 700 tokens each, in the memory of 992
    assert_answers_are_those_of_generate(served, model, prompts, settings)


def test_a_model_of_vllms_own_with_windows_and_capped_logits(tmp_path):
    model = tiny_model("gemma2", sliding_window=40, attn_logit_softcapping=5.0, tie_word_embeddings=True)
    prompts = random_prompts((300, 20))
    served = Watched(start(saved(model, tmp_path), SETTINGS)).serve(prompts, 30, preempt_at=25)
    assert_answers_are_those_of_generate(served, model, prompts, SETTINGS)


def test_each_rank_packs_its_own_heads(tmp_path):
    """With a budget for each head, two ranks must choose what one does."""
    model, (prompt,) = tiny_model(), random_prompts((300,)).values()
    settings = {"method": "snapkv", "budget": 0.2, "prefill_chunk_size": 128}
    llm = start(
        saved(model, tmp_path), settings, tensor_parallel_size=2, worker_extension_cls="vllm_stand_ins.Extension"
    )
    try:
        (output,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=16))
    finally:
        llm.llm_engine.engine_core.shutdown()
    assert not any(gaps_from_generate(model, prompt, list(output.outputs[0].token_ids), settings))


def test_steps_that_are_cut_keep_the_prompts_logprobs(tmp_path):
    model, (prompt,) = tiny_model(), random_prompts((300,)).values()
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = start(saved(model, tmp_path), SETTINGS).generate({"prompt_token_ids": prompt}, sampling)
    served = [by_token[token].logprob for by_token, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]

    ids, first_chunk = torch.tensor([prompt]), len(prompt) % SETTINGS["prefill_chunk_size"]
    logits = model(ids[:, :first_chunk], past_key_values=rdkv.TriZoneCache(model.config, "full")).logits
    exact = logits.log_softmax(2).gather(2, ids[:, 1 : first_chunk + 1, None]).flatten()
    assert served[:first_chunk] == pytest.approx(exact.tolist(), abs=1e-3)


def test_streamed_input_goes_on_from_the_compressed_prompt(tmp_path):
    model, pieces = tiny_model(), list(random_prompts((200, 150)).values())
    engine = start(saved(model, tmp_path), SETTINGS).llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=5, detokenize=False)
    answers = []
    for piece in pieces:
        prompt = {"prompt_token_ids": list(piece)}
        request = engine.input_processor.process_inputs("one", prompt, sampling, ("generate",), resumable=True)
        engine.engine_core.add_request(request)
        answer = []
        while len(answer) < sampling.max_tokens:
            answer += [token for output in engine.engine_core.get_output().outputs for token in output.new_token_ids]
        answers.append(answer)

    later = answers[0][:-1] + pieces[1] + answers[1]  # vLLM drops the last token of an answer that is followed
    gaps = gaps_from_generate(model, pieces[0], later, SETTINGS)
    assert not any(gaps[:4] + gaps[-5:])


def test_installing_rdkv_gives_vllm_nothing_to_load():
    assert [point.group for point in distribution("rdkv").entry_points] == ["console_scripts"]


def test_memory_for_less_than_one_request_is_refused(tmp_path):
    with pytest.raises(rdkv.RdkvError, match="lower prefill_chunk_size"):
        start(saved(tiny_model(), tmp_path), SETTINGS, kv_cache_memory_bytes=1 << 17)
