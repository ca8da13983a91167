"""The worker's cache on random states, with no engine."""

import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from check_vllm import tiny_model
from vllm.engine.arg_utils import EngineArgs

import rdkv
from rdkv.cache.batch import Batch
from rdkv.cache.layers import HeadShape, Layer
from rdkv.cache.rows import Sight
from rdkv.cache.sequence import Sequence
from rdkv.compress.presets import PRESETS
from rdkv.compress.rotation import Rotation
from rdkv.trizone.sight import Scoring
from rdkv.vllm.rehearsal import NAME, rehearse
from rdkv.vllm.requests import Pass, Requests, Row
from rdkv.vllm.reservation import Reservation
from rdkv.vllm.rotation import frequencies_of
from rdkv.vllm.settings import Settings
from rdkv.vllm.tables import most_kinds

CONFIG = tiny_model().config
CHUNK = 192
LAYERS = (Layer(0), Layer(1, window=50, budgeted=False), Layer(2))
SCORING = Scoring(0.2)
REFUSED = ("rdkv_plus_hidden", "rdkv_stream", "kvzip", "kvzip_plus", "criticalkv", "ratequant", "kvmix", "kvtuner")
SERVED = [name for name, method in PRESETS.items() if method and name not in REFUSED]
CASES = [({"method": name, "budget": 0.4, "later": "exact"}, 400, 4) for name in SERVED]
CASES += [
    ({"budget": 0.1}, 500, 900),
    ({"budget": 0.9}, 100, 900),
    ({"budget_tokens": 300, "new_budget_tokens": 256}, 600, 400),
    ({}, 400, 600),
    ({"method": "breadthkv", "budget": 0.2, "new_budget_tokens": 256}, 150, 400),
    ({"method": "h2o", "budget": 0.2, "new_budget_tokens": 256}, 300, 400),
    ({"method": "kivi", "bits": 6, "new_budget_tokens": 256, "new_bits": 4}, 150, 400),
    ({"method": "full", "new_budget_tokens": 256}, 100, 400),
]


def requests_for(given, longest, dtype):
    (policy,) = rdkv.TriZoneCache(CONFIG, **given).policies
    settings = Settings(policy, LAYERS, CHUNK, longest, "torch")
    settings.check_lengths(32)
    scorings = {layer.number: SCORING for layer in LAYERS}
    requests = Requests(settings, HeadShape(2, 32, 2, dtype.itemsize), scorings, 1, dtype, torch.device("cpu"))
    requests.serving_engine.rotations = dict.fromkeys(scorings, Rotation(0.7 ** torch.arange(16.0)))
    return requests


def packs_of(sequence):
    return [pack.pool.tolist() for store in sequence.stores.values() for pack in store.packs]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("given", "prompt_length", "later"), CASES, ids=str)
def test_any_cuts_give_the_same_packs_within_the_reservation_and_the_tables(given, prompt_length, later, dtype):
    torch.manual_seed(0)
    length = prompt_length + later
    states = [torch.randn(length, heads, 32).to(dtype) for heads in (4, 2, 2)]
    requests = requests_for(given, length, dtype)
    reservation = Reservation(requests.settings, requests.shape)
    requests.add("one", prompt_length)
    request = requests.by_id["one"]
    sequence = request.sequence

    def check_bounds(in_prompt):
        stores = sequence.stores.values()
        held = sum(store.buffer_bytes + sum(pack.nbytes for pack in store.packs) for store in stores)
        tokens = reservation.tokens(prompt_length, sequence.length, in_prompt)
        assert held <= tokens * reservation.token_bytes
        assert tokens <= reservation.most_tokens(length)
        assert Counter(pack.kind for pack in sequence.lead.packs) <= Counter(most_kinds(requests.settings))

    cuts = random.Random(0)
    span_ends = []
    while sequence.length < length:
        count = min(cuts.choice([1, 7, 40, 150]), sequence.until_due, length - sequence.length)
        new = [one[sequence.length : sequence.length + count] for one in states]
        one_pass = Pass(requests, [Row(request, 0, count)])
        for layer in LAYERS:
            one_pass.attend(layer, *new, torch.empty_like(new[0]))
        one_pass.end()
        check_bounds(in_prompt=sequence.length <= prompt_length)
        if not sequence.until_due and sequence.length > prompt_length:
            span_ends.append(sequence.length)
        requests.close_due([request])
        check_bounds(in_prompt=sequence.length < prompt_length)

    # The cache's own way: a pass for each chunk, and one token at a time where a later span ends.
    plain = Sequence(sequence.policy, LAYERS)
    batch = Batch(LAYERS, "torch")
    batch.set_rows([plain])
    for end in sorted({*range(prompt_length, 0, -CHUNK), *span_ends, *(end - 1 for end in span_ends), length}):
        new = [one[None, plain.length : end] for one in states]
        batch.begin([end - plain.length], [prompt_length])
        for layer in LAYERS:
            batch.attend(layer, *new, SCORING, Sight(), requests)
        batch.end()
    assert packs_of(sequence)
    assert packs_of(sequence) == packs_of(plain)


def test_the_rehearsal_packs_the_longest_prompt_and_leaves_nothing_behind():
    requests, stages = requests_for({"budget": 0.1}, 500, torch.bfloat16), []

    @contextmanager
    def stage():
        yield
        sequence = requests.by_id[NAME].sequence
        stages.append((sequence.length, sequence.lead.offset))

    rehearse(requests, 150, SimpleNamespace(stage=stage))
    assert stages[-1] == (500, 500)
    assert not requests.by_id


def test_frequencies_are_read_from_a_bfloat16_table():
    frequencies = 5e5 ** -torch.arange(0, 1, 1 / 64)
    angles = torch.arange(8192)[:, None] * frequencies
    table = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
    assert ((frequencies_of(table) - frequencies) * 8192).abs().max() < 0.01


@pytest.mark.parametrize(
    ("given", "engine", "model", "remedy"),
    [
        (None, {}, {}, "--additional-config"),
        ({"bugdet": 0.1}, {}, {}, "choose from method, budget"),
        ({"budget": "0.1"}, {}, {}, "must lie in"),
        ({"prefill_chunk_size": 0}, {}, {}, "at least 32"),
        *(({"method": name}, {}, {}, "use rdkv_plus") for name in REFUSED),
        ({"method": "kivi", "bits": 4}, {}, {}, '"later": "exact"'),
        ({"method": "kivi", "budget": 0.05, "later": "exact"}, {}, {}, "too small"),
        ({"budget": 0.01, "min_tokens": 0}, {}, {}, "too small"),
        ({}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, {}, "--speculative-config"),
        ({}, {"kv_cache_dtype": "fp8"}, {}, "--kv-cache-dtype"),
        ({}, {"enable_lora": True}, {}, "--enable-lora"),
        ({}, {"pipeline_parallel_size": 2}, {}, "--pipeline-parallel-size"),
        ({}, {"runner": "pooling"}, {}, "token by token"),
        ({}, {}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE changes"),
        ({}, {}, {"sliding_window": 64}, "--max-model-len 64"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_the_model_is_loaded(given, engine, model, remedy, tmp_path):
    tiny_model(**model).save_pretrained(tmp_path)
    additional = {} if given is None else {"rdkv": given}
    arguments = EngineArgs(str(tmp_path), max_model_len=512, additional_config=additional, enforce_eager=True, **engine)
    config = arguments.create_engine_config()
    with pytest.raises(rdkv.RdkvError, match=remedy):
        Settings.of(config)
