"""How unsure a network is of each input, which T3A and Tent both go by."""

from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    """H = -Σ_c p_c log p_c for each row of logits."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
