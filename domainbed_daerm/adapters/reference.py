"""Measuring the statistics of the training domains that adapting uses."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from . import moments
from .base import Reference
from .layers import sharing_copy

_FITTING_ROUNDS = 20
# Each class gets this many imaginary inputs, since a small sample misses some classes by chance.
_PRIOR_INPUTS = 2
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
    class_sizes = probabilities.sum(0) + _PRIOR_INPUTS
    reference = Reference(class_sizes / class_sizes.sum(), moments.measure(network, batches) if with_norms else None)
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
