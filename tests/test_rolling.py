"""The bound on new tokens, against a list of blocks that is kept by hand."""

import copy
import random
import weakref

import pytest
import torch
from oracle import CLOSE, cache_for, run
from reference import BACKENDS, DEVICE, dense_attention, random_states, relative_error, restored, tolerance
from tiny import left_padded, tiny_model, token_ids

import rdkv
from rdkv import RdkvError, TriZoneCache
from rdkv.bench.timing import copied_rows
from rdkv.compress import Allocation, LayerStates
from rdkv.runtime.decoder import Decoder, GraphDecoder
from rdkv.runtime.forward import generic_forward
from rdkv.runtime.sampling import Sampler
from rdkv.trizone.rolling import Rolling
from rdkv.trizone.row import Row, rolled
from rdkv.trizone.zones import Zones

BOUND = 256 * 2 * 2 * 2 * 32 * 2  # tokens, layers, heads, keys and values, channels, bytes


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("bits", "length", "prompt"), [(4, 300, 5), (2, 80, 0), (8, 500, 0), (16, 400, 7)])
def test_attention_sees_the_newest_blocks_as_quantized(backend, bits, length, prompt):
    states = random_states(prompt + length + 1, dtype=torch.float16)
    tail = torch.stack([states.keys, states.values])[:, :, :-1]
    (row,) = rolled([Row((), tail, prompt + length, prompt, rolling=Rolling(256, bits))])
    starts = range(prompt, prompt + length - 16 - 63, 64)
    widths = [torch.full((2, size), bits, device=DEVICE) for size in (64, 32)]
    segment = Allocation(*widths, "dense" if bits == 16 else "mixed")
    blocks = [restored(LayerStates(None, *tail[:, :, at : at + 64], 1), [segment]) for at in starts[-row.most_blocks :]]
    held = [[torch.cat([block[head][side] for block in blocks]) for side in range(2)] for head in range(2)]
    exact = [*range(prompt), *range(starts[-1] + 64, prompt + length + 1)]
    q, k, v = (x.transpose(0, 1) for x in (states.queries, states.keys, states.values))
    output = Zones([row], backend).attend(q[None, -1:], k[None, -1:], v[None, -1:], 0.2)[0]
    expected = dense_attention(q[-1:], held, k[exact], v[exact], 0.2)
    assert relative_error(output, expected) < tolerance(backend, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("bits", "method"), [(None, "rdkv_plus"), (2, "full"), (16, "streaming_llm"), (8, "quarot")])
def test_the_bound_holds_after_every_pass_and_no_block_is_packed_twice(dtype, bits, method):
    model, sizes = tiny_model(dtype=dtype), random.Random(0)
    cache, plain = (
        TriZoneCache(model.config, method, 0.2, **x) for x in ({"new_budget_tokens": 256, "new_bits": bits}, {})
    )
    for one in (cache, plain):
        run(model, token_ids(200), one)
    before, slots, most = (), cache.zones[0].slots, 0
    for turn, size in enumerate([79, 1, 1, *sizes.choices([1, 17, 64, 150], k=12), 1500, 1]):
        run(model, token_ids(size, seed=turn), cache)
        blocks, most = cache.zones[0].rows[0].blocks, max(most, cache.new_token_bytes)
        assert size > 1 or not before or set(before[1:]) <= set(blocks)  # the same objects
        assert cache.nbytes == plain.nbytes and cache.zones[0].slots == slots
        before = blocks
    assert 0.75 * BOUND < most <= BOUND


def test_nothing_changes_before_the_first_block_and_little_after_it():
    model, ids = tiny_model(), token_ids(400)
    caches = [cache_for(model, **x) for x in ({"new_budget_tokens": 512, "new_bits": 8}, {})]
    _, second, third = ([run(model, piece, x) for x in caches] for piece in ids.split([100, 200, 100], 1))
    assert relative_error(*second) < CLOSE and 0 < relative_error(*third) < 0.05


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_both_loops_agree_and_padded_rows_equal_their_solo_runs(kind):
    changes = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]} if kind != "llama" else {}
    model, turns = tiny_model(kind, **changes), [token_ids(150, seed=1), token_ids(75, seed=2)]
    prompt, (turn, mask) = token_ids(90), left_padded(turns)
    ids, mask = torch.cat([prompt.expand(2, -1), turn], 1), torch.nn.functional.pad(mask, (90, 0), value=1)
    ours, theirs, solo = (cache_for(model, new_budget_tokens=256) for _ in range(3))
    for cache, rows in ((ours, 2), (theirs, 2), (solo, 1)):
        rdkv.prefill(model, prompt.expand(rows, -1), cache)
    output = rdkv.generate(model, ids, ours, 10, attention_mask=mask)
    stock = model.generate(ids, attention_mask=mask, past_key_values=theirs, max_new_tokens=10, do_sample=False)
    alone = rdkv.generate(model, torch.cat([prompt, turns[1]], 1), solo, 10)
    assert [len(row.blocks) for row in ours.zones[1].rows] == [2, 1]
    assert DEVICE.type == "cuda" or (torch.equal(output, stock) and torch.equal(output[1, -10:], alone[0, -10:]))


@pytest.mark.parametrize("prompt", [20, 200])
def test_a_model_with_only_sliding_layers_is_bounded_inside_its_window(prompt):
    model = tiny_model("mistral", sliding_window=1000)
    cache = TriZoneCache(model.config, budget=0.2, new_budget_tokens=256)
    for size in (prompt, 700):
        run(model, token_ids(size), cache)
    assert cache.new_token_bytes <= BOUND
    with pytest.raises(RdkvError, match="sliding window of 1000"):
        run(model, token_ids(300), cache)


def test_a_saved_or_copied_cache_goes_on_rolling(tmp_path):
    model = tiny_model()
    cache = cache_for(model, new_budget_tokens=256)
    for size in (100, 200):
        run(model, token_ids(size), cache)
    cache.save(tmp_path / "cache")
    caches = cache, copy.deepcopy(cache), TriZoneCache.load(tmp_path / "cache", model.config)
    for size in (400, 3):
        first, *others = (run(model, token_ids(size), one) for one in caches)
        assert all(torch.equal(first, other) for other in others)
    assert caches[2].new_token_bytes <= BOUND
    cache.crop(-16)
    with pytest.raises(RdkvError, match="earlier tokens are compressed"):
        cache.crop(-100)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("bits", [4, 16])
def test_one_graph_serves_2000_tokens(bits):
    model, ids, outputs = tiny_model(dtype=torch.bfloat16), token_ids(300, rows=2), []
    for captured in (True, False):
        cache, steps = cache_for(model, new_budget_tokens=256, new_bits=bits), (generic_forward, Sampler())
        logits = rdkv.prefill(model, ids, cache)
        decoder = GraphDecoder(*steps, cache) if captured else Decoder(*steps, 2, DEVICE)
        decoder.start(logits, torch.tensor([300, 300]))
        outputs.append(torch.cat([decoder.run(model, cache, count) for count in (5, 1995)], 1))
        assert cache.new_token_bytes <= 2 * BOUND and cache.get_seq_length() == 2300
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"new_budget_tokens": 255}, "at least 256"),
        ({"new_bits": 4}, "give that too"),
        ({"new_budget_tokens": 256, "new_bits": 3}, "choose from 2, 4, 6, 8, 16"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(RdkvError, match=message):
        cache_for(tiny_model(), **options)


@pytest.mark.parametrize("bound", [None, 256])
def test_timing_a_batch_leaves_the_cache_as_it_was_and_holds_no_second_copy(bound):
    model = tiny_model()
    cache = TriZoneCache(model.config, "full", new_budget_tokens=bound)
    rdkv.prefill(model, token_ids(50), cache)
    before, first_tail = copy.deepcopy(cache), weakref.ref(cache.zones[0].rows[0].tail)
    with copied_rows(cache, 2):
        run(model, token_ids(100, rows=2), cache)
        assert first_tail() is None  # it grew, and nothing keeps the old one
    assert torch.equal(*(run(model, token_ids(2), one) for one in (cache, before)))
