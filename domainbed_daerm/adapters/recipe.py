"""What `calibrate: auto` decides."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Adapter
from .classes import SafeClassStep
from .moments import MomentStep
from .offset import OffsetStep


@dataclass(frozen=True)
class Recipe:
    """The strength of each step. The defaults apply where there are too few domains to choose by.

    Attributes
    ----------
    offset : float
        The strength of the offset step, from 0 to 1.
    classes : float
        The strength of the class step, from 0 to 1.
    one_class_prototype : float
        The strength of the prototype where a support has only one class. It then describes the class as much as
        the site, which helps on some data and harms on other data.
    temperature : float
        The logits are divided by this.
    """

    offset: float = 0.0
    classes: float = 1.0
    one_class_prototype: float = 1.0
    temperature: float = 1.0

    def adapters(self) -> list[Adapter]:
        """The steps, in the order in which they run."""
        first: list[Adapter] = [OffsetStep(self.offset)] if self.offset else []
        return [*first, MomentStep(), SafeClassStep(self.classes, temperature=self.temperature)]

    def as_tensor(self) -> Tensor:
        """The form in which a model holds it."""
        return torch.tensor(dataclasses.astuple(self))

    @classmethod
    def from_tensor(cls, values: Tensor) -> "Recipe":
        """The inverse of `as_tensor`."""
        return cls(*values.tolist())

    def described(self) -> str:
        """The choice in words."""
        parts = [_with_strength("offset step", self.offset), _with_strength("class step", self.classes)]
        if not self.offset:
            parts.reverse()  # or its "no" would seem to deny all that follows
        if not self.one_class_prototype:
            parts.append("no prototype for a support of one class")
        return f"{', '.join(parts)}, and a temperature of {self.temperature:.2g}"


def _with_strength(step: str, strength: float) -> str:
    if strength == 0:
        return f"no {step}"
    return f"the {step}" if strength == 1 else f"the {step} at {strength:.0%}"
