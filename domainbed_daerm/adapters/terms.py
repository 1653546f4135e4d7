"""The terms whose weighted sum is an adapted network's logits.

    logits(x) = Σ_t strength_t · term_t(x),   strength_t = Σ_g weights[t, g] · gate_g

A site is seen in one view or in two. The *plain* view is the network as it was trained. The *fitted* view has the
site's prototype, and its columns or batch norms are matched. Where there is only one, it is the fitted view. Every
term is linear in the features that the views' last layers take, so the sum folds back into those layers.

To add a term, put its name at the end of `TERMS` and its matrix at the end of those in `Views.terms`. It starts with
the weight 0, also in stored models, and `calibrate: auto` then fits it to each dataset. In its test file, add
to `NEEDS` a kind of site that loses without it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from .base import Reference
from .layers import LastLayer
from .moments import share_due_to_classes
from .site import SiteInputs

TERMS = ("logits", "fitted logits", "evidence", "fitted evidence", "site mix", "training mix")
GATES = ("always", "no clusters", "narrow mix")

_OF_THE_FITTED_VIEW = [TERMS.index("fitted logits"), TERMS.index("fitted evidence")]
_MIX_ROUNDS = 15
_MIX_PRIOR_SHARE = 0.02  # of the inputs; so many imaginary ones have the training mix, and one more for each class
_RARE = 0.01  # in the log of a mix, this share of an even one is added to each class
_ENOUGH_FOR_EACH_CLASS = 4  # from so many inputs to come, their mix counts as known
_FAINT_EVIDENCE = 0.3  # where the evidence has this variance over a support, the gate "no clusters" is half open


@dataclass(frozen=True)
class Terms:
    """The terms for one site.

    Attributes
    ----------
    matrices : Tensor of shape (terms, classes, width)
        Each of `TERMS`, as a linear function of `Views.features`.
    gates : Tensor of shape (gates,)
        The value of each of `GATES`.
    """

    matrices: Tensor
    gates: Tensor

    def summed(self, weights: Tensor) -> Tensor:
        """The weighted sum, as a matrix of shape (classes, width)."""
        return torch.einsum("t,tcw->cw", strengths(weights, self.gates), self.matrices)

    def values(self, features: Tensor) -> Tensor:
        """What each term gives for these rows of features, in the shape (rows, classes, terms)."""
        return torch.einsum("rw,tcw->rct", features, self.matrices)


class Views:
    """What one or two networks make of a site's support.

    Parameters
    ----------
    networks : sequence of torch.nn.Module
        Sharing copies: the plain view if there is one, and then the fitted view.
    site : SiteInputs
    reference : Reference

    Attributes
    ----------
    features : Tensor of shape (inputs, width)
        For any labelled inputs and then for the support: each view's features, with a 1 after them for its bias.
    logits : Tensor of shape (inputs, classes)
        Those of the first view.
    """

    def __init__(self, networks: Sequence[nn.Module], site: SiteInputs, reference: Reference) -> None:
        assert reference.class_mix is not None
        self.training_mix = reference.class_mix.float().cpu().clamp(min=1e-6)
        self.labels = site.labelled.labels if site.labelled else torch.zeros(0, dtype=torch.long)
        batches = [*(site.labelled.batches if site.labelled else ()), *site]
        self.last_layers = [LastLayer.of(network, batches) for network in networks]
        self.features = _side_by_side(self.last_layers)
        self.logits = self.last_layers[0].logits

        with torch.autocast("cpu", enabled=False):
            support_logits = self.logits[len(self.labels) :]
            self.size = len(support_logits)
            self.support_mix = estimated_mix(support_logits, self.training_mix)
            # Without the class means of vectors, a narrow mix has to be taken for real.
            self.due_to_classes = 1.0
            if len(networks) > 1:
                mean = torch.cat(list(site)).mean(0)
                self.due_to_classes = share_due_to_classes(mean, support_logits.softmax(1).mean(0), reference)
            self._site_matrices, self._mix_biases = self._logits_and_evidence()

            # A shift leaves the classes' clusters apart. A support of one class, or a tiny one, has no clusters.
            evidence = self._site_matrices[2 : 2 + len(networks)] @ self.features.T
            variance = float((evidence - evidence.mean(1, keepdim=True)).var(2, unbiased=False).mean())
            self.no_clusters = 2 * _FAINT_EVIDENCE / (_FAINT_EVIDENCE + variance)

    def features_of(self, batches: Sequence[Tensor]) -> Tensor:
        """`features`, for other inputs."""
        return _side_by_side([LastLayer.of(last.network, batches) for last in self.last_layers])

    def logits_of(self, batches: Iterable[Tensor]) -> Tensor:
        """`logits`, for other inputs."""
        return torch.cat([self.last_layers[0].network(x) for x in batches]).float().cpu()

    def terms(self, logits_to_come: Tensor) -> Terms:
        """The terms for classifying inputs like those that have these `logits_of`. With no rows, they are unknown."""
        classes = len(self.training_mix)
        mix = estimated_mix(logits_to_come, self.training_mix)

        known = min(len(logits_to_come) / (_ENOUGH_FOR_EACH_CLASS * classes), 1)
        matrices = self._site_matrices.clone()
        matrices[2:, :, -1] += known * self._mix_biases

        # What was learnt from a support misleads where the inputs to come have other classes. If those are unknown,
        # the support differs from them only as far as its mix is real, and not the effect of a shift.
        mismatch = self._mismatch(logits_to_come) * max(known, self.due_to_classes)
        matrices[1:] *= (1 - mismatch) ** 3
        if len(self.last_layers) > 1:
            # The fitted view takes the support to have the training mix, and so mistakes another mix for a shift.
            matrices[_OF_THE_FITTED_VIEW] *= 1 - self.due_to_classes * self._narrowness()

        floor = _RARE / classes
        biases = torch.zeros(2, *matrices.shape[1:])
        biases[0, :, -1] = ((mix + floor) / (self.training_mix + floor)).log()
        biases[1, :, -1] = (classes * (self.training_mix + floor)).log()

        narrow_mix = self.no_clusters * 2 * _total_variation(mix, self.training_mix)
        return Terms(torch.cat([matrices, biases]), torch.tensor([1.0, self.no_clusters, narrow_mix]))

    def folded(self, matrix: Tensor) -> nn.Module:
        """The module whose logits are `features @ matrix.T`. It uses up the views."""
        parts = matrix.split([last.features.shape[1] + 1 for last in self.last_layers], 1)
        networks = [last.replaced_by(part) for last, part in zip(self.last_layers, parts)]
        return networks[0] if len(networks) == 1 else SumOfViews(networks).eval()

    def _narrowness(self) -> float:
        """How far the support's mix is from the training mix: 0 if not at all, and 1 if it is all the rarest class."""
        return _total_variation(self.support_mix, self.training_mix) / (1 - float(self.training_mix.min()))

    def _mismatch(self, logits_to_come: Tensor) -> float:
        """How far the support's mix is from that of a sample of its size of the inputs to come, beyond chance."""
        mix = estimated_mix(logits_to_come, self.training_mix, worth=min(self.size, len(logits_to_come)))
        mean_errors = (2 / math.pi * self.size * mix * (1 - mix)).sqrt() / (self.size + len(mix))
        by_chance = float(mean_errors.sum()) / 2
        return max(_total_variation(self.support_mix, mix) - by_chance, 0) / (1 - by_chance)

    def _logits_and_evidence(self) -> tuple[Tensor, Tensor]:
        """The first four terms, and each evidence's mix. The second term is what the fitted view adds to the first."""
        classes = len(self.training_mix)
        matrices = torch.zeros(4, classes, self.features.shape[1])
        mix_biases = torch.zeros(2, classes)
        start = 0
        for number, last in enumerate(self.last_layers):
            own_columns = slice(start, start + last.features.shape[1] + 1)
            evidence, mix_biases[number] = class_evidence(last.features, last.logits, self.training_mix, self.labels)
            matrices[number, :, own_columns] = last.matrix
            matrices[2 + number, :, own_columns] = evidence
            start = own_columns.stop
        if len(self.last_layers) > 1:
            matrices[1] -= matrices[0]
        return matrices, mix_biases


class SumOfViews(nn.Module):
    """Adds up the logits of several networks."""

    def __init__(self, views: Sequence[nn.Module]) -> None:
        super().__init__()
        self.views = nn.ModuleList(views)

    def forward(self, x: Tensor) -> Tensor:
        """The logits."""
        return torch.stack([view(x) for view in self.views]).sum(0)


def strengths(weights: Tensor, gates: Tensor) -> Tensor:
    """Each term's strength, for one support's gates or for a row of them for each of several.

    A gate can turn a term off, but not round: on a site unlike all rehearsals, that would swap the classes. Only the
    training mix may be subtracted.
    """
    summed = gates @ weights.T
    may_be_negative = torch.tensor([term == "training mix" for term in TERMS], device=summed.device)
    return torch.where(may_be_negative | (summed >= 0), summed, 0)  # `clamp` has no gradient at 0, where a term starts


def estimated_mix(logits: Tensor, training_mix: Tensor, worth: int | None = None) -> Tensor:
    """The class mix of the inputs with these logits, by EM (Saerens et al., 2002). Few inputs give the training mix.

    Parameters
    ----------
    logits : Tensor of shape (inputs, classes)
    training_mix : Tensor of shape (classes,)
    worth : int, optional
        The inputs count as only this many.
    """
    inputs = len(logits) if worth is None else worth
    imaginary = len(training_mix) + _MIX_PRIOR_SHARE * inputs
    probabilities = logits.softmax(1)
    mix = training_mix
    for _ in range(_MIX_ROUNDS):
        mean_shares = normalize(probabilities * (mix / training_mix), p=1).sum(0) / max(len(logits), 1)
        mix = (inputs * mean_shares + imaginary * training_mix) / (inputs + imaginary)
    return mix


def _total_variation(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().sum()) / 2


def _side_by_side(last_layers: Sequence[LastLayer]) -> Tensor:
    return torch.cat([pad(last.features, (0, 1), value=1.0) for last in last_layers], 1)


# Class evidence: one Gaussian for each class, fitted to a new site's features.
#
# A shift between domains moves each class's cluster of features, but mostly leaves it a cluster. The network's own
# predictions tell roughly which inputs belong to which class. Expectation maximisation (EM) starts from those, and
# finds where the clusters lie in this domain. Unlike plain EM, every E-step also counts the network's logits, which
# keeps each cluster tied to its class. The Gaussians share one covariance, so their log-likelihood is linear in the
# features, and can be added to the network's last layer.
#
# Related work: T3A (Iwasawa and Matsuo, 2021) and transductive LDA.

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
