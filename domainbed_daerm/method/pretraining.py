"""Algorithm 1 of Dubey et al.: teach the embedding Φ to tell domains apart, with no class labels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.devices import read_back
from ..core.ranks import Ranks
from ..data.feeding.feed import Feed
from ..data.feeding.plans import Batch, Plan
from ..networks.stepper import Stepper
from ..settings.declared import Settings

_LOGGED_STEPS = 50  # the loss and accuracy that a job shows are means over this many steps


def draw_episode(sizes: Sequence[int], per_domain: int, settings: Settings, seed: int, step: int) -> Plan:
    """Some of the training domains, whose `sizes` these are, and blends of pairs of them as further domains."""
    rng, count = np.random.default_rng([seed, step]), min(settings.proto_domains, len(sizes))
    domains = rng.choice(len(sizes), count, replace=False)
    # Without replacement where possible, so that no query is also in its own support.
    indices = [rng.choice(sizes[d], per_domain, replace=sizes[d] < per_domain) for d in domains]
    # The domains are in random order, so neighbours make random pairs. The disjoint ones come first.
    real, blends = np.arange(count), int(count * settings.proto_blends) if settings.proto_mixup else 0
    pairs = np.concatenate([real[: count - 1 : 2], real[1::2], real[count - count % 2 :]])[:blends]
    left, right = np.concatenate([real, pairs]), np.concatenate([real, (pairs + 1) % count])
    weights = np.concatenate([np.ones(count), rng.uniform(0.2, 0.8, len(pairs))])
    return Plan(domains, np.full(count, per_domain), left, right, weights).reading(indices, rng)


def prototypical_loss(embedded: Tensor, support_frac: float) -> tuple[Tensor, Tensor]:
    """Cross-entropy and accuracy of naming each query's domain by softmax(-‖Φ(x) - μ‖²) (Snell et al., 2017).

    `embedded` is (domains, inputs, width). Each domain's first inputs are its support, the rest its queries.
    """
    inputs = embedded.shape[1]
    support = min(max(round(inputs * support_frac), 1), inputs - 1)
    prototypes, queries = embedded[:, :support].mean(1), embedded[:, support:].flatten(0, 1)
    logits = -(queries[:, None] - prototypes).square().sum(2)
    truth = torch.arange(len(queries), device=embedded.device).div(inputs - support, rounding_mode="floor")
    return F.cross_entropy(logits, truth), (logits.argmax(1) == truth).float().mean()


@dataclass
class Pretraining:
    """Phase 1 in progress. `history` holds the loss and accuracy of each step that has been read back."""

    network: nn.Module
    settings: Settings
    seed: int
    steps: int
    ranks: Ranks
    history: list[list[float]] = field(default_factory=list)
    _unread: list[dict[str, Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        settings = self.settings
        self.stepper = Stepper(self.network, settings, settings.proto_lr, settings.proto_weight_decay, self.ranks)

    def plans(self, feed: Feed) -> Callable[[int], Plan]:
        sizes = [len(source) for source in feed.sources]
        return functools.partial(draw_episode, sizes, self.settings.proto_batch_size, self.settings, self.seed)

    def loss(self, embedded: Tensor, episode: Batch) -> tuple[Tensor, Tensor]:
        by_domain = embedded.view(len(episode.sizes), episode.sizes[0], -1)
        return prototypical_loss(by_domain, self.settings.proto_support_frac)

    def step(self, episode: Batch) -> None:
        step = len(self.history) + len(self._unread)
        with episode.seeded(self.seed, step):
            loss, accuracy = self.loss(episode.whole(self.stepper.forward(episode.x)), episode)
        self.stepper.backward(loss)
        self.stepper.descend(step, self.steps)
        self._unread.append({"loss": loss.detach(), "accuracy": accuracy})

    def run(self, feed: Feed, after_step: Callable[["Pretraining"], None]) -> None:
        """Take the remaining steps."""
        steps, draw = range(len(self.history), self.steps), self.plans(feed)
        with feed.progress(feed.steps(draw, steps), "Pretraining", total=steps.stop, initial=steps.start) as bar:
            for episode in bar:
                self.step(episode)
                if len(self._unread) == _LOGGED_STEPS:
                    bar.set_postfix(self.summary(), refresh=False)
                after_step(self)

    def summary(self) -> dict[str, float]:
        """Also brings `history` up to date."""
        self.history += [list(values.values()) for values in read_back(self._unread, len(self.history), "proto_lr")]
        self._unread.clear()
        return dict(zip(("proto_loss", "proto_acc"), np.mean(self.history[-_LOGGED_STEPS:], axis=0).tolist()))
