"""The offset step, on clusters whose offset is known."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domainbed_daerm.adapters.base import Reference
from domainbed_daerm.adapters.offset import OffsetStep
from domainbed_daerm.adapters.reference import fit_class_means
from domainbed_daerm.data.feeding.support import Support

MEANS = 4 * torch.eye(6)[:4]
OFFSET = torch.tensor([1.5, -1.0, 0.5, 0.0, 3.0, -2.0])
REFERENCE = Reference(class_mix=torch.full((4,), 0.25), class_means=MEANS, offset_noise=0.1)


def nearest_mean(x):
    return -torch.cdist(x, MEANS).square()


def estimate(counts):
    labels = torch.arange(4).repeat_interleave(torch.tensor(counts))
    x = MEANS[labels] + OFFSET + 0.3 * torch.randn(len(labels), 6)
    return OffsetStep().estimate(nearest_mean, Support([x]), REFERENCE).vector


@pytest.mark.parametrize("counts", [[100, 100, 100, 100], [200, 100, 60, 10], [0, 0, 200, 200]])
def test_it_finds_the_offset_whatever_the_class_mix(counts):
    torch.testing.assert_close(estimate(counts), OFFSET, atol=0.1, rtol=0)


def test_it_leaves_a_support_of_one_class_alone():
    assert not estimate([0, 200, 0, 0]).any()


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
