"""What adapting found at a site, in words that a user can act on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..adapters.screening import Screened
from ..adapters.site import SiteInputs
from ..algorithm.predicting import Predictor
from ..variants.encoder import DomainEncoder
from ..variants.erm import ERM
from .scoring import Predict

_PICTURE_BATCHES = 2  # of a support of pictures, only these are classified, since that is slow
_NAMED_CLASSES = 4
_USUAL_DISTANCE = 1.5


@dataclass(frozen=True)
class Findings:
    """Compares a model's predictions on a support before and after it adapted to that support.

    Attributes
    ----------
    trained : ERM
        The model's algorithm.
    classes : sequence of str
    screened : Screened
        It knows what was left out of the support.
    site : SiteInputs
    adapted : callable
        What adapting gave.
    before, after : Tensor of shape (inputs,)
        The predicted classes.
    """

    trained: ERM
    classes: Sequence[str]
    screened: Screened
    site: SiteInputs
    adapted: Predict
    before: Tensor
    after: Tensor

    @classmethod
    def of(
        cls, trained: ERM, classes: Sequence[str], screened: Screened, site: SiteInputs, adapted: Predict
    ) -> "Findings":
        """Classify the support with and without adapting."""
        are_vectors = len(trained.input_shape) == 1
        batches = list(itertools.islice(site, None if are_vectors else _PICTURE_BATCHES))
        unadapted = trained.unadapted()
        before = torch.cat([unadapted(x).argmax(1).cpu() for x in batches])
        after = torch.cat([adapted(x).argmax(1).cpu() for x in batches])
        return cls(trained, classes, screened, site, adapted, before, after)

    def summary(self) -> str:
        """A few sentences, a line each."""
        changed = float((self.before != self.after).double().mean())
        lines = [
            self._inputs(),
            self._distance(),
            f"Their predicted classes are {self._mix(self.after)}.",
            f"Adapting changed {changed:.0%} of those predictions.",
        ]
        return "\n".join(line for line in lines if line)

    def _inputs(self) -> str:
        sentence = f"Adapted to {self.screened.count} inputs"
        if self.site.labelled is not None:
            sentence += f" and {len(self.site.labelled.labels)} labels"
        if self.screened.copies:
            sentence += f", after leaving out {self.screened.copies} repeats"
        if self.trained.calibrator is not None and self.site.to_come is None:
            sentence += ", for inputs with the training mix of classes"
        return f"{sentence}."

    def _distance(self) -> str | None:
        encoder = getattr(self.trained, "encoder", None)
        prototype = self.adapted.code.prototype if isinstance(self.adapted, Predictor) else None
        if prototype is None or not isinstance(encoder, DomainEncoder) or len(encoder.prototypes) < 2:
            return None
        known = encoder.standardiser(encoder.prototypes).cpu()
        own = encoder.standardiser(prototype.mean).cpu()
        # Each one's nearest is itself, so the second nearest is its neighbour.
        usual_gap = float(torch.cdist(known, known).topk(2, largest=False).values[:, 1].mean())
        if usual_gap == 0:
            return None
        ratio = float((known - own).norm(dim=1).min()) / usual_gap
        verdict = "which is usual" if ratio <= _USUAL_DISTANCE else "so check some predictions"
        return f"The site is {ratio:.1f} times as far from the training sites as they are from each other, {verdict}."

    def _mix(self, predicted: Tensor) -> str:
        shares = torch.bincount(predicted, minlength=len(self.classes)) / len(predicted)
        commonest = shares.argsort(descending=True)[: int((shares > 0).sum())].tolist()
        parts = [f"{shares[label]:.0%} {self.classes[label]!r}" for label in commonest[:_NAMED_CLASSES]]
        if len(commonest) > _NAMED_CLASSES:
            parts.append(f"{shares[commonest[_NAMED_CLASSES:]].sum():.0%} in {len(commonest) - _NAMED_CLASSES} more")
        return ", ".join(parts)
