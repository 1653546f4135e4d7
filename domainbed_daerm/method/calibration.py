"""An algorithm's side of `calibrate`: it keeps the statistics of the training domains, and calls the adapters."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..adapters import moments
from ..adapters.base import Adapter, Reference
from ..adapters.coverage import Coverage
from ..adapters.layers import sharing_copy
from ..adapters.offset import OffsetStep
from ..adapters.recipe import Recipe
from ..adapters.reference import fit_class_means
from ..adapters.registry import adapters_named, apply_adapters
from ..adapters.site import for_training_mix
from ..core.errors import DaermError, warn
from ..data.feeding.feed import Feed
from ..data.feeding.support import Support
from ..networks.classifiers import Classifier
from ..networks.stepper import precision
from ..settings.declared import Settings
from .encoder import DomainCode, Task
from .predictor import Predictor

_MEASURED_INPUTS = 256
_INPUTS_FOR_CLASS_MEANS = 20_000
_OPTIONAL_BUFFERS = ("class_means", "offset_noise", "choice")
_LEAST_MIX_RATE = 0.01  # the class mix is a mean over about the last 100 steps


class Conditional(Protocol):
    """What calibrating needs of an algorithm. See `ERM` for each member."""

    settings: Settings

    def condition(self, unlabelled: Support) -> Predictor: ...

    def unadapted(self) -> Predictor: ...

    def predictor(self, code: DomainCode) -> Predictor: ...


class Calibration(nn.Module):
    """Fits an algorithm's predictor to a domain, with the adapters that the setting `calibrate` names."""

    moments: Tensor  # at the early batch norms, on training inputs; all zero until they are measured
    class_mix: Tensor  # a running mean of the predicted class probabilities in training, so it needs no labels
    # These two exist only where the offset step may run. See `Reference`. The noise is NaN until it is measured.
    class_means: Tensor | None
    offset_noise: Tensor | None
    choice: Tensor | None  # a `Recipe`; it exists only with `auto`

    def __init__(self, network: Classifier, task: Task, settings: Settings) -> None:
        super().__init__()
        self.adapters = adapters_named(settings.calibrate)
        needs_moments = any(isinstance(adapter, moments.MomentStep) for adapter in self.adapters)
        norms = moments.early_norms(network) if needs_moments else []
        self.register_buffer("moments", torch.zeros(2, sum(norm.num_features for norm in norms)))
        self.register_buffer("class_mix", torch.full((task.num_classes,), 1 / task.num_classes))

        is_auto = settings.calibrate == "auto"
        names_offset = any(isinstance(adapter, OffsetStep) for adapter in self.adapters)
        has_means = len(task.input_shape) == 1 and (is_auto or names_offset)
        self.register_buffer("class_means", torch.zeros(task.num_classes, *task.input_shape) if has_means else None)
        self.register_buffer("offset_noise", torch.tensor(torch.nan) if has_means else None)
        self.register_buffer("choice", Recipe().as_tensor() if is_auto else None)
        self._measured_after: int | None = None  # the number of steps

    # The statistics of the training domains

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

    def measure_class_means(self, training_inputs: Feed, labels_by_domain: Sequence[np.ndarray]) -> None:
        """Measure what the offset step needs. It does not depend on the weights, so once is enough."""
        assert self.class_means is not None and self.offset_noise is not None
        if not labels_by_domain:
            return
        from_each = max(_INPUTS_FOR_CLASS_MEANS // len(labels_by_domain), 1)
        labels = [torch.as_tensor(own_labels[:from_each]) for own_labels in labels_by_domain]
        inputs = [source.read(np.arange(len(own))) for source, own in zip(training_inputs.sources, labels)]
        domains = [torch.full((len(own),), position) for position, own in enumerate(labels)]
        means, noise = fit_class_means(torch.cat(inputs), torch.cat(labels), torch.cat(domains), len(self.class_mix))
        self.class_means.copy_(means)
        self.offset_noise.fill_(noise)

    @property
    def reference(self) -> Reference:
        """The statistics that have been measured."""
        reference = Reference(self.class_mix, self.moments if self.moments.any() else None)
        if self.offset_noise is None or self.offset_noise.isnan():
            return reference
        return dataclasses.replace(reference, class_means=self.class_means, offset_noise=float(self.offset_noise))

    @property
    def recipe(self) -> Recipe | None:
        """What `auto` has chosen, or None if `calibrate` names the adapters."""
        return None if self.choice is None else Recipe.from_tensor(self.choice)

    def keep(self, recipe: Recipe) -> None:
        """Use this recipe from now on, and store it with the model."""
        assert self.choice is not None
        self.choice.copy_(recipe.as_tensor())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A state that was trained with another value of `calibrate` may lack these, or hold them in vain.
        for name in _OPTIONAL_BUFFERS:
            own = getattr(self, name)
            if own is None:
                state_dict.pop(prefix + name, None)
            else:
                state_dict.setdefault(prefix + name, own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def take_statistics(self, other: "Calibration | None") -> None:
        """Take over what a training with another value of `calibrate` measured. Stop if that is too little."""
        if self.moments.numel():
            if other is None or not other.moments.any():
                raise DaermError(
                    "The moment step needs the moments of the training inputs, which this model does not hold. Leave "
                    "that step out, or train with `calibrate` set to both, which does not change the training."
                )
            self.moments.copy_(other.moments)
        if other is None:
            warn("The model was trained without `calibrate`, so its training classes are taken to have been even.")
            return
        for name in ("class_mix", *_OPTIONAL_BUFFERS):
            own = getattr(self, name)
            measured = getattr(other, name)
            if own is not None and measured is not None:
                own.copy_(measured)

    # Adapting

    def forward(self, algorithm: Conditional, support: Support) -> Predictor:
        """The algorithm's predictor, fitted to the domain of `support`."""
        recipe = self.recipe
        adapters = recipe.adapters() if recipe else self.adapters
        if algorithm.settings.class_mix == "training":
            adapters = for_training_mix(adapters, algorithm.unadapted(), support, self.reference)
        return self.fitted(algorithm, support, adapters, recipe.one_class_prototype if recipe else 1.0)

    @torch.no_grad()
    def fitted(
        self,
        algorithm: Conditional,
        support: Support,
        adapters: Sequence[Adapter],
        one_class_prototype: float = 1.0,
    ) -> Predictor:
        """The algorithm's predictor, with the domain's prototype and after these adapters. See `Recipe`."""
        reference = self.reference
        # The prototype would correct for the offset too. So the prototype is taken after an offset step.
        offset = None
        if adapters and isinstance(adapters[0], OffsetStep):
            offset = adapters[0].estimate(algorithm.unadapted(), support, reference)
            adapters = adapters[1:]
        inputs = support if offset is None else offset.taken_from(support)

        predictor = algorithm.condition(inputs)
        if one_class_prototype < 1:
            breadth = Coverage.of(algorithm.unadapted(), support, self.class_mix).breadth
            predictor = _with_weaker_prototype(algorithm, predictor, max(breadth, one_class_prototype))
        with precision(predictor.settings, self.class_mix.device):
            adapted = apply_adapters(adapters, predictor.module, inputs, reference)
        return dataclasses.replace(predictor, module=adapted if offset is None else offset.before(adapted))


def _with_weaker_prototype(algorithm: Conditional, predictor: Predictor, strength: float) -> Predictor:
    neutral = algorithm.unadapted().code.vector
    if neutral is None or predictor.code.vector is None:
        return predictor
    vector = neutral.lerp(predictor.code.vector, strength)
    return algorithm.predictor(dataclasses.replace(predictor.code, vector=vector))
