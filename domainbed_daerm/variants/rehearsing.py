"""How a driver gets the rehearsals to which `calibrate: auto` fits its weights.

The weights must be judged on sites that the network has not seen. So each third of the training sites is left out of
a short training in turn. No validation or test domain takes part. The length of those trainings does not depend on the
job's, so that a short job is the start of a long one.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..adapters.calibrator import Calibrator
from ..adapters.objective import Rehearsal, rehearse_site
from ..algorithm.base import main_steps
from ..algorithm.first_phase import Driver
from ..core.ranks import current_ranks
from ..core.seeding import seeded
from ..data.feed import Feed
from .erm import ERM

_FOLDS = 3
_DRAWS_IN_A_FOLD = 3  # of supports of each kind, from its sites in turn

Build = Callable[[int], ERM]  # gives an untrained algorithm for so many training domains


def fit_calibrator(calibrator: Calibrator, build: Build, driver: Driver, steps: int, seed: int, balanced: bool) -> None:
    """Fit the calibrator's weights to this job's training sites, or say why the shared weights stay.

    The job's random state is left alone, so the main training is the same with and without this.

    Parameters
    ----------
    calibrator : Calibrator
    build : callable
        Takes a number of training domains, and gives a new algorithm like the job's.
    driver : Driver
        The job's.
    steps : int
        Those of each training.
    seed : int
    balanced : bool
        Whether every class is to count alike, and not every row.
    """
    obstacle = _obstacle(calibrator, driver, steps)
    if obstacle:
        driver.say(f"calibrate auto keeps the shared weights, since {obstacle}.")
        return
    rehearsals = current_ranks().on_first(lambda: list(rehearse(build, driver, steps, seed, balanced)))
    calibrator.fit(rehearsals)
    driver.say(f"calibrate auto fitted its weights to {len(rehearsals)} rehearsals on training domains.")


def _obstacle(calibrator: Calibrator, driver: Driver, steps: int) -> str | None:
    if not calibrator.takes_vectors:
        return "rehearsing on images costs too much"
    if len(driver.inputs.sources) < _FOLDS:
        return f"rehearsing needs {_FOLDS} training domains"
    if steps == 0:
        return "rehearsal_steps is 0"
    if driver.read_labels()[0].ndim > 1:
        return "an input has several labels"
    return None


def rehearse(build: Build, driver: Driver, steps: int, seed: int, balanced: bool) -> Iterator[Rehearsal]:
    """The rehearsals of all folds. The parameters are those of `fit_calibrator`."""
    feed = dataclasses.replace(driver.inputs, labels=driver.read_labels(), workers=0)
    rng = np.random.default_rng([seed, 2])
    order = rng.permutation(len(feed.sources)).tolist()
    for fold in range(_FOLDS):
        left_out = order[fold::_FOLDS]
        trained_on = sorted(set(order) - set(left_out))
        with seeded(seed + fold):
            twin = build(len(trained_on)).to(feed.device)
        _train(twin, _only(feed, trained_on), steps)
        for position in itertools.islice(itertools.cycle(left_out), _DRAWS_IN_A_FOLD):
            yield from rehearse_site(twin.views_of, _reader(feed, position), feed.labels[position], rng, balanced)


@torch.enable_grad()
def _train(twin: ERM, feed: Feed, steps: int) -> None:
    unlabelled = dataclasses.replace(feed, labels=())
    twin.start(Driver(unlabelled, read_labels=lambda: feed.labels, total_steps=steps, waits_each_step=False))
    for _ in feed.progress(main_steps(twin, feed, steps), "Rehearsing", total=steps, leave=False):
        pass
    twin.eval()


def _only(feed: Feed, positions: Sequence[int]) -> Feed:
    sources = [feed.sources[position] for position in positions]
    return dataclasses.replace(feed, sources=sources, labels=[feed.labels[position] for position in positions])


def _reader(feed: Feed, position: int) -> Callable[[np.ndarray], Tensor]:
    return lambda rows: next(feed.scan([(position, rows)]))["x"]
