"""What `Model.adapt` gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..core.devices import device_of
from ..data.intake import Intake
from ..method.prototypes import Prototype
from ..settings.declared import Settings
from .predicting import probabilities_of


class SiteModel(nn.Module):
    """A plain module from one site's inputs to their logits. A prediction does not depend on the rest of its batch.

    Parameters
    ----------
    network : callable
        Maps a batch, in the units of the training data, to logits.
    intake, settings, labels
        Those of the model.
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

    def predict_proba(self, x: Any) -> np.ndarray:
        """A row for each input, with the probability of each of `labels`.

        Parameters
        ----------
        x
            Inputs of this site, in any form that `Model.predict` takes.
        """
        from ..data.in_memory import of_one_site  # pandas is slow to import.

        inputs = of_one_site(x, self.intake, self.settings)
        device = device_of(self)
        return probabilities_of(inputs, inputs, lambda *_: self, lambda rows, bar: self.intake.read(rows, device, bar))
