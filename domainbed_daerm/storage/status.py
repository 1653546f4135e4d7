"""The part of an algorithm's state that is not a tensor. It travels in the state dict."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.errors import refuse_later_version
from .upgrades.states import upgraded_status

VERSION = 4


@dataclass
class Status:
    """How far training has come. DomainBed's model.pkl has no other place for the last three fields."""

    seed: int  # of the main steps' random choices
    steps: int = 0  # of the main phase, so far
    pretrained: bool = False  # whether the first phase is over
    pretraining: dict[str, float] = field(default_factory=dict)  # its final loss and accuracy
    digests: list[str] = field(default_factory=list)  # of the training inputs, by position
    classes: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] | None = None
    input_size: float | None = None  # the training inputs' root mean square

    def as_tensor(self) -> Tensor:
        """JSON as bytes in a tensor, which safetensors and restricted unpicklers both take."""
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, state: Tensor) -> "Status":
        """The inverse of `as_tensor`, for any version up to today's."""
        stored = json.loads(bytes(state.tolist()))
        refuse_later_version(stored.pop("version"), VERSION, "This model")
        return cls(**upgraded_status(stored))
