"""The other ways to learn Φ with which the paper compares its own (its Table 3)."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.feeding.feed import Feed
from ..data.feeding.plans import Batch, Plan
from .pretraining import Pretraining
from .steps import Sampler, label_loss


class SoftmaxPretraining(Pretraining):
    """A linear layer on Φ names each input's domain, by cross-entropy. A blend has no domain to name."""

    def __post_init__(self) -> None:
        self.settings = dataclasses.replace(self.settings, proto_mixup=False)
        super().__post_init__()

    def loss(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        truth = batch.domains[:, None].expand(-1, batch.sizes[0]).flatten()
        return nn.functional.cross_entropy(logits, truth), (logits.argmax(1) == truth).float().mean()


class BaselinePretraining(Pretraining):
    """Φ is the backbone of an ERM, trained on the class labels with the main phase's settings."""

    def __post_init__(self) -> None:
        main = {"proto_lr": self.settings.lr, "proto_weight_decay": self.settings.weight_decay}
        self.settings = dataclasses.replace(self.settings, **main)  # type: ignore[arg-type]
        super().__post_init__()

    def plans(self, feed: Feed) -> Callable[[int], Plan]:
        return Sampler(list(feed.labels), dataclasses.replace(self.settings, virtual_domains=0), self.seed)

    def loss(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        hits = logits.argmax(1, keepdim=True) == batch.labels.view(len(logits), -1)
        return label_loss(logits, batch.labels).mean(), hits.any(1).to(torch.float32).mean()
