"""Test-time peers, each written from its paper. They get a trained ERM and the same unlabelled inputs as we do."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_daerm import register_algorithm
from domainbed_daerm.method.algorithms.erm import ERM

Predict = Callable[[Tensor], Tensor]


@register_algorithm
class AveragedERM(ERM):
    """With DAMatch's averaging. It also stores its last weights, which are plain ERM's at no further cost."""

    defaults = {"weight_average": True, "average_power": 1}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.last = copy.deepcopy(self.network).requires_grad_(False)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self.last.load_state_dict(self.network.state_dict())
        super()._save_to_state_dict(*arguments)


def norms_of(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


@torch.no_grad()
def adabn(network: nn.Sequential, support: Tensor) -> Predict:
    """Li et al., 2016: every batch norm takes the new domain's statistics."""
    network = copy.deepcopy(network).eval()
    for norm in norms_of(network):
        norm.train().reset_running_stats()
        norm.momentum = None
    for x in support.tensor_split(-(-len(support) // 128)):
        network(x)
    return network.eval()


@torch.enable_grad()
def tent(network: nn.Sequential, support: Tensor) -> Predict:
    """Wang et al., 2021: one pass that lowers the entropy through the norms' scales and shifts, as on ImageNet."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    trained = [p for norm in norms_of(network) for p in norm.train().requires_grad_().parameters()]
    optimizer = torch.optim.SGD(trained, 2.5e-4, momentum=0.9)
    for x in support.tensor_split(-(-len(support) // 64)):
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=network(x).float()).entropy().mean().backward()
        optimizer.step()
    return adabn(network, support)  # the scored inputs must not supply the statistics


@torch.no_grad()
def t3a(network: nn.Sequential, support: Tensor, kept: int = 100) -> Predict:
    """Iwasawa and Matsuo, 2021: a class's template is the mean direction of its surest inputs and its old weights."""
    features = torch.cat([network.classifier.weight, *(network.featurizer(x).float() for x in support.split(64))])
    logits = network.classifier(features).float()
    order = torch.distributions.Categorical(logits=logits).entropy().argsort()
    directions, labels = nn.functional.normalize(features)[order], logits.argmax(1)[order]
    templates = nn.functional.normalize(
        torch.stack([directions[labels == c][:kept].sum(0) for c in range(logits.shape[1])])
    )
    return lambda x: network.featurizer(x).float() @ templates.T
