"""What an adaptive algorithm asks of its encoder, and the upkeep of an embedding Φ that is frozen once it is learnt."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..core.seeding import seeded
from ..data.feed import Batch, Feed, Support
from ..networks.fast import release_recordings
from ..networks.stepper import precision
from ..settings.declared import Settings
from .first_phase import Driver, FirstPhase, PhaseOne, cached_phase_one
from .predicting import DomainCode


@dataclass(frozen=True)
class Task:
    """The sizes of a classification problem."""

    input_shape: tuple[int, ...]
    num_classes: int
    num_domains: int  # those that are trained on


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


class FrozenEncoder(Encoder):
    """Holds Φ, which is the attribute `embedding`, and the `prototypes` of the training domains."""

    prototypes: Tensor  # (training domains, width), by position among the training domains

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        super().__init__(make_backbone, task, settings)
        self.make_backbone = make_backbone
        self.task = task
        # Dropout is one of the searched settings, and all draws of a sweep are to share one Φ.
        self.settings = dataclasses.replace(settings, resnet_dropout=0.0, mlp_dropout=0.0)
        with seeded(0):
            self.embedding, self.size = self.make_embedding()
        self.embedding.eval()
        self.width = self.size
        self.register_buffer("prototypes", torch.zeros(task.num_domains, self.width))

    def make_embedding(self) -> tuple[nn.Sequential, int]:
        """A new Φ and the size of its output."""
        raise NotImplementedError

    def start_pretraining(self, seed: int, main_steps: int | None = None) -> FirstPhase | None:
        """The training of Φ before its first step, or None if there is nothing to learn."""
        raise NotImplementedError

    def set_prototypes(self, points_by_domain: Sequence[Tensor]) -> None:
        """Fix the prototypes, from the embedded inputs of each training domain."""
        raise NotImplementedError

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
            pretraining = self.start_pretraining(seed, driver.total_steps)
            if pretraining is None:
                return {}
            driver.checkpoints.restore_pretraining(pretraining)
            pretraining.run(self.pretraining_feed(driver), driver.checkpoints.after_pretraining_step)
            self.embedding.zero_grad(set_to_none=True)
            return pretraining.summary()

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

    @torch.no_grad()
    def embed(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Φ(x) for each batch. Between uses, Φ takes no GPU memory."""
        self.embedding.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        try:
            for batch in batches:
                yield self.embedded(batch.to(self.prototypes))
        finally:
            release_recordings(self.embedding.cpu())

    def embedded(self, x: Tensor) -> Tensor:
        """Φ(x) for one batch, which is on Φ's device."""
        with precision(self.settings, self.device):
            return at_least_float32(self.embedding(x))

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

    def train(self, mode: bool = True) -> "FrozenEncoder":
        """Does nothing, so that Φ stays frozen when the whole algorithm is put in training mode."""
        return self
