"""Fitting one Gaussian per class to a new domain's features, by EM from the network's own predictions.

Related: T3A (Iwasawa and Matsuo, 2021), transductive LDA, and the prior's re-estimation of Saerens et al. (2002).
"""

import torch
from torch import Tensor

_DIRECTIONS, _ROUNDS = 64, 5
_RIDGE = 4  # mean variances, added to the shared covariance's diagonal
_PRIOR_POINTS = 2  # at the centre, in each class's mean and in its count
_FEW = 2  # points for each class, at which the step counts half. With about one, each point would make its own class
_MIX_WEIGHT = 0.75  # without the mix, EM splits a frequent class to fill the absent ones; in full, it entrenches a bias


@torch.autocast("cpu", enabled=False)
def discriminant(features: Tensor, logits: Tensor, training_mix: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear function of the features, which is to be added to the logits."""
    features, logits, training_mix = (tensor.cpu().double() for tensor in (features, logits, training_mix))
    centre, (count, classes) = features.mean(0), logits.shape
    basis = torch.linalg.svd((features - centre).float(), full_matrices=False)[2][:_DIRECTIONS].double()
    z, added = (features - centre) @ basis.T, torch.zeros_like(logits)
    scatter, floor = z.T @ z, _PRIOR_POINTS + 0.05 * count / classes
    trust = count**2 / (count**2 + (_FEW * classes) ** 2)
    least = 1e-6 * features.square().mean() + 1e-30  # for a support of equal inputs
    for _ in range(_ROUNDS):
        shares = (logits + added).softmax(1)
        sizes, sums = shares.sum(0), shares.T @ z
        means = sums / (sizes + _PRIOR_POINTS)[:, None]
        within = (scatter - means.T @ sums - sums.T @ means + means.T @ (sizes[:, None] * means)) / count
        within.diagonal().add_(_RIDGE * within.diagonal().mean() + least)
        weight = trust * torch.linalg.solve(within, means.T).T
        bias = (
            trust * _MIX_WEIGHT * ((sizes + floor) / (count * training_mix + floor)).log() - (weight * means).sum(1) / 2
        )
        added = z @ weight.T + bias
    weight = weight @ basis
    return weight, bias - weight @ centre
