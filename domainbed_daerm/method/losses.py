"""The outputs of a main step, and the losses that are computed from them."""

import functools
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from ..core.devices import read_back
from ..data.feeding.plans import Batch
from .additions.blending import blended_losses, main_labels

ExtraLosses = dict[str, tuple[float, Tensor]]  # by its name in the records, each term's weight and value


class Outputs:
    """What the network made of a step's inputs. Under torchrun, it holds the rows of all processes.

    Attributes
    ----------
    logits : Tensor of shape (rows, classes)
    labels : Tensor of shape (rows,)
        A row that blends two inputs (`virtual_domains`) has the label of the one with the larger share.
        Data with several labels for each input has the shape (rows, labels), padded with -1.
    features : tuple of Tensor of shape (rows of one domain, width)
        The input of the head, for each domain of the step.
    """

    def __init__(self, batch: Batch, features: Tensor, logits: Tensor) -> None:
        self.batch = batch
        self.logits = batch.whole(logits)
        self._own_features = features

    @functools.cached_property
    def features(self) -> tuple[Tensor, ...]:
        """Gathered from the other processes only if a loss asks for them."""
        return self.batch.whole(self._own_features).split(self.batch.sizes)

    @property
    def labels(self) -> Tensor:
        """The class of each row of `logits`."""
        return main_labels(self.batch)


def cross_entropy(outputs: Outputs, smoothing: float) -> Tensor:
    """The mean of -log p(label) over all rows of the step. The share `smoothing` of a label goes to all classes."""
    loss = blended_losses(functools.partial(label_loss, outputs.logits), outputs.batch).mean()
    if smoothing == 0:
        return loss
    return loss.lerp(-outputs.logits.log_softmax(1).mean(), smoothing)


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy. Labels of shape (rows, k), padded with -1, are sets that share the target evenly."""
    if labels.dim() == 1:
        return F.cross_entropy(logits, labels, reduction="none")
    is_label = labels >= 0
    log_probabilities = logits.log_softmax(1).gather(1, labels.clamp(min=0))
    return -(log_probabilities * is_label).sum(1) / is_label.sum(1)


class Losses:
    """The terms of one step's objective.

    Attributes
    ----------
    total : Tensor
        The cross-entropy plus each extra term times its weight.
    logged : dict of Tensor
        Each term without its weight, by its name in the records. They are still on the device.
    """

    def __init__(self, step: int, cross_entropy: Tensor, extras: Mapping[str, tuple[float, Tensor]]) -> None:
        self.step = step
        self.total = cross_entropy
        self.logged = {"loss": cross_entropy.detach()}
        for name, (weight, value) in extras.items():
            self.total = self.total + weight * value
            self.logged[name] = value.detach()
        self._numbers: dict[str, float] | None = None

    def read(self) -> dict[str, float]:
        """`logged` as numbers. The first call waits for the device, and stops training if one is not finite."""
        if self._numbers is None:
            self._numbers = read_back([self.logged], self.step, "lr")[0]
        return self._numbers
