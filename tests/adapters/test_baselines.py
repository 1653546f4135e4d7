"""T3A, AdaBN and Tent against their formulas."""

import copy

import numpy as np
import pytest
import scipy.special
import scipy.stats
import timm
import torch
from helpers import assert_same_tensors
from torch import nn

from domainbed_daerm import DaermError, DAMatch
from domainbed_daerm.adapters import T3A, AdaBN, Tent
from domainbed_daerm.adapters.base import Reference, apply_adapters, steps_named
from domainbed_daerm.adapters.layers import sharing_copy
from domainbed_daerm.data.feed import Support


def network_with(norm):
    return nn.Sequential(nn.Linear(5, 6), norm, nn.Dropout(0.5), nn.ReLU(), nn.Linear(6, 3)).eval()


def fitted(adapters, network, x):
    before = copy.deepcopy(network.state_dict())
    with torch.no_grad():
        adapted = apply_adapters(adapters, sharing_copy(network), Support(x.split(16)), Reference())
    assert_same_tensors(network.state_dict(), before)
    assert not any(layer.training for layer in adapted.modules())
    return adapted


def unit(vector):
    return vector / np.linalg.norm(vector)


@torch.no_grad()
@pytest.mark.parametrize("kept", [3, 100])
def test_t3a_scores_by_the_mean_direction_of_each_classs_surest_features(kept):
    network = network_with(nn.LayerNorm(6))
    x = torch.randn(40, 5)
    weight, bias = (tensor.numpy() for tensor in network[-1].parameters())
    features = network[:-1](x).numpy()

    candidates = [[], [], []]
    for feature in [*weight, *features]:
        probabilities = scipy.special.softmax(weight @ feature + bias)
        candidates[probabilities.argmax()].append((scipy.stats.entropy(probabilities), unit(feature)))
    templates = []
    for own in candidates:
        surest = sorted(own, key=lambda pair: pair[0])[:kept]
        templates.append(unit(sum(direction for _, direction in surest)))

    adapter = T3A()
    adapter.kept = kept
    np.testing.assert_allclose(fitted([adapter], network, x)(x), features @ np.stack(templates).T, atol=1e-5)


@torch.no_grad()
def test_adabn_standardises_by_the_supports_mean_and_variance():
    network = network_with(nn.BatchNorm1d(6))
    support = 3 * torch.randn(33, 5) + 2  # its last batch has one row
    x = torch.randn(7, 5)
    hidden = network[0](support)
    standardised = (network[0](x) - hidden.mean(0)) / (hidden.var(0) + 1e-5).sqrt()
    torch.testing.assert_close(fitted([AdaBN()], network, support)(x), network[2:](standardised))


@pytest.mark.parametrize("norm, axis", [(nn.BatchNorm1d, 0), (nn.LayerNorm, 1)])
def test_tent_descends_the_entropy_by_sgd_with_momentum(norm, axis):
    network = network_with(norm(6))
    support = torch.randn(128, 5) + 1
    scale_and_shift = torch.stack([torch.ones(6), torch.zeros(6)]).requires_grad_()
    velocity = 0
    for hidden in network[0](support).detach().split(64):
        variance, mean = torch.var_mean(hidden, axis, unbiased=False, keepdim=True)
        logits = network[2:](scale_and_shift[0] * (hidden - mean) / (variance + 1e-5).sqrt() + scale_and_shift[1])
        loss = torch.distributions.Categorical(logits=logits).entropy().mean()
        velocity = 0.9 * velocity + torch.autograd.grad(loss, scale_and_shift)[0]
        scale_and_shift = scale_and_shift - 10 * velocity

    tent = Tent()
    tent.lr = 10  # so that the change is far above the rounding
    adapted = fitted([tent], network, support)
    assert scale_and_shift[1].abs().max() > 0.01
    torch.testing.assert_close(torch.stack([adapted[1].weight, adapted[1].bias]), scale_and_shift.detach())
    assert_same_tensors(adapted[-1].state_dict(), network[-1].state_dict())
    if axis == 0:
        torch.testing.assert_close(adapted[1].running_mean, network[0](support).mean(0))


@pytest.mark.parametrize("adapter", [AdaBN, Tent])
def test_a_network_whose_forward_calls_eval_is_adapted_as_any_other(adapter):
    class Evaluating(nn.Sequential):
        def forward(self, x):
            return nn.Sequential.forward(self.eval(), x)

    network = network_with(nn.BatchNorm1d(6))
    x = 3 * torch.randn(100, 5) + 2
    torch.testing.assert_close(fitted([adapter()], Evaluating(*network), x)(x), fitted([adapter()], network, x)(x))


@pytest.mark.parametrize(
    "name, norm, rows, message",
    [
        ("adabn", nn.LayerNorm, 9, "has none"),
        ("tent", nn.Identity, 9, "has none"),
        ("adabn", nn.BatchNorm1d, 1, "two inputs or more"),
    ],
)
def test_a_baseline_that_cannot_act_says_so(name, norm, rows, message):
    with pytest.raises(DaermError, match=message):
        fitted(steps_named(name).before, network_with(norm(6)), torch.randn(rows, 5))


@pytest.mark.parametrize("name", ["t3a", "adabn", "tent"])
def test_a_baseline_acts_alike_on_a_fast_backbone_and_after_folding(name, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), tmp_path / "w.pth")
    hparams = {"backbone": "test_resnet", "backbone_weights": str(tmp_path / "w.pth"), "proto_steps": 0}
    x = torch.randn(8, 3, 32, 32)
    logits = []
    for changes in ({"calibrate": "none"}, {"calibrate": name}, {"calibrate": name, "fast": True}):
        torch.manual_seed(0)
        algorithm = DAMatch((3, 32, 32), 3, 2, hparams | changes).eval()
        with torch.no_grad():
            predictor = algorithm.adapt(Support([x]))
            logits.append(predictor(x))
            torch.testing.assert_close(predictor.folded()(x), logits[-1], atol=1e-3, rtol=1e-3)
    assert not torch.allclose(logits[0], logits[1], atol=1e-3)
    torch.testing.assert_close(logits[2], logits[1], atol=1e-3, rtol=1e-3)
