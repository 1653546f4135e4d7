"""Which of the classes a support seems to hold, judged by the predictions of a network that has not adapted to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Each measure below is 0 up to the first of its two values, and 1 from the second on. On the development data,
# supports of one class or of two lay below the first, and random samples of a site lay above the second.
_DIVERSITY_RANGE = (0.3, 0.6)
_OVERLAP_RANGE = (0.6, 0.8)
_SAMPLES = 64  # from which the overlap of a random sample is estimated


@dataclass(frozen=True)
class Coverage:
    """How a support's predicted classes compare with the classes of the training data.

    Attributes
    ----------
    counts : Tensor of shape (classes,)
        How many of the support's inputs are predicted to be of each class.
    training_mix : Tensor of shape (classes,)
        The share of each class in training.
    """

    counts: Tensor
    training_mix: Tensor

    @classmethod
    def of(cls, predict: Callable[[Tensor], Tensor], support: Iterable[Tensor], training_mix: Tensor) -> "Coverage":
        """Count the classes that `predict`, a function from inputs to logits, finds in the support."""
        predicted = torch.cat([predict(x).argmax(1) for x in support]).cpu()
        counts = torch.bincount(predicted, minlength=len(training_mix))
        return cls(counts.double(), training_mix.cpu().double())

    @property
    def breadth(self) -> float:
        """0 for a support of one class, and 1 for one of several.

        It compares the chance that two inputs differ in class with that chance in training.
        """
        inputs = float(self.counts.sum())
        equal_pairs = float((self.counts * (self.counts - 1)).sum())
        diversity = 1 - equal_pairs / (inputs * (inputs - 1)) if inputs > 1 else 0.0
        training_diversity = 1 - float(self.training_mix.square().sum())
        return _ramp(diversity / max(training_diversity, 1e-6), *_DIVERSITY_RANGE)

    @property
    def likeness(self) -> float:
        """0 for a support that lacks many of the classes, and 1 for one that could be a sample of the training mix.

        It compares the overlap of the two mixes with the overlap that a random sample of this size would have.
        """
        inputs = float(self.counts.sum())
        overlap = float(torch.minimum(self.counts / inputs, self.training_mix).sum())
        mix = self.training_mix.clamp(max=1).numpy()
        sampled_counts = np.random.default_rng(0).binomial(int(inputs), mix, (_SAMPLES, len(mix)))
        expected_overlap = np.minimum(sampled_counts / inputs, mix).sum(1).mean()
        return _ramp(overlap / float(expected_overlap), *_OVERLAP_RANGE)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)
