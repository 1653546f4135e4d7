"""A step of the main phase: its random choices, the network's outputs, and the losses that follow from them.

With `virtual_domains`, a step blends the inputs and labels of two domains alike. `Batch.of` blends the inputs.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.devices import read_back, upload
from ..core.ranks import current_ranks
from ..data.feed import Batch, Plan
from ..data.splits import balanced_chances
from ..settings.declared import Settings

Minibatches = Sequence[tuple[Tensor, Tensor]]  # as DomainBed gives them: an (x, y) for each training domain
ExtraLosses = dict[str, tuple[float, Tensor]]  # by its name in the records, each term's weight and value


def draw_step(domains: np.ndarray, sizes: np.ndarray, settings: Settings, seed: int, step: int) -> Plan:
    """The plan of a step with one group of rows for each of `domains`. It does not yet say which inputs to read."""
    rng = np.random.default_rng([seed, step])
    partners, weights = _draw_blends(len(domains), settings.virtual_domains, rng)
    redraw = rng.random((len(domains), settings.proto_redraw))
    matched = rng.random(len(domains)) < settings.matched_domains
    return Plan(domains, sizes, np.arange(len(domains)), partners, weights, redraw, matched)


def _draw_blends(domains: int, chance: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each domain's partner and its own share. One that is not blended is its own partner, with the share 1."""
    own = np.arange(domains)
    is_blended = rng.random(domains) < (chance if domains > 1 else 0)
    others = (own + rng.integers(1, max(domains, 2), domains)) % domains
    partners = np.where(is_blended, others, own)
    weights = np.where(is_blended, rng.random(domains), 1.0)
    return partners, weights


def batch_from(minibatches: Minibatches, settings: Settings, seed: int, step: int) -> Batch:
    """The batch of a step whose inputs the caller has already drawn."""
    x = torch.cat([inputs for inputs, _ in minibatches])
    labels = torch.cat([labels for _, labels in minibatches])
    sizes = np.array([len(inputs) for inputs, _ in minibatches])
    plan = draw_step(np.arange(len(minibatches)), sizes, settings, seed, step)
    _, arrays = plan.lay_out(current_ranks())
    return Batch.of(plan, {**upload(arrays, x.device), "x": x, "labels": labels})


class Sampler:
    """Draws `batch_size` inputs from each domain of a step, with replacement as DomainBed does.

    A plan follows from the seed and the step's number, so a resumed run draws the same.
    """

    def __init__(self, labels_by_domain: list[np.ndarray], settings: Settings, seed: int) -> None:
        self.settings = settings
        self.seed = seed
        self.domain_sizes = [len(labels) for labels in labels_by_domain]
        self.chances = [balanced_chances(labels) if settings.class_balanced else None for labels in labels_by_domain]

    def __call__(self, step: int) -> Plan:
        rng = np.random.default_rng([self.seed, step, 1])
        available = len(self.domain_sizes)
        count = min(self.settings.domains_per_step or available, available)
        domains = np.sort(rng.choice(available, count, replace=False))
        batch_size = self.settings.batch_size
        indices = [rng.choice(self.domain_sizes[domain], batch_size, p=self.chances[domain]) for domain in domains]
        plan = draw_step(domains, np.full(count, batch_size), self.settings, self.seed, step)
        return plan.reading(indices, rng)


class Outputs:
    """What the network made of a step's inputs. Under torchrun, it holds the rows of all processes.

    Attributes
    ----------
    logits : Tensor of shape (rows, classes)
    labels : Tensor of shape (rows,)
        A row that blends two inputs (`virtual_domains`) has the label of the one with the larger share.
        Data with several labels for each input has the shape (rows, labels), padded with -1.
    features : tuple of Tensor of shape (rows of one domain, width)
        The input of the head, for each domain of the step.
    """

    def __init__(self, batch: Batch, features: Tensor, logits: Tensor) -> None:
        self.batch = batch
        self.logits = batch.whole(logits)
        self._own_features = features

    @functools.cached_property
    def features(self) -> tuple[Tensor, ...]:
        """Gathered from the other processes only if a loss asks for them."""
        return self.batch.whole(self._own_features).split(self.batch.sizes)

    @property
    def labels(self) -> Tensor:
        """The class of each row of `logits`."""
        batch = self.batch
        if not batch.is_blended:
            return batch.labels
        own_rows = torch.arange(len(batch.labels), device=batch.labels.device)
        return batch.labels[torch.where(batch.row_weights >= 0.5, own_rows, batch.partner_rows)]


def cross_entropy(outputs: Outputs, smoothing: float) -> Tensor:
    """The mean of -log p(label) over all rows of the step. The share `smoothing` of a label goes to all classes."""
    batch = outputs.batch
    losses = label_loss(outputs.logits, batch.labels)
    if batch.is_blended:  # w · loss(own label) + (1 - w) · loss(partner's label)
        partner_losses = label_loss(outputs.logits, batch.labels[batch.partner_rows])
        losses = torch.lerp(partner_losses, losses, batch.row_weights.to(losses.dtype))
    if smoothing == 0:
        return losses.mean()
    return losses.mean().lerp(-outputs.logits.log_softmax(1).mean(), smoothing)


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy. Labels of shape (rows, k), padded with -1, are sets that share the target evenly."""
    if labels.dim() == 1:
        return F.cross_entropy(logits, labels, reduction="none")
    is_label = labels >= 0
    log_probabilities = logits.log_softmax(1).gather(1, labels.clamp(min=0))
    return -(log_probabilities * is_label).sum(1) / is_label.sum(1)


class Losses:
    """The terms of one step's objective.

    Attributes
    ----------
    total : Tensor
        The cross-entropy plus each extra term times its weight.
    logged : dict of Tensor
        Each term without its weight, by its name in the records. They are still on the device.
    """

    def __init__(self, step: int, cross_entropy: Tensor, extras: Mapping[str, tuple[float, Tensor]]) -> None:
        self.step = step
        self.total = cross_entropy
        self.logged = {"loss": cross_entropy.detach()}
        for name, (weight, value) in extras.items():
            self.total = self.total + weight * value
            self.logged[name] = value.detach()
        self._numbers: dict[str, float] | None = None

    def read(self) -> dict[str, float]:
        """`logged` as numbers. The first call waits for the device, and stops training if one is not finite."""
        if self._numbers is None:
            self._numbers = read_back([self.logged], self.step, "lr")[0]
        return self._numbers
