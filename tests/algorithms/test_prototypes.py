import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm import DaermError
from domainbed_daerm.algorithm.predicting import Prototype
from domainbed_daerm.data.feed import Feed
from domainbed_daerm.data.inputs import TensorInputs
from domainbed_daerm.paper.daerm import draw_episode, prototypical_loss
from domainbed_daerm.settings.declared import Settings


@given(st.lists(st.integers(0, 9), min_size=1).filter(lambda sizes: sum(sizes) > 1), st.sampled_from([0, 1e6]))
def test_streaming_equals_the_whole(sizes, offset):
    points = torch.randn(sum(sizes), 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + offset
    prototype = Prototype.of(points.split(sizes))
    torch.testing.assert_close(prototype.mean, points.mean(0))
    assert (prototype.count, prototype.variance) == (len(points), pytest.approx(points.var(0).sum().item(), rel=1e-6))


def test_radius_formula():
    assert Prototype(torch.zeros(1), 200, 4.0).radius(math.exp(-0.75)) == pytest.approx(0.4)
    assert Prototype.of([torch.ones(1, 2)]).radius() == math.inf


@pytest.mark.parametrize("count", [5, 50, 500])
@pytest.mark.parametrize("sampler, mean", [("standard_normal", 0), ("standard_exponential", 1), ("random", 0.5)])
@pytest.mark.parametrize("width", [1, 64])
def test_radius_covers_as_often_as_it_claims(count, sampler, mean, width):
    draw = getattr(np.random.default_rng(0), sampler)
    prototypes = [Prototype.of([torch.from_numpy(draw((count, width)))]) for _ in range(300)]
    assert np.mean([float((p.mean - mean).norm()) <= p.radius(0.05) for p in prototypes]) >= 0.95


@pytest.mark.parametrize("batches, message", [([], "at least one"), ([torch.tensor([[math.nan]])], "not finite")])
def test_unusable_inputs(batches, message):
    with pytest.raises(DaermError, match=message):
        Prototype.of(batches)


def test_prototypical_loss_by_hand():
    # Supports average to 0 and 2. The queries, 0.5 and 0, are both nearer the first.
    loss, accuracy = prototypical_loss(torch.tensor([[-1, 1, 0.5], [1, 3, 0]])[..., None], support_frac=2 / 3)
    assert loss.item() == pytest.approx((math.log(1 + math.exp(-2)) + math.log(1 + math.exp(4))) / 2)
    assert accuracy == 0.5


@given(st.integers(2, 9), st.sampled_from([0.5, 1]), st.integers(0, 999))
def test_an_episode_has_real_domains_then_blends_of_two(domains, share, step):
    plan, real = draw_episode([10] * domains, 6, Settings(proto_blends=share), 0, step), min(domains, 4)
    assert len(set(zip(plan.domains.repeat(6), plan.indices))) == 6 * real
    feed = Feed([TensorInputs(row.repeat(10, 1)) for row in torch.eye(domains)], torch.device("cpu"))
    mixed = next(feed.steps(lambda _: plan, [0])).x.view(real + int(real * share), 6, domains)
    assert (mixed == mixed[:, :1]).all() and (mixed[:real].amax(2) == 1).all()
    top_two = mixed[real:, 0].topk(2).values
    assert ((top_two >= 0.2) & (top_two <= 0.8)).all() and torch.allclose(top_two.sum(1), torch.ones(1))
