"""The networks of the main phase."""

import copy
from collections import OrderedDict

import torch
from torch import Tensor, nn

from .networks import make_head, width_of
from .optimisation import at_least_float32
from .ranks import Ranks
from .settings import Settings


class Classifier(nn.Module):
    """The baselines' network: a backbone and a head."""

    def __init__(self, featurizer: nn.Module, classes: int, settings: Settings, width: int | None = None) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.classifier = make_head(width or width_of(featurizer), classes, settings.nonlinear_classifier)

    def forward(
        self, x: Tensor, codes: Tensor | None = None, groups: Tensor | None = None, ranks: Ranks | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features on which penalties act, and the logits. Only a training step gives `groups` and `ranks`."""
        features = self.featurizer(x)
        return features, self.classifier(features)

    def folded(self, code: Tensor | None = None) -> nn.Sequential:
        """An independent copy that maps inputs straight to logits."""
        return copy.deepcopy(nn.Sequential(OrderedDict(featurizer=self.featurizer, classifier=self.classifier)))


class Centring(nn.Module):
    """`scale * (features - mean)`: the batch's mean in a training step, and the last step's otherwise.

    Young features, pooled ones above all, are mostly a constant. Scaled by the code, that constant would drown
    the part that depends on the input. Dividing by the spread too, as batch norm does, harms unseen domains.
    """

    mean: Tensor

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor, ranks: Ranks | None) -> Tensor:
        mean = self.mean
        if ranks is not None:
            mean = ranks.mean(at_least_float32(features))
            # No running mean: the loss lets the mean drift, so one would lag. Weight averaging smooths both alike.
            self.mean.copy_(mean.detach())
        return torch.add(-self.scale * mean, features, alpha=self.scale)


class ConditionedClassifier(Classifier):
    """`head(relu(bottleneck(concat(features(x), code))))`, where `code` is a standardised prototype.

    The bottleneck's columns for the code are a layer of their own, `shift`, which runs once per domain
    and not once per input. With `proto_gain` the code also scales each unit (FiLM; Perez et al., 2018).
    """

    def __init__(self, featurizer: nn.Module, classes: int, settings: Settings, code_size: int) -> None:
        units, width = settings.bottleneck_dim, width_of(featurizer)
        super().__init__(featurizer, classes, settings, units)
        self.centring = Centring(width, settings.centred_scale) if settings.centred_scale else None
        self.bottleneck = nn.Linear(width, units)
        self.shift = nn.Linear(code_size, units, bias=False)
        bound = (width + code_size) ** -0.5  # what one layer over the concatenation would start from
        for tensor in (self.bottleneck.weight, self.bottleneck.bias, self.shift.weight):
            nn.init.uniform_(tensor, -bound, bound)
        self.gain = nn.Linear(code_size, units, bias=False) if settings.proto_gain else None
        if self.gain is not None:
            # From zero, so that a direction in which no training code pointed has no effect.
            nn.init.zeros_(self.gain.weight)
            nn.init.zeros_(self.shift.weight)

    def forward(
        self, x: Tensor, codes: Tensor | None = None, groups: Tensor | None = None, ranks: Ranks | None = None
    ) -> tuple[Tensor, Tensor]:
        """Row r of `x` belongs to `codes[groups[r]]`. With one code, `groups` may be left out."""
        features = self.featurizer(x)
        units = self.bottleneck(features if self.centring is None else self.centring(features, ranks))
        # A product with a one-hot matrix: unlike indexing, its gradient is deterministic on a GPU.
        pick = None if groups is None or codes is None else nn.functional.one_hot(groups, len(codes)).to(codes)

        def by_row(by_code: Tensor) -> Tensor:
            return by_code if pick is None else pick @ by_code

        if self.gain is not None:
            units = units * by_row(1 + self.gain(codes))
        hidden = units.add_(by_row(self.shift(codes))).relu_()
        return hidden, self.classifier(hidden)

    @torch.no_grad()
    def folded(self, code: Tensor | None = None) -> nn.Sequential:
        """An independent copy for one domain, with its code folded into the bottleneck."""
        layers = OrderedDict(
            featurizer=self.featurizer, bottleneck=self.bottleneck, relu=nn.ReLU(), classifier=self.classifier
        )
        plain = copy.deepcopy(nn.Sequential(layers))
        weight, bias = plain.get_parameter("bottleneck.weight"), plain.get_parameter("bottleneck.bias")
        if self.centring is not None:
            weight.mul_(self.centring.scale)
            bias.sub_(weight @ self.centring.mean)
        if self.gain is not None:
            gain = 1 + self.gain(code)
            weight.mul_(gain[:, None])
            bias.mul_(gain)
        bias.add_(self.shift(code))
        return plain
