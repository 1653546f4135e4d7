"""What `daerm train` is asked to do. Flags and config files both fill in these options."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..core.errors import DaermError
from .declared import DECLARED
from .reading import Reading
from .validation import declarations, declare, validated

RECOMMENDED = "DAMatch"
# These change how a run is carried out, not its result, so a resumed run may differ in them.
_INCIDENTAL: tuple[str, ...] = ("output_dir", "overwrite", "workers", "save_every", "device")
_INCIDENTAL += ("skip_unreadable", "check_all_images")
_INCIDENTAL += tuple(declarations(Reading))  # what these change, the data's fingerprint shows


@dataclass(frozen=True)
class Job(Reading):
    data: str
    output_dir: str
    algorithm: str = "DAERM"
    train_envs: list[str | int] = field(default_factory=list, metadata={"meaning": "Names or indices of domains."})
    val_envs: list[str | int] = field(default_factory=list, metadata={"meaning": "Names or indices of domains."})
    test_envs: list[str | int] = field(default_factory=list, metadata={"meaning": "Names or indices of domains."})
    steps: int | None = declare(None, ge=1)
    epochs: float | None = declare(None, gt=0)
    checkpoint_freq: int | None = declare(None, ge=1)
    holdout_fraction: float = declare(0.2, gt=0, lt=1)
    seed: int = declare(0, ge=0, lt=2**32)
    trial_seed: int = declare(0, ge=0, lt=2**32)
    hparams_seed: int = declare(0, ge=0, lt=2**32)
    hparams: dict[str, Any] = field(default_factory=dict)
    skip_model_save: bool = False
    skip_unreadable: bool = False
    check_all_images: bool = False
    overwrite: bool = False
    workers: int | None = declare(None, ge=0)
    save_every: float = declare(300.0, ge=0)
    device: Literal["cpu", "cuda"] | None = declare(None, "Choose a GPU with CUDA_VISIBLE_DEVICES.")

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "Job":
        """The algorithm and its settings are checked later, since the registry takes seconds to import."""
        if misplaced := options.keys() & DECLARED.keys():
            raise DaermError(f"Unknown option {min(misplaced)!r}. Put it under `hparams`.")
        options = validated(options, declarations(cls), "option")
        for name, flag in (("data", "DATA"), ("output_dir", "--output_dir")):
            if name not in options:
                raise DaermError(f"{flag} is missing. Give it on the command line, or as `{name}` in the config file.")
        if options.get("steps") and options.get("epochs"):
            raise DaermError("Give either steps or epochs, not both.")
        return cls(**options)

    def words(self) -> list[str]:
        """What follows `python` in the command that runs it, but for --output_dir."""
        words, usual = ["-m", "domainbed_daerm", "train", self.data], dataclasses.asdict(Job("", ""))
        for name, value in dataclasses.asdict(self).items():
            if value != usual[name] and name not in ("data", "output_dir", "overwrite"):
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += [f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
        return words

    def identity(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _INCIDENTAL}
