"""Which draws of a sweep go on: successive halving (Jamieson and Talwalkar, 2016)."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import DaermError
from ..report.runs import Record, Run
from ..report.selection import leaving_one_out_scores, training_domain_score

# How a job's training unfolds, as far as that decides when its score can be trusted.

# The settings at whose step one of DomainBed's algorithms turns on a penalty or unfreezes its backbone.
_CHANGES = {
    "IRM": ("irm_penalty_anneal_iters",),
    "VREx": ("vrex_penalty_anneal_iters",),
    "RDM": ("rdm_penalty_anneal_iters",),
    "Fishr": ("penalty_anneal_iters",),
    "IB_ERM": ("ib_penalty_anneal_iters",),
    "IB_IRM": ("irm_penalty_anneal_iters", "ib_penalty_anneal_iters"),
    "TRM": ("iters",),
    "EQRM": ("eqrm_burnin_iters",),
    "ERMPlusPlus": ("linear_steps",),
}
_CHANGE_SUFFIXES = ("anneal_iters", "burnin_iters")
# The step from which an algorithm is scored by its averaged weights. DomainBed has no setting for it.
_AVERAGES_FROM = {"ERMPlusPlus": 600}


@dataclass(frozen=True)
class Schedule:
    """A job's training.

    Attributes
    ----------
    steps, checkpoint_freq
        As in DomainBed, which evaluates at step 0, at each multiple of `checkpoint_freq`, and at the last step.
    change_step
        The last step at which the algorithm changes its objective or starts to average, or 0 if none is in `steps`.
    lag
        The evaluated weights of step t are like those that training reached at step t / `lag`.
    """

    steps: int
    checkpoint_freq: int
    change_step: int = 0
    lag: float = 1.0


def schedule_of(
    algorithm: str, hparams: Mapping[str, Any], given: Collection[str], steps: int, checkpoint_freq: int
) -> Schedule:
    """The schedule of a job.

    Parameters
    ----------
    hparams
        All of its settings.
    given
        The names in its --hparams. Those reach every algorithm of a sweep, so they do not show what this one uses.
    """
    names = {name for name in hparams if name.endswith(_CHANGE_SUFFIXES) and name not in given}
    names.update(_CHANGES.get(algorithm, ()))
    changes = [hparams.get(name) for name in names]
    changes.append(_AVERAGES_FROM.get(algorithm))
    change_step = max((step for step in changes if isinstance(step, int | float) and step < steps), default=0)

    lag = 1.0
    power = hparams.get("average_power")
    if hparams.get("weight_average") and isinstance(power, int) and power >= 0:
        lag = (power + 2) / (power + 1)  # with weights of s ** power, the mean of the steps s up to t is t / lag
    return Schedule(steps, checkpoint_freq, int(change_step), lag)


# When the draws of a cell are ranked, and which of them go on.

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


# The rounds of a whole sweep. They start no process, so a launch and a replay go through the same code.

TRAINING_DOMAIN = "training-domain"
LEAVE_ONE_OUT = "leave-one-out"
SELECTIONS = (TRAINING_DOMAIN, LEAVE_ONE_OUT)


@dataclass(frozen=True)
class SweepJob:
    """A job of the full sweep. `name` is that of its folder."""

    name: str
    dataset: str
    algorithm: str
    trial: int
    test_envs: tuple[int, ...]
    draw: int
    schedule: Schedule


class Probe(NamedTuple):
    """A job as far as its evaluation at `step`."""

    job: SweepJob
    step: int


@dataclass
class Findings:
    """What the probes of a round gave.

    Attributes
    ----------
    records
        Of each probe that finished.
    abandoned
        The probes that failed, and for which no cell is to wait any longer.
    """

    records: dict[Probe, list[Record]] = field(default_factory=dict)
    abandoned: set[Probe] = field(default_factory=set)


def best_score(records_by_job: list[list[Record]], test_env: int, selection: str) -> float:
    """A draw's best validation score so far, by the same rule as the report's."""
    if selection == TRAINING_DOMAIN:
        return max(map(training_domain_score, records_by_job[0]))
    runs = [Run("", Path(), records[0]["args"], records, is_done=True) for records in records_by_job]
    return max(leaving_one_out_scores(runs, test_env).values())


class Cell:
    """The draws that compete for one dataset, algorithm, trial and test domain.

    Attributes
    ----------
    jobs
        Each draw's jobs that hold out the test domain.
    contenders
        The draws that have come through every round so far.
    unranked
        The draws without which it went on, because their probes kept failing.
    is_waiting
        Whether a failed probe holds it up.
    """

    def __init__(self, test_env: int, jobs: Iterable[SweepJob], selection: str) -> None:
        self.test_env = test_env
        self.selection = selection
        self.jobs: dict[int, list[SweepJob]] = defaultdict(list)
        for job in jobs:
            self.jobs[job.draw].append(job)
        self.rounds: list[Round] = rounds_for([its_jobs[0].schedule for its_jobs in self.jobs.values()])
        self.contenders = sorted(self.jobs)
        self.unranked: list[int] = []
        self.is_waiting = False

    def probes(self, number: int) -> dict[int, list[Probe]]:
        """What the round of this number, from 0, needs of each contender. It is empty if the cell has no such round."""
        if self.is_waiting or number >= len(self.rounds):
            return {}
        held_out_count = 2 if self.selection == LEAVE_ONE_OUT else 1
        step = self.rounds[number].step
        return {
            draw: [Probe(job, step) for job in self.jobs[draw] if len(job.test_envs) == held_out_count]
            for draw in self.contenders
        }

    def rank(self, number: int, findings: Findings) -> None:
        """Decide a round. Only this cell's contenders count: another cell kept its own by this one's test domain."""
        scores = {}
        unranked = []
        for draw, probes in self.probes(number).items():
            if findings.abandoned.intersection(probes):
                unranked.append(draw)
            elif all(probe in findings.records for probe in probes):
                scores[draw] = best_score([findings.records[probe] for probe in probes], self.test_env, self.selection)
            else:
                self.is_waiting = True
                return
        self.unranked += unranked
        self.contenders = survivors(scores, self.rounds[number].places)

    def jobs_of(self, draws: Iterable[int]) -> set[SweepJob]:
        """All jobs of these draws."""
        return {job for draw in draws for job in self.jobs[draw]}


class Halving:
    """Successive halving in every cell of a sweep.

    Parameters
    ----------
    jobs
        All jobs of the sweep. The attribute of this name has those that `selection` reads.
    selection
        One of SELECTIONS.
    """

    def __init__(self, jobs: Iterable[SweepJob], selection: str) -> None:
        self.jobs = [job for job in jobs if selection == LEAVE_ONE_OUT or len(job.test_envs) == 1]
        if selection == LEAVE_ONE_OUT and all(len(job.test_envs) == 1 for job in self.jobs):
            raise DaermError(
                f"{LEAVE_ONE_OUT} needs the jobs with two test domains. "
                f"Drop --single_test_envs, or use {TRAINING_DOMAIN}."
            )
        by_cell = defaultdict(list)
        for job in self.jobs:
            for env in job.test_envs:
                by_cell[job.dataset, job.algorithm, job.trial, env].append(job)
        self.cells = [Cell(env, its_jobs, selection) for (*_, env), its_jobs in by_cell.items()]

    def run(self, find: Callable[[list[Probe]], Findings]) -> None:
        """Go through the rounds. `find` is called once for each, with the probes of all cells."""
        for number in range(max(len(cell.rounds) for cell in self.cells)):
            cells = [cell for cell in self.cells if cell.probes(number)]
            if not cells:
                return
            wanted = [probe for cell in cells for probes in cell.probes(number).values() for probe in probes]
            findings = find(list(dict.fromkeys(wanted)))  # a job of two held-out domains serves two cells
            for cell in cells:
                cell.rank(number, findings)

    def chosen(self) -> set[SweepJob]:
        """The jobs that some cell needs to the end."""
        return {job for cell in self.cells if not cell.is_waiting for job in cell.jobs_of(cell.contenders)}

    def stopped(self) -> set[SweepJob]:
        """The jobs whose draw has lost a round in every cell that they serve."""
        not_beaten = {job for cell in self.cells for job in cell.jobs_of(cell.contenders + cell.unranked)}
        return set(self.jobs) - not_beaten
