"""What an algorithm's class says about itself, and the part of it that faces the drivers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.errors import DaermError
from ..core.seeding import seed_of
from ..data.feed import Batch, Feed, Support
from ..networks.backbones import with_backbone_config
from ..networks.choice import is_pretrained
from ..networks.stepper import Stepper
from ..settings.declared import DECLARED, Settings
from ..settings.validation import Setting
from ..storage.models import Status
from ..storage.upgrades import upgrade_state, upgraded_hparams
from .encoder import Task
from .first_phase import Driver
from .predicting import Classifier
from .steps import Losses, Minibatches, Sampler, batch_from


class Declarations:
    """All that can be known of an algorithm without building one. A subclass's tables add to its parents'."""

    name: ClassVar[str]
    baseline: ClassVar[str]  # DomainBed's algorithm whose draws it shares, and with which the report compares it
    defaults: ClassVar[Mapping[str, Any]] = {}
    small_defaults: ClassVar[Mapping[str, Any]] = {}  # on top of those, for a network that is trained from scratch
    # On top of those, for vectors in `fit` and `daerm train`. In DomainBed's sweep the baselines would not get them.
    vector_defaults: ClassVar[Mapping[str, Any]] = {}
    own_settings: ClassVar[Mapping[str, Setting]] = {}  # their values are in `self.hparams`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """Every setting that this algorithm takes."""
        settings = dict(DECLARED)
        for members in cls._members_from_base_down():
            settings.update(members.get("own_settings", {}))
        return settings

    @classmethod
    def stated_defaults(cls, pretrained: bool, with_vector_defaults: bool = False) -> dict[str, Any]:
        """The defaults that this class and its parents state themselves."""
        stated: dict[str, Any] = {}
        for members in cls._members_from_base_down():
            for name, setting in members.get("own_settings", {}).items():
                stated[name] = setting.default_for(pretrained)
            stated.update(members.get("defaults", {}))
            if not pretrained:
                stated.update(members.get("small_defaults", {}))
            if with_vector_defaults:
                stated.update(members.get("vector_defaults", {}))
        return stated

    @classmethod
    def default_hparams(cls, pretrained: bool, with_vector_defaults: bool = False) -> dict[str, Any]:
        """The default of every setting, for a pretrained network or for one that is trained from scratch."""
        general = {name: setting.default_for(pretrained) for name, setting in DECLARED.items()}
        return general | cls.stated_defaults(pretrained, with_vector_defaults)

    @classmethod
    def drawn_hparams(cls, pretrained: bool, seed: int) -> dict[str, Any]:
        """One draw of the searched settings, seeded as DomainBed seeds its own."""
        drawn = {}
        for name, setting in cls.declared().items():
            draw = setting.draw if pretrained else setting.small_draw or setting.draw
            if draw is not None:
                rng = np.random.RandomState(seed_of(seed, name))
                drawn[name] = setting.checked(name, draw(rng))
        return drawn

    @classmethod
    def is_pretrained_on(cls, input_shape: Sequence[int], hparams: Mapping[str, Any]) -> bool:
        """Whether these inputs and settings get a pretrained backbone."""
        backbone = {**cls.stated_defaults(True), **hparams}.get("backbone")
        return is_pretrained(input_shape, backbone)

    @classmethod
    def overrides(cls, *methods: str) -> bool:
        """Whether a user's class has its own version of any of these methods."""
        subclasses = cls.__mro__[: cls.__mro__.index(Declarations)]
        versions = [vars(subclass)[name] for subclass in subclasses for name in methods if name in vars(subclass)]
        return any(not version.__module__.startswith("domainbed_daerm.") for version in versions)

    @classmethod
    def refuse_own(cls, *methods: str) -> None:
        """Where DomainBed's methods are not called, a user's own version of one would be ignored in silence."""
        for method in methods:
            if cls.overrides(method):
                raise DaermError(
                    f"{cls.name} overrides {method}(), which only DomainBed calls. Use it there, or change the "
                    "algorithm through its settings, extra_losses() and adapt()."
                )

    @classmethod
    def _members_from_base_down(cls) -> list[Mapping[str, Any]]:
        return [vars(ancestor) for ancestor in reversed(cls.__mro__)]


class Algorithm(Declarations, nn.Module):
    """A driver builds an algorithm, moves it to its device and calls `start`. Then it calls `step` and `adapt`."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        nn.Module.__init__(self)  # not through super(), since the next class may be DomainBed's Algorithm
        if num_domains < 1:
            raise DaermError("There is no training domain. Hold out fewer domains.")
        self.input_shape = tuple(input_shape)
        self.num_classes = num_classes
        self.num_domains = num_domains

        hparams = upgraded_hparams(hparams)  # they may come from a model.pkl
        pretrained = self.is_pretrained_on(input_shape, hparams)
        values = self.default_hparams(pretrained) | dict(hparams)
        own_values = {
            name: setting.checked(name, values[name])
            for name, setting in self.declared().items()
            if setting != DECLARED.get(name)
        }
        self.settings = with_backbone_config(Settings.read(values))
        self.hparams = {**hparams, **own_values} if own_values else hparams
        self.network = self.make_network()
        # Drawn from a copy of torch's generator, so that DomainBed's loaders pick the batches that its ERM would get.
        generator = torch.Generator().set_state(torch.get_rng_state())
        self.status = Status(seed=int(torch.randint(2**31, (), generator=generator)))  # it travels in the state dict
        self.driver: Driver | None = None  # there is none when `update` is called by hand

    def make_network(self) -> Classifier:
        """The network that the main phase trains."""
        raise NotImplementedError

    def prepare(self, driver: Driver) -> None:
        """Whatever must be done once, before the first main step."""

    def step(self, batch: Batch) -> Losses:
        """Take one step of the main phase."""
        raise NotImplementedError

    def adapt(self, unlabelled: Support) -> Callable[[Tensor], Tensor]:
        """The function from inputs to logits for the domain of `unlabelled`. This is the only way to predictions."""
        raise NotImplementedError

    def start(self, driver: Driver) -> None:
        """Meet the training domains. Unless a loaded state says that it is done, this runs the first phase."""
        self.driver = driver
        if not self.status.pretrained:
            self.prepare(driver)
            self.status.pretrained = True

    @property
    def task(self) -> Task:
        """The sizes of the problem."""
        return Task(self.input_shape, self.num_classes, self.num_domains)

    @functools.cached_property
    def stepper(self) -> Stepper:
        """The main phase's optimiser. It is built at its first use, since DomainBed moves an algorithm late."""
        built_in = ("network.", "encoder.")
        return Stepper(
            self.network,
            self.settings,
            lr=self.settings.lr,
            weight_decay=self.settings.weight_decay,
            shrinkage=self.settings.weight_shrinkage,
            total_steps=self.driver.total_steps if self.driver else None,
            added=[parameter for name, parameter in self.named_parameters() if not name.startswith(built_in)],
            own_optimizers=_optimizers_in(list(vars(self).values())),
        )

    # DomainBed's two methods

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """Take one training step on a minibatch from each training domain, and give its losses."""
        self.check_count(minibatches)
        return self.step(batch_from(minibatches, self.settings, self.status.seed, self.status.steps)).read()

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

    # What is stored

    def all_hparams(self) -> dict[str, Any]:
        """The value of every setting, for the records."""
        own_values = {name: self.hparams[name] for name in self.declared() if name not in DECLARED}
        return dataclasses.asdict(self.settings) | own_values

    def get_extra_state(self) -> Tensor:
        """torch puts this into the state dict."""
        return self.status.as_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        """torch calls this when it loads a state dict."""
        self.status = Status.from_tensor(state)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # DomainBed's users load a model.pkl by themselves, so this is where its state is opened.
        upgrade_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _optimizers_in(value: object) -> list[Optimizer]:
    """The optimisers that a value is or holds, in lists and dicts too."""
    if isinstance(value, Optimizer):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [optimizer for item in value for optimizer in _optimizers_in(item)]
    return []


def main_steps(algorithm: Algorithm, feed: Feed, total_steps: int) -> Iterator[Losses]:
    """Train an algorithm that has started, from the step that it has reached, and give each step's losses.

    `daerm train` trains its model by this loop, and both drivers train a rehearsal's networks by it.

    Parameters
    ----------
    algorithm : Algorithm
    feed : Feed
        The training domains, with their labels.
    total_steps : int
    """
    seed = algorithm.status.seed
    sampler = Sampler(list(feed.labels), algorithm.settings, seed)
    algorithm.train()
    for batch in feed.steps(sampler, range(algorithm.status.steps, total_steps)):
        with batch.seeded(seed, algorithm.status.steps):
            losses = algorithm.step(batch)
        yield losses
