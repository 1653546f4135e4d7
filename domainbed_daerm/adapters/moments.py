"""The statistics of the training sites, and matching a site's batch norms and columns to them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .base import Reference
from .layers import sharing_copy, unshare

# Making the early batch norms see a new domain as if it had the training domains' moments.
#
# Early layers respond to style and late ones to classes. Matching the late ones too would erase a real difference in
# the class mix, so only the first half is matched. After AdaBN (Li et al., 2016) and Schneider et al. (2020).

_SHARE = 0.5  # of the way from the training domains' moments to the support's
_PRIOR_INPUTS = 4  # a support of this size goes only half as far


def early_norms(network: nn.Module) -> list[Any]:
    """The first half of the network's batch norms. In a ResNet, those are the ones up to stage 2."""
    norms = [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.running_mean is not None]
    first_half = norms[: (len(norms) + 1) // 2]
    return [norm for norm in first_half if norm.affine]


def measure(network: nn.Module, batches: Iterable[Tensor]) -> Tensor:
    """The mean and deviation of the inputs of all early norms, side by side, in the shape (2, channels)."""
    tallies = _tally_inputs(network, batches, before_each_norm=lambda number, tally: None)
    return torch.cat([tally.moments() for tally in tallies], 1)


def match(network: nn.Module, batches: Iterable[Tensor], training_moments: Tensor) -> None:
    """Change each early norm so that it acts on m₀ + (x - m) · s₀ / s in place of its input x.

    m₀ and s₀ are the training domains' mean and deviation, and m and s lie halfway from those to the batches' own.
    A norm's input depends on the norms before it. So each norm is set from the batches so far, at the moment when the
    next batch reaches it. That takes one pass, and the memory of one batch.
    """
    norms = early_norms(network)
    moments_by_norm = training_moments.split([norm.num_features for norm in norms], 1)
    trained_weights = [norm.weight for norm in norms]
    trained_means = [norm.running_mean for norm in norms]
    for norm in norms:
        unshare(norm)

    def set_norm(number: int, tally: _Tally) -> None:
        training_mean, training_deviation = moments_by_norm[number]
        share = _SHARE * tally.inputs / (tally.inputs + _PRIOR_INPUTS)
        mean, deviation = moments_by_norm[number].lerp(tally.moments(), share)
        # A channel that never varied in training keeps its scale.
        scale = torch.where(training_deviation > 0, training_deviation / deviation, torch.ones_like(mean))
        norms[number].weight.copy_(trained_weights[number] * scale)
        norms[number].running_mean.copy_(mean + (trained_means[number] - training_mean) / scale)

    _tally_inputs(network, batches, before_each_norm=set_norm)


class _Tally:
    """The running mean and deviation of each channel of one norm's inputs."""

    def __init__(self) -> None:
        self.inputs = 0
        self.mean = torch.zeros(())
        self.variance = torch.zeros(())

    def add(self, x: Tensor) -> None:
        """The moments are merged as by Chan et al. (1979). Sums of squares would need float64, which MPS lacks."""
        all_but_channels = [0, *range(2, x.dim())]
        variance, mean = torch.var_mean(x.float(), all_but_channels, unbiased=False)
        self.inputs += len(x)
        share = len(x) / self.inputs
        gap = mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * gap.square()
        self.mean = self.mean + share * gap

    def moments(self) -> Tensor:
        return torch.stack([self.mean, self.variance.sqrt()])


class _PassedAllEarlyNorms(Exception):
    """Ends a forward pass, since the later layers are not needed."""


def _tally_inputs(
    network: nn.Module,
    batches: Iterable[Tensor],
    before_each_norm: Callable[[int, _Tally], None],
) -> list[_Tally]:
    norms = early_norms(network)
    tallies = [_Tally() for _ in norms]

    def on_reaching(number: int, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        tallies[number].add(inputs[0])
        before_each_norm(number, tallies[number])
        if all(tally.inputs == tallies[0].inputs for tally in tallies):
            raise _PassedAllEarlyNorms

    with ExitStack() as hooks:
        for number, norm in enumerate(norms):
            hooks.enter_context(norm.register_forward_pre_hook(functools.partial(on_reaching, number)))
        for x in batches:
            # In full precision, so that a stored model finds the moments that training found.
            with suppress(_PassedAllEarlyNorms), torch.autocast(x.device.type, enabled=False):
                network(x)
    return tallies


# For vectors: moving a site's columns to where the training sites had theirs.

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


# Measuring the statistics of the training domains that adapting uses.

_FITTING_ROUNDS = 20
# Each class gets this many imaginary inputs, since a small sample misses some classes by chance.
_PRIOR_OF_A_CLASS = 2
# With one training domain, nothing shows how large offsets are. They are then taken to be half of an input's deviation.
_USUAL_OFFSET_NOISE = 4.0


@torch.no_grad()
def measure_reference(network: nn.Module, domains: Iterable[Iterable[Tensor]], with_norms: bool) -> Reference:
    """Measure the statistics on some training inputs. The network's predictions stand in for their labels.

    Parameters
    ----------
    network : torch.nn.Module
        Maps a batch to logits. It is left as it is.
    domains : iterable of iterables of Tensor
        For each training domain, some batches on the network's device.
    with_norms : bool
        Whether to measure `moments` too, which takes a second pass.
    """
    batches_by_domain = [list(batches) for batches in domains]
    batches = [x for own_batches in batches_by_domain for x in own_batches]
    network = sharing_copy(network)
    probabilities = torch.cat([network(x).float().softmax(1) for x in batches])
    class_sizes = probabilities.sum(0) + _PRIOR_OF_A_CLASS
    reference = Reference(class_sizes / class_sizes.sum(), measure(network, batches) if with_norms else None)
    if batches[0].dim() != 2:
        return reference

    rows_by_domain = [torch.cat(own_batches) for own_batches in batches_by_domain]
    positions = torch.cat([torch.full((len(rows),), number) for number, rows in enumerate(rows_by_domain)])
    classes = probabilities.shape[1]
    class_means, offset_noise = fit_class_means(torch.cat(batches), probabilities.argmax(1), positions, classes)
    return dataclasses.replace(
        reference,
        column_moments=_column_moments(rows_by_domain),
        class_means=class_means,
        offset_noise=offset_noise,
    )


def _column_moments(rows_by_domain: list[Tensor]) -> Tensor:
    means = torch.stack([rows.mean(0) for rows in rows_by_domain])
    variances = torch.stack([(rows - mean).square().mean(0) for rows, mean in zip(rows_by_domain, means)])
    return torch.stack([means.mean(0), variances.mean(0), means.var(0, unbiased=False)])


def fit_class_means(x: Tensor, labels: Tensor, domains: Tensor, classes: int) -> tuple[Tensor, float]:
    """Fit x = M[label] + o[domain] by least squares, with offsets o that average to zero.

    Plain class means would take on the offsets of the domains in which each class is frequent.

    Parameters
    ----------
    x : Tensor of shape (inputs, columns)
    labels, domains : Tensor of shape (inputs,)
    classes : int

    Returns
    -------
    class_means : Tensor of shape (classes, columns)
        M. A class without inputs gets the mean of all.
    offset_noise : float
        The variance that the fit leaves, over the variance of the offsets.
    """
    points = x.cpu().double()
    centre = points.mean(0)
    points = points - centre
    labels = labels.cpu().long()
    domain_names, domains = domains.cpu().unique(return_inverse=True)

    # A round needs only these means and shares, so it does not pass over the points again.
    domain_count = len(domain_names)
    plain_class_means = _means_by(labels, classes, points)
    plain_domain_means = _means_by(domains, domain_count, points)
    counts = torch.bincount(labels * domain_count + domains, minlength=classes * domain_count)
    counts = counts.reshape(classes, domain_count).double()
    domain_mix_of_class = counts / counts.sum(1, keepdim=True).clamp(min=1)
    class_mix_of_domain = (counts / counts.sum(0)).T

    offsets = torch.zeros_like(plain_domain_means)
    for _ in range(_FITTING_ROUNDS):
        class_means = plain_class_means - domain_mix_of_class @ offsets
        offsets = plain_domain_means - class_mix_of_domain @ class_means
        offsets -= offsets.mean(0)

    unexplained = float((points - class_means[labels] - offsets[domains]).square().mean())
    offset_variance = float(offsets.square().mean())
    offset_noise = unexplained / offset_variance if offset_variance > 0 else _USUAL_OFFSET_NOISE
    return (class_means + centre).to(x), offset_noise


def _means_by(groups: Tensor, group_count: int, points: Tensor) -> Tensor:
    sums = points.new_zeros(group_count, points.shape[1]).index_add_(0, groups, points)
    sizes = torch.bincount(groups, minlength=group_count)
    return sums / sizes.clamp(min=1)[:, None]
