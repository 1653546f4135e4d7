"""The class step: fit one Gaussian per class to a new domain's features, and add their verdict to the logits.

A shift between domains moves each class's cluster of features, but mostly leaves it a cluster. The network's own
predictions tell roughly which inputs belong to which class. Expectation maximisation (EM) starts from those, and finds
where the clusters lie in this domain. Unlike plain EM, every E-step also counts the network's logits, which keeps each
cluster tied to its class. The Gaussians share one covariance, so their log-likelihood is linear in the features, and
can be added to the network's last layer.

Related work: T3A (Iwasawa and Matsuo, 2021), transductive LDA, and re-estimating the prior (Saerens et al., 2002).
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..data.feeding.support import Support
from .base import Adapter, Reference
from .layers import LastLayer
from .registry import register_adapter

_DIRECTIONS = 64  # EM works in this many principal directions of the features
_ROUNDS = 5
# The covariance's diagonal grows by this many times its mean. A covariance from a few hundred inputs is noisy, and
# without this the Gaussians would trust its thinnest directions and overrule the network.
_RIDGE = 4
_PRIOR_POINTS = 2  # each class gets this many imaginary points at the centre of the support
_PRIOR_SHARE = 0.05  # and its count grows by this share of an even count
# With about one input for each class, each input would make its own class. So the step fades for small supports,
# and counts half at this many inputs for each class.
_HALF_WEIGHT_POINTS = 2
# The weight of the class mix. At 0, EM splits a frequent class to fill the absent ones. At 1, it entrenches whatever
# bias the network has.
_MIX_WEIGHT = 0.75
# The Gaussians' likelihood ignores how rare a class was in training, and so pushes inputs into rare classes.
# `safe_classes` adds this share of the log of the training mix.
_PRIOR_WEIGHT = 0.5
_BISECTIONS = 16


@register_adapter
@dataclass(frozen=True)
class ClassStep(Adapter):
    """Moves the last linear layer towards the classes as they lie in the support.

    Parameters
    ----------
    strength : float
        The weight of the Gaussians' evidence, from 0 to 1.
    learns_mix : bool
        Whether the classes that are frequent in the support become more likely.
    """

    name = "classes"
    unshares_layers = True

    strength: float = 1.0
    learns_mix: bool = True

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        last = LastLayer.of(network, support)
        assert reference.class_mix is not None
        weight, bias = discriminant(last.features, last.logits, reference.class_mix, self.learns_mix)
        last.add(self.strength * weight, self.strength * bias)
        return network


@register_adapter
@dataclass(frozen=True)
class SafeClassStep(ClassStep):
    """The class step, made to respect rare classes and to leave the network no surer than it was.

    The Gaussians' evidence comes from the same features as the logits, so their sum counts much of it twice. The sum
    is therefore scaled down until its mean confidence on the support is that of the logits alone.

    Parameters
    ----------
    strength, learns_mix
        As for `ClassStep`.
    temperature : float
        The logits are divided by this at the end.
    """

    name = "safe_classes"

    temperature: float = 1.0

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        last = LastLayer.of(network, support)
        weight, bias = self.discriminant(last, reference)
        logits = last.logits.cpu().double()
        evidence = last.features.cpu().double() @ weight.T + bias
        factor = confidence_keeping_factor(logits, logits + self.strength * evidence)
        last.add(self.strength * weight, self.strength * bias)
        last.scale(factor / self.temperature)
        return network

    def discriminant(self, last: LastLayer, reference: Reference) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the evidence at full strength."""
        assert reference.class_mix is not None
        return discriminant(last.features, last.logits, reference.class_mix, self.learns_mix, _PRIOR_WEIGHT)


def confidence_keeping_factor(before: Tensor, after: Tensor) -> float:
    """The factor, at most 1, with which the logits `after` are on average as confident as the logits `before`."""

    def confidence(logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1).mean()

    wanted = confidence(before)
    low = 0.0
    high = 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if confidence(middle * after) > wanted:
            high = middle
        else:
            low = middle
    return high


@torch.autocast("cpu", enabled=False)
def discriminant(
    features: Tensor,
    logits: Tensor,
    training_mix: Tensor,
    learns_mix: bool = True,
    prior_weight: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The linear function of the features that is to be added to the logits.

    Parameters
    ----------
    features : Tensor of shape (inputs, width)
        What the last linear layer takes, for each input of the support.
    logits : Tensor of shape (inputs, classes)
        What it gives.
    training_mix : Tensor of shape (classes,)
        The share of each class in training.
    learns_mix : bool
        Whether the evidence includes the support's class mix.
    prior_weight : float
        The weight of the training mix in the evidence.

    Returns
    -------
    weight : Tensor of shape (classes, width)
    bias : Tensor of shape (classes,)
    """
    features = features.cpu().double()
    logits = logits.cpu().double()
    centre = features.mean(0)
    basis = _principal_directions(features - centre)
    points = (features - centre) @ basis.T
    # The covariance of a support of equal inputs would be zero, and could not be inverted.
    least_variance = 1e-6 * features.square().mean() + 1e-30

    mix_weight = _MIX_WEIGHT if learns_mix else 0.0
    gaussians = _Gaussians(points, training_mix.cpu().double(), least_variance, mix_weight, prior_weight)
    evidence = torch.zeros_like(logits)
    for _ in range(_ROUNDS):
        responsibilities = _e_step(logits, evidence)
        weight, bias = gaussians.m_step(responsibilities)
        evidence = points @ weight.T + bias

    # From the principal directions back to the features: points = (features - centre) @ basis.T
    weight = weight @ basis
    return weight, bias - weight @ centre


def _principal_directions(centred: Tensor) -> Tensor:
    """Orthonormal rows, of shape (directions, width)."""
    directions = torch.linalg.svd(centred.float(), full_matrices=False).Vh
    return directions[:_DIRECTIONS].double()


def _e_step(logits: Tensor, evidence: Tensor) -> Tensor:
    """Each input's probability of each class, by the network and the Gaussians together: (inputs, classes)."""
    return (logits + evidence).softmax(1)


class _Gaussians:
    """One Gaussian for each class of `points`, which are centred and of shape (inputs, directions)."""

    def __init__(
        self,
        points: Tensor,
        training_mix: Tensor,
        least_variance: Tensor,
        mix_weight: float,
        prior_weight: float,
    ) -> None:
        self.points = points
        self.training_mix = training_mix
        self.least_variance = least_variance
        self.mix_weight = mix_weight
        self.prior_weight = prior_weight
        self.scatter = points.T @ points

    def m_step(self, responsibilities: Tensor) -> tuple[Tensor, Tensor]:
        """Fit them to these class probabilities, and give the weight and bias of their evidence for each class.

        With means m_c and covariance Σ, the evidence for class c at the point z is

            trust · (zᵀ Σ⁻¹ m_c - m_cᵀ Σ⁻¹ m_c / 2
                     + mix_weight · log(share of c here / share of c in training)
                     + prior_weight · log(share of c in training))

        where `trust` grows from 0 to 1 with the size of the support.
        """
        inputs, classes = responsibilities.shape
        class_sizes = responsibilities.sum(0)
        class_sums = responsibilities.T @ self.points
        means = class_sums / (class_sizes + _PRIOR_POINTS)[:, None]
        covariance = self._covariance(means, class_sizes, class_sums)

        prior_size = _PRIOR_POINTS + _PRIOR_SHARE * inputs / classes
        log_mix_ratio = ((class_sizes + prior_size) / (inputs * self.training_mix + prior_size)).log()
        log_training_mix = (classes * self.training_mix).clamp(min=1e-3).log()
        log_prior = self.mix_weight * log_mix_ratio + self.prior_weight * log_training_mix
        trust = inputs**2 / (inputs**2 + (_HALF_WEIGHT_POINTS * classes) ** 2)

        weight = trust * torch.linalg.solve(covariance, means.T).T
        bias = trust * log_prior - (weight * means).sum(1) / 2
        return weight, bias

    def _covariance(self, means: Tensor, class_sizes: Tensor, class_sums: Tensor) -> Tensor:
        """Σ_i Σ_c r_ic (z_i - m_c)(z_i - m_c)ᵀ / n with the product multiplied out, and then a ridge."""
        between = means.T @ (class_sizes[:, None] * means)
        within = self.scatter - means.T @ class_sums - class_sums.T @ means + between
        covariance = within / len(self.points)
        diagonal = covariance.diagonal()
        diagonal.add_(_RIDGE * diagonal.mean() + self.least_variance)
        return covariance
