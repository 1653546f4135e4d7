"""The adaptive algorithms as DomainBed runs them: on its backbones, with the bridge's view of the splits."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..method import algorithms as method
from ..method.baselines import Minibatches
from ..method.errors import DaermError
from ..method.settings import DECLARED, LOOP, Settings, is_small, names_in
from ..processes import reuse_freed_memory
from ..storage.cache import PretrainingCache
from . import bridge
from .bridge import Environment


class Bridged(method.DAERM):
    """What each registered class adds to the method's."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        if bridge.in_stock_script():
            bridge.check_fit()
            reuse_freed_memory()
        for name in names_in(LOOP):
            if hparams.get(name, DECLARED[name].default) != DECLARED[name].default:
                raise DaermError(
                    f"`{name}` works only in `daerm train`; DomainBed's baselines would ignore it. Remove it."
                )
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._environments: list[Environment] | None = None  # by position among the training domains
        self._known_codes: dict[Environment, Tensor] = {}
        self._scored_code: Tensor | None = None

    def make_backbone(self, settings: Settings) -> nn.Module:
        from domainbed import networks

        ours = {name: getattr(settings, name) for name in ("resnet_dropout", "mlp_width", "mlp_depth", "mlp_dropout")}
        is_embedding = settings is not self.settings
        return networks.Featurizer(
            self.input_shape, {**self.hparams, **ours, **({"vit_dropout": 0.0} if is_embedding else {})}
        )

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        if self._environments is not None:
            return super().update(minibatches)
        self._check_count(minibatches)
        environments = bridge.training_environments(minibatches)
        if environments is None and bridge.in_stock_script():
            raise bridge.misfit("its minibatches do not come from InfiniteDataLoaders over split_dataset's `in` splits")
        self._environments = environments or []
        if environments and not self.status.pretrained:
            self._pretrain_on(environments)
            return {**super().update(minibatches), **self.status.pretraining}
        return super().update(minibatches)

    def predict(self, x: Tensor) -> Tensor:
        if self._scored_code is not None:
            return self.logits(x, self._scored_code)
        if bridge.in_stock_script():
            raise bridge.misfit("it evaluates without misc.accuracy on a FastDataLoader, so the domain is unknown")
        return super().predict(x)

    @contextmanager
    def daerm_scoring(self, environment: Environment | None) -> Iterator[None]:
        """Within this block, `predict` uses the prototype of `environment`."""
        if environment is not None and self.status.pretrained:
            if environment not in self._known_codes:
                self._known_codes[environment] = self._code_of(environment)
            self._scored_code = self._known_codes[environment].to(self.encoder.centre)
        try:
            yield
        finally:
            self._scored_code = None

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        self._environments, self._known_codes = None, {}  # they belonged to the weights just replaced

    def _code_of(self, environment: Environment) -> Tensor:
        from .inputs import inputs_of

        if self._environments and environment in self._environments:
            return self.training_code(self._environments.index(environment))
        if not self._environments and self.status.digests:  # reloaded: know the training domains by their content
            digest = inputs_of(environment.in_split, environment).digest()
            if digest in self.status.digests:
                return self.training_code(self.status.digests.index(digest))
        return self.held_out_code(inputs_of(environment.out_split, environment), environment.workers)

    def _pretrain_on(self, environments: list[Environment]) -> None:
        from .inputs import inputs_of

        _check_same_classes(environments)
        sources = [inputs_of(environment.in_split, environment) for environment in environments]
        if (
            self.settings.proto_steps
            and self.settings.proto_lr < 1e-5
            and _from_scratch(self.input_shape, self.settings)
        ):
            print(f"Warning: proto_lr={self.settings.proto_lr} is for pretrained backbones. This one needs about 1e-3.")
        label = f"{len(sources)} domains, {sum(map(len, sources))} inputs of shape {self.input_shape}{_job_label()}"
        self.pretrain(sources, environments[0].workers, PretrainingCache(label))
        whole = environments[0].whole
        preprocessing = getattr(whole, "preprocessing", None)
        self.status.about = {
            "classes": [str(name) for name in getattr(whole, "classes", [])],
            **({"preprocessing": dataclasses.asdict(preprocessing)} if dataclasses.is_dataclass(preprocessing) else {}),  # type: ignore[arg-type]
        }
        if logged := self.status.pretraining:
            print(f"Pretraining: loss {logged['proto_loss']:.4f}, domain accuracy {logged['proto_acc']:.3f}")


def _from_scratch(shape: tuple[int, ...], settings: Settings) -> bool:
    return is_small(shape) and settings.backbone is None


def _job_label() -> str:
    args = getattr(sys.modules["__main__"], "args", None) if bridge.in_stock_script() else None
    return f" ({args.dataset}, trial {args.trial_seed}, test_envs {args.test_envs})" if args else ""


def _check_same_classes(environments: list[Environment]) -> None:
    lists = {tuple(environment.whole.classes) for environment in environments if hasattr(environment.whole, "classes")}
    if len(lists) > 1:
        raise DaermError(
            "The training domains have different class folders, and DomainBed numbers classes per domain, so labels "
            "would be mixed up. Register the folder with `daerm dataset add`, which uses one class list."
        )


def extend(module: ModuleType) -> None:
    for name, kind in method.ADAPTIVE_ALGORITHMS.items():
        bases = (Bridged, kind, module.Algorithm)
        vars(module)[name] = type(name, bases, {"name": name, "__module__": module.__name__, "__doc__": kind.__doc__})
        if name not in module.ALGORITHMS:
            module.ALGORITHMS.append(name)
