"""The plugin as a driver: our algorithms on DomainBed's backbones, with the bridge's view of the splits."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..algorithm.first_phase import Driver
from ..algorithm.steps import Minibatches
from ..core.devices import device_of
from ..core.errors import DaermError, explaining_lack_of_memory, warn
from ..core.processes import reuse_freed_memory
from ..core.seeding import seeded
from ..data.feed import Feed, Support
from ..data.inputs import Inputs, typical_size
from ..settings.declared import DECLARED, LOOP, Settings, names_in
from ..storage.upgrades import upgraded_hparams
from ..variants.erm import ERM
from ..variants.rehearsing import fit_calibrator
from . import bridge
from .fit import misfit
from .hparams_registry import fit_defaults_to_network
from .inputs import inputs_of, is_random, labels_of, training_inputs_of
from .networks import record_normalisation
from .script import in_stock_script, note_supports, script_args, script_variable
from .splits import AdaptsToEnvironments, Environment

# These are taken from the settings of each backbone, since Φ's differ from the classifier's.
_BACKBONE_SETTINGS = ("resnet_dropout", "mlp_width", "mlp_depth", "mlp_dropout")


class Bridged(ERM, AdaptsToEnvironments):
    """What DomainBed's copy of one of our classes adds to it."""

    _training_environments: list[Environment] | None  # by position; None until the first update

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        if in_stock_script():
            bridge.check_fit()
            reuse_freed_memory()
            fit_defaults_to_network(type(self), input_shape, hparams)
        hparams = upgraded_hparams(hparams)
        record_normalisation(input_shape, hparams)
        values = {**self.default_hparams(True), **hparams}
        for name in names_in(LOOP):
            if values[name] != DECLARED[name].default:
                raise DaermError(f"`{name}` works only in `daerm train`; DomainBed's baselines ignore it. Remove it.")
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._forget_environments()

    def usual_backbone(self, settings: Settings) -> nn.Module:
        """DomainBed's own featurizer, so that a sweep's algorithms stay comparable."""
        from domainbed import networks

        hparams = {**self.stated_defaults(True), **self.hparams}
        hparams.update({name: getattr(settings, name) for name in _BACKBONE_SETTINGS})
        is_for_embedding = settings is not self.settings
        if is_for_embedding:
            hparams["vit_dropout"] = 0.0
        return networks.Featurizer(self.input_shape, hparams)

    @explaining_lack_of_memory()
    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """See `ERM.update`. The first call shows which domains are trained on, and so runs the first phase."""
        if self._training_environments is not None:
            return super().update(minibatches, unlabeled)
        self.check_count(minibatches)
        self._training_environments = bridge.training_environments(minibatches)
        if not self._training_environments:  # the caller has loaders of its own
            return super().update(minibatches, unlabeled)
        pretraining = self._start_on(self._training_environments)
        return {**super().update(minibatches, unlabeled), **pretraining}

    @contextmanager
    def adapted_to(self, environment: Environment | None) -> Iterator[None]:
        """See `AdaptsToEnvironments.adapted_to`."""
        if environment is not None and self.status.pretrained:
            self._adapted.current = self._predictor_for(environment)
        try:
            yield
        finally:
            self._adapted.current = None

    def adapted_to_batch(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The predictor of the domain that is being scored."""
        if self._adapted.current is not None:
            return self._adapted.current
        if in_stock_script():
            raise misfit("it evaluates without misc.accuracy on a FastDataLoader, so the domain is unknown")
        return super().adapted_to_batch(x)

    def set_extra_state(self, state: Tensor) -> None:
        """What was known of the environments belonged to the weights that are being replaced."""
        super().set_extra_state(state)
        self._forget_environments()

    def _forget_environments(self) -> None:
        self.driver = None
        self._training_environments = None
        self._supports: dict[Environment, Support] = {}
        self._support_sizes: list[int] = []
        self._adapted = _Predictors()

    def _start_on(self, environments: list[Environment]) -> dict[str, float]:
        """Start training, and return the values that the first phase logged, if it ran now."""
        settings = self.settings
        sources = training_inputs_of(environments)
        feed = Feed(sources, device_of(self.network), environments[0].workers)
        driver = Driver(
            inputs=feed,
            read_labels=lambda: [labels_of(environment.in_split) for environment in environments],
            total_steps=script_variable("n_steps"),
            cache_label=_cache_label(sources, self.input_shape),
            # The script saves nothing after an error, so the optimiser need not wait until the loss has been read.
            waits_each_step=not in_stock_script(),
            evaluates_before_saving=in_stock_script(),
        )
        if self.status.pretrained:
            self.start(driver)
            return {}

        self._check_before_pretraining(environments, sources)
        self.start(driver)
        if self.calibrator is not None and settings.calibrate == "auto":
            seed = getattr(script_args(), "seed", self.status.seed)  # as for DomainBed's own algorithms
            steps = settings.rehearsal_steps
            fit_calibrator(self.calibrator, self.untrained_twin, driver, steps, seed, settings.class_balanced)
        whole = environments[0].whole
        self.status.input_size = typical_size(sources)
        self.status.classes = [str(name) for name in getattr(whole, "classes", [])]
        if dataclasses.is_dataclass(getattr(whole, "preprocessing", None)):
            self.status.preprocessing = dataclasses.asdict(whole.preprocessing)
        logged = self.status.pretraining
        if logged:
            print(f"Pretraining: loss {logged['proto_loss']:.4f}, domain accuracy {logged['proto_acc']:.3f}")
        return logged

    def _check_before_pretraining(self, environments: list[Environment], sources: list[Inputs]) -> None:
        class_lists = {tuple(env.whole.classes) for env in environments if hasattr(env.whole, "classes")}
        if len(class_lists) > 1:
            raise DaermError(
                "The training domains have different class folders, and DomainBed numbers classes per domain, so "
                "labels would be mixed up. Register the folder with `daerm dataset add`, which has one class list."
            )
        settings = self.settings
        is_from_scratch = not self.is_pretrained_on(self.input_shape, self.hparams)
        if is_from_scratch and settings.proto_steps and settings.proto_lr < 1e-5:
            print(f"Warning: proto_lr={settings.proto_lr} is for pretrained backbones. This one needs about 1e-3.")
        if is_random(sources[0]):
            warn("This dataset has random transforms that the plugin cannot turn off, so prototypes see them too.")

    def _predictor_for(self, environment: Environment) -> Callable[[Tensor], Tensor]:
        """DomainBed scores each domain on two splits. While no step has changed the weights, both share one."""
        if self._adapted.after_steps != self.status.steps or not in_stock_script():
            self._adapted = _Predictors(self.status.steps)
        if environment not in self._supports:
            self._supports[environment] = self._support_of(environment)
        if environment not in self._adapted.by_environment:
            self.eval()
            # An adapter may draw random numbers, if only to build a layer. That must not change the training.
            with seeded(0, device_of(self.network)), torch.no_grad():
                self._adapted.by_environment[environment] = self.adapt(self._supports[environment])
        return self._adapted.by_environment[environment]

    def _support_of(self, environment: Environment) -> Support:
        """A training domain's comes from its `in` split. A test domain's comes from its `out` split."""
        position = self._position_of(environment)
        split = environment.out_split if position is None else environment.in_split
        source = inputs_of(split, environment)
        if position is None and (self.reads_support or self.overrides("adapt")):
            self._support_sizes.append(min(len(source), self.settings.proto_points))
            note_supports(self._support_sizes)
        feed = Feed([source], device_of(self.network), environment.workers)
        return feed.support(0, self.settings.proto_points, position)

    def _position_of(self, environment: Environment) -> int | None:
        trained_on = self._training_environments
        if trained_on:
            return trained_on.index(environment) if environment in trained_on else None
        if not self.status.digests:
            return None
        # After a reload, the training domains are known by their content.
        digest = inputs_of(environment.in_split, environment).digest()
        return self.status.digests.index(digest) if digest in self.status.digests else None


@dataclasses.dataclass
class _Predictors:
    """Those of one evaluation. They are held here because torch would take one that is a module for a new layer."""

    after_steps: int | None = None
    by_environment: dict[Environment, Callable[[Tensor], Tensor]] = dataclasses.field(default_factory=dict)
    current: Callable[[Tensor], Tensor] | None = None


def _cache_label(sources: list[Inputs], shape: tuple[int, ...]) -> str:
    label = f"{len(sources)} domains, {sum(map(len, sources))} inputs of shape {shape}"
    args = script_args()
    if args:
        label += f" ({args.dataset}, trial {args.trial_seed}, test_envs {args.test_envs})"
    return label
