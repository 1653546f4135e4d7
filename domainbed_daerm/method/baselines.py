"""ERM, MMD and CORAL: the main phase's update rule, which the adaptive algorithms inherit."""

import copy
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from .classifier import Classifier
from .errors import DaermError
from .networks import device_of, make_backbone
from .optimisation import Stepper, at_least_float32, precision
from .penalties import coral_penalty, mmd_penalty
from .planning import Plan
from .ranks import Ranks
from .settings import Settings, is_small

Minibatches = Sequence[tuple[Tensor, Tensor]]
STATE_VERSION = 1


@dataclasses.dataclass
class Status:
    """The part of an algorithm's state that is not a tensor. It travels in its state dict."""

    seed: int
    steps: int = 0
    pretrained: bool = False
    pretraining: dict[str, float] = dataclasses.field(default_factory=dict)
    digests: list[str] = dataclasses.field(default_factory=list)  # of the training inputs, by position
    about: dict[str, Any] = dataclasses.field(default_factory=dict)  # class names and preprocessing, if known


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy. Labels of shape (rows, k), padded with -1, are sets that share the target evenly."""
    if labels.dim() == 1:
        return nn.functional.cross_entropy(logits, labels, reduction="none")
    present = labels >= 0
    return -(logits.log_softmax(1).gather(1, labels.clamp(min=0)) * present).sum(1) / present.sum(1)


class ERM(nn.Module):
    """Cross-entropy on the pooled training domains. Has the interface of DomainBed's algorithms."""

    name: ClassVar[str] = "ERM"
    penalty: ClassVar[Callable[[Sequence[Tensor]], Tensor] | None] = None

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        nn.Module.__init__(self)
        if num_domains < 1:
            raise DaermError("There is no training domain. Hold out fewer domains.")
        self.hparams, self.input_shape = hparams, tuple(input_shape)
        self.num_classes, self.num_domains = num_classes, num_domains
        small = is_small(self.input_shape) and hparams.get("backbone") is None
        self.settings = Settings.read(hparams, self.name, small)
        self.ranks = Ranks()
        self.total_steps: int | None = None  # a driver that knows it enables the learning-rate schedule
        self.network = self._make_network()
        self.average = copy.deepcopy(self.network).requires_grad_(False) if self.settings.weight_average else None
        self.status = Status(seed=int(torch.randint(2**31, ())))
        self._stepper: Stepper | None = None

    def make_backbone(self, settings: Settings) -> nn.Module:
        return make_backbone(self.input_shape, settings)

    def _make_network(self) -> Classifier:
        return Classifier(self.make_backbone(self.settings), self.num_classes, self.settings)

    @property
    def stepper(self) -> Stepper:
        # Late, because DomainBed builds an algorithm on the CPU and moves it afterwards.
        if self._stepper is None:
            self._stepper = Stepper(
                self.network, self.settings, self.settings.lr, self.settings.weight_decay, self.ranks
            )
        return self._stepper

    @property
    def predictor(self) -> Classifier:
        return self.network if self.average is None else self.average

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """One main step on one (x, y) minibatch per training domain. `unlabeled` is never used."""
        self._check_count(minibatches)
        sizes = np.array([len(x) for x, _ in minibatches])
        plan = Plan.draw(np.arange(len(sizes)), sizes, self.settings, self.status.seed, self.status.steps)
        inputs, labels = (torch.cat(column) for column in zip(*minibatches))
        return self.step(plan.blend(inputs), labels, plan)

    def step(self, x: Tensor, labels: Tensor, plan: Plan) -> dict[str, float]:
        """One main step. `x` is this process's share of the planned rows; `labels` cover all rows."""
        rows = len(labels)
        if rows == 1 and getattr(self.network, "centring", None) is not None:
            raise DaermError("A step of one input cannot be centred. Raise batch_size, or set centred_scale to null.")
        groups = torch.from_numpy(np.repeat(np.arange(len(plan.sizes)), plan.sizes)[self.ranks.share(rows)])
        hidden, logits = self.stepper.forward(x, self._codes(plan), groups.to(x.device), self.ranks)
        logits = self.ranks.gather(at_least_float32(logits), rows)
        losses = label_loss(logits, labels)
        if (plan.weights < 1).any():
            partner_losses = label_loss(logits, labels[torch.from_numpy(plan.blend.right)])
            losses = torch.lerp(partner_losses, losses, torch.from_numpy(plan.blend.weight).to(losses))
        terms = {"loss": losses.mean()}
        objective, penalty = terms["loss"], type(self).penalty
        if penalty is not None:
            terms["penalty"] = penalty(self.ranks.gather(at_least_float32(hidden), rows).split(plan.sizes.tolist()))
            objective = objective + self.settings.mmd_gamma * terms["penalty"]
        self.stepper.descend(objective, self.status.steps, self.total_steps, "lr")
        self._update_average()
        self.status.steps += 1
        return {name: value.item() for name, value in terms.items()}

    def predict(self, x: Tensor) -> Tensor:
        return self.logits(x, None)

    def logits(self, x: Tensor, code: Tensor | None) -> Tensor:
        """Logits for inputs of one domain, whose code this is."""
        with precision(self.settings, device_of(self.network)):
            return at_least_float32(self.predictor(x, code)[1])

    def _codes(self, plan: Plan) -> Tensor | None:
        return None

    def _check_count(self, minibatches: Minibatches) -> None:
        if len(minibatches) != self.num_domains:
            raise DaermError(
                f"{self.name} was built for {self.num_domains} training domains, but update() got {len(minibatches)} "
                "minibatches. Pass one per training domain, always in the same order."
            )

    @torch.no_grad()
    def _update_average(self) -> None:
        """Polynomial-decay averaging (Shamir and Zhang, 2013): about the last fifth of training, however long."""
        if self.average is None:
            return
        if self.status.steps == 0:
            self.average.to(memory_format=torch.channels_last)
        rate = 4 / (self.status.steps + 4)
        for mean, current in zip(self.average.parameters(), self.network.parameters()):
            mean.lerp_(current, rate)
        for mean_buffer, buffer in zip(self.average.buffers(), self.network.buffers()):
            mean_buffer.copy_(mean_buffer.lerp(buffer, rate) if buffer.is_floating_point() else buffer)

    def get_extra_state(self) -> Tensor:
        # As bytes in a tensor, which safetensors and restricted unpicklers both take.
        text = json.dumps({"version": STATE_VERSION, **dataclasses.asdict(self.status)})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.status = read_status(state)


def read_status(state: Tensor) -> Status:
    stored = json.loads(bytes(state.tolist()))
    version = stored.pop("version")
    if version != STATE_VERSION:
        raise DaermError(f"This model has format version {version}, from a later release. Upgrade domainbed-daerm.")
    return Status(**stored)


class MMD(ERM):
    """ERM plus `mmd_gamma` times the MMD penalty between the domains' features."""

    name, penalty = "MMD", mmd_penalty


class CORAL(ERM):
    """ERM plus `mmd_gamma` times the CORAL penalty between the domains' features."""

    name, penalty = "CORAL", coral_penalty
