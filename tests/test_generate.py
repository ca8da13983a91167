"""`rdkv.generate` and its fused, captured step, against stock transformers."""

import gc
import weakref

import pytest
import torch
from reference import BACKENDS, DEVICE, relative_error
from tiny import left_padded, tiny_model, token_ids

import rdkv
from rdkv import RdkvError, TriZoneCache
from rdkv.runtime.decoder import Decoder, GraphDecoder, decoder_for
from rdkv.runtime.forward import cache_argument, can_fuse, fused_forward, generic_forward
from rdkv.runtime.sampling import Sampler

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def stock(model, ids, cache, count, **options):
    return model.generate(ids, max_new_tokens=count, do_sample=False, **{cache_argument(model): cache}, **options)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("rows", [1, 2])
def test_fused_forward_gives_the_stock_logits(kind, rows):
    model, ids = tiny_model(kind), token_ids(9, rows)
    assert can_fuse(model)
    expected, cache = model(ids).logits, TriZoneCache(model.config, "full", backend="triton")
    for end in (6, 8, 9):
        assert relative_error(rdkv.prefill(model, ids[:, :end], cache), expected[:, end - 1]) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_forward_rounds_no_worse_than_stock(dtype):
    model, ids = tiny_model("qwen3", dtype, head_dim=80, num_attention_heads=6), token_ids(12)
    cache = TriZoneCache(model.config, "full", backend="triton")
    fused = torch.stack([rdkv.prefill(model, ids[:, :end], cache) for end in (10, 11, 12)], dim=1)
    rounded = model(ids).logits[:, 9:]
    truth = model.float()(ids).logits[:, 9:]
    slack = 1.5 if DEVICE.type == "cuda" else 3  # the interpreter truncates to bfloat16
    assert relative_error(fused, truth) < slack * relative_error(rounded, truth)


def test_hooks_adapters_and_other_models_take_the_generic_step():
    hooked, wrapped = tiny_model(), tiny_model()
    hooked.model.layers[0].mlp.register_forward_hook(lambda *args: None)
    wrapped.lm_head = type("Adapter", (torch.nn.Linear,), {})(64, 128, bias=False)
    others = [hooked, wrapped, tiny_model(mlp_bias=True), tiny_model(hidden_act="gelu"), tiny_model("phi3")]
    assert not any(can_fuse(model) for model in others)


@pytest.mark.parametrize(("kind", "backend"), [("llama", "torch"), ("llama", "triton"), ("phi3", "triton")])
def test_equals_stock_generate_on_a_padded_batch(kind, backend):
    model = tiny_model(kind)
    ids, mask = left_padded([token_ids(50), token_ids(37, seed=1)])
    caches = [TriZoneCache(model.config, budget=0.4, min_tokens=0, backend=backend) for _ in range(2)]
    ours = rdkv.generate(model, ids, caches[0], 4, attention_mask=mask)
    assert torch.equal(ours, stock(model, ids, caches[1], 4, attention_mask=mask))
    assert caches[0].get_seq_length() == caches[1].get_seq_length() == 53
    assert caches[0].backend == backend


def test_rows_stop_at_their_own_end_token():
    model, ids = tiny_model(), token_ids(60, rows=2)
    free = rdkv.generate(model, ids, TriZoneCache(model.config, budget=0.6), 20)
    stops = [free[0, 62].item(), free[1, 70].item()]
    caches = [TriZoneCache(model.config, budget=0.6) for _ in range(2)]
    ours = rdkv.generate(model, ids, caches[0], 20, eos_token_id=stops)
    assert ours.shape[1] <= 71
    assert torch.equal(ours, stock(model, ids, caches[1], 20, eos_token_id=stops))
    assert caches[0].get_seq_length() == ours.shape[1] - 1


def test_hidden_question_leaves_the_packed_bytes_alone():
    model, context = tiny_model(), token_ids(120)
    cache = TriZoneCache(model.config, budget=0.3)
    rdkv.prefill(model, context, cache)
    pools = [zones.rows[0].packs[0].pool.clone() for zones in cache.zones]
    answers = []
    for seed in (1, 2, 1):
        answers.append(rdkv.generate(model, torch.cat([context, token_ids(5, seed=seed)], 1), cache, 6)[:, -6:])
        cache.crop(120 - cache.get_seq_length())
    assert torch.equal(answers[0], answers[2])
    assert not torch.equal(answers[0], answers[1])
    assert all(torch.equal(pool, zones.rows[0].packs[0].pool) for pool, zones in zip(pools, cache.zones, strict=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        ({"top_k": 3, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.01 / 0.345, 0.25 / 0.345, 0.0225 / 0.345, 0.0625 / 0.345]),
    ],
)
def test_sampling_frequencies(options, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20000, -1)
    tokens = Sampler(do_sample=True, **options)(logits, torch.zeros(20000, dtype=torch.bool))
    assert (tokens.bincount(minlength=4) / 20000).tolist() == pytest.approx(expected, abs=0.012)


def test_sampling_follows_the_seed():
    model, ids = tiny_model(), token_ids(20, rows=2)

    def draw(seed):
        torch.manual_seed(seed)
        return rdkv.generate(model, ids, max_new_tokens=12, do_sample=True, top_p=0.95)

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.ones(4, dtype=torch.long)}, r"\[rows, tokens\]"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 0]])}, "padding on the left"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": 0}, "temperature"),
        ({"cache": object()}, "TriZoneCache"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RdkvError, match=message):
        rdkv.generate(tiny_model(), **{"input_ids": token_ids(4)} | arguments)


@needs_gpu
@pytest.mark.parametrize("forward", [fused_forward, generic_forward])
@pytest.mark.parametrize("rows", [1, 3])
@torch.no_grad()
def test_200_replays_equal_eager_steps_across_growth_and_prompts(forward, rows):
    model, graphs = tiny_model(dtype=torch.bfloat16), []
    for length in (700, 1900):
        ids, positions = token_ids(length, rows, seed=length), torch.full((rows,), length)
        replayed, stepped = (TriZoneCache(model.config, budget=0.1) for _ in range(2))
        eager = Decoder(forward, Sampler(), rows, DEVICE)
        eager.start(rdkv.prefill(model, ids, stepped), positions)
        logits = rdkv.prefill(model, ids, replayed)
        with decoder_for(model, replayed, forward, Sampler()) as captured:
            assert isinstance(captured, GraphDecoder)
            captured.start(logits, positions)
            addresses = set()
            for steps in [1] * 100 + [20] * 5:
                assert torch.equal(captured.run(model, replayed, steps), eager.run(model, stepped, steps))
                assert torch.equal(captured.logits, eager.logits)
                addresses.add(replayed.zones[0].rows[0].tail.shape[2])
        assert len(addresses) > 2
        graphs.append(captured.graph)
    assert graphs[0] is graphs[1]


@needs_gpu
def test_a_graph_neither_outlives_its_model_nor_reads_replaced_weights():
    model, ids = tiny_model(), token_ids(20)
    rdkv.generate(model, ids, max_new_tokens=5)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert torch.equal(rdkv.generate(model, ids, max_new_tokens=5), stock(model, ids, None, 5))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_filled_in_inference_mode_goes_on_outside_it(backend):
    model, ids = tiny_model(), token_ids(8)
    cache = TriZoneCache(model.config, backend=backend)
    with torch.inference_mode():
        first = rdkv.generate(model, ids, cache, 2)
        cache.batch_repeat_interleave(2)
    assert torch.equal(rdkv.generate(model, first.repeat(2, 1), cache, 2)[1:], stock(model, ids, None, 4))
