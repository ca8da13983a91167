"""Allocators against brute force, on seeded cases."""

import itertools
import math
from random import Random

import pytest
import torch
from reference import random_states

from rdkv import RdkvError
from rdkv.compress import (
    Budget,
    Greedy,
    Method,
    MinMax,
    Payload,
    Tiered,
    Uniform,
    WaterFilling,
    allocate,
    continuous_widths,
)
from rdkv.trizone.accounting import Stored
from rdkv.trizone.pack import pack


def small_case(seed):
    """Any falling curve, convex or not, and rates with an overhead."""
    rng, generator = Random(seed), torch.Generator().manual_seed(seed)
    widths = sorted(rng.sample([0, 2, 3, 4, 8, 16], rng.randint(2, 4)))
    rates = torch.tensor([4 * width + 3 * bool(width) for width in widths])
    weights = torch.randn(rng.randint(1, 5), generator=generator).mul(2).exp()
    curve = torch.rand(len(widths), generator=generator).sort(descending=True).values ** 3
    return widths, weights, curve, rates, rng.randint(len(weights) * int(rates[0]), len(weights) * int(rates[-1]))


def brute_force(weights, curve, rates, budget):
    choices = torch.tensor(list(itertools.product(range(len(rates)), repeat=len(weights))))
    return (weights * curve[choices]).sum(1)[rates[choices].sum(1) <= budget].min()


@pytest.mark.parametrize("kind", [WaterFilling, Greedy, Uniform, Tiered])
def test_within_budget_and_one_step_of_the_optimum(kind):
    for seed in range(300):
        widths, weights, curve, rates, budget = small_case(seed)
        (levels,) = kind(tuple(widths))(weights[None], curve, rates, torch.tensor([budget]))
        assert rates[levels].sum() <= budget
        if kind in (WaterFilling, Greedy):
            # The step is that of one unit, from the width that it was given to a wider one.
            one_step = (weights * (curve[levels] - curve[-1])).max()
            assert (weights * curve[levels]).sum() <= brute_force(weights, curve, rates, budget) + one_step + 1e-6


def test_on_a_convex_curve_water_filling_is_optimal_for_the_bits_that_it_spends():
    for seed in range(200):
        widths, weights, _, _, _ = small_case(seed)
        rates, curve = torch.tensor(widths), 1.5 ** -torch.tensor(widths).float()
        budget = torch.tensor([Random(seed).randint(len(weights) * widths[0], len(weights) * widths[-1])])
        (levels,), (greedy,) = (
            kind(tuple(widths))(weights[None], curve, rates, budget) for kind in (WaterFilling, Greedy)
        )
        loss = (weights * curve[levels]).sum()
        assert torch.isclose(loss, brute_force(weights, curve, rates, rates[levels].sum()))
        assert (weights * curve[greedy]).sum() <= loss


@pytest.mark.parametrize("weight", [0.0, 1.0])
@pytest.mark.parametrize("kind", [WaterFilling, Greedy, Uniform])
def test_ties_go_to_the_earlier_unit(kind, weight):
    levels = kind((0, 2))(torch.full((1, 6), weight), torch.tensor([1, 0.1]), torch.tensor([0, 2]), torch.tensor([7]))
    assert levels.tolist() == [[1, 1, 1, 0, 0, 0]]


def test_closed_form():
    weights = torch.randn(50).exp()
    logs = weights.double().log()
    assert torch.allclose(continuous_widths(weights, 4, 5), 5 + (logs - logs.mean()) / math.log(4))
    bounded = continuous_widths(weights, 2, 4, 3, 5)
    assert bounded.mean() == pytest.approx(4) and (bounded.min(), bounded.max()) == (3, 5)
    free = (bounded > 3) & (bounded < 5)
    assert (weights * 2**-bounded)[free].std() < 1e-6  # one water level


@pytest.mark.parametrize("share", [0.025, 0.06, 0.25])
@pytest.mark.parametrize(("length", "dim"), [(2048, 64), (5001, 128)])
@pytest.mark.parametrize("kind", [WaterFilling, Greedy])
def test_without_padding_at_least_nine_tenths_of_the_budget_is_used(kind, length, dim, share):
    states = random_states(length, dim=dim)
    (allocation,) = allocate(Method(allocator=kind()), states, Budget(share), Stored())
    tokens, channels, _ = allocation
    codes = tokens.sum(1) * dim + channels.sum(1) * tokens.count_nonzero(1)
    scales = 32 * (((tokens > 0) & (tokens < 16)).sum(1) + channels.count_nonzero(1))
    budget = share * 2 * length * dim * 16 * len(tokens)
    assert (
        0.9 * budget
        <= (codes + scales).sum()
        <= 8 * pack(states.keys, states.values, allocation, MinMax()).nbytes
        <= budget
    )


def test_the_three_units_agree_and_payload_counts_codes():
    states = random_states(640)
    found = [
        allocate(Method(), states, budget, Payload())[0]
        for budget in (Budget(0.1), Budget(tokens=64), Budget(bits=1.6))
    ]
    assert all(torch.equal(one.tokens, found[0].tokens) for one in found)
    codes = found[0].tokens.sum(1) * 32 + found[0].channels.sum(1) * found[0].tokens.count_nonzero(1)
    assert ((codes <= 64 * 32 * 32) & (codes >= 0.97 * 64 * 32 * 32)).all()


def test_the_minimum_that_an_error_names_works():
    states = random_states(300)
    with pytest.raises(RdkvError, match="the least is") as error:
        allocate(Method(), states, Budget(0.001), Stored())
    least = float(str(error.value).split("the least is budget=")[1].split()[0])
    assert allocate(Method(), states, Budget(least), Stored())[0].tokens.any(1).all()
