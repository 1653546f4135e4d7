"""The one place where a trained network is fitted to a site. It knows no algorithm, and nothing of training."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..core.errors import DaermError, warn
from ..data.feed import Feed, Support
from . import moments
from .base import Reference, apply_adapters, steps_named
from .layers import sharing_copy
from .moments import ColumnShift, matching, measure_reference, offset_of
from .objective import PULL, Objective, Rehearsal, minimised, shared_weights, with_labels
from .site import SiteInputs
from .terms import Views

Condition = Callable[[Support], nn.Module]  # gives the network with a support's prototype

_STATISTICS = tuple(field.name for field in dataclasses.fields(Reference))
_MEASURED_IMAGES = 256
_MEASURED_VECTORS = 2048
_BISECTIONS = 16


class Calibrator(nn.Module):
    """Holds the statistics of the training sites and the weights of the terms, and adapts by them.

    Parameters
    ----------
    calibrate : str
        The setting of this name.
    network : torch.nn.Module
        Only the sizes of its batch norms are read.
    classes : int
    columns : int
        The length of an input, if inputs are vectors and a layer may be put before the network. Otherwise 0.

    Attributes
    ----------
    class_mix, moments, column_moments, class_means, offset_noise : Tensor
        See `Reference`. All but the first are zero until they are measured.
    column_steps : Tensor of shape (2,)
        The share of a site's offset that the fitted view subtracts, and whether it matches the columns.
    weights : Tensor of shape (terms, gates)
        See `terms`. They are the shared ones until `fit` is called.
    """

    class_mix: Tensor
    moments: Tensor
    column_moments: Tensor
    class_means: Tensor
    offset_noise: Tensor
    column_steps: Tensor
    weights: Tensor

    def __init__(self, calibrate: str, network: nn.Module, classes: int, columns: int) -> None:
        super().__init__()
        self.steps = steps_named(calibrate)
        self.takes_vectors = columns > 0
        self.matches_columns = self.steps.moments and self.takes_vectors
        if self.steps.offset and not self.takes_vectors:
            raise DaermError("The offset step is for vectors, and these inputs are not. Remove it from `calibrate`.")
        norms = moments.early_norms(network) if self.steps.moments else []
        self.register_buffer("class_mix", torch.full((classes,), 1 / classes))
        self.register_buffer("moments", torch.zeros(2, sum(norm.num_features for norm in norms)))
        self.register_buffer("column_moments", torch.zeros(3, columns))
        self.register_buffer("class_means", torch.zeros(classes, columns))
        self.register_buffer("offset_noise", torch.zeros(()))
        column_steps = [self.steps.offset, self.matches_columns]
        self.register_buffer("column_steps", torch.tensor(column_steps, dtype=torch.float32))
        self.register_buffer("weights", shared_weights(views=2 if any(column_steps) else 1))

    @classmethod
    def for_inputs(cls, calibrate: str, network: nn.Module, classes: int, shape: Sequence[int]) -> "Calibrator":
        """The calibrator of a network whose inputs have this shape."""
        return cls(calibrate, network, classes, columns=shape[0] if len(shape) == 1 else 0)

    # What is learnt from the training sites

    def measure_on(self, network: nn.Module, training: Feed) -> None:
        """`measure`, on as many of the training domains' inputs as are needed and cheap."""
        self.measure(network, training.some(_MEASURED_VECTORS if self.takes_vectors else _MEASURED_IMAGES))

    def measure(self, network: nn.Module, domains: Iterable[Iterable[Tensor]]) -> None:
        """Measure the statistics on some batches of each training domain. A training step outdates them."""
        self.keep(measure_reference(network, domains, with_norms=self.moments.numel() > 0))

    @torch.no_grad()
    def keep(self, reference: Reference) -> None:
        """Take those of these statistics that have been measured, and that there is a use for."""
        for name in _STATISTICS:
            measured = getattr(reference, name)
            if measured is not None and getattr(self, name).numel():
                getattr(self, name).copy_(torch.as_tensor(measured))

    @property
    def reference(self) -> Reference:
        """The statistics that have been measured."""
        measured = {name: getattr(self, name) for name in _STATISTICS if getattr(self, name).any()}
        if "class_means" in measured:
            measured["offset_noise"] = float(self.offset_noise)
        return Reference(**measured)

    def fit(self, rehearsals: Sequence[Rehearsal]) -> None:
        """Move the weights to those that do best on these rehearsals."""
        self.weights.copy_(minimised(Objective(rehearsals), self.weights.float().cpu(), PULL))

    def take_statistics(self, other: "Calibrator | None") -> None:
        """Take over what a training with another value of `calibrate` measured. Stop if that is too little."""
        if other is None:
            warn("The model was trained without `calibrate`, so its training classes are taken to have been even.")
        else:
            self.keep(other.reference)
        lacks_moments = self.moments.numel() and not self.moments.any()
        if lacks_moments or (self.steps.offset and not self.class_means.any()):
            raise DaermError(
                "The steps `moments` and `offset` need statistics of the training inputs, which this model does not "
                "hold. Leave those steps out, or train again with `calibrate` set to both."
            )
        if self.matches_columns and not self.column_moments.any():
            warn("The model does not hold the moments of its training columns, so a site's columns are not matched.")
            self.column_steps[1] = 0
            self.weights.copy_(shared_weights(views=2 if self.steps.offset else 1))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A state that was trained with another value of `calibrate`, or by an earlier release, may lack a statistic.
        for name in _STATISTICS:
            state_dict.setdefault(prefix + name, getattr(self, name))
        stored_weights = state_dict.get(f"{prefix}weights")
        if stored_weights is not None:  # a term that has been added since has no say in a stored model
            state_dict[f"{prefix}weights"] = pad(stored_weights, (0, 0, 0, len(self.weights) - len(stored_weights)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    # Adapting

    @torch.no_grad()
    def adapt(self, network: nn.Module, site: SiteInputs, condition: Condition | None = None) -> nn.Module:
        """A module from the site's inputs to their logits. It shares the weights that it leaves unchanged.

        Parameters
        ----------
        network : torch.nn.Module
            Maps a batch of inputs to logits, and has seen nothing of the site. It is left as it is.
        site : SiteInputs
        condition : callable, optional
            For a network that takes a prototype.
        """
        if site.position is not None:
            # A training domain needs no terms, so scoring a checkpoint stays cheap.
            fitted = self._fitted_view(network, site, condition)
            return apply_adapters(self.steps.after, fitted, site, self.reference)
        if not self.steps.classes and site.labelled is None:
            return self._fitted_view(network, site, condition)

        views = self.views(network, site, condition)
        matrix = self._weighted_sum(views, site) if self.steps.classes else views.last_layers[0].matrix
        if site.labelled is not None:
            matrix = with_labels(matrix, views.features, views.labels)
        return apply_adapters(self.steps.after, views.folded(matrix), site, self.reference)

    @torch.no_grad()
    def views(self, network: nn.Module, site: SiteInputs, condition: Condition | None = None) -> Views:
        """The views from which the terms come. The parameters are those of `adapt`."""
        fitted = self._fitted_view(network, site, condition)
        # Moving the columns goes wrong on a site of few classes, so the plain view is kept beside the result.
        has_plain_view = self.steps.classes and self.column_steps.any() and self.class_means.any()
        return Views([sharing_copy(network), fitted] if has_plain_view else [fitted], site, self.reference)

    def _weighted_sum(self, views: Views, site: SiteInputs) -> Tensor:
        if site.to_come is None:
            logits_to_come = views.logits[:0]
        elif site.to_come is site.support:
            logits_to_come = views.logits[len(views.labels) :]
        else:
            logits_to_come = views.logits_of(site.to_come)
        with torch.autocast("cpu", enabled=False):
            matrix = views.terms(logits_to_come).summed(self.weights.float().cpu())
            return matrix * _modesty(views.logits, views.features @ matrix.T)

    def _fitted_view(self, network: nn.Module, support: Support, condition: Condition | None) -> nn.Module:
        """The network after each step that changes what it sees."""
        reference = self.reference
        offset_share, matches_columns = self.column_steps.tolist()
        shifts = []

        def shifted(scale: Tensor, shift: Tensor) -> Support:
            shifts.append(ColumnShift(scale, shift))
            return Support([shifts[-1](x) for x in support], support.position)

        # The prototype would correct for the offset a second time, so it is taken after that, but before the matching.
        if offset_share and reference.class_means is not None:
            offset = offset_of(torch.cat(list(support)), sharing_copy(network), reference, offset_share)
            support = shifted(torch.ones_like(offset), -offset)
        view = sharing_copy(condition(support) if condition else network)
        if matches_columns and reference.column_moments is not None:
            support = shifted(*matching(torch.cat(list(support)), reference.column_moments))
        if reference.moments is not None:
            moments.match(view, support, reference.moments)
        view = apply_adapters(self.steps.before, view, support, reference)
        return nn.Sequential(*shifts, view).eval() if shifts else view


def _modesty(before: Tensor, after: Tensor) -> float:
    """The factor, at most 1, with which the logits `after` are on average no surer than the logits `before`.

    All terms come from one network, so where that is wrong about a site, they repeat its mistake. The factor changes
    no predicted class.
    """

    def confidence(logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1).mean()

    wanted = confidence(before)
    low = 0.0
    high = 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if confidence(middle * after) > wanted:
            high = middle
        else:
            low = middle
    return high
