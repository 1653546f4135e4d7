"""Empirical risk minimisation: cross-entropy on the pooled training domains. Every other algorithm derives from it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...adapters.site import screened
from ...core.devices import device_of
from ...core.errors import DaermError
from ...core.ranks import ALONE
from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...networks.choice import make_backbone
from ...networks.classifiers import Classifier, NetworkParts, usual_head
from ...networks.stepper import Stepper
from ...settings.declared import Settings
from ...storage.status import Status
from ..additions.averaging import WeightAverage
from ..auto import AutoChoice
from ..calibration import Calibration
from ..driver import Driver
from ..encoder import DomainCode, Task
from ..losses import ExtraLosses, Losses, Outputs, cross_entropy
from ..predictor import Predictor
from ..steps import Minibatches, batch_from
from .base import Algorithm
from .registry import register_algorithm, reject_typos


@register_algorithm
class ERM(Algorithm):
    """Empirical risk minimisation, and the base class for an algorithm of your own.

    A subclass may override `make_backbone`, `make_head`, `extra_losses` and `adapt`. Layers that it adds are trained
    and saved with the rest. If it keeps an optimiser of its own in an attribute, the main optimiser leaves that one's
    added parameters alone.

    Parameters
    ----------
    input_shape : sequence of int
        The shape of one input, such as (3, 224, 224).
    num_classes : int
    num_domains : int
        The number of training domains.
    hparams : mapping
        Any of the settings in docs/settings.md. The others get their defaults.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import ERM
    >>> x = torch.randn(32, 4)
    >>> y = (x[:, 0] > 0).long()
    >>> algorithm = ERM((4,), num_classes=2, num_domains=1, hparams={})
    >>> losses = [algorithm.update([(x, y)])["loss"] for _ in range(10)]
    >>> losses[-1] < losses[0]
    True
    """

    baseline = "ERM"

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        reject_typos(hparams, self.declared())
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.network = self.make_network()
        self.status = Status(seed=int(torch.randint(2**31, ())))
        self._driver: Driver | None = None  # there is none when `update` is called by hand
        self._auto: AutoChoice | None = None

    # Building

    def make_network(self) -> Classifier:
        """The network that the main phase trains."""
        backbone = self.make_backbone(self.settings)
        return Classifier(NetworkParts(backbone, self.make_head, self.settings, self.num_domains))

    def make_backbone(self, settings: Settings) -> nn.Module:
        """A new network from inputs to features. An adaptive algorithm also calls this for its embedding Φ.

        Parameters
        ----------
        settings : Settings
            The job's settings, as attributes.

        Returns
        -------
        torch.nn.Module
            Its attribute `n_outputs` is the number of features.
        """
        return self.usual_backbone(settings)

    def usual_backbone(self, settings: Settings) -> nn.Module:
        """The backbone that the driver gives its baselines. The plugin puts DomainBed's here."""
        return make_backbone(self.input_shape, settings)

    def make_head(self, width: int) -> nn.Module:
        """A new network from features to the logits of `self.num_classes` classes.

        Parameters
        ----------
        width : int
            The number of features.
        """
        return usual_head(width, self.num_classes, self.settings)

    def finish_building(self) -> None:
        """See `Algorithm.finish_building`."""
        settings = self.settings
        self.average = WeightAverage(self.network, settings.average_power) if settings.weight_average else None
        is_calibrated = settings.calibrate != "none"
        self.calibration = Calibration(self.network, self.task, settings) if is_calibrated else None

    @property
    def task(self) -> Task:
        """The sizes of the problem."""
        return Task(self.input_shape, self.num_classes, self.num_domains)

    def untrained_twin(self, num_domains: int) -> "ERM":
        """A new algorithm of this class, with these settings and on this device, for so many training domains."""
        twin = type(self)(self.input_shape, self.num_classes, num_domains, dict(self.hparams))
        return twin.to(device_of(self.network))

    # Training

    def start(self, driver: Driver) -> None:
        """See `Algorithm.start`."""
        is_new = not self.status.pretrained
        self.begin(driver)
        if self.settings.calibrate == "auto":
            self._auto = AutoChoice(driver, self.is_pretrained_on(self.input_shape, self.hparams))
            if is_new:
                self._auto.before_training(self)

    def begin(self, driver: Driver) -> None:
        """`start`, without the choice of a recipe."""
        self._driver = driver
        if self.status.pretrained:
            return
        self.prepare(driver)
        if self.calibration is not None and self.calibration.class_means is not None:
            self.calibration.measure_class_means(driver.inputs, driver.read_labels())
        self.status.pretrained = True

    def prepare(self, driver: Driver) -> None:
        """Whatever must be done once, before the first main step. ERM has no first phase."""

    def step(self, batch: Batch) -> Losses:
        """See `Algorithm.step`."""
        features, logits = self.stepper.forward(batch.x)
        outputs = Outputs(batch, features, logits)
        losses = Losses(self.status.steps, cross_entropy(outputs), self.extra_losses(outputs))
        self.stepper.backward(losses.total)
        self.descend(losses, outputs)
        return losses

    def extra_losses(self, outputs: Outputs) -> ExtraLosses:
        """The terms to minimise beside the cross-entropy.

        Parameters
        ----------
        outputs : Outputs
            `outputs.logits` and `outputs.labels` have all rows of the step. `outputs.features` has a tensor for each
            of its domains.

        Returns
        -------
        dict
            `{name: (weight, value)}`. The records hold each value under its name.
        """
        return {}

    def descend(self, losses: Losses, outputs: Outputs) -> None:
        """Update the weights from their gradients, and then the averages that follow them."""
        if self._driver is None or self._driver.waits_each_step:
            losses.read()
        step = self.status.steps
        self.stepper.descend(step)
        if self.average is not None:
            self.average.update(self.network, step)
        if self.calibration is not None:
            self.calibration.observe(outputs.logits, step)
        self.status.steps += 1

    @functools.cached_property
    def stepper(self) -> Stepper:  # type: ignore[override]
        """Built at its first use, because DomainBed builds an algorithm on the CPU and moves it afterwards."""
        built_in = ("network.", "encoder.")
        return Stepper(
            self.network,
            self.settings,
            lr=self.settings.lr,
            weight_decay=self.settings.weight_decay,
            ranks=self._driver.inputs.ranks if self._driver else ALONE,
            total_steps=self._driver.total_steps if self._driver else None,
            added=[parameter for name, parameter in self.named_parameters() if not name.startswith(built_in)],
            own_optimizers=_optimizers_in(list(vars(self).values())),
        )

    # Predicting

    def adapt(self, unlabelled: Support) -> Callable[[Tensor], Tensor]:
        """Fit the trained network to one domain. The network itself must be left as it is.

        Parameters
        ----------
        unlabelled : iterable of Tensor
            At most `proto_points` inputs of the domain, in batches. It can be iterated any number of times.

        Returns
        -------
        callable
            Gives the logits for a batch of that domain's inputs. An override may return any module or function.
        """
        if not self.reads_support:
            return self.unadapted()
        if self.calibration is None:
            return self.condition(screened(unlabelled, self.status.input_size))
        if self._driver is not None:
            training_inputs = self._driver.plain_inputs or self._driver.inputs
            self.calibration.refresh(self.unadapted(), training_inputs, self.status.steps)
        if self._auto is not None:
            self._auto.before_adapting(self)
        support = unlabelled.sample(self.settings.proto_points, like=self.calibration.class_mix)
        return self.calibration(self, screened(support, self.status.input_size))

    @property
    def reads_support(self) -> bool:
        """Whether the predictions depend on the domain's unlabelled inputs."""
        return self.calibration is not None or self.overrides("condition") or self.unadapted().code.vector is not None

    def condition(self, unlabelled: Support) -> Predictor:
        """The predictor for this domain before any calibration. ERM has the same one for all."""
        return self.unadapted()

    def unadapted(self) -> Predictor:
        """See `Algorithm.unadapted`."""
        return self.predictor(DomainCode())

    def predictor(self, code: DomainCode) -> Predictor:
        """The predictor for the domain with this code. It has the averaged weights, if there are any."""
        network = self.network if self.average is None else self.average.network
        return Predictor.of(network, self.settings, code)

    # DomainBed's two methods

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """Take one training step.

        Parameters
        ----------
        minibatches : sequence of (Tensor, Tensor)
            Inputs and labels from each training domain, always in the same order.
        unlabeled : optional
            DomainBed's inputs from the test domains. They are never used.

        Returns
        -------
        dict of float
            The losses.
        """
        self.check_count(minibatches)
        losses = self.step(batch_from(minibatches, self.settings, self.status.seed, self.status.steps))
        may_be_saved_next = self._driver is None or not self._driver.evaluates_before_saving
        if self.calibration is not None and may_be_saved_next:
            self.calibration.measure(self.unadapted(), [torch.cat([x for x, _ in minibatches])])
        return losses.read()

    def predict(self, x: Tensor) -> Tensor:
        """The logits for a batch of inputs from one domain.

        Parameters
        ----------
        x : Tensor
            In DomainBed's train script the plugin knows their domain. Otherwise they are their own support.
        """
        return self.adapted_to_batch(x)(x)

    def adapted_to_batch(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """What `predict` uses for this batch."""
        return self.adapt(Support([x]))

    def check_count(self, minibatches: Minibatches) -> None:
        """Stop unless there is one minibatch for each training domain."""
        if len(minibatches) != self.num_domains:
            raise DaermError(
                f"{self.name} was built for {self.num_domains} training domains, but update() got {len(minibatches)} "
                "minibatches. Pass one per training domain, always in the same order."
            )


def _optimizers_in(value: object) -> list[Optimizer]:
    """The optimisers that a value is or holds, in lists and dicts too."""
    if isinstance(value, Optimizer):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [optimizer for item in value for optimizer in _optimizers_in(item)]
    return []
