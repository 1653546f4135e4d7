"""A fixed projection of the inputs, which is joined to Φ's output (`proto_sketch`).

A Φ that is trained from scratch keeps only what tells the training domains apart, and so may put a new domain beside
the wrong ones. A fixed projection keeps similar domains close.
"""

import math

from torch import nn

from ...core.seeding import seeded

_MOST_COLUMNS = 64
_MOST_PIXELS_A_SIDE = 14


class RawInputs(nn.Sequential):
    """Stands in for a backbone (`proto_on_inputs`): a vector as it is, or an image averaged down to 14x14."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        sides = [min(side, _MOST_PIXELS_A_SIDE) for side in shape[1:]]
        if sides:
            super().__init__(nn.AdaptiveAvgPool2d((sides[0], sides[1])), nn.Flatten())
        else:
            super().__init__(nn.Flatten())
        self.n_outputs = shape[0] * math.prod(sides)


class Sketch(nn.Sequential):
    """An orthogonal projection of the raw inputs onto `size` columns. It is the same in every job."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        raw = RawInputs(shape)
        size = min(raw.n_outputs, _MOST_COLUMNS)
        with seeded(0):
            projection = nn.Linear(raw.n_outputs, size, bias=False)
            nn.init.orthogonal_(projection.weight)
        super().__init__(raw, projection.requires_grad_(False))
        self.size = size
