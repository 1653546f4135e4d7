"""Algorithm 1 of Dubey et al.: teach the embedding Φ to tell domains apart, with no class labels.

Each step of this first phase is an episode of a prototypical network (Snell et al., 2017) whose classes are domains:

1. Draw 4 domains and 32 inputs of each, and add as many blends of two domains.             `draw_episode`
2. Split each domain's inputs into a support and queries. Its prototype μ is the mean
   of Φ over its support.                                                                   `prototypical_loss`
3. Classify each query x by p(domain | x) = softmax(-‖Φ(x) - μ‖²).                          `prototypical_loss`
4. Take a gradient step on the cross-entropy of that.                                       `Pretraining.step`

The numbers are the defaults of the `proto_` settings in `settings/declared.py`: 1000 steps, with a learning rate of
1e-6 and a weight decay of 1e-5. The optimiser is Adam, as in the authors' code, unless `optimizer` says SGD.
"""

import functools
from collections.abc import Callable, Sequence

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

_MIXUP_WEIGHTS = (0.2, 0.8)  # the range of a blend's weight (section 5.1)
_LOGGED_STEPS = 50  # the loss and accuracy that a job shows are means over this many steps


def draw_episode(domain_sizes: Sequence[int], per_domain: int, settings: Settings, seed: int, step: int) -> Plan:
    """Choose a step's domains, `per_domain` inputs of each, and the blends that count as further domains."""
    rng = np.random.default_rng([seed, step])
    count = min(settings.proto_domains, len(domain_sizes))
    domains = rng.choice(len(domain_sizes), count, replace=False)
    indices = []
    for domain in domains:
        # Without replacement where possible, so that no query is also in its own support.
        is_too_small = domain_sizes[domain] < per_domain
        indices.append(rng.choice(domain_sizes[domain], per_domain, replace=is_too_small))

    # Domain mixup: a blended domain is w · (inputs of one domain) + (1 - w) · (inputs of another).
    blend_count = int(count * settings.proto_blends) if settings.proto_mixup else 0
    firsts, seconds = _pairs_to_blend(count, blend_count)
    real = np.arange(count)
    plan = Plan(
        domains=domains,
        sizes=np.full(count, per_domain),
        left=np.concatenate([real, firsts]),
        right=np.concatenate([real, seconds]),
        weights=np.concatenate([np.ones(count), rng.uniform(*_MIXUP_WEIGHTS, len(firsts))]),
    )
    return plan.reading(indices, rng)


def _pairs_to_blend(count: int, blend_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The domains are in random order, so neighbours make random pairs. Of 4, those are 01, 23, 12 and 30."""
    even_starts = list(range(0, count - 1, 2))
    odd_starts = list(range(1, count, 2))
    unpaired_last = [count - 1] if count % 2 else []
    firsts = np.array(even_starts + odd_starts + unpaired_last)[:blend_count]
    return firsts, (firsts + 1) % count


def prototypical_loss(embedded: Tensor, support_frac: float) -> tuple[Tensor, Tensor]:
    """The cross-entropy and the accuracy of naming each query's domain.

    Parameters
    ----------
    embedded : Tensor of shape (domains, inputs, width)
        Φ(x) for each input of each domain.
    support_frac : float
        The share of a domain's inputs that is its support. The rest are its queries.
    """
    inputs = embedded.shape[1]
    support_size = min(max(round(inputs * support_frac), 1), inputs - 1)
    prototypes = embedded[:, :support_size].mean(1)  # μ = mean Φ(x), of shape (domains, width)
    queries = embedded[:, support_size:].flatten(0, 1)  # (queries, width)
    logits = -(queries[:, None] - prototypes).square().sum(2)  # -‖Φ(x) - μ‖², of shape (queries, domains)

    query_numbers = torch.arange(len(queries), device=embedded.device)
    true_domains = query_numbers.div(inputs - support_size, rounding_mode="floor")
    loss = F.cross_entropy(logits, true_domains)
    accuracy = (logits.argmax(1) == true_domains).float().mean()
    return loss, accuracy


class Pretraining:
    """The first phase in progress.

    Parameters
    ----------
    network : torch.nn.Module
        Φ, on its device.
    settings : Settings
    seed : int
        With a step's number, it decides that step's episode and dropout. So a resumed run draws the same.
    steps : int
    ranks : Ranks
        The processes that share each step.
    """

    def __init__(self, network: nn.Module, settings: Settings, seed: int, steps: int, ranks: Ranks) -> None:
        self.settings = settings
        self.seed = seed
        self.steps = steps
        self.stepper = Stepper(
            network,
            settings,
            lr=settings.proto_lr,
            weight_decay=settings.proto_weight_decay,
            ranks=ranks,
            total_steps=steps,
        )
        self.history: list[list[float]] = []  # the loss and accuracy of each step
        self._on_device: list[dict[str, Tensor]] = []  # the latest of those; reading them would make the host wait

    def plans(self, feed: Feed) -> Callable[[int], Plan]:
        """The function from a step's number to its episode."""
        domain_sizes = [len(source) for source in feed.sources]
        return functools.partial(draw_episode, domain_sizes, self.settings.proto_batch_size, self.settings, self.seed)

    def loss(self, embedded: Tensor, episode: Batch) -> tuple[Tensor, Tensor]:
        """The loss and the accuracy, from Φ(x) for all rows of the episode."""
        by_domain = embedded.view(len(episode.sizes), episode.sizes[0], -1)
        return prototypical_loss(by_domain, self.settings.proto_support_frac)

    def step(self, episode: Batch) -> None:
        """One gradient step on Φ."""
        step = len(self.history) + len(self._on_device)
        with episode.seeded(self.seed, step):
            embedded = episode.whole(self.stepper.forward(episode.x))
            loss, accuracy = self.loss(embedded, episode)
        self.stepper.backward(loss)
        self.stepper.descend(step)
        self._on_device.append({"loss": loss.detach(), "accuracy": accuracy})

    def run(self, feed: Feed, after_step: Callable[["Pretraining"], None]) -> None:
        """Take the remaining steps."""
        first_step = len(self.history)
        episodes = feed.steps(self.plans(feed), range(first_step, self.steps))
        with feed.progress(episodes, "Pretraining", total=self.steps, initial=first_step) as bar:
            for episode in bar:
                self.step(episode)
                if len(self._on_device) == _LOGGED_STEPS:
                    bar.set_postfix(self.summary(), refresh=False)
                after_step(self)

    def summary(self) -> dict[str, float]:
        """Bring `history` up to date, and give the mean loss and accuracy of the last steps."""
        for values in read_back(self._on_device, len(self.history), "proto_lr"):
            self.history.append([values["loss"], values["accuracy"]])
        self._on_device.clear()
        loss, accuracy = np.mean(self.history[-_LOGGED_STEPS:], axis=0).tolist()
        return {"proto_loss": loss, "proto_acc": accuracy}
