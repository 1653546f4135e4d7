"""An algorithm's side of `calibrate`: it keeps the statistics of the training domains, and calls the adapters."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..adapters import moments
from ..adapters.base import Reference
from ..adapters.layers import sharing_copy
from ..adapters.registry import adapters_named, apply_adapters
from ..data.feeding.feed import Feed
from ..data.feeding.support import Support
from ..networks.classifiers import Classifier
from ..networks.stepper import precision
from ..settings.declared import Settings
from .predictor import Predictor

_MEASURED_INPUTS = 256
_LEAST_MIX_RATE = 0.01  # the class mix is a mean over about the last 100 steps


class Calibration(nn.Module):
    """Fits an algorithm's predictor to a domain, with the adapters that the setting `calibrate` names."""

    moments: Tensor  # at the early batch norms, on training inputs; all zero until they are measured
    class_mix: Tensor  # the mean class probabilities in training

    def __init__(self, network: Classifier, classes: int, settings: Settings) -> None:
        super().__init__()
        self.adapters = adapters_named(settings.calibrate)
        needs_moments = any(isinstance(adapter, moments.MomentStep) for adapter in self.adapters)
        norms = moments.early_norms(network) if needs_moments else []
        self.register_buffer("moments", torch.zeros(2, sum(norm.num_features for norm in norms)))
        self.register_buffer("class_mix", torch.full((classes,), 1 / classes))
        self._measured_after: int | None = None  # the number of steps

    @torch.no_grad()
    def observe(self, logits: Tensor, step: int) -> None:
        """Take a training step's predictions into the class mix."""
        rate = max(1 / (step + 1), _LEAST_MIX_RATE)
        self.class_mix.lerp_(logits.softmax(1).mean(0), rate)

    def refresh(self, predictor: Predictor, training_inputs: Feed, steps: int) -> None:
        """Measure the moments on the training domains, unless that was already done after this many steps."""
        if self._measured_after != steps:
            self.measure(predictor, training_inputs.some(_MEASURED_INPUTS))
            self._measured_after = steps

    @torch.no_grad()
    def measure(self, predictor: Predictor, batches: Iterable[Tensor]) -> None:
        """Measure the moments on these training inputs. They depend on the weights, so a step outdates them."""
        if self.moments.numel():
            self.moments.copy_(moments.measure(sharing_copy(predictor.module), batches))
        self._measured_after = None

    def forward(self, predictor: Predictor, unlabelled: Support) -> Predictor:
        """`predictor`, fitted to the domain of `unlabelled`."""
        reference = Reference(self.class_mix, self.moments if self.moments.any() else None)
        with precision(predictor.settings, self.class_mix.device):
            adapted = apply_adapters(self.adapters, predictor.module, unlabelled, reference)
        return dataclasses.replace(predictor, module=adapted)
