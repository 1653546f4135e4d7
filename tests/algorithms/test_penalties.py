import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domainbed_daerm import DaermError, coral_penalty, mmd_penalty


def coral_pair(a, b):
    return (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()


def mmd_pair(a, b):
    def kernel(x, y):
        distances = (x[:, None] - y).square().sum(2)
        return sum(torch.exp(-(10.0**power) * distances) for power in range(-3, 4)).mean()

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


def over_pairs(pair):
    return lambda features: torch.stack([pair(a, b) for a, b in itertools.combinations(features, 2)]).mean()


def draw(sizes, width, scale=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        scale * (torch.randn(n, width, generator=generator, dtype=torch.float64) + i / 3) for i, n in enumerate(sizes)
    ]


def value_and_gradient(penalty, features):
    features = [f.clone().requires_grad_() for f in features]
    value = penalty(features)
    return value.double(), torch.cat(torch.autograd.grad(3 * value, features)).double()


BOTH = pytest.mark.parametrize("ours, pair", [(coral_penalty, coral_pair), (mmd_penalty, mmd_pair)])


@BOTH
@settings(max_examples=40)
@given(
    st.lists(st.integers(2, 12), min_size=2, max_size=5),
    st.integers(1, 40),
    st.sampled_from([0.01, 0.3, 5]),
    st.integers(0, 99),
)
def test_equals_the_plain_formula(ours, pair, sizes, width, scale, seed):
    features = draw(sizes, width, scale, seed)
    torch.testing.assert_close(
        value_and_gradient(ours, features), value_and_gradient(over_pairs(pair), features), rtol=1e-7, atol=1e-10
    )


@pytest.mark.parametrize("name, ours", [("CORAL", coral_penalty), ("MMD", mmd_penalty)])
@pytest.mark.parametrize("sizes, width", [((32, 32, 32), 128), ((300, 7, 260), 16), ((40,) * 8, 64)])
def test_equals_domainbed_in_float64(domainbed, name, ours, sizes, width):
    stock = getattr(domainbed.algorithms, name)(
        (1, 28, 28), 2, 2, domainbed.hparams_registry.default_hparams(name, "Debug28")
    )
    features = draw(sizes, width, 0.2)
    features[0][1] = features[0][0]  # sampling with replacement repeats rows
    torch.testing.assert_close(
        value_and_gradient(ours, features), value_and_gradient(over_pairs(stock.mmd), features), rtol=1e-8, atol=1e-11
    )


def test_coral_stays_accurate_in_float32_when_domains_nearly_agree():
    base, *noise = draw([16] * 4, 256)
    features = [(base + 1e-3 * n).float() for n in noise]
    value, gradient = value_and_gradient(coral_penalty, features)
    true_value, true_gradient = value_and_gradient(over_pairs(coral_pair), [f.double() for f in features])
    assert value.item() == pytest.approx(true_value.item(), rel=1e-3)
    assert (gradient - true_gradient).norm() < 1e-2 * true_gradient.norm()


def test_mmd_counts_each_rows_own_kernel_in_full_in_float32():
    features = [f.float() for f in draw([20, 20], 1024, scale=30)]
    assert mmd_penalty(features).item() == pytest.approx(2 * 7 / 20, rel=1e-5)  # only the diagonals are left


@BOTH
def test_one_domain_costs_nothing(ours, pair):
    value, gradient = value_and_gradient(ours, draw([5], 3))
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    "features", [[], [torch.zeros(3)], [torch.zeros(3, 2), torch.zeros(3, 4)], [torch.zeros(1, 2)] * 2]
)
def test_bad_shapes_are_named(features):
    with pytest.raises(DaermError, match="per domain"):
        coral_penalty(features)
