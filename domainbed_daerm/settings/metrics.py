"""The metrics that `--metric` may name. `evaluation/metrics.py` computes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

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
