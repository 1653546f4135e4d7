"""What a driver tells an algorithm. The drivers are `daerm train`, and DomainBed's train script with the plugin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..core.progress import say
from ..data.feeding.feed import Feed
from .pretraining import Pretraining


class PretrainingCheckpoints:
    """Keeps nothing. A driver that can resume in the middle of the first phase overrides both methods."""

    def restore_pretraining(self, pretraining: Pretraining) -> None:
        """Called before the first step, to put back whatever was saved."""

    def after_pretraining_step(self, pretraining: Pretraining) -> None:
        """Called after each step, to save when that is due."""


@dataclass(frozen=True)
class Driver:
    """The argument of `Algorithm.start`.

    Attributes
    ----------
    inputs : Feed
        The unlabelled inputs of the training domains' `in` splits, by position.
    plain_inputs : Feed or None
        The same without augmentation, where `inputs` cannot turn that off (`proto_augmented`).
    read_labels : callable
        Gives their labels. Pretraining does not call it, but for the ablation that trains Φ as a classifier.
    total_steps : int or None
        The length of the main phase, if it is known.
    cache_label : str or None
        What `daerm cache list` is to say of this job's pretraining. Without one, the cache is not used.
    checkpoints : PretrainingCheckpoints
    waits_each_step : bool
        Whether each step's losses are read at once. A loss that is not finite then never reaches the weights.
    evaluates_before_saving : bool
        Whether the driver always adapts between its last step and storing a model. Adapting brings the statistics of
        the training domains up to date. Without this promise, every step has to.
    say : callable
        Shows a line to the user.
    """

    inputs: Feed
    plain_inputs: Feed | None = None
    read_labels: Callable[[], Sequence[np.ndarray]] = tuple
    total_steps: int | None = None
    cache_label: str | None = None
    checkpoints: PretrainingCheckpoints = field(default_factory=PretrainingCheckpoints)
    waits_each_step: bool = True
    evaluates_before_saving: bool = True
    say: Callable[[str], None] = say
