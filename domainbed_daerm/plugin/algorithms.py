"""Our algorithms as DomainBed runs them: on its backbones, with the bridge's view of the splits."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..core.devices import choose_device, device_of
from ..core.errors import DaermError, explaining_lack_of_memory, warn
from ..core.processes import reuse_freed_memory
from ..data.feeding.feed import Feed
from ..data.feeding.support import Support
from ..data.inputs import typical_size
from ..method.algorithms import registry
from ..method.algorithms.base import Minibatches
from ..method.algorithms.erm import ERM
from ..settings.declared import DECLARED, LOOP, Settings, names_in
from ..settings.earlier import completed
from ..storage.keeper import Keeper
from ..storage.provenance import write_provenance
from . import bridge
from .bridge import Environment
from .fit import imported_package, misfit
from .hparams_registry import fit_defaults_to_network
from .inputs import inputs_of, is_random, labels_of, training_inputs_of
from .networks import record_normalisation


class Bridged(ERM):
    """What DomainBed's copy of a class adds to it."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        if bridge.in_stock_script():
            bridge.check_fit()
            reuse_freed_memory()
            fit_defaults_to_network(type(self), input_shape, hparams)
        hparams = completed(hparams)
        record_normalisation(input_shape, hparams)
        for name in names_in(LOOP):
            if {**self.default_hparams(True), **hparams}[name] != DECLARED[name].default:
                raise DaermError(f"`{name}` works only in `daerm train`; DomainBed's baselines ignore it. Remove it.")
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._environments: list[Environment] | None = None  # by position among the training domains
        self._supports: dict[Environment, Support] = {}

    def usual_backbone(self, settings: Settings) -> nn.Module:
        from domainbed import networks

        ours = {name: getattr(settings, name) for name in ("resnet_dropout", "mlp_width", "mlp_depth", "mlp_dropout")}
        in_embedding = {} if settings is self.settings else {"vit_dropout": 0.0}
        hparams = {**self.stated_defaults(True), **self.hparams, **ours, **in_embedding}
        return networks.Featurizer(self.input_shape, hparams)

    @explaining_lack_of_memory()
    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        if self._environments is None:
            self.check_count(minibatches)
            self._environments = bridge.training_environments(minibatches)
            if self._environments and self.calibration is not None:
                sources = training_inputs_of(self._environments)
                self.training_inputs = Feed(sources, device_of(self.network), self._environments[0].workers)
            if self._environments and not self.status.pretrained:
                self._prepare_on(self._environments)
                return {**super().update(minibatches, unlabeled), **self.status.pretraining}
        return super().update(minibatches, unlabeled)

    def predict(self, x: Tensor) -> Tensor:
        if self.scoring is None and bridge.in_stock_script():
            raise misfit("it evaluates without misc.accuracy on a FastDataLoader, so the domain is unknown")
        return super().predict(x)

    @contextmanager
    def daerm_scoring(self, environment: Environment | None) -> Iterator[None]:
        """Within this block, `predict` is adapted to `environment`."""
        if environment is not None and self.status.pretrained:
            if environment not in self._supports:
                self._supports[environment] = self._support_of(environment)
            self.scoring = self.eval().adapt(self._supports[environment])
        try:
            yield
        finally:
            self.scoring = None

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        self._environments, self._supports, self.training_inputs = (
            None,
            {},
            None,
        )  # they belonged to the weights just replaced

    def _support_of(self, environment: Environment) -> Support:
        known: list[Any] = self._environments or self.status.digests
        # After a reload, the training domains are known by their content.
        mark = environment if self._environments or not known else inputs_of(environment.in_split, environment).digest()
        position = known.index(mark) if mark in known else None
        split = environment.out_split if position is None else environment.in_split
        source = inputs_of(split, environment, self.settings.proto_augmented)
        feed = Feed([source], device_of(self.network), environment.workers)
        return feed.support(0, self.settings.proto_points, position)

    def _prepare_on(self, environments: list[Environment]) -> None:
        if len({tuple(env.whole.classes) for env in environments if hasattr(env.whole, "classes")}) > 1:
            raise DaermError(
                "The training domains have different class folders, and DomainBed numbers classes per domain, so "
                "labels would be mixed up. Register the folder with `daerm dataset add`, which has one class list."
            )
        settings, args, whole = self.settings, bridge.script_args(), environments[0].whole
        if (
            settings.proto_steps
            and settings.proto_lr < 1e-5
            and not self.is_pretrained_on(self.input_shape, self.hparams)
        ):
            print(f"Warning: proto_lr={settings.proto_lr} is for pretrained backbones. This one needs about 1e-3.")
        sources = training_inputs_of(environments, settings.proto_augmented)
        if not settings.proto_augmented and is_random(sources[0]):
            warn("This dataset has random transforms that the plugin cannot turn off, so prototypes see them too.")
        labels = [labels_of(env.in_split) for env in environments] if self.prepares_on_labels else []
        self.total_steps = getattr(sys.modules["__main__"], "n_steps", None) if args else None
        label = f"{len(sources)} domains, {sum(map(len, sources))} inputs of shape {self.input_shape}"
        label += f" ({args.dataset}, trial {args.trial_seed}, test_envs {args.test_envs})" if args else ""
        self.prepare(Feed(sources, device_of(self.network), environments[0].workers, labels=labels), Keeper(label))
        self.status.input_size = typical_size(sources)
        self.status.classes = [str(name) for name in getattr(whole, "classes", [])]
        if dataclasses.is_dataclass(getattr(whole, "preprocessing", None)):
            self.status.preprocessing = dataclasses.asdict(whole.preprocessing)
        if logged := self.status.pretraining:
            print(f"Pretraining: loss {logged['proto_loss']:.4f}, domain accuracy {logged['proto_acc']:.3f}")


def extend(module: ModuleType) -> None:
    original, taken = module.get_algorithm_class, dict(vars(module))

    @functools.cache
    def bridged(kind: Any) -> Any:
        if not isinstance(kind, type) or not issubclass(kind, ERM) or issubclass(kind, Bridged):
            return kind
        members = {"name": kind.name, "__module__": module.__name__, "__doc__": kind.__doc__}
        return type(kind.name, (Bridged, kind, module.Algorithm), members)

    def add(kind: Any) -> None:
        if kind.name != kind.baseline and not _is_another(taken.get(kind.name)):  # DomainBed has its own baselines
            vars(module)[kind.name] = bridged(kind)
            module.ALGORITHMS.extend({kind.name} - set(module.ALGORITHMS))

    @functools.wraps(original)
    def get_algorithm_class(name: str) -> Any:
        """Also bridges a subclass of ours that was put into the module by hand."""
        ours = registry.registered().get(name)
        if ours and ours.name != ours.baseline and _is_another(taken.get(name)):
            raise DaermError(f"Both DomainBed and {ours.__module__} define {name}. Rename one of them.")
        _note_provenance()
        return bridged(original(name))

    vars(module)["get_algorithm_class"] = get_algorithm_class
    registry.listeners.append(add)
    for kind in registry.registered(extensions=False).values():  # first, so that an extension can import them from here
        add(kind)
    registry.registered()


def _note_provenance() -> None:
    if folder := getattr(bridge.script_args(), "output_dir", None):
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--output_dir")
        words = ["-m", f"domainbed.scripts.{Path(sys.argv[0]).stem}", *parser.parse_known_args()[1]]
        write_provenance(Path(folder), words, choose_device(None), imported_package().parent.absolute())


def _is_another(member: Any) -> bool:
    return member is not None and not (isinstance(member, type) and issubclass(member, ERM))
