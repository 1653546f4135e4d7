"""The network of the main phase for algorithms that take no prototype, and the heads that end a network."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from ..core.ranks import Ranks
from ..settings.declared import Settings
from .choice import width_of


@dataclass(frozen=True)
class NetworkParts:
    """What a network of the main phase is built from."""

    backbone: nn.Module
    make_head: Callable[[int], nn.Module]  # from the width of its input
    settings: Settings
    num_domains: int
    prototype_width: int = 0


class Classifier(nn.Module):
    """A backbone and a head. Their attributes have DomainBed's names, `featurizer` and `classifier`."""

    def __init__(self, parts: NetworkParts, head_width: int | None = None) -> None:
        super().__init__()
        self.featurizer = parts.backbone
        self.classifier = parts.make_head(head_width or width_of(parts.backbone))

    def forward(
        self,
        x: Tensor,
        prototypes: Tensor | None = None,
        groups: Tensor | None = None,
        ranks: Ranks | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The features on which penalties act, and the logits.

        Parameters
        ----------
        x : Tensor
            A batch of inputs.
        prototypes : Tensor, optional
            The prototype of the domain of `x`, or in a training step one for each group of rows.
        groups : Tensor of shape (rows,), optional
            In a training step, the group of each row.
        ranks : Ranks, optional
            In a training step, the processes that share it.
        """
        return self.after_backbone(self.featurizer(x), prototypes, groups, ranks)

    def after_backbone(
        self,
        features: Tensor,
        prototypes: Tensor | None,
        groups: Tensor | None = None,
        ranks: Ranks | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The rest of `forward`, from the backbone's features."""
        return features, self.classifier(features)

    def folded(self, prototype: Tensor | None) -> nn.Sequential:
        """An independent copy that maps the inputs of one domain straight to logits."""
        layers = OrderedDict(featurizer=self.featurizer, classifier=self.classifier)
        return copy.deepcopy(nn.Sequential(layers))


def usual_head(width: int, classes: int, settings: Settings) -> nn.Module:
    """One linear layer or, with `nonlinear_classifier`, three."""
    if not settings.nonlinear_classifier:
        return nn.Linear(width, classes)
    return nn.Sequential(
        nn.Linear(width, width // 2),
        nn.ReLU(),
        nn.Linear(width // 2, width // 4),
        nn.ReLU(),
        nn.Linear(width // 4, classes),
    )
