"""A trained model at a new site: preparing the site's inputs, saying what adapting found, and classifying."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..adapters.site import Labelled, Screened, SiteInputs
from ..algorithm.predicting import Predictor, Prototype
from ..core.devices import device_of, usual_modes
from ..core.errors import DaermError, few, warn
from ..core.progress import progress
from ..data.dataset import Domain
from ..data.feed import Support
from ..data.in_memory import of_one_site
from ..data.inputs import Inputs, TensorInputs
from ..data.intake import Intake
from ..data.names import spelt_as_in
from ..data.sites import Unlabelled
from ..data.standardizing import warn_by_site
from ..settings.declared import Settings
from ..variants.encoder import DomainEncoder
from ..variants.erm import ERM
from .scoring import Predict

# From a site's raw inputs to what a trained algorithm adapts to.

_SCREENED_VALUES = 2_000_000
_MOST_LABELS = 2000  # with more, it is better to train again


class SitePreparer:
    """Prepares the inputs of the site that has this `intake`, for the algorithm `trained`."""

    def __init__(self, trained: ERM, intake: Intake) -> None:
        self.intake = intake
        self.shape = trained.input_shape
        self.support_size = trained.settings.proto_points
        self.like = next(trained.network.parameters())

    def screened(self, batches: Iterable[Tensor]) -> Screened:
        """A standardised support without its junk.

        Vectors are cheap, so more of them are screened than are used. A warning then names all of the junk.
        """
        looked_at = self.support_size
        if len(self.shape) == 1:
            looked_at = max(looked_at, _SCREENED_VALUES // max(self.shape[0], 100))
        sample = Support(map(self.intake.standardised, batches)).sample(looked_at, self.like)
        return Screened(sample, self.intake.input_size, self.support_size)

    def sample_of(self, inputs: Inputs) -> list[Tensor]:
        """As many of the inputs as a support has, drawn at random, in batches for the network."""
        return self._for_network(inputs.take(_some_rows(len(inputs), self.support_size)))

    def labelled(self, domain: Domain) -> Labelled:
        """The labelled inputs, in batches for the network."""
        domain = domain.take(_some_rows(len(domain), _MOST_LABELS))
        batches = self._for_network(domain.inputs)
        if not all(batch.isfinite().all() for batch in batches):
            raise DaermError("The labelled inputs are not finite. Check them for NaN or infinity.")
        return Labelled(batches, torch.as_tensor(domain.labels).long())

    def _for_network(self, inputs: Inputs) -> list[Tensor]:
        batches = self.intake.read(inputs, self.like.device, "Adapting")
        return [self.intake.for_network(x).to(self.like) for x in batches]


def _some_rows(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


# What adapting found at a site, in words that a user can act on.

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
            f"The inputs' predicted classes are {self._mix(self.after)}.",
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


# What `Model.adapt` gives.


class SiteModel(nn.Module):
    """A plain module from one site's inputs to their logits. A prediction does not depend on the rest of its batch.

    Parameters
    ----------
    network : callable
        Maps a batch, in the units of the training data, to logits.
    intake, settings, labels
        Those of the model. The intake has the site's limits.
    summary : str
        What adapting found, in words.
    prototype : Prototype or None
        The site's, if the algorithm has prototypes.
    """

    def __init__(
        self,
        network: Callable[[Tensor], Tensor],
        intake: Intake,
        settings: Settings,
        labels: np.ndarray,
        summary: str,
        prototype: Prototype | None,
    ) -> None:
        super().__init__()
        self.network = network
        self.intake = intake
        self.settings = settings
        self.labels = labels
        self.summary = summary
        self.prototype = prototype

    def forward(self, x: Tensor) -> Tensor:
        """The logits of a batch, as `Model.preprocess` gives it."""
        return self.network(x)

    def predict(self, x: Any) -> np.ndarray:
        """The most likely of `labels` for each input.

        Parameters
        ----------
        x
            Inputs of this site, in any form that `Model.predict` takes.
        """
        return self.labels[self.predict_proba(x).argmax(1)]

    @usual_modes()
    def predict_proba(self, x: Any) -> np.ndarray:
        """A row for each input, with the probability of each of `labels`.

        Parameters
        ----------
        x
            Inputs of this site, in any form that `Model.predict` takes.
        """
        inputs = of_one_site(x, self.intake, self.settings)
        return self.probabilities_of(inputs, np.arange(len(inputs.names)), warn)

    @torch.no_grad()
    def probabilities_of(self, inputs: Unlabelled, rows: np.ndarray, doubt: Callable[[str], None]) -> np.ndarray:
        """`predict_proba` for these rows of inputs that have been opened. `doubt` is told what is not believed."""
        own = inputs.inputs.take(rows)
        if self.intake.has_limits:
            x, doubts = self.intake.without_foreign_columns(own.read(np.arange(len(own))))
            for sentence in doubts + self.intake.wild_cells(x, lambda row: inputs.names[rows[row]]):
                doubt(sentence)
            own = TensorInputs(x)
        batches = self.intake.read(own, device_of(self), "Predicting")
        probabilities = torch.cat([self(x).cpu() for x in batches]).double().softmax(1).numpy()
        if not np.isfinite(probabilities).all():
            raise DaermError("Some predictions are NaN. Check that the inputs are scaled as in training.")
        return probabilities


# Adapt to each site's unlabelled inputs, and classify them. `daerm predict` and `Model.predict` both do that here.

RowsBySite = dict[str | None, np.ndarray]


@dataclass(frozen=True)
class Site:
    """A site's name, its rows among the inputs and among the support, and what has been found to look wrong."""

    name: str | None
    rows: np.ndarray
    support_rows: np.ndarray
    doubts: list[str] = field(default_factory=list)


class Predictions(NamedTuple):
    """Each input's class probabilities, and what adapting found at each site."""

    probabilities: np.ndarray
    summaries: dict[str | None, str]


def predictions_for(inputs: Unlabelled, support: Unlabelled, adapt: Callable[[Site], SiteModel]) -> Predictions:
    """Classify each input by the model as adapted to that input's site.

    Parameters
    ----------
    inputs, support
        What to classify, and what to adapt to. They may be the same.
    adapt
        Gives the model for a site.
    """
    rows_by_site = inputs.by_site()
    support_by_site = _supports_for(rows_by_site, support.by_site())
    sites = [Site(name, rows, support_by_site[name]) for name, rows in rows_by_site.items()]
    parts = []
    summaries = {}
    for site in progress(sites, "Sites", show=len(sites) > 1, leave=False):
        adapted = adapt(site)
        summaries[site.name] = adapted.summary
        parts.append(adapted.probabilities_of(inputs, site.rows, site.doubts.append))
    warn_by_site({site.name: site.doubts for site in sites})
    original_order = np.argsort(np.concatenate(list(rows_by_site.values())))
    return Predictions(np.concatenate(parts)[original_order], summaries)


def _supports_for(sites: RowsBySite, supports: RowsBySite) -> RowsBySite:
    """The rows of the support for each site. If both hold one site, only one of them needs to name it."""
    if len(sites) == len(supports) == 1 and None in {*sites, *supports}:
        return dict(zip(sites, supports.values()))
    supports = dict(zip(spelt_as_in([site for site in sites if site], map(str, supports)), supports.values()))
    lacking = {str(site) for site in sites if site not in supports}
    if lacking:
        raise DaermError(f"The support has no inputs of the sites {few(lacking)}. Name the same in both.")
    return supports
