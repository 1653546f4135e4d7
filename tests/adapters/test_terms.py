"""The terms and their objective, against formulas and against sites on which each term is known to be needed."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import softmax
from torch import nn

from domainbed_daerm.adapters.calibrator import Calibrator
from domainbed_daerm.adapters.objective import SHARES, Objective, Rehearsal, minimised, rehearse_site
from domainbed_daerm.adapters.site import SiteInputs
from domainbed_daerm.adapters.terms import GATES, TERMS, estimated_mix, strengths
from domainbed_daerm.data.feed import Support

EVEN = [1 / 3] * 3
MEANS = 2.5 * torch.eye(6)[:3]


def site(mix=EVEN, offset=0.0, noise=1.0, size=600):
    y = torch.multinomial(torch.tensor(mix), size, replacement=True)
    return MEANS[y] + noise * torch.randn(size, 6) + offset, y


def bayes_classifier(mix=EVEN):
    """The best network for an unshifted site with this mix."""
    layer = nn.Linear(6, 3).requires_grad_(False)
    layer.weight.copy_(MEANS)
    layer.bias.copy_(torch.tensor(mix).log() - MEANS.square().sum(1) / 2)
    return nn.Sequential(layer)


def calibrator_of(network, calibrate="both", mix=EVEN, columns=6):
    calibrator = Calibrator(calibrate, network, classes=3, columns=columns)
    calibrator.measure(network, [[site(mix)[0]] for _ in range(3)])
    return calibrator


def adapted_logits(calibrator, network, x):
    support = Support([x])
    return calibrator.adapt(network, SiteInputs(support, to_come=support))(x)


def accuracy(logits, y):
    return float((logits.argmax(1) == y).float().mean())


TOWARDS_THE_FIRST_CLASS = MEANS[0] - MEANS[1]
# For each term: the network's training mix, the calibrator's columns, and a maker of sites that need the term.
NEEDS = {
    "logits": (EVEN, 0, lambda: site(size=12)),
    "fitted logits": (EVEN, 6, lambda: site(offset=4 * torch.randn(6), size=30)),
    "evidence": (EVEN, 0, lambda: site(offset=0.45 * TOWARDS_THE_FIRST_CLASS, noise=0.4)),
    "fitted evidence": (EVEN, 6, lambda: site([0.7, 0.2, 0.1], offset=4 * torch.randn(6), noise=0.4)),
    "site mix": (EVEN, 0, lambda: site(torch.eye(3)[torch.randint(3, ())].tolist())),
    "training mix": ([0.9, 0.05, 0.05], 0, lambda: site(EVEN, size=12)),
}


@pytest.mark.parametrize("term", TERMS)
def test_sites_that_need_a_term_lose_without_it(term):
    training_mix, columns, make_site = NEEDS[term]
    network = bayes_classifier(training_mix)
    calibrator = calibrator_of(network, mix=training_mix, columns=columns)

    def rehearsal():
        x, y = make_site()
        views = calibrator.views(network, SiteInputs(Support([x]), None))
        terms = views.terms(views.logits)
        return Rehearsal("whole", terms.values(views.features), terms.gates, y, torch.full((len(y),), 1 / len(y)))

    calibrator.weights[1 : TERMS.index("training mix"), 0].clamp_(min=0.1)  # a term that is off has no gradient
    calibrator.fit([rehearsal() for _ in range(30)])
    new_sites = [make_site() for _ in range(30)]
    with_all = np.mean([accuracy(adapted_logits(calibrator, network, x), y) for x, y in new_sites])
    calibrator.weights[TERMS.index(term)] = 0
    without = np.mean([accuracy(adapted_logits(calibrator, network, x), y) for x, y in new_sites])
    assert with_all > without + 0.005


@pytest.mark.parametrize("columns", [0, 6], ids=["one view", "two views"])
def test_the_adapted_module_gives_the_weighted_sum_that_was_rehearsed(columns):
    network = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 3))
    calibrator = calibrator_of(network, columns=columns)
    calibrator.weights.uniform_()
    x, _ = site([0.6, 0.3, 0.1], offset=1.0, size=80)
    views = calibrator.views(network, SiteInputs(Support([x]), None))
    terms = views.terms(views.logits)
    rehearsed = terms.values(views.features) @ strengths(calibrator.weights, terms.gates)

    logits = adapted_logits(calibrator, network, x).detach()
    factor = logits.norm() / rehearsed.norm()
    torch.testing.assert_close(logits, factor * rehearsed, atol=1e-4, rtol=1e-3)
    assert logits.softmax(1).amax(1).mean() <= network(x).softmax(1).amax(1).mean() + 1e-3


def random_rehearsals(rng):
    rehearsals = []
    for kind in ["whole", "whole", "one", "few"]:
        rows = rng.integers(1, 9)
        values = torch.tensor(rng.normal(size=(rows, 3, len(TERMS)))).float()
        gates = torch.tensor([1, *rng.random(len(GATES) - 1)]).float()
        labels = torch.tensor(rng.integers(3, size=rows))
        rehearsals.append(Rehearsal(kind, values, gates, labels, torch.full((rows,), 1 / rows)))
    return rehearsals


def test_a_further_term_leaves_the_others_as_they_are_and_can_grow_from_zero(monkeypatch):
    weights = -torch.ones(len(TERMS), 3)
    gates = torch.ones(3)
    before = strengths(weights, gates)
    assert before.tolist() == [-3 if term == "training mix" else 0 for term in TERMS]

    monkeypatch.setattr("domainbed_daerm.adapters.terms.TERMS", (*TERMS, "further"))
    further = torch.zeros(1, 3, requires_grad=True)
    after = strengths(torch.cat([weights, further]), gates)
    after.sum().backward()
    assert torch.equal(after[:-1], before)
    assert further.grad.tolist() == [[1, 1, 1]]


def documented_loss(rehearsals, weights):
    def mean_loss(rehearsal, logits):
        chances = softmax(logits, axis=1)[np.arange(len(logits)), rehearsal.labels.numpy()]
        return np.mean((1 - chances**0.3) / 0.3)

    shares = np.array([SHARES["whole"] / 2, SHARES["whole"] / 2, SHARES["one"], SHARES["few"]])
    total = 0
    for share, rehearsal in zip(shares / shares.sum(), rehearsals):
        values = rehearsal.values.double().numpy()
        own_strengths = weights @ rehearsal.gates.numpy()
        own_strengths = np.where(np.array(TERMS) == "training mix", own_strengths, np.maximum(own_strengths, 0))
        own = mean_loss(rehearsal, values @ own_strengths)
        total += share * (own + 2 * max(own - mean_loss(rehearsal, 0.8 * values[:, :, 0]), 0))
    return total


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_the_objective_is_the_documented_loss(seed):
    rng = np.random.default_rng(seed)
    rehearsals = random_rehearsals(rng)
    weights = rng.normal(size=(len(TERMS), len(GATES)))
    found = Objective(rehearsals)(torch.tensor(weights).float())
    assert float(found) == pytest.approx(documented_loss(rehearsals, weights), rel=1e-4)


def test_fitting_finds_as_low_a_loss_as_scipy_does():
    rehearsals = random_rehearsals(np.random.default_rng(0))
    start = torch.full((len(TERMS), len(GATES)), 0.3)

    def pulled_loss(flat):
        weights = flat.reshape(start.shape)
        return documented_loss(rehearsals, weights) + 0.5 * np.square(weights - start.numpy()).sum()

    ours = minimised(Objective(rehearsals), start, pull=0.5).double().numpy().ravel()
    assert pulled_loss(ours) <= minimize(pulled_loss, start.double().numpy().ravel()).fun + 0.01
    assert pulled_loss(ours) < pulled_loss(start.numpy().ravel()) - 0.1


def test_the_mix_of_many_inputs_is_found_and_that_of_none_is_trainings():
    training_mix = torch.tensor([0.6, 0.3, 0.1])
    logits = bayes_classifier(training_mix.tolist())(site([0.1, 0.2, 0.7], size=5000)[0])
    torch.testing.assert_close(estimated_mix(logits, training_mix), torch.tensor([0.1, 0.2, 0.7]), atol=0.03, rtol=0)
    torch.testing.assert_close(estimated_mix(logits[:0], training_mix), training_mix)


@pytest.mark.parametrize("size", [1, 2, 300])
def test_a_site_of_any_size_gives_a_rehearsal_of_every_kind(size):
    network = bayes_classifier()
    calibrator = calibrator_of(network)
    x, y = site(size=size)
    found = rehearse_site(
        lambda inputs: calibrator.views(network, inputs),
        lambda rows: x[rows],
        y.numpy(),
        np.random.default_rng(0),
        True,
    )
    by_kind = {rehearsal.kind: rehearsal for rehearsal in found}
    assert by_kind.keys() == SHARES.keys()
    assert len(by_kind["one"].labels.unique()) == 1
    assert all(rehearsal.values.isfinite().all() for rehearsal in by_kind.values())
    by_class = torch.bincount(by_kind["skewed"].labels, by_kind["skewed"].shares)
    assert by_class[by_class > 0].tolist() == pytest.approx([float(by_class.max())] * int((by_class > 0).sum()))
