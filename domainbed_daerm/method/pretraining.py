"""Phase 1: teach the embedding Φ to tell domains apart, with no class labels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blending import Blend
from .errors import DaermError
from .optimisation import Stepper, at_least_float32
from .progress import progress
from .ranks import Ranks
from .sampling import Inputs, Rows, TensorInputs, prefetch, seeded
from .settings import Settings

_REPORTED_STEPS = 50  # the loss and accuracy that a job logs are means over its last steps


def prototypical_loss(embedded: Tensor, support_frac: float) -> tuple[Tensor, Tensor]:
    """Cross-entropy and accuracy of naming each query's domain by softmax(-‖Φ(x) - μ‖²) (Snell et al., 2017).

    `embedded` is (domains, inputs, width). Each domain's first inputs are its support, the rest its queries.
    """
    domains, inputs, _ = embedded.shape
    support = min(max(round(inputs * support_frac), 1), inputs - 1)
    prototypes, queries = embedded[:, :support].mean(1), embedded[:, support:].flatten(0, 1)
    logits = -(queries[:, None] - prototypes).square().sum(2)
    truth = torch.arange(domains, device=embedded.device).repeat_interleave(inputs - support)
    return F.cross_entropy(logits, truth), (logits.argmax(1) == truth).float().mean()


def draw_episode(sizes: Sequence[int], per_domain: int, settings: Settings, seed: int, step: int) -> tuple[Rows, Blend]:
    """The inputs of one step, and how they form its real and virtual domains."""
    rng = np.random.default_rng([seed, step])
    count = min(settings.proto_domains, len(sizes))
    domains = rng.choice(len(sizes), count, replace=False)
    # Without replacement where possible, so that no query is also in its own support.
    indices = [rng.choice(sizes[d], per_domain, replace=sizes[d] < per_domain) for d in domains]
    # The domains are in random order, so neighbours make random pairs.
    real, pairs = np.arange(count), np.arange(count // 2 if settings.proto_mixup else 0)
    left, right = np.concatenate([real, 2 * pairs]), np.concatenate([real, 2 * pairs + 1])
    weight = np.concatenate([np.ones(count), rng.uniform(0.2, 0.8, len(pairs))])
    return Rows.of(domains, indices, rng), Blend.of_groups(np.full(count, per_domain), left, right, weight)


@dataclass
class Pretraining:
    """Phase 1 in progress. `history` holds each finished step's loss and accuracy."""

    stepper: Stepper
    seed: int
    ranks: Ranks
    history: list[list[float]] = field(default_factory=list)

    @classmethod
    def start(cls, embedding: nn.Module, settings: Settings, seed: int, ranks: Ranks) -> "Pretraining":
        return cls(Stepper(embedding, settings, settings.proto_lr, settings.proto_weight_decay, ranks), seed, ranks)

    def step(self, x: Tensor, rows: int, per_domain: int) -> None:
        """Learn from an episode of `rows` rows, of which `x` is this process's share."""
        settings, step = self.stepper.settings, len(self.history)
        with seeded(self.seed + step * self.ranks.size + self.ranks.rank, x.device):
            embedded = self.ranks.gather(at_least_float32(self.stepper.forward(x)), rows)
        loss, accuracy = prototypical_loss(
            embedded.view(rows // per_domain, per_domain, -1), settings.proto_support_frac
        )
        self.stepper.descend(loss, step, settings.proto_steps, "proto_lr")
        self.history.append([loss.item(), accuracy.item()])

    def step_on(self, inputs: Sequence[Tensor]) -> None:
        """Learn from one minibatch per training domain, in place of inputs drawn from the splits."""
        settings, sizes = self.stepper.settings, [len(x) for x in inputs]
        per_domain = max(min(*sizes, settings.proto_batch_size), 2)
        rows, blend = draw_episode(sizes, per_domain, settings, self.seed, len(self.history))
        x = rows.read([TensorInputs(x.cpu()) for x in inputs]).to(self.stepper.device)
        self.step(blend(x), len(blend), per_domain)

    def run(self, sources: Sequence[Inputs], workers: int, after_step: Callable[["Pretraining"], None]) -> None:
        """Take the remaining steps."""
        settings = self.stepper.settings
        if min(settings.proto_domains, len(sources)) * settings.proto_batch_size < self.ranks.size:
            raise DaermError(
                f"A pretraining step has fewer inputs than the {self.ranks.size} processes. Raise proto_batch_size."
            )
        steps = range(len(self.history), settings.proto_steps)
        episodes = prefetch(functools.partial(_load, sources, settings, self.seed, self.ranks), steps, workers)
        with progress(episodes, "Pretraining", total=steps.stop, initial=steps.start, show=self.ranks.rank == 0) as bar:
            for x, blend, rows in bar:
                self.step(blend(x.to(self.stepper.device)), rows, settings.proto_batch_size)
                bar.set_postfix(self.summary(), refresh=False)
                after_step(self)

    def summary(self) -> dict[str, float]:
        if not self.history:
            return {}
        return dict(zip(("proto_loss", "proto_acc"), np.mean(self.history[-_REPORTED_STEPS:], axis=0).tolist()))


def _load(
    sources: Sequence[Inputs], settings: Settings, seed: int, ranks: Ranks, step: int
) -> tuple[Tensor, Blend, int]:
    rows, blend = draw_episode([len(s) for s in sources], settings.proto_batch_size, settings, seed, step)
    needed, part = blend.part(ranks.share(len(blend)))
    return rows[needed].read(sources), part, len(blend)
