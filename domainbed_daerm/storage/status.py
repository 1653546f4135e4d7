"""The part of an algorithm's state that is not a tensor. It travels in the state dict."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.errors import DaermError

VERSION = 2


@dataclass
class Status:
    seed: int
    steps: int = 0
    pretrained: bool = False  # whether `prepare` has run
    pretraining: dict[str, float] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)  # of the training inputs, by position
    classes: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] | None = None
    input_size: float | None = None  # the training inputs' root mean square

    def as_tensor(self) -> Tensor:
        # As bytes in a tensor, which safetensors and restricted unpicklers both take.
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, state: Tensor) -> "Status":
        stored = json.loads(bytes(state.tolist()))
        if (version := stored.pop("version")) > VERSION:
            raise DaermError(f"This model has format version {version}, from a later release. Upgrade domainbed-daerm.")
        nested = stored.pop("about", {})  # where version 1 kept the classes and the preprocessing
        return cls(**stored, **nested)
