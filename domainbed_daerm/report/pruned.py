"""What `DAERM_PRUNE` has done to the sweeps of a report: which tables still hold, and what to say of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..core.errors import DaermError, option
from ..storage.pruning import Entry, ledgers_in
from .runs import Run
from .selection import METHODS
from .tables import Table

Jobs = dict[Path, Entry]  # by the job's folder, which a stopped job does not have


class Pruning:
    """The ledgers that name any of these runs.

    Attributes
    ----------
    launches
        The jobs of each ledger, the largest last.
    selections
        The selection methods that have stopped a job which has not run since. Without any, the sweeps are full ones.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        folders = {run.folder.resolve() for run in runs}
        found = []
        for sweep in sorted({folder.parent for folder in folders}):
            for ledger in ledgers_in(sweep):
                jobs = {sweep / name: entry for name, entry in ledger.jobs.items()}
                if not folders.isdisjoint(jobs):
                    found.append((ledger.selection, jobs))
        # A sweep that was given more draws has two ledgers. The larger one counts.
        found.sort(key=lambda pair: len(pair[1]))
        self.launches: list[Jobs] = [jobs for _, jobs in found]
        self._jobs_by: dict[str, Jobs] = defaultdict(dict)
        for selection, jobs in found:
            self._jobs_by[selection] |= jobs
        self._stopped: Jobs = {}
        self.selections = []
        for selection, jobs in sorted(self._jobs_by.items()):
            stopped = {path: entry for path, entry in jobs.items() if entry.state == "stopped" and not is_done(path)}
            self._stopped |= stopped
            if stopped:
                self.selections.append(selection)

    @property
    def mark(self) -> str:
        """What follows the title of each table and plot."""
        return " (pruned)" if self.selections else ""

    def supported(self, methods: Sequence[str]) -> list[str]:
        """Those of these keys of METHODS whose tables hold. It is an error if none does."""
        kept = [name for name in methods if self._supports(name)]
        if kept:
            return kept
        others = [name for name in METHODS if self._supports(name)]
        advice = f"Use {option('selection', others[0])}" if others else "Report on each pruned sweep separately"
        raise DaermError(
            f"Draws were stopped by {' and by '.join(self.selections)} validation, so {' or '.join(methods)} selection "
            f"would not see them all. {advice}, or launch the sweep without DAERM_PRUNE to complete it."
        )

    def table(self) -> Table:
        """The share of the steps that ran, the tables that are left out, and a sentence for a paper."""
        rows = []
        for selection in self.selections:
            rows += _account_of(self._jobs_by[selection], METHODS[selection].title)
        left_out = [method.title for name, method in METHODS.items() if not self._supports(name)]
        if left_out:
            advice = "Launch the sweep without DAERM_PRUNE to get them."
            rows.append(["Left out", f"The tables by {' and by '.join(left_out)}. {advice}"])
        return Table("How the sweep was pruned", ["Pruning", "Account"], rows)

    def _supports(self, name: str) -> bool:
        """A method can choose only if each stopped job that it would read has been through its own rounds."""
        read = [path for path, entry in self._stopped.items() if METHODS[name].needs_pairs or len(entry.test_envs) == 1]
        return all(path in self._jobs_by.get(name, {}) for path in read)


def is_done(folder: Path) -> bool:
    """Whether the job of this folder has run to its end."""
    return (folder / "done").exists()


def _account_of(jobs: Jobs, method: str) -> list[list[str]]:
    entries = list(jobs.values())
    finished = [entry for path, entry in jobs.items() if is_done(path)]
    steps_run = sum(sum(entry.probes) for entry in entries) + sum(entry.steps for entry in finished)
    all_steps = sum(entry.steps for entry in entries)
    share = f"{steps_run / all_steps:.0%}"

    draws_by_row = defaultdict(set)
    for entry in entries:
        draws_by_row[entry.dataset, entry.algorithm].add(entry.draw)
    draw_counts = span(len(draws) for draws in draws_by_row.values())
    percents = [round(100 * steps / entry.steps) for entry in entries for steps in entry.probes]
    when = f" after {span(percents, '%')} of their steps" if percents else ""
    sentence = (
        f"We searched {draw_counts} random draws of hyperparameters for each algorithm, trial and test domain by "
        f"successive halving (Jamieson and Talwalkar, 2016), which ranked them by {method}{when}, trained "
        f"{len(finished)} of {len(entries)} runs to the end, and took {share} of the full search's steps."
    )
    rows = [["Steps that ran", f"{share}: {steps_run:,} of {all_steps:,}"], ["For a paper", sentence]]
    unfinished = [path for path, entry in jobs.items() if entry.state != "stopped" and not is_done(path)]
    if unfinished:
        advice = "If the sweep has ended, repeat its command."
        rows.append(["Unfinished", f"{len(unfinished)} of the jobs are neither stopped nor done. {advice}"])
    return rows


def span(numbers: Iterable[int], unit: str = "") -> str:
    """Such as "3", or "3 to 20"."""
    ordered = sorted(set(numbers))
    if len(ordered) == 1:
        return f"{ordered[0]}{unit}"
    return f"{ordered[0]}{unit} to {ordered[-1]}{unit}"
