"""What is said of a training when it ends."""

from ..core.errors import option
from ..settings.metrics import BALANCED, Metric, flatters, metric_of_job
from .journal import Record


def outcome_in_words(best: Record) -> str:
    """The selected step and its scores, from its record."""
    chosen = metric_of_job(best["args"])
    lines = [f"Selected step {best['step']}: {_scores_in_words(best, chosen)}."]
    # A record that an earlier release made, before the run was resumed, has the accuracy alone.
    if flatters(chosen, best.get("imbalance", 1)):
        lines.append(f"The classes are far from even, so the accuracy may mislead: {_scores_in_words(best, BALANCED)}.")
        lines.append(
            f"To select the checkpoint by that, pass {option('metric', 'balanced')}, "
            f"or else {option('metric', 'auroc')}."
        )
    return "\n".join(lines)


def _scores_in_words(record: Record, metric: Metric) -> str:
    scores = {"validation": record[f"val_{metric.ending}"], "test": record.get(f"test_{metric.ending}")}
    return ", ".join(f"{group} {metric.words} {score:.1%}" for group, score in scores.items() if score is not None)
