"""From a site's raw inputs to what a trained algorithm adapts to."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..adapters.screening import Screened
from ..adapters.site import Labelled
from ..core.errors import DaermError
from ..data.domains import Domain
from ..data.feeding.support import Support
from ..data.inputs import Inputs
from ..data.intake import Intake
from ..variants.erm import ERM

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
