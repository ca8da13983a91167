"""Kinds of layer and of position, against each model's own eager attention with no cache."""

from pathlib import Path

import pytest
import torch
from families import WINDOW, family_model
from made_up import write_jsonl
from oracle import CLOSE, run
from reference import DEVICE, relative_error
from sweep import NEW_TOKENS, PAGE, WITH_LOGITS, WORKS, stock_loop, uncached_error, verdict
from tiny import byte_tokenizer, left_padded, token_ids
from transformers import DynamicCache

import rdkv
from rdkv import RdkvError, TriZoneCache
from rdkv.runtime.rotation import rotation_of

LOOPS = pytest.mark.parametrize("loop", [stock_loop, rdkv.generate], ids=["stock", "rdkv"])
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid"]
FAMILIES = [*HYBRIDS, "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "llama4_text"]
SWITCH = 64
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": SWITCH}
LONG_ROPE |= {"short_factor": [1.0] * 16, "long_factor": [1.0 + pair for pair in range(16)]}
PHI3 = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": SWITCH, "max_position_embeddings": 512}


def with_eager(kind, **changes):
    return family_model(kind, **changes), family_model(kind, "eager", **changes)


def next_turn(output, mask, turns):
    """The sequences and their mask, with one more turn for each row."""
    ids, more = left_padded(turns)
    answered = torch.nn.functional.pad(mask, (0, output.sequences.shape[1] - mask.shape[1]), value=1)
    return torch.cat([output.sequences, ids], 1), torch.cat([answered, more], 1)


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        *((kind, WORKS) for kind in ("gpt2", "falcon_h1", "modernbert-decoder")),
        ("deepseek_v3", "has latent attention"),
        ("deepseek_v32", "has an indexer"),
        ("bloom", "computes attention in code of its own"),
        ("mpt", "computes attention in code of its own"),
        ("jetmoe", "works on its keys and values after they are cached"),
        ("diffllama", "works on its keys and values after they are cached"),
        ("mamba", "has no attention layer"),
        ("minimax", "has a cache of its own"),
        ("recurrent_gemma", "keeps its recurrent states in its modules"),
        ("xlnet", "takes no cache"),
    ],
)
def test_a_family_works_or_is_refused_for_its_true_cause_as_the_docs_say(kind, outcome):
    found = verdict(kind)
    assert outcome in found
    assert any(f"`{kind}`" in line and found in line for line in PAGE.read_text().splitlines())


@pytest.mark.parametrize("kind", FAMILIES)
def test_padded_turns_with_a_saved_cache_between_them(kind, tmp_path):
    model, eager = with_eager(kind)
    for loop in (stock_loop, rdkv.generate):
        (ids, mask), cache = left_padded([token_ids(50), token_ids(33, seed=1)]), TriZoneCache(model.config, "full")
        output = loop(model, ids, cache, NEW_TOKENS, attention_mask=mask, **WITH_LOGITS)
        assert uncached_error(eager, output, mask) < CLOSE
        cache.save(tmp_path / "cache")
        cache = TriZoneCache.load(tmp_path / "cache", model.config)
        # In stock `generate`, as with transformers' own cache, padding inside a sequence moves recurrent states on.
        second = 30 if loop is stock_loop and kind in HYBRIDS else 7
        ids, mask = next_turn(output, mask, [token_ids(30, seed=2), token_ids(second, seed=3)])
        output = loop(model, ids, cache, NEW_TOKENS, attention_mask=mask, **WITH_LOGITS)
        assert uncached_error(eager, output, mask) < CLOSE


@pytest.mark.parametrize("kind", FAMILIES)
def test_both_loops_and_a_loaded_cache_agree_under_compression(kind, tmp_path):
    """Eight bits for every token are near the eager logits, and yet not the same."""
    (model, eager), (ids, mask) = with_eager(kind), left_padded([token_ids(120), token_ids(90, seed=1)])
    cache = TriZoneCache(model.config, "rdkv_plus", 0.6)
    rdkv.prefill(model, ids[:, :-4], cache, mask[:, :-4])
    assert all(0.45 < sequence.held().share <= 0.6 for sequence in cache.batch.sequences)
    cache.save(tmp_path / "cache")
    ours = rdkv.generate(model, ids, cache, NEW_TOKENS, attention_mask=mask, **WITH_LOGITS)
    loaded = TriZoneCache.load(tmp_path / "cache", model.config)
    theirs = stock_loop(model, ids, loaded, NEW_TOKENS, attention_mask=mask, **WITH_LOGITS)
    assert relative_error(ours.logits[0], theirs.logits[0]) < CLOSE
    assert 1e-5 < uncached_error(eager, ours, mask) < 0.2


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "llama"])
def test_many_padded_questions_on_one_context(kind):
    """A question and its answer push the context out of Gemma's window, and out of the spare tokens behind it."""
    (model, eager), (context, context_mask) = with_eager(kind), left_padded([token_ids(70), token_ids(45, seed=1)])
    cache = TriZoneCache(model.config, budget=1)
    rdkv.prefill(model, context, cache, context_mask)
    for seed, crops in enumerate((True, False, False), start=2):
        asked, asked_mask = left_padded([token_ids(9, seed=seed), token_ids(7 * WINDOW, seed=seed)])
        ids, mask = torch.cat([context, asked], 1), torch.cat([context_mask, asked_mask], 1)
        assert uncached_error(eager, rdkv.generate(model, ids, cache, NEW_TOKENS, **WITH_LOGITS), mask) < CLOSE
        if crops:
            cache.crop(context.shape[1] - cache.get_seq_length())


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_text"])
def test_chunks_rereading_drafts_and_beams(kind):
    (model, eager), ids = with_eager(kind, vocab_size=258), token_ids(40).repeat(1, 3)
    for method, chunk in [("rdkv_plus", 50), ("rdkv_plus_hidden", None)]:
        cache = TriZoneCache(model.config, method, 0.6, tokenizer=byte_tokenizer())
        output = rdkv.generate(model, ids, cache, NEW_TOKENS, prefill_chunk_size=chunk, **WITH_LOGITS)
        assert 1e-5 < uncached_error(eager, output, torch.ones_like(ids)) < 0.2
    beams = rdkv.generate(model, ids, max_new_tokens=NEW_TOKENS, num_beams=2)
    assert torch.equal(beams, eager.generate(ids, max_new_tokens=NEW_TOKENS, num_beams=2))
    if kind not in HYBRIDS:  # transformers refuses drafts for a model with states
        drafted = rdkv.generate(model, ids, max_new_tokens=6, prompt_lookup_num_tokens=4)
        assert torch.equal(drafted, eager.generate(ids, max_new_tokens=6))


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_caps_and_sinks_hold_with_another_cache_too(kind):
    (model, eager), (ids, mask) = with_eager(kind), left_padded([token_ids(50), token_ids(33, seed=1)])
    output = stock_loop(model, ids, None, NEW_TOKENS, attention_mask=mask, **WITH_LOGITS)
    assert uncached_error(eager, output, mask) < CLOSE


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True}), ("bert", {})],
)
def test_a_model_that_sees_ahead_is_right_or_refused(kind, changes):
    model, eager = with_eager(kind, **changes | ({"is_decoder": False} if kind == "bert" else {}))
    ids = token_ids(40)
    try:
        logits = rdkv.prefill(model, ids, TriZoneCache(model.config))
    except RdkvError as error:
        assert "causal" in str(error)
    else:
        assert relative_error(logits, eager(ids, use_cache=False).logits[:, -1]) < CLOSE


# Positions


def stepwise_error(eager, output):
    """Each token's logits are those of a pass that ends there, since the frequencies follow the pass's length."""
    ends = range(output.sequences.shape[1] - len(output.logits), output.sequences.shape[1])
    expected = [eager(output.sequences[:, :end], use_cache=False).logits[:, -1] for end in ends]
    return relative_error(torch.stack(output.logits), torch.stack(expected))


@LOOPS
@pytest.mark.parametrize("lengths", [[SWITCH - 2], [100], [40, 100]], ids=["answer", "prompt", "turn"])
def test_a_long_rope_switches_its_frequencies_in(loop, lengths):
    (model, eager), ids = with_eager("phi3", **PHI3), token_ids(100)
    cache = TriZoneCache(model.config, "full")
    for length in lengths[:-1]:
        rdkv.prefill(model, ids[:, :length], cache)
    assert stepwise_error(eager, loop(model, ids[:, : lengths[-1]], cache, 5, **WITH_LOGITS)) < CLOSE
    assert cache.get_seq_length() == lengths[-1] + 4


def test_past_its_first_window_phi3_is_compressed_and_keeps_a_prefilled_context():
    model, ids = family_model("phi3", **PHI3), token_ids(200)
    rdkv.prefill(model, ids[:, :190], cache := TriZoneCache(model.config, budget=0.3))
    size = cache.nbytes
    stock_loop(model, ids, cache, 2)
    assert (cache.get_seq_length(), cache.nbytes) == (201, size) and cache.batch.sequences[0].held().share <= 0.3
    rdkv.prefill(model, ids[:, :50], short := TriZoneCache(model.config))
    with pytest.raises(RdkvError, match="long RoPE"):  # a plain forward would get more logits than it asked for
        run(model, ids[:, 50:], short)


@LOOPS
def test_past_the_models_window(loop):
    ids, short = token_ids(63), {"max_position_embeddings": 64}
    model, eager = with_eager("llama", **short)
    assert stepwise_error(eager, loop(model, ids, TriZoneCache(model.config), 4, **WITH_LOGITS)) < CLOSE
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model, eager = with_eager("llama", rope_parameters=dynamic, **short)
    assert stepwise_error(eager, loop(model, ids, TriZoneCache(model.config), 2, **WITH_LOGITS)) < CLOSE
    for refused, cause in [(model, "dynamic RoPE"), (family_model("gpt2", n_positions=64), "has 64 positions")]:
        with pytest.raises(RdkvError, match=cause):
            loop(refused, ids, TriZoneCache(refused.config), 4)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in ("smollm3", "glm4", "cohere2", "gemma4_text", "llama4_text", "qwen3_5_text")),
        ("qwen3", {"rope_parameters": YARN}),
        ("phi3", PHI3),
    ],
)
def test_the_rotation_that_is_found_moves_a_whole_prompts_keys(kind, changes):
    """Shifting all positions changes each layer's keys by its rotation alone. Some layers here have none."""
    (model, eager), ids, shift = with_eager(kind, **changes), token_ids(WINDOW - 4), 2 * WINDOW
    caches = []
    for start in (100, 100 + shift):
        caches.append(DynamicCache(config=eager.config))
        run(eager, ids, caches[-1], position_ids=start + torch.arange(ids.shape[1], device=DEVICE)[None])
    for layer in TriZoneCache(model.config).by_number:
        keys, shifted = (cache.layers[layer].keys[0].cpu() for cache in caches)
        rotation = rotation_of(model, layer, 200)
        turns = rotation.turns(torch.full((1, 1), float(shift), dtype=torch.float64))
        assert relative_error(rotation.turn_(keys.clone(), turns), shifted) < 1e-3


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "gpt_oss", "llama4_text"])
def test_the_command_line(cli, kind):
    """The first two are published with their text config nested."""
    is_nested = kind in ("qwen3_5", "gemma4")
    changes = (
        {"text_config": {"vocab_size": 258, "vocab_size_per_layer_input": 258}} if is_nested else {"vocab_size": 258}
    )
    family_model(kind, with_images=is_nested, **changes).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    write_jsonl(Path("own.jsonl"), [{"context": "ab " * 70, "question": "what?", "answers": ["ab"]}])
    options = "bench=jsonl bench.path=own.jsonl bench.new_tokens=2 model.name=model budget=0.3".split()  # noqa: SIM905
    summary = cli(*options, "methods=[full,rdkv_plus]")
    assert summary["kept"][0] == 1 and 0.2 < summary["kept"][1] <= 0.3
    assert set(summary["compressed_layers"]) == {1}


def test_rounding_that_reroutes_experts_does_not_hide_the_rotation():
    """Beside a sink, a lone token's output depends on its rounded logit, and a router can make much of that."""
    layers = {"num_hidden_layers": 16, "layer_types": ["full_attention"] * 16}
    model = family_model("gpt_oss", **layers, initializer_range=0.2, num_local_experts=16, num_experts_per_tok=4)
    frequencies = model.model.rotary_emb.inv_freq.cpu()
    model.bfloat16().model.rotary_emb.inv_freq = frequencies.to(DEVICE)
    for layer in range(16):
        assert torch.equal(rotation_of(model, layer, 200).frequencies, frequencies)
