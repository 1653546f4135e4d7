"""The terms that a few labelled inputs of the site add.

They are a logistic regression on the views' features, which starts from the logits that adapting without labels gives:

    logits(x) = trust · adapted(x) + W · features(x) + b

It minimises the log loss of the labelled inputs, with a pull of `trust` towards 1, and of W and b towards 0. So a few
labels nudge the model, and many can overrule it.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .objective import minimised

# Each pull counts against the sum of the log losses. The features are centred, and their rows have a length of about 1.
_TRUST_PULL = 4.0
_WEIGHT_PULL = 0.15
_BIAS_PULL = 1.0


@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
def with_labels(adapted: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """The matrix `adapted`, of shape (classes, width), after it has learnt from the labels.

    Parameters
    ----------
    adapted : Tensor
    features : Tensor of shape (inputs, width)
        As in `Views`: the labelled inputs come first, and the last column is 1.
    labels : Tensor
    """
    labels = labels.clone()  # a tensor from inference mode cannot take part in a gradient
    centre = features.mean(0)
    length = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    points = (features[: len(labels)] - centre) / length
    points[:, -1] = 1
    adapted_logits = features[: len(labels)] @ adapted.T

    def loss(parameters: Tensor) -> Tensor:
        logits = parameters[0] * adapted_logits + points @ parameters[1:].view_as(adapted).T
        return cross_entropy(logits, labels, reduction="sum")

    pulls = torch.full_like(adapted, _WEIGHT_PULL)
    pulls[:, -1] = _BIAS_PULL
    start = torch.cat([torch.ones(1), torch.zeros(adapted.numel())])
    parameters = minimised(loss, start, torch.cat([torch.tensor([_TRUST_PULL]), pulls.flatten()]))

    # From the points back to the features.
    learnt = parameters[1:].view_as(adapted)
    weight = learnt[:, :-1] / length
    return parameters[0] * adapted + torch.column_stack([weight, learnt[:, -1] - weight @ centre[:-1]])
