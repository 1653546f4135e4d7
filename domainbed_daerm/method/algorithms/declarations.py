"""What an algorithm's class says about itself: its name, its baseline, its defaults and its own settings."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ...core.errors import DaermError
from ...core.seeding import seed_of
from ...networks.choice import is_pretrained
from ...settings.declared import DECLARED
from ...settings.validation import Setting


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
