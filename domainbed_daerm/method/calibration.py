"""Calibrating a trained network to one domain from its unlabelled inputs, with no gradient. Both steps fold into it."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..data.feeding.support import Support
from ..networks.classifiers import Classifier
from ..networks.fast.forward import release_recordings
from ..settings.declared import Settings
from . import moments
from .classes import discriminant
from .predictor import Predictor


class Calibration(nn.Module):
    """Keeps what the two steps need to know of the training domains."""

    reference: Tensor  # the early norms' moments on them
    mix: Tensor  # the mean class probabilities in training

    def __init__(self, network: Classifier, classes: int, settings: Settings) -> None:
        super().__init__()
        norms = moments.early_norms(network.featurizer) if settings.calibrate in ("moments", "both") else []
        self.fits_classes = settings.calibrate in ("classes", "both")
        self.register_buffer("reference", torch.zeros(2, sum(norm.num_features for norm in norms)))
        self.register_buffer("mix", torch.full((classes,), 1 / classes))

    @torch.no_grad()
    def observe(self, logits: Tensor, step: int) -> None:
        self.mix.lerp_(logits.softmax(1).mean(0), max(1 / (step + 1), 0.01))

    @torch.no_grad()
    def measure(self, network: Classifier, training_inputs: Callable[[], Iterable[Tensor]]) -> None:
        if self.reference.numel():
            self.reference.copy_(moments.measure(_light_copy(network).featurizer, training_inputs()))

    @torch.no_grad()
    def forward(self, predictor: Predictor, unlabelled: Support) -> Predictor:
        network = _light_copy(predictor.network)
        calibrated = dataclasses.replace(predictor, network=network)
        if self.reference.any():
            moments.match(network.featurizer, (x.to(self.mix) for x in unlabelled), self.reference)
        if self.fits_classes:
            last, features = _last_layer(network), []
            with last.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
                logits = torch.cat([calibrated(x.to(self.mix)) for x in unlabelled])
            for tensor, added in zip((last.weight, last.bias), discriminant(torch.cat(features), logits, self.mix)):
                tensor.add_(added.to(tensor))
        return calibrated


def _last_layer(network: Classifier) -> Any:
    return list(network.classifier.modules())[-1]


def _light_copy(network: Classifier) -> Classifier:
    """In eval mode. It shares every tensor but those that calibration changes, so many domains can each have one."""
    own = {id(t) for layer in (*moments.early_norms(network), _last_layer(network)) for t in _tensors(layer)}
    light = copy.deepcopy(network, {id(t): t for t in _tensors(network) if id(t) not in own})
    release_recordings(light, for_good=True)  # it lives too briefly to repay them
    return light.eval()


def _tensors(module: nn.Module) -> Iterable[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())
