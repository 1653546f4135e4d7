"""What we add to any algorithm: averaged weights, and calibration to each domain."""

import copy
import dataclasses
from abc import ABCMeta
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.calibrator import Calibrator
from ..adapters.moments import matching
from ..adapters.site import SiteInputs
from ..adapters.terms import Views
from ..algorithm.first_phase import Driver
from ..algorithm.predicting import Classifier, DomainCode, Predictor
from ..algorithm.steps import Losses, Minibatches
from ..core.devices import device_of
from ..core.ranks import current_ranks
from ..data.feed import Batch, Support
from ..networks.stepper import precision
from ..paper import erm as paper
from ..storage.upgrades import upgraded_hparams
from .registry import register_algorithm, reject_typos


class _FinishedAfterInit(ABCMeta):
    """Calls `finish_building` after the constructors of all subclasses, any of which may have changed the network."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        algorithm = super().__call__(*args, **kwargs)
        algorithm.finish_building()
        return algorithm


@register_algorithm
class ERM(paper.ERM, metaclass=_FinishedAfterInit):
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
        reject_typos(upgraded_hparams(hparams), self.declared())
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._measured_after: int | None = None  # the number of steps at which the calibrator last measured

    def finish_building(self) -> None:
        """Make whatever mirrors the network, which is final by now."""
        settings = self.settings
        self.average = WeightAverage(self.network, settings.average_power) if settings.weight_average else None
        self.calibrator = None if settings.calibrate == "none" else self.make_calibrator(settings.calibrate)

    def make_calibrator(self, calibrate: str) -> Calibrator:
        """A calibrator for this network that has measured nothing yet."""
        calibrator = Calibrator.for_inputs(calibrate, self.network, self.num_classes, self.input_shape)
        return calibrator.to(device_of(self.network))

    def untrained_twin(self, num_domains: int) -> "ERM":
        """A new algorithm of this class, with these settings, for so many training domains."""
        return type(self)(self.input_shape, self.num_classes, num_domains, dict(self.hparams))

    # Training

    def start(self, driver: Driver) -> None:
        """See `Algorithm.start`."""
        super().start(driver)
        self._measured_after = None
        if self._matches_domains:
            self._bring_calibrator_up_to_date()

    def step(self, batch: Batch) -> Losses:
        """See `Algorithm.step`."""
        if self.calibrator is not None and self._matches_domains:
            batch = _with_matched_domains(batch, self.calibrator.column_moments)
        losses = super().step(batch)
        if self.average is not None:
            self.average.update(self.network, losses.step)
        return losses

    @property
    def _matches_domains(self) -> bool:
        """`matched_domains` does nothing unless the calibrator will match a new site too."""
        return self.settings.matched_domains > 0 and self.calibrator is not None and self.calibrator.matches_columns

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
        losses = super().update(minibatches)
        may_be_saved_next = self.driver is None or not self.driver.evaluates_before_saving
        if self.calibrator is not None and may_be_saved_next:
            self.calibrator.measure(self.unadapted().module, [[x] for x, _ in minibatches])
        return losses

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
        if self.driver is not None and self._measured_after != self.status.steps:
            self.calibrator.measure_on(self.unadapted().module, self.driver.inputs)
            self._measured_after = self.status.steps

    @property
    def reads_support(self) -> bool:
        """Whether the predictions depend on the domain's unlabelled inputs."""
        return self.calibrator is not None or self.overrides("condition") or self.unadapted().code.vector is not None

    def predictor(self, code: DomainCode) -> Predictor:
        """The predictor for the domain with this code. It has the averaged weights, if there are any."""
        network = self.network if self.average is None else self.average.network
        return Predictor.of(network, self.settings, code)


@register_algorithm
class MMD(ERM, paper.MMD):
    """The baseline of DA-MMD in `daerm train`."""


@register_algorithm
class CORAL(ERM, paper.CORAL):
    """The baseline of DA-CORAL in `daerm train`."""


def _with_matched_domains(batch: Batch, column_moments: Tensor) -> Batch:
    """The batch, in which the groups of rows that were drawn for it have each been matched by their own moments.

    So a domain comes either with its prototype and its columns matched, or with neither. That trains one network on
    both views in which the `Calibrator` sees a site.
    """
    groups = list(batch.whole(batch.x).split(batch.sizes))
    for number in batch.matched_groups:
        scale, shift = matching(groups[number], column_moments)
        groups[number] = torch.addcmul(shift, groups[number], scale)
    x = torch.cat(groups)
    return dataclasses.replace(batch, x=x[current_ranks().share(len(x))], has_prototype=batch.matched.bool())


class WeightAverage(nn.Module):
    """Polynomial-decay averaging (Shamir and Zhang, 2013).

    Parameters
    ----------
    network : Classifier
        The network that is trained. The attribute of this name is a copy, which holds the mean.
    power : int
        The weights of step t count in proportion to about t to this power. With 0, all steps count alike.
    """

    def __init__(self, network: Classifier, power: int) -> None:
        super().__init__()
        self.power = power
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def update(self, trained: nn.Module, step: int) -> None:
        """Take in the weights that `trained` has after this step."""
        rate = (self.power + 1) / (step + self.power + 1)
        means = [*self.network.parameters(), *self.network.buffers()]
        currents = [*trained.parameters(), *trained.buffers()]
        pairs_by_type = defaultdict(list)
        for mean, current in zip(means, currents):
            pairs_by_type[mean.dtype].append((mean, current))
        for pairs in pairs_by_type.values():
            own_means, own_currents = zip(*pairs)
            _move_towards(own_means, own_currents, rate)


def _move_towards(means: tuple[Tensor, ...], currents: tuple[Tensor, ...], rate: float) -> None:
    """Tensors of one type move together, in a few launches. Integers, such as a batch norm's count, are copied."""
    are_counts = not means[0].is_floating_point()
    if not hasattr(torch, "_foreach_copy_"):  # before torch 2.1
        for mean, current in zip(means, currents):
            mean.copy_(current if are_counts else mean.lerp(current, rate))
    elif are_counts:
        torch._foreach_copy_(means, currents)
    else:
        torch._foreach_lerp_(means, currents, rate)
