"""Presets and their parts: against the dense oracle, naive implementations and published constants."""

import itertools
from dataclasses import replace

import pytest
import torch
from oracle import CLOSE, oracle, prompt_states, run
from reference import DEVICE, random_states, relative_error
from tiny import tiny_model, tiny_profile, token_ids

import rdkv
from rdkv import RdkvError, TriZoneCache
from rdkv.bench.calibration import noise_errors
from rdkv.compress import (
    PRESETS,
    Activation,
    AttentionMass,
    Budget,
    Calibrated,
    Fixed,
    Gradient,
    Greedy,
    Kivi,
    KiviSymmetric,
    Method,
    Payload,
    QuaRot,
    TurboQuant,
    Uniform,
    WaterFilling,
    allocate,
    fit_exponential,
    preset,
)
from rdkv.compress.quantizer import QUANTIZERS

COMPRESSING = [name for name, method in PRESETS.items() if method and not method.rereads]  # see test_rereading.py


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=3)


@pytest.fixture(scope="module")
def profile(model):
    return tiny_profile(model)


def dense_bytes(length):
    return 3 * 2 * 2 * length * 32 * 2


def filled(model, length=600, **options):
    cache = TriZoneCache(model.config, **{"min_tokens": 0, "keep_widths": True} | options)
    rdkv.prefill(model, token_ids(length), cache)
    return cache


@pytest.mark.parametrize("name", COMPRESSING)
def test_every_preset_matches_the_oracle_within_budget(model, profile, name):
    ids, share = token_ids(606), 0.4 if name == "kivi" else 0.1 if 0 in preset(name).widths else 0.25
    cache = TriZoneCache(model.config, name, share, min_tokens=0, profile=profile)
    run(model, ids[:, :600], cache)
    assert 0.8 * share <= cache.nbytes / dense_bytes(600) <= share
    logits = torch.cat([run(model, piece, cache) for piece in ids[:, 600:].split([1, 5], 1)], 1)
    assert relative_error(logits, oracle(model, ids, 600, share, preset(name).with_profile(profile))) < CLOSE


@pytest.mark.parametrize("name", COMPRESSING)
def test_every_preset_takes_prompts_from_one_token_up(model, profile, name):
    for length in (1, 2, 31, 32, 33, 40, 63, 65, 129, 161):
        ids, cache = token_ids(length + 1), TriZoneCache(model.config, name, 0.5, profile=profile)
        run(model, ids[:, :-1], cache)
        assert cache.nbytes <= dense_bytes(max(32, length / 2)) * (2 if length <= 32 else 1)  # whole, in float32
        logits = run(model, ids[:, -1:], cache)
        assert logits.isfinite().all() and (length > 32 or relative_error(logits, model(ids).logits[:, -1:]) < CLOSE)


@pytest.mark.parametrize("budget", [{"budget": 0.025}, {"bits": 3}])
def test_all_18_combinations_stay_in_budget(model, profile, budget):
    widths = {}
    for parts in itertools.product(
        (AttentionMass(), Gradient(), Activation()), (Fixed(), Calibrated()), (WaterFilling(), Greedy(), Uniform())
    ):
        cache = filled(model, 1500, method=Method(*parts), profile=profile, **budget)
        assert cache.nbytes <= dense_bytes(1500) * budget.get("budget", 3 / 16)
        assert run(model, token_ids(1), cache).isfinite().all()
        widths[parts] = torch.stack([cache.widths(layer).tokens for layer in range(3)])
    assert not torch.equal(widths[Gradient(), Fixed(), Greedy()], widths[Activation(), Fixed(), Greedy()])


@pytest.mark.parametrize("unit", ["token", "head", "layer"])
@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda quantizer: type(quantizer).__name__)
def test_every_quantizer_with_every_unit_and_a_budget_for_the_whole_model(model, quantizer, unit):
    method = Method(AttentionMass(), Calibrated(), Greedy((0, 2, 3, 5, 16), unit=unit, scope="model"), quantizer)
    cache, ids = filled(model, method=method, budget=0.38), token_ids(603)
    assert cache.nbytes <= 0.38 * dense_bytes(600)
    assert relative_error(run(model, ids[:, 600:], cache), oracle(model, ids, 600, 0.38, method)) < CLOSE


def test_sifting_layer_by_layer_equals_one_ranking_of_all_tokens(model):
    allocator = WaterFilling((0, 16), unit="token", scope="model")
    cache = filled(
        model, method=Method(distortion=Fixed(), allocator=allocator), budget_tokens=30, accounting="payload"
    )
    weights = torch.stack([AttentionMass()(states).tokens for states in prompt_states(model, token_ids(600))]).cpu()
    kept = torch.stack([cache.widths(layer).tokens for layer in range(3)]) > 0
    assert torch.equal(kept, weights >= weights.flatten().topk(30 * 6).values[-1])


def test_a_weighting_by_head_keeps_the_first_and_the_newest_tokens(model):
    kept = filled(model, method="streaming_llm", budget_tokens=20, accounting="payload").widths(1).tokens
    assert [row.nonzero()[:, 0].tolist() for row in kept] == [[0, 1, 2, 3, *range(584, 600)]] * 2


def naive_votes(states, window=32, pool=5):
    (heads, length, _), votes = states.keys.shape, []
    for head, group in enumerate(states.queries.double().chunk(heads)):
        mass = torch.zeros(length, dtype=torch.float64, device=DEVICE)
        for queries, t in itertools.product(group, range(length - window, length)):
            mass[: t + 1] += (states.keys[head, : t + 1].double() @ queries[t] * states.scale).softmax(0)
        older = mass[:-window].tolist()
        votes.append([sum(older[max(0, t - pool // 2) : t + pool // 2 + 1]) / pool for t in range(len(older))])
    return votes


def kept_sets(name, states, tokens):
    (allocation,) = allocate(preset(name), states, Budget(tokens=tokens), Payload())
    return [set(row.nonzero()[:, 0].tolist()) for row in allocation.tokens]


def test_snapkv_keeps_what_a_naive_one_keeps():
    states = random_states(260, heads=3)
    expected = [{*sorted(range(228), key=lambda t: -votes[t])[:28], *range(228, 260)} for votes in naive_votes(states)]
    assert kept_sets("snapkv", states, 60) == expected
    assert kept_sets("snapkv", states, 13) == [set(range(247, 260))] * 3  # less than the window: its newest tokens


def test_ada_snapkv_keeps_what_a_naive_one_keeps():
    states = random_states(700, heads=3)
    states.queries[:2] *= 6  # a sharp head, which needs its safeguard
    votes = [head + [9e9] * 32 for head in naive_votes(states)]
    for head in votes:
        for t in sorted(range(700), key=lambda t: -head[t])[: int(0.2 * 200)]:
            head[t] = 9e9
    best = sorted(itertools.product(range(3), range(700)), key=lambda at: -votes[at[0]][at[1]])[:600]
    expected = [{t for h, t in best if h == head} for head in range(3)]
    assert kept_sets("adakv", states, 200) == expected and len(set(map(len, expected))) > 1


def test_think_spends_the_dropped_channels_on_tokens(model):
    think, snapkv = (filled(model, method=name, budget=0.2).widths(0) for name in ("think", "snapkv"))
    assert think.channels.unique().tolist() == [0, 16] and 0.5 < think.channels.count_nonzero() / 64 < 0.7
    assert think.tokens.count_nonzero() > 1.15 * snapkv.tokens.count_nonzero()


@pytest.mark.parametrize(
    ("quantizer", "side", "published"),
    [(KiviSymmetric(), 0, 5.09), (KiviSymmetric(), 1, 4.55), (QuaRot(), 0, 5.31), (TurboQuant(), 0, 3.57)],
)
def test_beta_on_gaussian_noise_is_the_papers(quantizer, side, published):
    fit = fit_exponential(noise_errors(quantizer, 0)[side, :5])
    assert fit.beta.item() == pytest.approx(published, rel=0.03) and fit.r_squared > 0.99


def test_odd_widths_take_their_true_size(model):
    sizes = [filled(model, 640, method="quarot", bits=bits, accounting="payload").nbytes for bits in range(2, 9)]
    assert {b - a for a, b in itertools.pairwise(sizes)} == {dense_bytes(640) // 16}


@pytest.mark.parametrize("name", ["kivi", "quarot", "ratequant", "rdkv_quant"])
def test_a_preset_that_cannot_evict_names_its_floor(model, profile, name):
    with pytest.raises(RdkvError, match="the least is budget=") as error:
        filled(model, method=name, budget=0.05, profile=profile)
    floor = float(str(error.value).split("the least is budget=")[1].split()[0])
    assert filled(model, method=name, budget=floor, profile=profile).nbytes <= floor * dense_bytes(600)


def test_ratequant_is_the_papers_greedy(model, profile):
    method = replace(preset("ratequant"), quantizer=KiviSymmetric())
    cache = filled(model, method=method, bits=3, accounting="payload", profile=profile)
    alpha, beta, _ = fit_exponential(profile.errors_of(KiviSymmetric()).mean((1, 2))[:, :5])
    weights, expected = Gradient(profile=profile).heads([0, 1, 2], 2), torch.full((2, 3, 2), 2)
    for _ in range(12):
        gains = weights * (alpha * (1 - 1 / beta))[:, None, None] * beta[:, None, None] ** -expected * (expected < 5)
        expected.view(-1)[gains.argmax()] += 1
    widths = [cache.widths(layer) for layer in range(3)]
    assert [[w.channels[:, 0].tolist() for w in widths], [w.tokens[:, 0].tolist() for w in widths]] == expected.tolist()


def test_kivi_keeps_its_tail_exact(model):
    widths = filled(model, method="kivi", bits=2, accounting="payload").widths(0).tokens
    assert widths[0].tolist() == [2] * (600 - Kivi().tail) + [16] * Kivi().tail


def test_gradients_equal_autograd_on_the_stock_model():
    model, ids, outputs = tiny_model(), token_ids(64, rows=4, seed=9), []
    profile = tiny_profile(model)
    for layer in model.model.layers:  # RoPE is a rotation, so the norm of a key's gradient is the same before it
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    embeds = model.model.embed_tokens(ids).requires_grad_()
    gradients = torch.stack(torch.autograd.grad(model(inputs_embeds=embeds, labels=ids).loss * 4 * 63, outputs))
    by_head = gradients.view(2, 2, 256, 2, 32).permute(1, 0, 3, 2, 4).cpu()
    assert torch.allclose(profile.statistics["l2"], by_head.square().sum(-1).mean(-1), rtol=2e-3)
    top = torch.linalg.matrix_norm(by_head[1], 2).square() / 256
    assert torch.allclose(profile.statistics["spectral"][1], top, rtol=0.05)


def test_a_profile_is_needed_saved_and_bound_to_its_model(model, profile, tmp_path):
    with pytest.raises(RdkvError, match="needs a profile"):
        TriZoneCache(model.config, "ratequant", bits=4)
    profile.save(tmp_path / "profile.json")
    loaded = rdkv.Profile.load(tmp_path / "profile.json")
    assert all(torch.equal(loaded.statistics[name], x) for name, x in profile.statistics.items())
    with pytest.raises(RdkvError, match="another model"):
        TriZoneCache(tiny_model().config, "ratequant", bits=4, profile=loaded)
    tuned = tiny_model(num_hidden_layers=3)
    tuned.model.layers[0].self_attn.q_proj.weight.data.add_(0.01)
    with pytest.raises(RdkvError, match="another model"):
        filled(tuned, method="ratequant", bits=4, profile=loaded)
    with pytest.raises(RdkvError, match="not measured for"):
        TriZoneCache(model.config, "ratequant", bits=4, profile=loaded, quantizer=Kivi(group=64))
