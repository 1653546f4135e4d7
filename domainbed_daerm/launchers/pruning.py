"""Stops the hopeless draws of a sweep (`DAERM_PRUNE`).

DomainBed cannot resume a job. So a draw is ranked by a *probe*: its own job with fewer `--steps`, in a folder that
no table reads. The draws that are left then run as they do in a full sweep, from the start.
"""

import json
import random
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from ..core.errors import DaermError, listed
from ..core.progress import note
from ..report.runs import Record
from ..storage.pruning import Entry, Ledger, ledger_path, probe_folder, read_ledger, write_ledger
from .commands import LOG_NAME, Command, JobsFailed, last_error, set_records_aside, wait_for_attempt
from .halving import Findings, Halving, Probe, SweepJob

# A probe's command, and the records that it leaves.


def shortened(job: Command, steps: int, folder: Path) -> Command:
    """The job with fewer steps, in another folder. Its seed stays, so it trains as the whole job begins to."""
    words = list(job.words)
    for flag, value in {"--steps": steps, "--output_dir": folder}.items():
        if flag in words:
            words[words.index(flag) + 1] = str(value)
        else:
            words += [flag, str(value)]
    return Command(shlex.join([*words, "--skip_model_save"]), job.needs)


def read_probe(probe: Probe, folder: Path) -> list[Record]:
    """The records up to the probe's step, from the finished probe or whole job in `folder`."""
    path = folder / "results.jsonl"
    advice = f"Delete {folder}, and repeat the command."
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines()]
        records = [record for record in records if record["step"] <= probe.step]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DaermError(f"Cannot read {path} ({error}). {advice}") from error
    expected_steps = range(0, probe.step + 1, probe.job.schedule.checkpoint_freq)
    if [record["step"] for record in records] != list(expected_steps):
        raise DaermError(f"{path} lacks or repeats records, although its job is done. {advice}")
    return records


# Launches a pruned sweep: each round's probes, and then the jobs that are left.
#
# Every decision follows from the records on disk. So a command that is repeated decides as it did before.

# A first failure may be a lost node or a full disk. A draw that always fails must not hold its cell up for ever.
_FAILURES_TO_GO_ON_WITHOUT = 2


class PrunedSweep:
    """One launch of a sweep with `DAERM_PRUNE`.

    Parameters
    ----------
    folder
        The sweep's --output_dir.
    commands
        All of its jobs, finished ones too, each with its command.
    selection
        One of SELECTIONS.
    launch
        Runs commands and waits for them. It raises JobsFailed if some fail.
    """

    def __init__(
        self,
        folder: Path,
        commands: Mapping[SweepJob, Command],
        selection: str,
        launch: Callable[[list[Command]], None],
    ) -> None:
        self._folder = folder
        self._commands = commands
        self._launch = launch
        self._halving = Halving(commands, selection)
        self._failed: list[Command] = []
        self._rounds_begun = 0
        self._ledger_path = ledger_path(folder, selection, (job.name for job in self._halving.jobs))
        if self._ledger_path.exists():
            self._ledger = read_ledger(self._ledger_path)
        else:
            self._ledger = Ledger(selection, {job.name: _new_entry(job) for job in self._halving.jobs})

    def run(self) -> None:
        """Run the sweep as far as it can go, and exit non-zero if any job fails."""
        for job, command in self._commands.items():
            if (self._folder / job.name).exists():
                set_records_aside(command)  # those of a job that was killed outright
        self._halving.run(self._find)

        # The ledger comes first, so that no finished run of a pruned sweep is ever reported without its mark.
        chosen = self._halving.chosen()
        stopped = self._halving.stopped()
        for job in self._halving.jobs:
            entry = self._ledger.jobs[job.name]
            if job in chosen:
                entry.state = "chosen"
            elif job in stopped:
                entry.state = "stopped"
            else:
                entry.state = "undecided"
        write_ledger(self._ledger_path, self._ledger)
        finalists = [command for job, command in self._commands.items() if job in chosen]
        self._run_all(finalists, "the last round, to the end")

        if self._failed:
            raise SystemExit(self._account_of_failures())
        note(
            f"Pruning ran {len(chosen)} of {len(self._commands)} jobs to the end. "
            f"Only the tables by {self._ledger.selection} validation hold: see `daerm report {self._folder}`."
        )

    def _find(self, probes: list[Probe]) -> Findings:
        """Run a round's probes. A job that is already done serves as its own."""
        commands = {}
        for probe in probes:
            if not self._commands[probe.job].is_done():
                commands[probe] = shortened(self._commands[probe.job], probe.step + 1, self._folder_of(probe))
        self._rounds_begun += 1
        self._run_all(list(commands.values()), f"round {self._rounds_begun}")

        findings = Findings()
        for probe in probes:
            entry = self._ledger.jobs[probe.job.name]
            folder = self._folder_of(probe)
            if probe not in commands:
                findings.records[probe] = read_probe(probe, self._folder / probe.job.name)
            elif commands[probe].is_done():
                findings.records[probe] = read_probe(probe, folder)
                _note_finished_probe(entry, probe.step + 1)
            else:
                entry.failures += 1
                entry.error = _error_in(folder)
                if entry.failures >= _FAILURES_TO_GO_ON_WITHOUT:
                    findings.abandoned.add(probe)
        write_ledger(self._ledger_path, self._ledger)
        return findings

    def _folder_of(self, probe: Probe) -> Path:
        return probe_folder(self._folder, probe.job.name, probe.step + 1)

    def _run_all(self, commands: list[Command], title: str) -> None:
        """Run those that are not done, and add those that fail to `_failed`."""
        pending = [command for command in commands if not command.is_done()]
        note(f"Pruning, {title}: {len(commands)} jobs, of which {len(commands) - len(pending)} are done.")
        random.shuffle(pending)  # as DomainBed does, so that the time left can be told from the jobs so far
        complaint = None
        try:
            self._launch(pending)
        except JobsFailed as error:
            complaint = error.code
        # The tasks of a launcher that was killed stay in Slurm's queue, and may have taken some of these jobs.
        for command in pending:
            wait_for_attempt(command)
        failed = [command for command in pending if not command.is_done()]
        if failed and isinstance(complaint, str):
            note(complaint)
        self._failed += failed

    def _account_of_failures(self) -> str:
        errors = [f"{command}: {_error_in(command.folder)}" for command in self._failed if command.folder]
        sentences = []
        waiting = sum(cell.is_waiting for cell in self._halving.cells)
        if waiting:
            sentences.append(f"Cells that wait for a failed draw: {waiting}. If it fails again, they go on without it.")
        unranked = sum(bool(cell.unranked) for cell in self._halving.cells)
        if unranked:
            sentences.append(f"Cells that went on without a draw that keeps failing: {unranked}.")
        sentences.append("Fix the cause, then repeat the command.")
        return f"Jobs of the pruned sweep failed:{listed(errors)}\n{' '.join(sentences)}"


def _new_entry(job: SweepJob) -> Entry:
    return Entry(job.dataset, job.algorithm, job.trial, job.test_envs, job.draw, job.schedule.steps)


def _note_finished_probe(entry: Entry, steps: int) -> None:
    """A probe that finished in an earlier launch says nothing about the failures of a longer one."""
    if steps not in entry.probes:
        entry.probes.append(steps)
        entry.failures = 0
        entry.error = ""


def _error_in(folder: Path) -> str:
    return last_error(folder / LOG_NAME) or "it left no log"
