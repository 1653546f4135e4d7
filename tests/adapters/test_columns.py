"""Moving a site's columns, on clusters whose shift is known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domainbed_daerm.adapters.base import Reference
from domainbed_daerm.adapters.moments import fit_class_means, matching, offset_of, share_due_to_classes

MEANS = 4 * torch.eye(6)[:4]
OFFSET = torch.tensor([1.5, -1.0, 0.5, 0.0, 3.0, -2.0])
REFERENCE = Reference(class_mix=torch.full((4,), 0.25), class_means=MEANS, offset_noise=0.1)


def nearest_mean(x):
    return -torch.cdist(x, MEANS).square()


@pytest.mark.parametrize("counts", [[100, 100, 100, 100], [200, 100, 60, 10], [0, 0, 200, 200], [0, 200, 0, 0]])
def test_the_offset_is_found_whatever_the_class_mix(counts):
    labels = torch.arange(4).repeat_interleave(torch.tensor(counts))
    x = MEANS[labels] + OFFSET + 0.3 * torch.randn(len(labels), 6)
    torch.testing.assert_close(offset_of(x, nearest_mean, REFERENCE, 1.0), OFFSET, atol=0.1, rtol=0)


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_class_means_do_not_take_on_the_offsets_of_their_domains(seed):
    torch.manual_seed(seed)
    domains = torch.arange(600) % 3
    labels = torch.where(torch.rand(600) < 0.5, domains, torch.randint(4, (600,)))  # each domain has a favourite
    offsets = 5 * torch.randn(3, 6)
    offsets -= offsets.mean(0)
    means, noise = fit_class_means(MEANS[labels] + offsets[domains], labels, domains, classes=4)
    torch.testing.assert_close(means, MEANS, atol=1e-3, rtol=0)
    assert noise < 1e-6


@settings(max_examples=30)
@given(st.integers(1, 200), st.integers(0, 1000))
def test_matching_is_its_formula(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(3, 2, (rows, 5))
    mean, within, between = rng.uniform(0.5, 2, (3, 5))
    share = rows / (rows + 8)
    floor = (within + between) / 10
    site_mean = share * x.mean(0) + (1 - share) * mean
    site_variance = share * x.var(0) + (1 - share) * within
    expected = mean + (x - site_mean) * np.sqrt((within + floor) / (site_variance + floor))

    scale, shift = matching(torch.tensor(x), torch.tensor(np.stack([mean, within, between])))
    np.testing.assert_allclose(x * scale.numpy() + shift.numpy(), expected)


def test_matching_leaves_a_column_that_never_varies_finite():
    scale, shift = matching(torch.zeros(20, 2), torch.zeros(3, 2))
    assert scale.tolist() == [1, 1] and shift.tolist() == [0, 0]


def test_a_site_of_one_class_is_told_from_a_shifted_site():
    first_class = torch.eye(4)[0]
    assert share_due_to_classes(MEANS[0], first_class, REFERENCE) == 1
    assert share_due_to_classes(MEANS.mean(0) + 3 * OFFSET, first_class, REFERENCE) < 0.2
