"""When the draws of a cell are ranked, and which of them go on."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .schedule import Schedule

_MANY_DRAWS = 20
# The share of the steps after which a round ranks many draws, and of how many draws one goes on.
_ROUNDS_OF_MANY = ((0.06, 5), (0.24, 20))
# Few draws hold no near equal of the best one, so losing it costs more. They get one later round, with more places.
_SHARE_OF_FEW = 0.12
_PLACES_OF_FEW = 3


class Round(NamedTuple):
    """The draws are ranked by their records up to `step`, and `places` of them go on."""

    step: int
    places: int


def rounds_for(schedules: Collection[Schedule]) -> list[Round]:
    """The rounds of a cell whose draws have these schedules. There are none if they would save no steps."""
    draws = len(schedules)
    if draws >= _MANY_DRAWS:
        wanted = [(share, math.ceil(draws / one_in)) for share, one_in in _ROUNDS_OF_MANY]
    else:
        wanted = [(_SHARE_OF_FEW, _PLACES_OF_FEW)]

    steps = min(schedule.steps for schedule in schedules)
    frequency = max(schedule.checkpoint_freq for schedule in schedules)
    lag = max(schedule.lag for schedule in schedules)
    # A draw may collapse or recover once its penalty or its averaging starts, so none is ranked before that.
    start = max(schedule.change_step for schedule in schedules)

    rounds = []
    previous_step = start
    for share, places in wanted:
        nearest_checkpoint = round((start + share * lag * steps) / frequency)
        next_checkpoint = previous_step // frequency + 1
        step = max(nearest_checkpoint, next_checkpoint) * frequency
        saves_steps = draws * (step + 1) + places * steps < draws * steps
        if not saves_steps:
            break
        rounds.append(Round(step, places))
        previous_step = step
        draws = places
    return rounds


def survivors(scores: Mapping[int, float], places: int) -> list[int]:
    """The draws that go on, the best first. Of equal draws the last one leads, as in DomainBed."""
    ranking = sorted(scores, key=lambda draw: (scores[draw], draw), reverse=True)
    return ranking[:places]
