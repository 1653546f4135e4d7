"""The rounds of a whole sweep. They start no process, so a launch and a replay go through the same code."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...core.errors import DaermError
from ...report.records import Record
from ...report.runs import Run
from ...report.selection import leaving_one_out_scores, training_domain_score
from .rule import Round, rounds_for, survivors
from .schedule import Schedule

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
