"""Empirical risk minimisation: the main phase's update rule, which every other algorithm inherits."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.devices import read_back, upload
from ...data.feeding.feed import Feed
from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...networks.classifiers import Classifier
from ...networks.stepper import Stepper
from ...storage.keeper import Keeper
from ...storage.status import Status
from ..averaging import update_average
from ..calibration import Calibration
from ..predictor import Predictor
from ..steps import Outputs, draw_step
from .base import Algorithm, Minibatches
from .registry import register_algorithm

_REFERENCE_INPUTS = 256


@register_algorithm
class ERM(Algorithm):
    """Cross-entropy on the pooled training domains. A driver calls `prepare` once, then `step`, then `adapt`."""

    baseline = "ERM"
    prepares_on_labels = False  # whether the feed that `prepare` gets must have them

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.network = self.make_network()
        self.average = copy.deepcopy(self.network).requires_grad_(False) if self.settings.weight_average else None
        is_calibrated = self.settings.calibrate != "none"
        self.calibration = Calibration(self.network, num_classes, self.settings) if is_calibrated else None
        self.training_inputs: Feed | None = None  # set by a driver; calibration compares a new domain with them
        self._latest: Tensor | None = None  # the last update's inputs, which stand in for those without a driver
        self._measured_at = -1
        self.status = Status(seed=int(torch.randint(2**31, ())))
        self.scoring: Predictor | None = None  # set by a driver that scores a domain through `predict`

    def make_network(self) -> Classifier:
        return Classifier(self.make_backbone(self.settings), self.num_classes, self.settings)

    def prepare(self, feed: Feed, keeper: Keeper) -> None:
        """Whatever is needed from the training domains' unlabelled inputs before the first step."""
        self.status.pretrained = True

    def prototypes_for(self, batch: Batch) -> Tensor | None:
        return None

    def extra_losses(self, outputs: Outputs) -> dict[str, tuple[float, Tensor]]:
        """The terms beside the cross-entropy, as {name in the records: (weight, value)}."""
        return {}

    def adapt(self, unlabelled: Support) -> Predictor:
        """The one way to predictions, for the domain that `unlabelled` comes from."""
        if self.calibration is None:
            return self.condition(unlabelled)
        self._measure()
        some = unlabelled.sample(self.settings.proto_points)
        return self.calibration(self.condition(some), some)

    def condition(self, unlabelled: Support) -> Predictor:
        """The predictor before any calibration."""
        return self.unadapted()

    def unadapted(self) -> Predictor:
        """The control: what it predicts for a domain that it has seen nothing of."""
        return Predictor(self.predicting, self.settings)

    @property
    def predicting(self) -> Classifier:
        return self.network if self.average is None else self.average

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """One main step. The values to log stay on the device."""
        losses = self._backward(batch)
        self._descend()
        return losses

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """`step`, as DomainBed calls it: with one (x, y) per training domain. `unlabeled` is never used."""
        self.check_count(minibatches)
        sizes, (x, labels) = np.array([len(x) for x, _ in minibatches]), map(torch.cat, zip(*minibatches))
        plan = draw_step(np.arange(len(sizes)), sizes, self.settings, self.status.seed, self.status.steps)
        batch = Batch.of(plan, self.ranks, upload(plan.lay_out(self.ranks)[1], x.device) | {"x": x, "labels": labels})
        (logged,) = read_back([self._backward(batch)], self.status.steps, "lr")  # so a NaN never reaches the weights
        self._descend()
        self._latest = x
        return logged

    def predict(self, x: Tensor) -> Tensor:
        return (self.scoring or self.adapt(Support([x])))(x)

    @functools.cached_property
    def stepper(self) -> Stepper:
        # Late, because DomainBed builds an algorithm on the CPU and moves it afterwards.
        added = [p for name, p in self.named_parameters() if not name.startswith(("network.", "encoder."))]
        return Stepper(self.network, self.settings, self.settings.lr, self.settings.weight_decay, self.ranks, added)

    def _backward(self, batch: Batch) -> dict[str, Tensor]:
        features, logits = self.stepper.forward(batch.x, self.prototypes_for(batch), batch.groups, batch.ranks)
        outputs = Outputs(batch, features, batch.whole(logits))
        if self.calibration is not None:
            self.calibration.observe(outputs.logits, self.status.steps)
        loss, extras = outputs.cross_entropy(), self.extra_losses(outputs)
        self.stepper.backward(sum((weight * value for weight, value in extras.values()), loss))
        return {"loss": loss.detach()} | {name: value.detach() for name, (_, value) in extras.items()}

    def _descend(self) -> None:
        self.stepper.descend(self.status.steps, self.total_steps)
        if self.average is not None:
            update_average(self.average, self.network, self.status.steps, self.settings.average_power)
        self.status.steps += 1

    def _measure(self) -> None:
        """Bring the calibration's reference up to the weights of this step."""
        feed, latest = self.training_inputs, self._latest
        if self.calibration is not None and self._measured_at != self.status.steps and (feed or latest is not None):
            self.calibration.measure(self.predicting, lambda: feed.some(_REFERENCE_INPUTS) if feed else [latest])  # type: ignore
            self._measured_at = self.status.steps

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._measure()  # a stored model has no training inputs
        super()._save_to_state_dict(*arguments)
