"""The terms whose weighted sum is an adapted network's logits.

    logits(x) = Σ_t strength_t · term_t(x),   strength_t = Σ_g weights[t, g] · gate_g

A site is seen in one view or in two. The *plain* view is the network as it was trained. The *fitted* view has the
site's prototype, and its columns or batch norms are matched. Where there is only one, it is the fitted view. Every
term is linear in the features that the views' last layers take, so the sum folds back into those layers.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from .base import Reference
from .classes import class_evidence
from .columns import share_due_to_classes
from .layers import LastLayer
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
    return torch.cat([summed[..., :-1].clamp(min=0), summed[..., -1:]], -1)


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
