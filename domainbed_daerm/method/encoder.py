"""The domain embedding Φ, and the prototypes μ that it gives (equation 4 of the paper)."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..core.ranks import Ranks
from ..core.seeding import seeded
from ..data.feeding.feed import Feed
from ..data.feeding.plans import Batch
from ..data.feeding.support import Support
from ..networks.choice import is_pretrained, width_of
from ..networks.fast.forward import release_recordings
from ..networks.stepper import precision
from ..settings.declared import Settings
from .additions.blending import blended_prototypes
from .additions.redraws import Redraws
from .additions.sketch import RawInputs, Sketch
from .additions.standardising import Standardiser
from .driver import Driver
from .phase_one import PhaseOne, cached_phase_one
from .pretraining import Pretraining
from .prototypes import Prototype


@dataclass(frozen=True)
class Task:
    """The sizes of a classification problem."""

    input_shape: tuple[int, ...]
    num_classes: int
    num_domains: int  # those that are trained on


@dataclass(frozen=True)
class DomainCode:
    """What the classifier is told of one domain."""

    vector: Tensor | None = None  # the prototype as the network takes it; None for a network that takes none
    prototype: Prototype | None = None  # set if it was computed from a support
    is_far: bool = False  # from every training domain


class Encoder(nn.Module):
    """What DA-ERM asks of its encoder. This base tells the classifier nothing, and is the ablation `none`."""

    width = 0  # of a prototype

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        super().__init__()

    def learn(self, driver: Driver, job_seed: int) -> PhaseOne:
        """Run the first phase. It neither reads nor moves the job's random state."""
        return PhaseOne()

    def for_step(self, batch: Batch) -> Tensor | None:
        """The prototype of each group of rows in a main step."""
        return None

    def for_domain(self, unlabelled: Support) -> DomainCode:
        """The code of the domain that `unlabelled` comes from."""
        return DomainCode()

    def for_unknown_domain(self) -> DomainCode:
        """The code to use when nothing of the domain has been seen."""
        return DomainCode()


class DomainEncoder(Encoder):
    """Φ, which is the attribute `embedding`, and the prototypes of the training domains.

    With the paper's settings there is no `sketch`, there are no `redraws`, and `standardiser` changes nothing.
    """

    prototypes: Tensor  # (training domains, width), by position among the training domains
    takes_sketch = True

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        super().__init__(make_backbone, task, settings)
        self.make_backbone = make_backbone
        self.task = task
        # Dropout is one of the searched settings, and all draws of a sweep are to share one Φ.
        self.settings = dataclasses.replace(settings, resnet_dropout=0.0, mlp_dropout=0.0)
        with seeded(0):
            self.embedding, self.size = self.make_embedding()
        self.embedding.eval()

        self.sketch = Sketch(task.input_shape) if self.takes_sketch and settings.proto_sketch > 0 else None
        sketch_size = self.sketch.size if self.sketch else 0
        self.width = self.size + sketch_size
        self.standardiser = Standardiser(self.size, sketch_size, settings)
        self.redraws = Redraws(task.num_domains, settings.proto_points, self.width) if settings.proto_redraw else None
        self.register_buffer("prototypes", torch.zeros(task.num_domains, self.width))

    def make_embedding(self) -> tuple[nn.Sequential, int]:
        """A new Φ and the size of its output. In the paper it is ResNet-50, then one linear layer of 1024."""
        shape = self.task.input_shape
        if self.settings.proto_on_inputs and not is_pretrained(shape, self.settings.backbone):
            backbone: nn.Module = RawInputs(shape)
        else:
            backbone = self.make_backbone(self.settings)
        size = self.settings.proto_dim or max(width_of(backbone) // 4, 1)
        projection = nn.Linear(width_of(backbone), size)
        if self.settings.proto_steps == 0:
            nn.init.orthogonal_(projection.weight)  # it is never trained, so let it keep distances
        return nn.Sequential(backbone, projection), size

    # The first phase: learn Φ, and fix the training domains' prototypes.

    def learn(self, driver: Driver, job_seed: int) -> PhaseOne:
        """See `Encoder.learn`."""
        result = cached_phase_one(self.embedding, self.settings, driver, self._pretrain_and_embed)
        self.set_prototypes(result.points_by_domain)
        return result

    def _pretrain_and_embed(self, driver: Driver, seed: int) -> PhaseOne:
        # The seed comes from the training data, which the constructor had not seen. So Φ's weights are drawn again.
        with seeded(seed):
            first_weights = self.make_embedding()[0].state_dict()
        self.embedding.load_state_dict(first_weights)
        logged = self._pretrain(driver, seed)
        return PhaseOne(self.embed_domains(driver.inputs), logged)

    def _pretrain(self, driver: Driver, seed: int) -> dict[str, float]:
        with self.learning():
            pretraining = self.start_pretraining(seed, driver.inputs.ranks, driver.total_steps)
            if pretraining is None:
                return {}
            driver.checkpoints.restore_pretraining(pretraining)
            pretraining.run(self.pretraining_feed(driver), driver.checkpoints.after_pretraining_step)
            self.embedding.zero_grad(set_to_none=True)
            return pretraining.summary()

    def start_pretraining(self, seed: int, ranks: Ranks, main_steps: int | None = None) -> Pretraining | None:
        """Algorithm 1 before its first step, or None if there is nothing to learn."""
        if self.task.num_domains == 1 or self.settings.proto_steps == 0:
            return None
        return Pretraining(self.embedding.to(self.device), self.settings, seed, self.settings.proto_steps, ranks)

    def pretraining_feed(self, driver: Driver) -> Feed:
        """What Φ is trained on. It holds no labels."""
        return driver.inputs

    def embed_domains(self, feed: Feed) -> list[Tensor]:
        """Φ(x) for at most `proto_points` inputs of each training domain."""
        points_by_domain = []
        for position in feed.progress(range(len(feed.sources)), "Prototypes", leave=False):
            support = feed.support(position, self.settings.proto_points)
            points_by_domain.append(torch.cat(list(support.through(self.embed))))
        return points_by_domain

    def set_prototypes(self, points_by_domain: Sequence[Tensor]) -> None:
        """μ = mean Φ(x) for each training domain. They stay fixed from now on."""
        means = torch.stack([Prototype.of([points]).mean for points in points_by_domain])
        self.prototypes.copy_(means)
        standardised_points = self.standardiser.fit(means, points_by_domain)
        if self.redraws is not None:
            self.redraws.keep(standardised_points)

    # The main phase, and prediction: Φ is frozen.

    def for_step(self, batch: Batch) -> Tensor:
        """See `Encoder.for_step`."""
        if self.redraws is None:
            prototypes = self.standardiser(self.prototypes[batch.domains])
        else:
            prototypes = self.redraws(batch.domains, batch.redraw)
        prototypes = blended_prototypes(prototypes, batch)
        if batch.has_prototype is None:
            return prototypes
        unknown = self.standardiser(self.prototypes.mean(0))
        return torch.where(batch.has_prototype[:, None], prototypes, unknown)

    def for_domain(self, unlabelled: Support) -> DomainCode:
        """A training domain keeps the prototype that it was trained with. Any other gets μ = mean Φ(x)."""
        if unlabelled.position is not None:
            return DomainCode(self.standardiser(self.prototypes[unlabelled.position]))
        prototype = Prototype.of(unlabelled.through(self.embed))
        return DomainCode(self.standardiser(prototype.mean), prototype, prototype.is_far_from(self.prototypes))

    def for_unknown_domain(self) -> DomainCode:
        """The mean of the training domains' prototypes."""
        return DomainCode(self.standardiser(self.prototypes.mean(0)))

    @torch.no_grad()
    def embed(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Φ(x) for each batch. Between uses, Φ takes no GPU memory."""
        self.embedding.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        try:
            for batch in batches:
                x = batch.to(self.prototypes)
                with precision(self.settings, self.device):
                    embedded = at_least_float32(self.embedding(x))
                yield torch.cat([embedded, self.sketch(x)], 1) if self.sketch else embedded
        finally:
            release_recordings(self.embedding.cpu())

    @property
    def device(self) -> torch.device:
        """Where the algorithm is. Φ itself rests on the CPU."""
        return self.prototypes.device

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Φ is in training mode within this block, and nowhere else."""
        self.embedding.train()
        try:
            yield
        finally:
            self.embedding.eval()
            release_recordings(self.embedding)

    def train(self, mode: bool = True) -> "DomainEncoder":
        """Does nothing, so that Φ stays frozen when the whole algorithm is put in training mode."""
        return self
