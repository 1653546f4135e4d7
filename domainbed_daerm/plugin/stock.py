"""Gives `calibrate` and `weight_average` to DomainBed's own algorithms, and to any that a user has added to them.

Both act on a copy of the layers that predict, and draw no random numbers from the job's generators. So the algorithm
trains exactly as it would without them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.base import steps_named
from ..adapters.calibrator import Calibrator
from ..adapters.layers import sharing_copy
from ..adapters.site import SiteInputs
from ..algorithm.first_phase import Driver
from ..algorithm.steps import Minibatches
from ..core.devices import device_of
from ..core.errors import DaermError
from ..core.seeding import seeded
from ..data.feed import Feed
from ..settings.declared import FOR_ANY_ALGORITHM, Settings
from ..storage.models import ADAPTED_KEY
from ..variants.erm import ERM, WeightAverage
from ..variants.rehearsing import fit_calibrator
from . import bridge
from .bridged import Bridged
from .fit import imported_package, misfit, words
from .inputs import inputs_of, labels_of, training_inputs_of
from .script import note_supports, script_args, script_variable
from .splits import AdaptsToEnvironments, Environment


def as_the_job_asks(stock_class: Any) -> Any:
    """The class itself, or a subclass with the two additions if the running job's settings turn one on."""
    settings = Settings.read(_ours_among(script_variable("hparams") or {}))
    if settings.calibrate == "none" and not settings.weight_average:
        return stock_class
    return _with_additions(stock_class)


def _ours_among(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A fork may have a setting of its own under one of these names."""
    theirs = words(imported_package(), "algorithms", "hparams_registry")
    return {name: hparams[name] for name in FOR_ANY_ALGORITHM if name in hparams and name not in theirs}


@functools.cache
def _with_additions(stock_class: Any) -> Any:
    class WithAdditions(stock_class, AdaptsToEnvironments):
        """Its own constructor and `update` see the stock `predict` and `state_dict`."""

        _daerm: Additions | None = None

        def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Any) -> None:
            super().__init__(input_shape, num_classes, num_domains, hparams)
            self._daerm = Additions(self, stock_class, num_classes, _recorded_settings(input_shape, hparams), hparams)

        def update(self, minibatches: Minibatches, *args: Any, **kwargs: Any) -> Any:
            assert self._daerm is not None
            with self._daerm.following_a_step(minibatches):
                return super().update(minibatches, *args, **kwargs)

        def adapted_to(self, environment: Environment | None) -> AbstractContextManager[None]:
            assert self._daerm is not None
            return self._daerm.scoring(environment)

        def predict(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if self._daerm is None or self._daerm.is_in_step:
                return super().predict(x, *args, **kwargs)
            return self._daerm.predict(x)

        def state_dict(self, *args: Any, **kwargs: Any) -> Any:
            state = super().state_dict(*args, **kwargs)
            if self._daerm is not None and not self._daerm.is_in_step:
                state.update(self._daerm.averaged_state())
            return state

    WithAdditions.__name__ = stock_class.__name__
    return WithAdditions


def _recorded_settings(input_shape: Sequence[int], hparams: Any) -> Settings:
    """Read the settings, and note in the job's `hparams`, and so in its records, that they take effect."""
    defaults = ERM.default_hparams(ERM.is_pretrained_on(input_shape, hparams))
    values = {name: defaults[name] for name in FOR_ANY_ALGORITHM} | _ours_among(hparams)
    for name, value in values.items():
        hparams.setdefault(name, value)
    hparams[ADAPTED_KEY] = True
    return Settings.read(values)


class Additions:
    """Follows one algorithm's training, and predicts in its place. It is no module, so it adds nothing to the state."""

    def __init__(self, algorithm: nn.Module, stock_class: Any, classes: int, settings: Settings, hparams: Any) -> None:
        bridge.check_fit()
        steps_named(settings.calibrate)  # which refuses an unknown name
        self.algorithm = algorithm
        self.stock_class = stock_class
        self.settings = settings
        self.classes = classes
        self.hparams = hparams
        self.is_in_step = False
        self._steps = 0
        self._names: list[str] = []
        self._training_inputs: Feed | None = None
        self._average: WeightAverage | None = None
        self._calibrator: Calibrator | None = None
        self._support_sizes: dict[Environment, int] = {}
        # These two belong to the latest step's weights.
        self._adapted: dict[Environment, nn.Module] = {}
        self._current: nn.Module | None = None

    @contextmanager
    def following_a_step(self, minibatches: Minibatches) -> Iterator[None]:
        """The algorithm's own `update` runs within this block."""
        if self._steps == 0:
            with self._aside():
                self._start(minibatches)
        self._adapted = {}
        self.is_in_step = True
        yield
        self.is_in_step = False
        if self._average is not None:
            self._average.update(self._trained(), self._steps)
        self._steps += 1

    @contextmanager
    def scoring(self, environment: Environment | None) -> Iterator[None]:
        """Within this block, `predict` gets inputs of `environment`."""
        if environment is not None and self._steps > 0:
            if environment not in self._adapted:
                with self._aside():
                    self._adapted[environment] = self._fitted_to(environment)
            self._current = self._adapted[environment]
        try:
            yield
        finally:
            self._current = None

    def predict(self, x: Tensor) -> Tensor:
        """The logits for inputs of the domain that is being scored."""
        if self._current is None:
            raise misfit("it evaluates without misc.accuracy on a FastDataLoader, so the domain is unknown")
        return self._current(x)

    def averaged_state(self) -> dict[str, Tensor]:
        """The averaged weights, if there are any, under the names that the trained ones have in the state dict."""
        return {} if self._average is None else self._average.network.state_dict()

    def _start(self, minibatches: Minibatches) -> None:
        x = minibatches[0][0]
        self._names = names_of_predicting_layers(self.algorithm, self.stock_class, x)
        sharing_copy(self._trained())(x)  # this fails if `predict` reads a layer that it does not call
        if self.settings.weight_average:
            self._average = WeightAverage(self._trained(), self.settings.average_power)
            # Our own networks are channels-last, but this one's code may depend on its layout.
            self._average.to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
        if self.settings.calibrate != "none":
            self._start_calibrator(bridge.training_environments(minibatches), x)

    def _start_calibrator(self, environments: list[Environment], x: Tensor) -> None:
        shape = x.shape[1:]
        self._training_inputs = Feed(training_inputs_of(environments), x.device, environments[0].workers)
        self._calibrator = Calibrator.for_inputs(self.settings.calibrate, self._trained(), self.classes, shape)
        self._calibrator.to(x.device)
        if self.settings.calibrate != "auto":
            return

        def stand_in(num_domains: int) -> ERM:
            """Only DomainBed's script can train the algorithm itself, so our ERM rehearses on its network."""
            return Bridged(shape, self.classes, num_domains, dict(self.hparams))

        driver = Driver(
            self._training_inputs,
            read_labels=lambda: [labels_of(environment.in_split) for environment in environments],
        )
        seed = getattr(script_args(), "seed", 0)
        balanced = bool(self.hparams.get("class_balanced"))
        fit_calibrator(self._calibrator, stand_in, driver, self.settings.rehearsal_steps, seed, balanced)

    def _trained(self) -> Any:
        return PredictingPart(self.algorithm, self.stock_class, self._names)

    def _fitted_to(self, environment: Environment) -> nn.Module:
        """A training domain's support comes from its `in` split. A test domain's comes from its `out` split."""
        network = self._trained() if self._average is None else self._average.network
        if self._calibrator is None or self._training_inputs is None:
            return network
        if not self._adapted:  # this is the first domain since the weights changed
            self._calibrator.measure_on(network, self._training_inputs)
        split = environment.in_split if environment.trained_on else environment.out_split
        if not environment.trained_on:
            self._support_sizes[environment] = min(len(split), self.settings.proto_points)
            note_supports(list(self._support_sizes.values()))
        feed = Feed([inputs_of(split, environment)], device_of(network), environment.workers)
        support = feed.support(0, self.settings.proto_points, position=0 if environment.trained_on else None)
        # The support is read several times, and each reading of augmented images would give others.
        support = support.sample(self.settings.proto_points, like=next(network.parameters()))
        return self._calibrator.adapt(network, SiteInputs.of_sample(support, None, self.settings.class_mix))

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own work: it leaves the job's random state alone, and a failure names the settings to remove."""
        try:
            with seeded(0, device_of(self.algorithm)), torch.no_grad():
                yield
        except (DaermError, AttributeError, TypeError) as error:
            asked = "`weight_average`" if self.settings.calibrate == "none" else "`calibrate`"
            raise DaermError(f"{asked} cannot be applied to {self.stock_class.__name__}. {error}") from error


# The layers with which one of DomainBed's algorithms predicts, as a module that can be copied, averaged and adapted.
#
# An algorithm also holds optimisers, discriminators and other layers that only training uses, under names of its own.
# So we run its `predict` once to see which layers that calls, and afterwards call the same `predict` with other layers
# in their place.


class PredictingPart(nn.Module):
    """Maps inputs to logits, as `stock_class.predict` does.

    Parameters
    ----------
    algorithm
        An instance of `stock_class` or of a subclass. Copies of this module still read its other attributes.
    stock_class
        The class whose `predict` is meant.
    names
        The attributes of `algorithm` that are this module's layers.
    """

    def __init__(self, algorithm: nn.Module, stock_class: Any, names: Iterable[str]) -> None:
        super().__init__()
        for name in names:
            self.add_module(name, getattr(algorithm, name))
        # Copying a module leaves its functions as they are, so the optimisers are never copied.
        self._predict_with = _predicting_with_other_layers(algorithm, stock_class)

    def forward(self, x: Tensor) -> Tensor:
        """The logits."""
        return self._predict_with(self._modules, x)


@torch.no_grad()
def names_of_predicting_layers(algorithm: nn.Module, stock_class: Any, x: Tensor) -> list[str]:
    """The attributes of `algorithm` that hold a layer which `predict` calls for the batch `x`."""
    everything = sharing_copy(PredictingPart(algorithm, stock_class, algorithm._modules))
    called = set()
    with ExitStack() as hooks:
        for layer in everything.modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        everything(x)
    children = everything._modules
    return [name for name, child in children.items() if child is not None and called.intersection(child.modules())]


def _predicting_with_other_layers(algorithm: nn.Module, stock_class: Any) -> Callable[[Mapping, Tensor], Tensor]:
    def predict_with(layers: Mapping[str, nn.Module], x: Tensor) -> Tensor:
        stand_in = object.__new__(stock_class)
        vars(stand_in).update(vars(algorithm), _modules=layers, training=False)
        return stand_in.predict(x)

    return predict_with
