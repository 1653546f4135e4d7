"""What `daerm train` is asked to do. Flags and config files both fill in these fields."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..method.errors import DaermError, choices_hint
from ..method.settings import ALGORITHM_NAMES, DECLARED, checked

_LEAST = {
    "steps": 1,
    "checkpoint_freq": 1,
    "seed": 0,
    "trial_seed": 0,
    "hparams_seed": 0,
    "workers": 0,
    "save_every": 0,
}
# These change how a run is carried out, not its result, so a resumed run may differ in them.
_INCIDENTAL = ("output_dir", "overwrite", "workers", "save_every", "device", "skip_unreadable", "check_all_images")


@dataclass(frozen=True)
class Job:
    data: str
    output_dir: str
    algorithm: str = "DAERM"
    train_envs: list[str | int] = field(default_factory=list)
    val_envs: list[str | int] = field(default_factory=list)
    test_envs: list[str | int] = field(default_factory=list)
    steps: int | None = None
    epochs: float | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float = 0.2
    seed: int = 0
    trial_seed: int = 0
    hparams_seed: int = 0
    hparams: dict[str, Any] = field(default_factory=dict)
    skip_model_save: bool = False
    skip_unreadable: bool = False
    check_all_images: bool = False
    overwrite: bool = False
    workers: int | None = None
    save_every: float = 300.0
    device: str | None = None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "Job":
        kinds = {declared.name: declared.type for declared in dataclasses.fields(cls)}
        for name, value in options.items():
            if name not in kinds:
                fix = "Put it under `hparams`." if name in DECLARED else choices_hint(name, kinds)
                raise DaermError(f"Unknown option {name!r}. {fix}")
            if not _is_a(value, kinds[name]):
                raise DaermError(f"{name} must be {_in_words(kinds[name])}, not {value!r}.")
        for name, flag in (("data", "DATA"), ("output_dir", "--output_dir")):
            if not options.get(name):
                raise DaermError(f"{flag} is missing. Give it on the command line, or as `{name}` in the config file.")
        return cls(**options)

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHM_NAMES:
            raise DaermError(f"Unknown algorithm {self.algorithm!r}. {choices_hint(self.algorithm, ALGORITHM_NAMES)}")
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and not least <= value < 2**32:
                raise DaermError(f"{name} must be at least {least} and below 2**32, not {value}.")
        if self.epochs is not None and (self.steps is not None or not 0 < self.epochs < 2**32):
            raise DaermError("Give either steps or a positive number of epochs, not both.")
        if not 0 < self.holdout_fraction < 1:
            raise DaermError(f"holdout_fraction must lie between 0 and 1, not {self.holdout_fraction}.")
        for name, value in self.hparams.items():
            if name not in DECLARED:
                fix = "Name a timm model in `backbone`." if name.startswith(("resnet", "vit")) else ""
                raise DaermError(f"Unknown setting {name!r}. {choices_hint(name, DECLARED)} {fix}".strip())
            checked(name, value)

    def identity(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _INCIDENTAL}


def _in_words(kind: Any) -> str:
    words: dict[Any, str] = {
        int: "a whole number, with no point",
        float: "a number",
        str: "text",
        bool: "true or false",
        list: "a list of names or indices",
        dict: "a table of settings",
    }
    return words.get(kind) or words.get(typing.get_origin(kind)) or words[typing.get_args(kind)[0]]


def _is_a(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return isinstance(value, list) and all(_is_a(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict)
    if arguments:
        return any(_is_a(value, option) for option in arguments)
    return type(value) is kind or (kind is float and type(value) is int)
