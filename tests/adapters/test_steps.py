"""The adapters against their formulas, on networks that are none of our algorithms'."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_same_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from torch import nn

from domainbed_daerm import DaermError
from domainbed_daerm.adapters import moments
from domainbed_daerm.adapters.calibrator import Calibrator
from domainbed_daerm.adapters.site import SiteInputs
from domainbed_daerm.adapters.terms import class_evidence
from domainbed_daerm.data.feed import Support

NO_LABELS = torch.zeros(0, dtype=torch.long)


def norms_network():
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh())]
    for norm in layers[1::3]:
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def test_the_moment_step_is_its_formula_at_each_early_norm_in_turn():
    network, old, new = norms_network(), torch.randn(300, 3, 4, 4), 2 * torch.randn(400, 3, 4, 4) + 1
    known, expected, share = old, new, 0.5 * 400 / 404
    for number, layer in enumerate(network):
        if number in (1, 4):
            (s0, m0), (s, m) = (torch.std_mean(x, (0, 2, 3), unbiased=False, keepdim=True) for x in (known, expected))
            expected = m0 + (expected - m0.lerp(m, share)) * s0 / s0.lerp(s, share)
        known, expected = layer(known), layer(expected)
    reference = moments.measure(network, old.split(64))
    for size, tolerance in ((400, 1e-5), (64, 0.01)):  # in batches, the first ones meet norms that are not yet settled
        moments.match(matched := copy.deepcopy(network), new.split(size), reference)
        torch.testing.assert_close(matched(new), expected, atol=tolerance, rtol=0)
    assert (network(new) - expected).abs().max() > 0.02


@settings(max_examples=30)
@given(st.integers(1, 90), st.integers(2, 5), st.sampled_from([3, 64, 100]), st.integers(0, 1000))
def test_the_class_evidence_is_em_written_out(count, classes, width, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count + 4, width)) * np.geomspace(3, 0.3, width)
    logits = rng.normal(size=(count + 4, classes))
    mix = rng.dirichlet([5] * classes)
    directions = min(64, *x.shape)
    z = PCA(directions, svd_solver="full").fit_transform(x)
    added = 0
    floor = 2 + 0.05 * len(x) / classes
    for _ in range(5):
        p = torch.tensor(logits + added).softmax(1).numpy()
        means = [p[:, c] @ z / (p[:, c].sum() + 2) for c in range(classes)]
        spread = sum(p[i, c] * np.outer(z[i] - m, z[i] - m) for i in range(len(z)) for c, m in enumerate(means)) / len(
            z
        )
        inverse = np.linalg.inv(spread + 4 * np.trace(spread) / directions * np.eye(directions))
        trust = 1 / (1 + (2 * classes / len(z)) ** 2)
        evidence = trust * np.stack([z @ inverse @ m - m @ inverse @ m / 2 for m in means], 1)
        log_prior = 0.75 * np.log((p.sum(0) + floor) / (len(z) * mix + floor)) + 0.5 * np.log(classes * mix)
        added = evidence + trust * log_prior
    matrix, mix_bias = (part.numpy() for part in class_evidence(*map(torch.tensor, (x, logits, mix)), NO_LABELS))
    np.testing.assert_allclose(mix_bias, trust * (log_prior - 0.5 * np.log(classes * mix)), atol=1e-4)
    np.testing.assert_allclose(x @ matrix[:, :-1].T + matrix[:, -1], evidence, atol=1e-4, rtol=1e-4)


def test_about_one_point_a_class_does_not_overrule_an_unsure_network():
    means, y = torch.randn(30, 64), torch.randint(30, (1036,))
    x = means[y] + 1.5 * torch.randn(len(y), 64)
    logits = 0.1 * (x @ means.T - means.square().sum(1) / 2)
    matrix, _ = class_evidence(x[:36], logits[:36], torch.full((30,), 1 / 30), NO_LABELS)
    weight, bias = matrix[:, :-1], matrix[:, -1]
    before, after = (
        (z[36:].argmax(1) == y[36:]).float().mean() for z in (logits, logits + x.double() @ weight.T + bias)
    )
    assert after > before - 0.015


def test_the_calibrator_fits_a_copy_of_any_module():
    network = nn.Sequential(norms_network(), nn.Flatten(), nn.Linear(48, 3, bias=False))
    before = copy.deepcopy(network.state_dict())
    x = 2 * torch.randn(50, 3, 4, 4) + 1
    calibrator = Calibrator("both", network, classes=3, columns=0)
    calibrator.measure(network, [[torch.randn(50, 3, 4, 4)]])
    adapted = calibrator.adapt(network, SiteInputs(Support([x]), None))
    assert_same_tensors(before, network.state_dict())

    assert not torch.allclose(adapted[2].weight, network[2].weight)
    moments.match(network, [x], calibrator.moments)
    torch.testing.assert_close(adapted[:2](x), network[:2](x))


def test_the_terms_refuse_logits_that_are_not_a_linear_layers():
    network = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    with pytest.raises(DaermError, match="such as a softmax"):
        Calibrator("classes", network, 3, 0).adapt(network, SiteInputs(Support([torch.randn(9, 4)]), None))
