"""What a training is asked to do. Keywords, flags and config files all fill in these options."""

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ..core.errors import DaermError
from .declared import DECLARED
from .reading import Reading
from .validation import declarations, declare, validated

# The metrics that `--metric` may name. `evaluation/scoring.py` computes them.

MetricName = Literal["accuracy", "balanced", "auroc"]

# Classes count as far from even if the commonest has this many times the rows of the rarest.
UNEVEN_RATIO = 3


@dataclass(frozen=True)
class Metric:
    """A score from 0 to 1, of which more is better.

    Attributes
    ----------
    name
        Its name in `--metric`, and in `Scores`.
    ending
        The end of its keys in a record, as in `val_acc`.
    words
        What a sentence calls it.
    """

    name: str
    ending: str
    words: str

    @property
    def title(self) -> str:
        """`words`, for the start of a sentence."""
        return self.words[0].upper() + self.words[1:]


ACCURACY = Metric("accuracy", "acc", "accuracy")
BALANCED = Metric("balanced", "balanced", "balanced accuracy")
AUROC = Metric("auroc", "auroc", "AUROC")
METRICS = {metric.name: metric for metric in (ACCURACY, BALANCED, AUROC)}


def metric_of_job(args: Mapping[str, Any]) -> Metric:
    """The metric that selected a job's model, from a record's `args`. Those name it only if it is not the accuracy."""
    return METRICS.get(str(args.get("metric")), ACCURACY)


def flatters(metric: Metric, imbalance: float) -> bool:
    """Whether the metric is the accuracy, on classes so uneven that a model which ignores a rare one looks good."""
    return metric == ACCURACY and imbalance >= UNEVEN_RATIO


def metrics_to_show(chosen: Metric, imbalance: float) -> list[Metric]:
    """The chosen metric, and the balanced accuracy too if the chosen one flatters."""
    return [chosen, BALANCED] if flatters(chosen, imbalance) else [chosen]


# The options.

Options = TypeVar("Options", bound="Training")

RECOMMENDED = "DAMatch"
# These change how a run is carried out, not its result, so a resumed run may differ in them.
_INCIDENTAL = (
    "output_dir",
    "overwrite",
    "workers",
    "save_every",
    "device",
    "skip_unreadable",
    "check_all_images",
    *declarations(Reading),  # what these change, the data's fingerprint shows
)
_DOMAINS = {"meaning": "Names or indices of domains."}


@dataclass(frozen=True, kw_only=True)
class Training(Reading):
    """The options of one training. `data` is its DATA, or is empty if that is in memory."""

    data: str = ""
    algorithm: str = "DAERM"
    train_envs: list[str | int] = field(default_factory=list, metadata=_DOMAINS)
    val_envs: list[str | int] = field(default_factory=list, metadata=_DOMAINS)
    test_envs: list[str | int] = field(default_factory=list, metadata=_DOMAINS)
    steps: int | None = declare(None, ge=1)
    epochs: float | None = declare(None, gt=0)
    checkpoint_freq: int | None = declare(None, ge=1)
    holdout_fraction: float = declare(0.2, gt=0, lt=1)
    metric: MetricName = "accuracy"
    seed: int = declare(0, ge=0, lt=2**32)
    trial_seed: int = declare(0, ge=0, lt=2**32)
    hparams_seed: int = declare(0, ge=0, lt=2**32)
    hparams: dict[str, Any] = field(default_factory=dict)
    skip_unreadable: bool = False
    check_all_images: bool = False
    workers: int | None = declare(None, ge=0)
    device: Literal["cpu", "cuda"] | None = declare(None, "Choose a GPU with CUDA_VISIBLE_DEVICES.")

    @classmethod
    def read(cls: type[Options], options: Mapping[str, Any]) -> Options:
        """The training that these options describe, validated.

        The algorithm and its settings are checked later, since the registry takes seconds to import.
        """
        misplaced = options.keys() & DECLARED.keys()
        if misplaced:
            raise DaermError(f"Unknown option {min(misplaced)!r}. Put it under `hparams`.")
        options = validated(options, declarations(cls), "option")
        if options.get("steps") and options.get("epochs"):
            raise DaermError("Give either steps or epochs, not both.")
        return cls(**options)

    def identity(self) -> dict[str, Any]:
        """The options that decide the result."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _INCIDENTAL}


@dataclass(frozen=True, kw_only=True)
class Job(Training):
    """A training that keeps a run's folder, as `daerm train` does."""

    output_dir: str = ""
    skip_model_save: bool = False
    overwrite: bool = False
    save_every: float = declare(300.0, ge=0)

    def words(self) -> list[str]:
        """What follows `python` in the command that runs it, but for --output_dir."""
        data = f"./{self.data}" if self.data.startswith("-") else self.data  # or it would be read as a flag
        words = ["-m", "domainbed_daerm", "train", data]
        defaults = dataclasses.asdict(Job())
        for name, value in dataclasses.asdict(self).items():
            if name not in ("data", "output_dir", "overwrite") and value != defaults[name]:
                words += _as_flag(name, value)
        return words

    def line(self) -> str:
        """The whole command, for a shell."""
        return shlex.join(["python", *self.words(), "--output_dir", self.output_dir])


def _as_flag(name: str, value: object) -> list[str]:
    flag = f"--{name}"
    if value is True:
        return [flag]
    if isinstance(value, dict):
        return [flag, json.dumps(value)]
    texts = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if any(text.startswith("-") for text in texts):
        # argparse takes such a word for a flag, unless = joins it to its own. A repeated flag adds to its list.
        return [f"{flag}={text}" for text in texts]
    return [flag, *texts]
