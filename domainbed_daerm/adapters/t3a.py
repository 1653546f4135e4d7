"""T3A (Iwasawa and Matsuo, 2021), a test-time baseline: classify by the mean direction of each class's features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from ..data.feeding.support import Support
from .base import Adapter, Reference
from .entropy import entropy
from .layers import LastLayer
from .registry import register_adapter


@register_adapter
class T3A(Adapter):
    """Replaces the last linear layer with one template for each class.

    The paper updates the templates as test batches arrive. Here they come from the support, and then stay fixed.
    """

    name = "t3a"
    unshares_layers = True
    kept = 100  # the paper's M: a class's template comes from at most this many of its surest inputs

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        last = LastLayer.of(network, support)
        weight, bias = last.matrix[:, :-1], last.matrix[:, -1]
        with torch.autocast("cpu", enabled=False):
            # The rows of the trained weights count as inputs too, so that a class which the support lacks has one.
            features = torch.cat([weight, last.features])
            templates = self._templates(features, linear(features, weight, bias))
        return last.replaced_by(torch.column_stack([templates, torch.zeros_like(bias)]))

    def _templates(self, features: Tensor, logits: Tensor) -> Tensor:
        """Rows of unit length, in the shape (classes, width)."""
        surest_first = entropy(logits).argsort()
        directions = normalize(features)[surest_first]
        predicted = logits.argmax(1)[surest_first]
        sums = [directions[predicted == label][: self.kept].sum(0) for label in range(logits.shape[1])]
        return normalize(torch.stack(sums))
