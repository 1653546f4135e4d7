"""Choosing a recipe for `calibrate: auto`, on labelled domains that the network has not been trained on.

Each recipe is tried on whole, skewed and partial supports of those domains. A few domains give noisy scores, so the
default stays unless another recipe is clearly better, and is worse on no kind of support.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters.classes import SafeClassStep, confidence_keeping_factor
from ..adapters.layers import LastLayer
from ..adapters.recipe import Recipe
from ..data.feeding.feed import Feed
from ..data.feeding.support import Support
from ..data.inputs import BATCH
from ..networks.stepper import precision
from .calibration import Calibration, Conditional
from .driver import Score

_STRENGTHS = (0.0, 0.5, 1.0)
_TEMPERATURES = (0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)
_WEIGHT_OF_KIND = {"whole": 0.5, "skewed": 0.25, "partial": 0.25}
_SKEW = 50  # the commonest class of a skewed support is this many times as likely to be kept as the rarest
_MOST_ROWS = 300  # of one support
_ROWS_IN_ALL = 2400  # of all whole supports together, which bounds the time
_MOST_DRAWS = 24  # of each kind of support
# These are in the metric's own unit, so 0.01 is a point of accuracy.
_MARGIN = 0.01  # by which a recipe must beat the default, for each whole step of strength in which it differs
_TOLERATED_LOSS = 0.02  # on any one kind of support
_CAUTION = 0.25  # so many standard errors of its gain, over the domains, are taken off


@dataclass(frozen=True)
class _Trial:
    """Some inputs of one domain. They are both adapted to and scored, as in `daerm predict`."""

    kind: str
    domain: int
    x: Tensor
    labels: Tensor

    @property
    def support(self) -> Support:
        return Support(self.x.split(BATCH))


@torch.no_grad()
def choose_recipe(algorithm: Conditional, calibration: Calibration, unseen: Feed, score: Score) -> Recipe:
    """The recipe that does best on the domains of `unseen`.

    Parameters
    ----------
    algorithm : Conditional
        A trained algorithm in eval mode.
    calibration : Calibration
        Its statistics of the training domains.
    unseen : Feed
        Domains that it was not trained on, with their labels.
    score : callable
        The metric, from logits and labels. More is better.
    """
    trials = list(_trials(unseen, len(calibration.class_mix)))
    main_trials = [trial for trial in trials if trial.kind in _WEIGHT_OF_KIND]
    offsets = _STRENGTHS if calibration.class_means is not None else (0.0,)
    logits = [_logits_by_recipe(algorithm, calibration, trial, offsets) for trial in main_trials]
    scores = {
        recipe: np.array([score(own[recipe], trial.labels) for trial, own in zip(main_trials, logits)])
        for recipe in logits[0]
    }
    recipe = max(scores, key=lambda recipe: _merit(recipe, scores[recipe] - scores[Recipe()], main_trials))

    whole = [(own[recipe], trial.labels) for trial, own in zip(main_trials, logits) if trial.kind == "whole"]
    one_class_trials = [trial for trial in trials if trial.kind == "one class"]
    return dataclasses.replace(
        recipe,
        one_class_prototype=_best_one_class_prototype(algorithm, calibration, recipe, one_class_trials),
        temperature=_best_temperature(whole),
    )


def _trials(unseen: Feed, classes: int) -> Iterator[_Trial]:
    """Supports of every kind from each domain in turn, until there are enough."""
    rng = np.random.default_rng(0)
    rows_so_far = 0
    domains = itertools.cycle(rng.permutation(len(unseen.sources)))
    for domain in itertools.islice(domains, _MOST_DRAWS):
        labels = unseen.labels[domain]
        ranks = rng.permutation(classes)
        chance_by_kind = {
            "whole": np.ones(classes),
            "skewed": _SKEW ** (-ranks / max(classes - 1, 1)),
            "partial": ranks < classes // 2,
            "one class": np.arange(classes) == rng.choice(labels),
        }
        for kind, chance in chance_by_kind.items():
            rows = rng.permutation(np.flatnonzero(rng.random(len(labels)) < chance[labels]))[:_MOST_ROWS]
            if len(rows):
                (batch,) = unseen.scan([(domain, rows)])
                yield _Trial(kind, domain, batch["x"], batch["labels"].cpu().long())
        rows_so_far += min(len(labels), _MOST_ROWS)
        if rows_so_far >= _ROWS_IN_ALL:
            return


def _logits_by_recipe(
    algorithm: Conditional,
    calibration: Calibration,
    trial: _Trial,
    offsets: Sequence[float],
) -> dict[Recipe, Tensor]:
    """The class step is the last one and is linear in its strength, so one fit serves for all its strengths."""
    by_recipe = {}
    for offset in offsets:
        *earlier_steps, _ = Recipe(offset).adapters()
        predictor = calibration.fitted(algorithm, trial.support, earlier_steps)
        with precision(predictor.settings, trial.x.device):
            last = LastLayer.of(predictor.module, trial.support)
        weight, bias = SafeClassStep().discriminant(last, calibration.reference)
        before = last.logits.cpu().double()
        evidence = last.features.cpu().double() @ weight.T + bias
        for strength in _STRENGTHS:
            after = before + strength * evidence
            by_recipe[Recipe(offset, strength)] = confidence_keeping_factor(before, after) * after
    return by_recipe


def _merit(recipe: Recipe, gains: np.ndarray, trials: Sequence[_Trial]) -> float:
    """A cautious estimate of what the recipe gains over the default, which itself has the merit 0.

    `gains` has its gain on each trial. That is NaN where the metric is undefined, as AUROC is on one class.
    """
    is_scored = ~np.isnan(gains)
    gains = gains[is_scored]
    kinds = np.array([trial.kind for trial in trials])[is_scored]
    domains = np.array([trial.domain for trial in trials])[is_scored]
    default = Recipe()
    margin = _MARGIN * (abs(recipe.offset - default.offset) + abs(recipe.classes - default.classes))
    if len(gains) == 0:
        return -margin
    if any(gains[kinds == kind].mean() < -_TOLERATED_LOSS for kind in set(kinds)):
        return -math.inf

    weights = np.array([_WEIGHT_OF_KIND[kind] for kind in kinds])
    by_domain = [np.average(gains[domains == own], weights=weights[domains == own]) for own in np.unique(domains)]
    standard_error = np.std(by_domain, ddof=1) / math.sqrt(len(by_domain)) if len(by_domain) > 1 else 0.0
    return float(np.mean(by_domain) - _CAUTION * standard_error - margin)


def _best_one_class_prototype(
    algorithm: Conditional,
    calibration: Calibration,
    recipe: Recipe,
    trials: Sequence[_Trial],
) -> float:
    """On one class, every metric that is defined is the accuracy."""
    if algorithm.unadapted().code.vector is None:
        return 1.0

    def accuracy(trial: _Trial, strength: float) -> float:
        predict = calibration.fitted(algorithm, trial.support, recipe.adapters(), strength)
        return float((predict(trial.x).argmax(1).cpu() == trial.labels).double().mean())

    gain_without = np.mean([accuracy(trial, 0.0) - accuracy(trial, 1.0) for trial in trials])
    return 0.0 if gain_without > _MARGIN else 1.0


def _best_temperature(predictions: Sequence[tuple[Tensor, Tensor]]) -> float:
    """The one with the least log loss on these pairs of logits and labels."""

    def log_loss(temperature: float) -> float:
        return sum(float(F.cross_entropy(logits / temperature, labels)) for logits, labels in predictions)

    return min(_TEMPERATURES, key=log_loss)
