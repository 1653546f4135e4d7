"""What `Model.adapt` gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..algorithm.predicting import Prototype
from ..core.devices import device_of, usual_modes
from ..core.errors import DaermError, warn
from ..data.inputs import TensorInputs
from ..data.intake import Intake
from ..data.sites import Unlabelled
from ..settings.declared import Settings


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
        from ..data.in_memory import of_one_site  # pandas is slow to import.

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
