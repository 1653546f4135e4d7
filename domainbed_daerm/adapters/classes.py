"""Class evidence: one Gaussian for each class, fitted to a new site's features.

A shift between domains moves each class's cluster of features, but mostly leaves it a cluster. The network's own
predictions tell roughly which inputs belong to which class. Expectation maximisation (EM) starts from those, and finds
where the clusters lie in this domain. Unlike plain EM, every E-step also counts the network's logits, which keeps each
cluster tied to its class. The Gaussians share one covariance, so their log-likelihood is linear in the features, and
can be added to the network's last layer.

Related work: T3A (Iwasawa and Matsuo, 2021) and transductive LDA.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_DIRECTIONS = 64  # EM works in this many principal directions of the features
_ROUNDS = 5
# The covariance's diagonal grows by this many times its mean. A covariance from a few hundred inputs is noisy, and
# without this the Gaussians would trust its thinnest directions and overrule the network.
_RIDGE = 4
_PRIOR_POINTS = 2  # each class gets this many imaginary points at the centre of the support
_PRIOR_SHARE = 0.05  # and its count grows by this share of an even count
# With about one input for each class, each input would make its own class. So the evidence fades for small supports,
# and counts half at this many inputs for each class.
_HALF_WEIGHT_POINTS = 2
# EM's weight for the class mix that it finds. At 0, it splits a frequent class to fill the absent ones. At 1, it
# entrenches whatever bias the network has.
_MIX_WEIGHT = 0.75
# And its weight for the training mix. The Gaussians ignore how rare a class was, and so push inputs into rare classes.
_PRIOR_WEIGHT = 0.5


def class_evidence(features: Tensor, logits: Tensor, training_mix: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The Gaussians' log-likelihoods, as a linear function of the features, and apart from them the mix that EM found.

    Parameters
    ----------
    features : Tensor of shape (inputs, width)
        What the last linear layer takes, for each input of the support.
    logits : Tensor of shape (inputs, classes)
        What it gives.
    training_mix : Tensor of shape (classes,)
        The share of each class in training.
    labels : Tensor
        The known classes of the first inputs. It may be empty.

    Returns
    -------
    matrix : Tensor of shape (classes, width + 1)
        The weights, and in the last column the bias.
    mix_bias : Tensor of shape (classes,)
        What to add to that bias for inputs that have the support's class mix.
    """
    features = features.double()
    logits = logits.double()
    centre = features.mean(0)
    basis = _principal_directions(features - centre)
    points = (features - centre) @ basis.T
    # The covariance of a support of equal inputs would be zero, and could not be inverted.
    gaussians = _Gaussians(points, least_variance=1e-6 * features.square().mean() + 1e-30)
    inputs, classes = logits.shape
    trust = inputs**2 / (inputs**2 + (_HALF_WEIGHT_POINTS * classes) ** 2)

    training_mix = training_mix.double()
    training_bias = _PRIOR_WEIGHT * (classes * training_mix).clamp(min=1e-3).log()
    prior_size = _PRIOR_POINTS + _PRIOR_SHARE * inputs / classes

    evidence = torch.zeros_like(logits)
    for _ in range(_ROUNDS):
        responsibilities = (logits + evidence).softmax(1)
        responsibilities[: len(labels)] = one_hot(labels, classes).double()
        weight, bias = gaussians.fit(responsibilities)
        mix_ratio = (responsibilities.sum(0) + prior_size) / (inputs * training_mix + prior_size)
        mix_bias = _MIX_WEIGHT * mix_ratio.log()
        evidence = trust * (points @ weight.T + bias + mix_bias + training_bias)

    # From the principal directions back to the features: points = (features - centre) @ basis.T
    weight = weight @ basis
    return trust * torch.column_stack([weight, bias - weight @ centre]), trust * mix_bias


def _principal_directions(centred: Tensor) -> Tensor:
    """Orthonormal rows, of shape (directions, width)."""
    directions = torch.linalg.svd(centred.float(), full_matrices=False).Vh
    return directions[:_DIRECTIONS].double()


class _Gaussians:
    """One Gaussian for each class of `points`, which are centred and of shape (inputs, directions)."""

    def __init__(self, points: Tensor, least_variance: Tensor) -> None:
        self.points = points
        self.least_variance = least_variance
        self.scatter = points.T @ points

    def fit(self, responsibilities: Tensor) -> tuple[Tensor, Tensor]:
        """Fit them to these class probabilities, and give the weight and the bias of their log-likelihoods.

        With means m_c and covariance Σ, that of class c at the point z is zᵀ Σ⁻¹ m_c - m_cᵀ Σ⁻¹ m_c / 2.
        """
        class_sizes = responsibilities.sum(0)
        class_sums = responsibilities.T @ self.points
        means = class_sums / (class_sizes + _PRIOR_POINTS)[:, None]
        weight = torch.linalg.solve(self._covariance(means, class_sizes, class_sums), means.T).T
        return weight, -(weight * means).sum(1) / 2

    def _covariance(self, means: Tensor, class_sizes: Tensor, class_sums: Tensor) -> Tensor:
        """Σ_i Σ_c r_ic (z_i - m_c)(z_i - m_c)ᵀ / n with the product multiplied out, and then a ridge."""
        between = means.T @ (class_sizes[:, None] * means)
        within = self.scatter - means.T @ class_sums - class_sums.T @ means + between
        covariance = within / len(self.points)
        diagonal = covariance.diagonal()
        diagonal.add_(_RIDGE * diagonal.mean() + self.least_variance)
        return covariance
