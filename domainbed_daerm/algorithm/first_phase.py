"""Running the first phase for a driver: its loop, its checkpoints and its cache. What it minimises is in `paper/`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from ..core.devices import read_back
from ..core.progress import say
from ..data.feed import Batch, Feed, Plan
from ..networks.fast import uses_bf16
from ..networks.stepper import Stepper
from ..settings.declared import Settings
from ..storage.cache import cached
from ..storage.tensors import prefixed, under

_LOGGED_STEPS = 50  # the loss and accuracy that a job shows are means over this many steps
# Raise this whenever the same data and settings would give another Φ, so that cached ones go unused.
_KEY_VERSION = 2
# The settings that have a say in Φ, or in the points that an entry holds, beside those that show in Φ's layers.
_SETTINGS_OF_PHASE_ONE = (
    "backbone",
    "backbone_config",
    "proto_source",
    "proto_blends",
    "proto_sketch",
    "fast",
    "proto_steps",
    "proto_domains",
    "proto_batch_size",
    "proto_support_frac",
    "proto_lr",
    "proto_weight_decay",
    "proto_points",
    "proto_mixup",
    "bf16",
    "torch_compile",
    "optimizer",
    "momentum",
    "lr_schedule",
    "warmup_frac",
)


class FirstPhase:
    """The training of Φ in progress. A subclass says what a step reads, and what it minimises.

    Parameters
    ----------
    network : torch.nn.Module
        Φ, on its device.
    settings : Settings
    seed : int
        With a step's number, it decides that step's episode and dropout. So a resumed run draws the same.
    steps : int
    """

    def __init__(self, network: nn.Module, settings: Settings, seed: int, steps: int) -> None:
        self.settings = settings
        self.seed = seed
        self.steps = steps
        self.stepper = Stepper(
            network,
            settings,
            lr=settings.proto_lr,
            weight_decay=settings.proto_weight_decay,
            total_steps=steps,
        )
        self.history: list[list[float]] = []  # the loss and accuracy of each step
        self._on_device: list[dict[str, Tensor]] = []  # the latest of those; reading them would make the host wait

    def plans(self, feed: Feed) -> Callable[[int], Plan]:
        """The function from a step's number to its episode."""
        raise NotImplementedError

    def loss(self, embedded: Tensor, episode: Batch) -> tuple[Tensor, Tensor]:
        """The loss and the accuracy, from Φ(x) for all rows of the episode."""
        raise NotImplementedError

    def step(self, episode: Batch) -> None:
        """One gradient step on Φ."""
        step = len(self.history) + len(self._on_device)
        with episode.seeded(self.seed, step):
            embedded = episode.whole(self.stepper.forward(episode.x))
            loss, accuracy = self.loss(embedded, episode)
        self.stepper.backward(loss)
        self.stepper.descend(step)
        self._on_device.append({"loss": loss.detach(), "accuracy": accuracy})

    def run(self, feed: Feed, after_step: Callable[["FirstPhase"], None]) -> None:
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


class PretrainingCheckpoints:
    """Keeps nothing. A driver that can resume in the middle of the first phase overrides both methods."""

    def restore_pretraining(self, pretraining: FirstPhase) -> None:
        """Called before the first step, to put back whatever was saved."""

    def after_pretraining_step(self, pretraining: FirstPhase) -> None:
        """Called after each step, to save when that is due."""


@dataclass(frozen=True)
class Driver:
    """The argument of `Algorithm.start`.

    Attributes
    ----------
    inputs : Feed
        The unlabelled inputs of the training domains' `in` splits, by position.
    read_labels : callable
        Gives their labels. Pretraining does not call it, but for the ablation that trains Φ as a classifier.
    total_steps : int or None
        The length of the main phase, if it is known.
    cache_label : str or None
        What `daerm cache list` is to say of this job's pretraining. Without one, the cache is not used.
    checkpoints : PretrainingCheckpoints
    waits_each_step : bool
        Whether each step's losses are read at once. A loss that is not finite then never reaches the weights.
    evaluates_before_saving : bool
        Whether the driver always adapts between its last step and storing a model. Adapting brings the statistics of
        the training domains up to date. Without this promise, every step has to.
    say : callable
        Shows a line to the user.
    """

    inputs: Feed
    read_labels: Callable[[], Sequence[np.ndarray]] = tuple
    total_steps: int | None = None
    cache_label: str | None = None
    checkpoints: PretrainingCheckpoints = field(default_factory=PretrainingCheckpoints)
    waits_each_step: bool = True
    evaluates_before_saving: bool = True
    say: Callable[[str], None] = say


@dataclass(frozen=True)
class PhaseOne:
    """What the first phase leaves, beside the weights of Φ."""

    points_by_domain: list[Tensor] = field(default_factory=list)  # Φ(x) for some inputs of each training domain
    logged: dict[str, float] = field(default_factory=dict)  # the final loss and accuracy, if Φ was trained
    digests: list[str] = field(default_factory=list)  # of each training domain's inputs


def cached_phase_one(
    embedding: nn.Sequential,
    settings: Settings,
    driver: Driver,
    run: Callable[[Driver, int], PhaseOne],
) -> PhaseOne:
    """Give `embedding` its trained weights, by calling `run(driver, seed)` or from the cache.

    The seed comes from the training data alone. So all hyperparameter draws of a trial share one Φ, and two settings of
    the first phase start from the same weights and episodes. Each trial splits the data anew, and so has its own seed.

    Parameters
    ----------
    embedding : torch.nn.Sequential
        Φ, whose first part is its backbone.
    settings : Settings
    driver : Driver
    run : callable
        Trains `embedding` in place, and embeds the training domains.
    """
    digests = driver.inputs.digests()
    seed = int(hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:15], 16)

    def compute() -> dict[str, Tensor]:
        result = run(driver, seed)
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in result.logged.items()}
        for position, points in enumerate(result.points_by_domain):
            tensors[f"points.{position}"] = points
        return tensors | prefixed("embedding.", embedding.state_dict())

    if driver.cache_label is None:
        tensors = compute()
    else:
        key = _cache_key(digests, embedding, settings, driver.inputs.device)
        tensors = cached(key, driver.cache_label, compute)
    embedding.load_state_dict(under("embedding.", tensors))
    embedding.cpu()
    return PhaseOne(
        points_by_domain=[tensors[f"points.{position}"] for position in range(len(digests))],
        logged={name: value.item() for name, value in tensors.items() if name.startswith("proto_")},
        digests=digests,
    )


def _cache_key(digests: list[str], embedding: nn.Module, settings: Settings, device: torch.device) -> str:
    """A hash of all that could tell a cached Φ from the one that this job would compute, even by rounding."""
    # In training mode, a layer's flag shows whether it is a frozen batch norm.
    embedding.train()
    layers = [
        (name, type(layer).__name__, layer.extra_repr(), layer.training) for name, layer in embedding.named_modules()
    ]
    embedding.eval()
    are_trained = [parameter.requires_grad for parameter in embedding.parameters()]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    values = {name: getattr(settings, name) for name in _SETTINGS_OF_PHASE_ONE}
    if settings.fast:
        values["bf16"] = uses_bf16(settings.bf16, device)
    buffers = [name for name, _ in embedding.named_buffers()]

    parts = [_KEY_VERSION, digests, values, layers, buffers, are_trained, torch.__version__, hardware]
    key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
    for tensor in embedding.state_dict().values():
        key.update(tensor.cpu().contiguous().numpy().tobytes())
    return key.hexdigest()
