"""For vectors: moving a site's columns to where the training sites had theirs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .base import Reference

_PRIOR_ROWS = 8  # a support of this size moves the columns half of the way
_VARIANCE_FLOOR = 0.1  # times a column's variance in training; a column that is constant at a site is not blown up
_OFFSET_ROUNDS = 6


class ColumnShift(nn.Module):
    """`x * scale + shift`, with a number for each column."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, x: Tensor) -> Tensor:
        """The moved rows."""
        return torch.addcmul(self.shift, x, self.scale)


def matching(x: Tensor, column_moments: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the shift that give the rows `x` of one site the means and variances of a usual training site.

    This takes the site to have the training mix of classes. Where it has not, the `Calibrator` relies on it less.

    Parameters
    ----------
    x : Tensor of shape (rows, columns)
    column_moments : Tensor of shape (3, columns)
        See `Reference`.
    """
    usual_mean, usual_variance, variance_between = column_moments.to(x)
    share = len(x) / (len(x) + _PRIOR_ROWS)
    own_mean = x.mean(0)
    mean = usual_mean.lerp(own_mean, share)
    variance = usual_variance.lerp((x - own_mean).square().mean(0), share)
    floor = _VARIANCE_FLOOR * (usual_variance + variance_between) + torch.finfo(x.dtype).tiny
    scale = ((usual_variance + floor) / (variance + floor)).sqrt()
    return scale, usual_mean - scale * mean


def offset_of(x: Tensor, network: Callable[[Tensor], Tensor], reference: Reference, share: float) -> Tensor:
    """The constant o that a site adds to its rows `x`, as a new microphone or sensor may.

    Their mean is o + Σ_c p_c · M_c, where M_c is the mean of class c in training and p is the site's class mix. So
    this estimates p from the network's predictions, solves for `share` of o, and repeats.
    """
    assert reference.class_means is not None and reference.offset_noise is not None
    trust = len(x) / (len(x) + reference.offset_noise)  # the mean of a small support is mostly noise
    class_means = reference.class_means.to(x)
    offset = torch.zeros_like(x[0])
    for _ in range(_OFFSET_ROUNDS):
        class_mix = network(x - offset).softmax(1).mean(0).to(x)
        offset = share * trust * (x.mean(0) - (class_mix[:, None] * class_means).sum(0))
    return offset


def share_due_to_classes(mean: Tensor, class_mix: Tensor, reference: Reference) -> float:
    """How much of a site's distance from the training sites its class mix explains, from 0 to 1.

    A network predicts a narrow mix both for a site that has one and for a site that is shifted. Only in the first
    case is the site's `mean` near that of the predicted classes.
    """
    assert reference.class_means is not None and reference.class_mix is not None
    class_means = reference.class_means.cpu().double()
    mean = mean.cpu().double()
    distance = (mean - reference.class_mix.cpu().double() @ class_means).square().sum()
    left_over = (mean - class_mix.double() @ class_means).square().sum()
    return max(1 - float(left_over / distance.clamp(min=1e-30)), 0.0)
