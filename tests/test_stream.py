"""`rdkv_stream`: its regression against least squares, and its weights against their formula."""

import pytest
import torch
from tiny import byte_tokenizer, tiny_model, tiny_profile, token_ids

import rdkv
from rdkv import Profile, RdkvError, TriZoneCache
from rdkv.compress import OutputError, Predicted
from rdkv.compress.profile import peers_of
from rdkv.runtime.prediction import RIDGE_FOR_EACH_FEATURE, Regression

TEXT = " ".join(f"Boat {number} left at {number * 7 % 24}." for number in range(40))


def test_the_fit_is_a_ridge_on_standardized_inputs_with_the_mean_of_a_log_normal():
    inputs = torch.randn(500, 6).double() * torch.tensor([1, 100, 0.01, 3, 1, 5]) + 7
    targets = inputs @ torch.randn(6, 2).double() + torch.randn(500, 2)
    regression = Regression()
    for some_inputs, some_targets in zip(inputs.split(170), targets.split(170), strict=True):
        regression.add(some_inputs, some_targets)
    fitted = regression.solve().double()

    spreads = inputs.std(0, correction=0)
    standardized = (inputs - inputs.mean(0)) / spreads
    penalty = (RIDGE_FOR_EACH_FEATURE * 6) ** 0.5 * torch.eye(6)
    wanted = torch.cat([targets - targets.mean(0), torch.zeros(6, 2)])
    slopes = torch.linalg.lstsq(torch.cat([standardized, penalty]), wanted).solution
    predictions = standardized @ slopes + targets.mean(0)
    predictions += (targets - predictions).square().mean(0) / 2
    torch.testing.assert_close(inputs @ fitted[:-1] + fitted[-1], predictions, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("peer_channels", [32, 1024])
def test_a_weight_joins_the_prediction_from_the_models_own_projections_and_the_probes(peer_channels, monkeypatch):
    monkeypatch.setattr("rdkv.compress.profile.PEER_CHANNELS", peer_channels)
    model, found, projected = tiny_model(), [], {}
    profile, peers = tiny_profile(model), peers_of(2, 32)
    assert peers == min(2, peer_channels // 32)
    attention = model.model.layers[1].self_attn

    def record(module, inputs, output):
        projected.setdefault(module, output[0])

    for side in (attention.k_proj, attention.v_proj):
        side.register_forward_hook(record)

    def weighting(states):
        found.append((Predicted(profile=profile)(states).tokens, OutputError(by_value=False)(states).tokens))
        return found[-1][0]

    rdkv.prefill(model, token_ids(90), TriZoneCache(model.config, budget=0.5, weighting=weighting))
    keys, values = (projected[side].view(90, 2, 32) for side in (attention.k_proj, attention.v_proj))
    by_head = torch.cat([keys, values, keys.norm(dim=2, keepdim=True).log(), values.norm(dim=2, keepdim=True).log()], 2)
    weights, probes = found[1]
    for head in range(2):
        first_peer = head // peers * peers
        inputs = by_head[:, first_peer : first_peer + peers].flatten(1)
        line = profile.predictor[1, :, head].to(inputs.device)
        prediction = (inputs @ line[:-1] + line[-1]).exp()
        expected = (prediction.square() + 16 * probes[head]).sqrt()
        torch.testing.assert_close(weights[head, 4:-8], expected[4:-8], rtol=2e-3, atol=0)
        assert weights[head, [0, 3, -8, -1]].min() > weights[head, 4:-8].max()


def test_a_later_turn_alone_has_flatter_weights_and_trusts_the_probes_more():
    model, spans = tiny_model(), []
    profile = tiny_profile(model)
    weightings = OutputError(), OutputError(turn_power=1), OutputError(by_value=False, turn_power=1)
    weightings += Predicted(profile=profile), Predicted(profile=profile, probes=0, turn_probes=0)

    def weighting(states):
        spans.append([one(states).tokens[:, -60:-8] for one in weightings])
        return weightings[0](states)

    cache = TriZoneCache(model.config, budget=0.5, weighting=weighting)
    rdkv.prefill(model, token_ids(200), cache)
    prompt = spans[-1]
    model(token_ids(600), past_key_values=cache)
    turn = spans[-1]
    model(token_ids(cache.batch.until_due - 1), past_key_values=cache)
    model(token_ids(1), past_key_values=cache)
    assert spans[-1] is not turn
    for span, power, factor in ((prompt, 1, 16), (turn, 0.5, 256), (spans[-1], 1, 16)):
        plus, errors, probes, stream, predictions = span
        torch.testing.assert_close(plus, errors**power)
        torch.testing.assert_close(stream.square(), predictions.square() + factor * probes)


def test_a_profile_is_saved_whole_and_serves_only_what_it_was_measured_for(tmp_path):
    model, tokenizer = tiny_model(vocab_size=258), byte_tokenizer()
    profile = rdkv.calibrate(model, tokenizer, TEXT, method="rdkv_stream", sequences=3, length=100)
    profile.save(tmp_path / "profile.json")
    assert torch.equal(Profile.load(tmp_path / "profile.json").predictor, profile.predictor)
    with pytest.raises(RdkvError, match="needs a profile"):
        TriZoneCache(model.config, "rdkv_stream")
    with pytest.raises(RdkvError, match="not measured for"):
        TriZoneCache(model.config, "ratequant", bits=4, profile=profile)
    gradients = rdkv.calibrate(model, tokenizer, TEXT, sequences=1, length=40)
    with pytest.raises(RdkvError, match="no predictor"):
        TriZoneCache(model.config, "rdkv_stream", profile=gradients)


def test_the_command_line_measures_a_profile_for_each_need_once(cli, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 3)
    options = ["bench=fidelity", "bench.path=text.txt", "bench.lengths=300", "bench.samples=1", "budget=0.3"]
    options += ["calibration.path=text.txt", "calibration.sequences=1"]
    summary = cli(*options, "methods=[rdkv_stream,ratequant]")
    assert summary["weighting"][0].startswith("Predicted(") and (summary["n"] == 1).all()
    files = {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/profiles/*.json")}
    assert sorted(Profile.load(file).data["length"] for file in files) == [512, 1024]
    cli(*options, "method=rdkv_stream", "weighting.probes=0", out="again")
    assert {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/profiles/*.json")} == files
