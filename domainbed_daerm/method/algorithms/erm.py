"""Empirical risk minimisation: cross-entropy on the pooled training domains. Every other algorithm derives from it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...adapters.calibrator import Calibrator
from ...adapters.site import SiteInputs
from ...adapters.terms import Views
from ...core.devices import device_of
from ...core.errors import DaermError
from ...core.ranks import ALONE
from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...networks.choice import make_backbone
from ...networks.classifiers import Classifier, NetworkParts, usual_head
from ...networks.stepper import Stepper, precision
from ...settings.declared import Settings
from ...storage.status import Status
from ..additions.averaging import WeightAverage
from ..additions.matching import with_matched_domains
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
    vector_defaults = {
        "table_network": True,
        "mlp_dropout": 0.2,
        "lr": 2e-3,
        "warmup_frac": 0.1,  # or on easy data the first step validates as well as any, and is the one that is kept
        "weight_shrinkage": 0.1,
        "label_smoothing": 0.03,
        "domains_per_step": 4,
        "weight_average": True,
        "average_power": 1,
    }

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        reject_typos(hparams, self.declared())
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.network = self.make_network()
        # Drawn from a copy of torch's generator, so that DomainBed's loaders pick the batches that its ERM would get.
        generator = torch.Generator().set_state(torch.get_rng_state())
        self.status = Status(seed=int(torch.randint(2**31, (), generator=generator)))
        self._driver: Driver | None = None  # there is none when `update` is called by hand
        self._measured_after: int | None = None  # the number of steps at which the calibrator last measured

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
        self.calibrator = None if settings.calibrate == "none" else self.make_calibrator(settings.calibrate)

    def make_calibrator(self, calibrate: str) -> Calibrator:
        """A calibrator for this network that has measured nothing yet."""
        calibrator = Calibrator.for_inputs(calibrate, self.network, self.num_classes, self.input_shape)
        return calibrator.to(device_of(self.network))

    @property
    def task(self) -> Task:
        """The sizes of the problem."""
        return Task(self.input_shape, self.num_classes, self.num_domains)

    def untrained_twin(self, num_domains: int) -> "ERM":
        """A new algorithm of this class, with these settings, for so many training domains."""
        return type(self)(self.input_shape, self.num_classes, num_domains, dict(self.hparams))

    # Training

    def start(self, driver: Driver) -> None:
        """See `Algorithm.start`."""
        self._driver = driver
        self._measured_after = None
        if not self.status.pretrained:
            self.prepare(driver)
            self.status.pretrained = True
        if self._matches_domains:
            self._bring_calibrator_up_to_date()

    def prepare(self, driver: Driver) -> None:
        """Whatever must be done once, before the first main step. ERM has no first phase."""

    def step(self, batch: Batch) -> Losses:
        """See `Algorithm.step`."""
        batch = self.partly_matched(batch)
        features, logits = self.stepper.forward(batch.x)
        outputs = Outputs(batch, features, logits)
        losses = Losses(
            self.status.steps, cross_entropy(outputs, self.settings.label_smoothing), self.extra_losses(outputs)
        )
        self.stepper.backward(losses.total)
        self.descend(losses)
        return losses

    def partly_matched(self, batch: Batch) -> Batch:
        """The batch after `matched_domains`."""
        if self.calibrator is None or not self._matches_domains:
            return batch
        return with_matched_domains(batch, self.calibrator.column_moments)

    @property
    def _matches_domains(self) -> bool:
        """`matched_domains` does nothing unless the calibrator will match a new site too."""
        return self.settings.matched_domains > 0 and self.calibrator is not None and self.calibrator.matches_columns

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

    def descend(self, losses: Losses) -> None:
        """Update the weights from their gradients, and then their average."""
        if self._driver is None or self._driver.waits_each_step:
            losses.read()
        step = self.status.steps
        self.stepper.descend(step)
        if self.average is not None:
            self.average.update(self.network, step)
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
            shrinkage=self.settings.weight_shrinkage,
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
        site = self._as_site(unlabelled)
        if self.calibrator is None:
            return self.condition(site)

        self._bring_calibrator_up_to_date()
        conditioned = self.unadapted()

        def with_prototype(support: Support) -> nn.Module:
            nonlocal conditioned
            conditioned = self.condition(support)
            return conditioned.module

        with precision(self.settings, self.calibrator.weights.device):
            module = self.calibrator.adapt(self.unadapted().module, site, with_prototype)
        return dataclasses.replace(conditioned, module=module)

    def views_of(self, site: SiteInputs) -> Views:
        """What `adapt` weighs for this site. A rehearsal asks for it."""
        assert self.calibrator is not None
        self._bring_calibrator_up_to_date()
        return self.calibrator.views(self.unadapted().module, site, lambda support: self.condition(support).module)

    def _as_site(self, unlabelled: Support) -> SiteInputs:
        """`Model` says what will be classified. Any other support is a sample of that."""
        if isinstance(unlabelled, SiteInputs):
            return unlabelled
        if self.calibrator is not None:
            unlabelled = unlabelled.sample(self.settings.proto_points, like=self.calibrator.weights)
        return SiteInputs.of_sample(unlabelled, self.status.input_size, self.settings.class_mix)

    def _bring_calibrator_up_to_date(self) -> None:
        assert self.calibrator is not None
        if self._driver is not None and self._measured_after != self.status.steps:
            self.calibrator.measure_on(self.unadapted().module, self._driver.plain_inputs or self._driver.inputs)
            self._measured_after = self.status.steps

    @property
    def reads_support(self) -> bool:
        """Whether the predictions depend on the domain's unlabelled inputs."""
        return self.calibrator is not None or self.overrides("condition") or self.unadapted().code.vector is not None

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
        if self.calibrator is not None and may_be_saved_next:
            self.calibrator.measure(self.unadapted().module, [[x] for x, _ in minibatches])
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
