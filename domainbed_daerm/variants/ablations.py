"""The paper's Table 3: the other domain embeddings with which it compares its own. `proto_source` chooses one."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..algorithm.encoder import Encoder, Task
from ..algorithm.first_phase import Driver, FirstPhase, PhaseOne
from ..algorithm.predicting import Classifier, DomainCode
from ..algorithm.steps import Sampler, label_loss
from ..core.errors import DaermError
from ..core.seeding import seeded
from ..data.feed import Batch, Feed, Plan, Support
from ..networks.choice import width_of
from ..paper.daerm import Pretraining
from ..settings.declared import Settings
from .encoder import DomainEncoder


class RandomEncoder(DomainEncoder):
    """The row "Random": training is as usual, but a new domain gets the prototype of a training domain."""

    stand_in: Tensor  # that training domain's position

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        # It trains the usual Φ, and so may share that one's entry in the cache.
        super().__init__(make_backbone, task, dataclasses.replace(settings, proto_source="prototype"))
        self.register_buffer("stand_in", torch.zeros((), dtype=torch.long))

    def learn(self, driver: Driver, job_seed: int) -> PhaseOne:
        """See `Encoder.learn`."""
        self.stand_in.fill_(job_seed % self.task.num_domains)
        return super().learn(driver, job_seed)

    def for_domain(self, unlabelled: Support) -> DomainCode:
        """See `Encoder.for_domain`."""
        if unlabelled.position is not None:
            return super().for_domain(unlabelled)
        return DomainCode(self.standardiser(self.prototypes[self.stand_in]))


class SoftmaxEncoder(DomainEncoder):
    """The row "Softmax": a linear layer on Φ learns to name each input's domain, by cross-entropy."""

    takes_sketch = False

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        if settings.proto_steps == 0:
            raise DaermError("proto_source softmax is a way to train Φ, and proto_steps is 0. Raise that.")
        super().__init__(make_backbone, task, settings)

    def start_pretraining(self, seed: int, main_steps: int | None = None) -> FirstPhase | None:
        """See `FrozenEncoder.start_pretraining`."""
        if self.task.num_domains == 1:
            return None
        network = _with_linear_head(self, self.task.num_domains, seed)
        settings = dataclasses.replace(self.settings, proto_mixup=False)  # a blend has no domain to name
        return _DomainClassification(network, settings, seed, settings.proto_steps)


class MeanEncoder(DomainEncoder):
    """The row "Mean": Φ is the backbone of an ERM, which is first trained with the main phase's settings."""

    takes_sketch = False
    takes_raw_inputs = False

    def make_embedding(self) -> tuple[nn.Sequential, int]:
        """The pooled features themselves, with no linear layer."""
        backbone = self.make_backbone(self.settings)
        return nn.Sequential(backbone), width_of(backbone)

    def learn(self, driver: Driver, job_seed: int) -> PhaseOne:
        """This Φ depends on the labels and on the hyperparameter draw, so no other job could use it from the cache."""
        return super().learn(dataclasses.replace(driver, cache_label=None), job_seed)

    def start_pretraining(self, seed: int, main_steps: int | None = None) -> FirstPhase:
        """See `FrozenEncoder.start_pretraining`."""
        network = _with_linear_head(self, self.task.num_classes, seed)
        settings = dataclasses.replace(
            self.settings,
            proto_lr=self.settings.lr,
            proto_weight_decay=self.settings.weight_decay,
            virtual_domains=0,
        )
        return _LabelClassification(network, settings, seed, main_steps or settings.proto_steps)

    def pretraining_feed(self, driver: Driver) -> Feed:
        """The training inputs with their labels."""
        return dataclasses.replace(driver.inputs, labels=driver.read_labels())


class BlankEncoder(Encoder):
    """Gives every domain a prototype of zeros, as wide as DAERM's. It is `DAControl`'s."""

    blank: Tensor

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        super().__init__(make_backbone, task, settings)
        # Φ is built and dropped, so that the classifier's first weights come from the same draws as DAERM's.
        self.width = DomainEncoder(make_backbone, task, settings).width
        self.register_buffer("blank", torch.zeros(self.width))

    def for_step(self, batch: Batch) -> Tensor:
        """See `Encoder.for_step`."""
        return self.blank.expand(len(batch.sizes), -1)

    def for_domain(self, unlabelled: Support) -> DomainCode:
        """See `Encoder.for_domain`."""
        return self.for_unknown_domain()

    def for_unknown_domain(self) -> DomainCode:
        """See `Encoder.for_unknown_domain`."""
        return DomainCode(self.blank)


def _with_linear_head(encoder: DomainEncoder, outputs: int, seed: int) -> nn.Module:
    with seeded(seed + 1):
        head = nn.Linear(encoder.size, outputs)
    return nn.Sequential(encoder.embedding, head).to(encoder.device)


class _DomainClassification(Pretraining):
    def loss(self, logits: Tensor, episode: Batch) -> tuple[Tensor, Tensor]:
        true_domains = episode.domains[:, None].expand(-1, episode.sizes[0]).flatten()
        accuracy = (logits.argmax(1) == true_domains).float().mean()
        return F.cross_entropy(logits, true_domains), accuracy


class _LabelClassification(Pretraining):
    def plans(self, feed: Feed) -> Callable[[int], Plan]:
        return Sampler(list(feed.labels), self.settings, self.seed)

    def loss(self, logits: Tensor, episode: Batch) -> tuple[Tensor, Tensor]:
        is_right = (logits.argmax(1, keepdim=True) == episode.labels.view(len(logits), -1)).any(1)
        return label_loss(logits, episode.labels).mean(), is_right.float().mean()


@dataclass(frozen=True)
class Variant:
    """The parts of DA-ERM that one row of the table replaces."""

    encoder: type[Encoder] = DomainEncoder
    network: type[Classifier] | None = None  # None keeps DA-ERM's own
    settings: Mapping[str, Any] = field(default_factory=dict)

    def applied_to(self, settings: Settings) -> Settings:
        """The job's settings with this row's. With the table network ERM averages its weights too, so that stays."""
        changes = dict(self.settings)
        if settings.table_network:
            changes.pop("weight_average", None)
        return replace(settings, **changes)


VARIANTS = {
    "prototype": Variant(),
    "softmax": Variant(SoftmaxEncoder),
    "mean": Variant(MeanEncoder),
    "random": Variant(RandomEncoder),
    # ERM's network and training, so without our averaging and blending too.
    "none": Variant(Encoder, Classifier, {"weight_average": False, "virtual_domains": 0.0}),
}
