"""What every algorithm has that is in no paper: its declarations, its state, and its place in a driver."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ...core.errors import DaermError
from ...core.ranks import ALONE
from ...core.seeding import seed_of
from ...networks.backbones import with_backbone_config
from ...networks.choice import is_pretrained, make_backbone
from ...settings.declared import DECLARED, Settings
from ...settings.earlier import completed
from ...settings.validation import Setting
from ...storage.status import Status
from .registry import reject_typos

Minibatches = Sequence[tuple[Tensor, Tensor]]


class Algorithm(nn.Module):
    """Has the constructor of DomainBed's algorithms. A subclass's three tables add to its parents'."""

    name: ClassVar[str]
    baseline: ClassVar[str]  # DomainBed's algorithm whose draws it shares, and with which the report compares it
    defaults: ClassVar[Mapping[str, Any]] = {}
    small_defaults: ClassVar[Mapping[str, Any]] = {}  # on top of those, for a network trained from scratch
    own_settings: ClassVar[Mapping[str, Setting]] = {}  # their values are in `self.hparams`
    status: Status

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        nn.Module.__init__(self)  # not super(), which may be DomainBed's Algorithm
        if num_domains < 1:
            raise DaermError("There is no training domain. Hold out fewer domains.")
        self.input_shape, self.num_classes, self.num_domains = tuple(input_shape), num_classes, num_domains
        reject_typos(hparams := completed(hparams), self.declared())
        values = self.default_hparams(self.is_pretrained_on(input_shape, hparams)) | dict(hparams)
        own = {k: setting.checked(k, values[k]) for k, setting in self.declared().items() if setting != DECLARED.get(k)}
        self.settings, self.hparams = Settings.read(values), {**hparams, **own} if own else hparams
        self.settings = with_backbone_config(self.settings)
        self.ranks = ALONE
        self.total_steps: int | None = None  # a driver that knows it enables the learning-rate schedule

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        tables = [DECLARED, *(vars(kind).get("own_settings", {}) for kind in reversed(cls.__mro__))]
        return {name: setting for table in tables for name, setting in table.items()}

    @classmethod
    def stated_defaults(cls, pretrained: bool) -> dict[str, Any]:
        """The defaults that this class and its parents state themselves."""
        stated: dict[str, Any] = {}
        for members in map(vars, reversed(cls.__mro__)):
            stated |= {name: s.default_for(pretrained) for name, s in members.get("own_settings", {}).items()}
            stated |= {**members.get("defaults", {}), **({} if pretrained else members.get("small_defaults", {}))}
        return stated

    @classmethod
    def default_hparams(cls, pretrained: bool) -> dict[str, Any]:
        general = {name: setting.default_for(pretrained) for name, setting in DECLARED.items()}
        return general | cls.stated_defaults(pretrained)

    @classmethod
    def drawn_hparams(cls, pretrained: bool, seed: int) -> dict[str, Any]:
        """One draw of the searched settings, seeded as DomainBed seeds its own."""
        return {
            name: setting.checked(name, draw(np.random.RandomState(seed_of(seed, name))))
            for name, setting in cls.declared().items()
            if (draw := setting.draw if pretrained else setting.small_draw or setting.draw)
        }

    @classmethod
    def is_pretrained_on(cls, input_shape: Sequence[int], hparams: Mapping[str, Any]) -> bool:
        return is_pretrained(input_shape, {**cls.stated_defaults(True), **hparams}.get("backbone"))

    @classmethod
    def overrides(cls, *methods: str) -> bool:
        """Whether a user's class has its own version of any of these."""
        ours = cls.__mro__[: cls.__mro__.index(Algorithm)]
        modules = (vars(kind)[name].__module__ for kind in ours for name in methods if name in vars(kind))
        return any(not module.startswith("domainbed_daerm.") for module in modules)

    @classmethod
    def refuse_own(cls, *methods: str) -> None:
        """Where DomainBed's methods are not called, a user's own version of one would be ignored in silence."""
        for method in methods:
            if cls.overrides(method):
                raise DaermError(
                    f"{cls.name} overrides {method}(), which only DomainBed calls. Use it there, or change the "
                    "algorithm through its settings and extra_losses()."
                )

    def all_hparams(self) -> dict[str, Any]:
        own = {name: self.hparams[name] for name in self.declared() if name not in DECLARED}
        return dataclasses.asdict(self.settings) | own

    def make_backbone(self, settings: Settings) -> nn.Module:
        return self.usual_backbone(settings)

    def usual_backbone(self, settings: Settings) -> nn.Module:
        """The one that the driver gives its baselines."""
        return make_backbone(self.input_shape, settings)

    def check_count(self, minibatches: Minibatches) -> None:
        if len(minibatches) != self.num_domains:
            raise DaermError(
                f"{self.name} was built for {self.num_domains} training domains, but update() got {len(minibatches)} "
                "minibatches. Pass one per training domain, always in the same order."
            )

    def get_extra_state(self) -> Tensor:
        return self.status.as_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self.status = Status.from_tensor(state)
