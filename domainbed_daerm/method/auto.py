"""Where `calibrate: auto` finds domains that the network has not seen. It never gets a test domain from its driver."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..adapters.recipe import Recipe
from ..core.ranks import ALONE
from ..core.seeding import seeded
from ..data.feeding.feed import Feed
from ..data.feeding.plans import Batch
from ..storage.status import Status
from .calibration import Calibration, Conditional
from .choosing import choose_recipe
from .driver import Driver
from .losses import Losses
from .steps import Sampler

_LEAST_DOMAINS = 4  # two to train on, and two to choose by
_MOST_HELD_OUT = 24
_MOST_TRAINED_ON = 32  # so that a rehearsal among hundreds of sites stays cheap
_SHARE_OF_STEPS = 0.75  # of the main training's
_STEP_RANGE = (50, 1000)  # with fewer, the network is too poor to choose by


class Trainable(Conditional, Protocol):
    """What a rehearsal needs of an algorithm. See `ERM` for each member."""

    status: Status
    calibration: Calibration | None
    input_shape: tuple[int, ...]
    num_domains: int

    def untrained_twin(self, num_domains: int) -> "Trainable": ...

    def begin(self, driver: Driver) -> None: ...

    def step(self, batch: Batch) -> Losses: ...

    def eval(self) -> object: ...


class AutoChoice:
    """Decides the recipe of one training. There are three cases, and the first that applies is taken.

    1. With validation domains, the recipe is chosen on them at each evaluation.
    2. On vectors, there is first a rehearsal: a shorter training without some of the training domains, on which the
       recipe is then chosen.
    3. Otherwise the default recipe stays. A pretrained backbone always keeps it, since trying costs too much.

    Parameters
    ----------
    driver : Driver
    is_pretrained : bool
        Whether the algorithm fine-tunes a pretrained backbone.
    """

    def __init__(self, driver: Driver, is_pretrained: bool) -> None:
        self.driver = driver
        self.is_pretrained = is_pretrained
        self.validation = None if is_pretrained else driver.validation
        self._chosen_after: int | None = None  # the number of steps
        self._announced: Recipe | None = None

    def before_training(self, algorithm: Trainable) -> None:
        """Cases 2 and 3."""
        assert algorithm.calibration is not None
        if self.validation is not None:
            return
        obstacle = self._obstacle_to_rehearsing(algorithm)
        if obstacle:
            self.driver.say(f"Adapting will use the usual steps. calibrate auto tries no others, since {obstacle}.")
            return
        order = np.random.default_rng([algorithm.status.seed, 2]).permutation(algorithm.num_domains).tolist()
        held_out = order[: min(max(len(order) // 3, 2), _MOST_HELD_OUT)]
        trained_on = order[len(held_out) :][:_MOST_TRAINED_ON]
        recipe = self.driver.inputs.ranks.on_first(lambda: self._rehearse(algorithm, trained_on, held_out))
        algorithm.calibration.keep(recipe)
        self._announce(recipe, f"{len(held_out)} training domains that a shorter training had left out")

    def before_adapting(self, algorithm: Trainable) -> None:
        """Case 1. The weights decide the recipe, so each step outdates it."""
        calibration = algorithm.calibration
        if self.validation is None or calibration is None or self._chosen_after == algorithm.status.steps:
            return
        unseen = dataclasses.replace(self.validation, ranks=ALONE, workers=0)
        score = self.driver.score
        recipe = self.validation.ranks.on_first(lambda: choose_recipe(algorithm, calibration, unseen, score))
        calibration.keep(recipe)
        self._chosen_after = algorithm.status.steps
        self._announce(recipe, "the validation domains")

    def _announce(self, recipe: Recipe, where: str) -> None:
        if recipe != self._announced:
            self.driver.say(f"calibrate auto chose {recipe.described()}, on {where}.")
        self._announced = recipe

    @property
    def _rehearsal_steps(self) -> int:
        most = _STEP_RANGE[1]
        total_steps = self.driver.total_steps
        return most if total_steps is None else min(int(_SHARE_OF_STEPS * total_steps), most)

    def _obstacle_to_rehearsing(self, algorithm: Trainable) -> str | None:
        if self.is_pretrained:
            return "trying others on a pretrained backbone costs too much"
        if len(algorithm.input_shape) > 1:
            return "on images it chooses only by validation domains"
        if not self.driver.read_labels():
            return "the training domains' labels are not known in advance"
        if algorithm.num_domains < _LEAST_DOMAINS:
            return f"choosing needs validation domains or {_LEAST_DOMAINS} training domains"
        if self._rehearsal_steps < _STEP_RANGE[0]:
            return "there are too few steps to choose by"
        return None

    def _rehearse(self, algorithm: Trainable, trained_on: Sequence[int], held_out: Sequence[int]) -> Recipe:
        """It neither reads nor moves the job's random state, so the main training is the same with and without it."""
        all_labels = self.driver.read_labels()
        inputs = self.driver.inputs

        def feed_of(positions: Sequence[int]) -> Feed:
            sources = [inputs.sources[position] for position in positions]
            return Feed(sources, inputs.device, labels=[all_labels[position] for position in positions])

        training = feed_of(trained_on)
        steps = self._rehearsal_steps
        driver = Driver(
            inputs=dataclasses.replace(training, labels=()),
            read_labels=lambda: training.labels,
            total_steps=steps,
        )
        with seeded(algorithm.status.seed, inputs.device):
            twin = algorithm.untrained_twin(len(trained_on))
            twin.begin(driver)
            batches = training.steps(Sampler(list(training.labels), twin.settings, twin.status.seed), range(steps))
            for batch in training.progress(batches, "Rehearsing", total=steps, leave=False):
                twin.step(batch)
            twin.eval()
            assert twin.calibration is not None
            twin.calibration.refresh(twin.unadapted(), driver.inputs, steps)
            return choose_recipe(twin, twin.calibration, feed_of(held_out), self.driver.score)
