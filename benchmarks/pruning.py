"""Replay DAERM_PRUNE on a finished sweep, and compare its winners with the full sweep's. Nothing is trained.

    python benchmarks/pruning.py SWEEP_DIR [--selection leave-one-out]

It goes through the launchers' own rounds, and gives them the sweep's records in place of probes.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd

from domainbed_daerm import DaermError
from domainbed_daerm.launchers.halving import SELECTIONS, Cell, Findings, Halving, Probe, SweepJob, schedule_of
from domainbed_daerm.report.runs import Run, find_runs, score
from domainbed_daerm.report.selection import METHODS, margin_of

Runs = dict[SweepJob, Run]


def read_finished_sweep(folder: Path) -> Runs:
    """Each run with its job. A run counts as finished if it has as many steps as any other on its dataset."""
    runs = [run for run in find_runs([folder], warnings=[]) if len(run.records) > 1]
    if not runs:
        raise DaermError(f"There are no records in {folder}. Give a sweep's --output_dir.")
    last_steps: dict[str, int] = defaultdict(int)
    for run in runs:
        last_steps[run.args["dataset"]] = max(last_steps[run.args["dataset"]], run.records[-1]["step"])

    jobs = {}
    places = set()
    for run in runs:
        dataset = run.args["dataset"]
        place = (dataset, run.algorithm, run.args["trial_seed"], run.held_out, run.args["hparams_seed"])
        if run.records[-1]["step"] < last_steps[dataset] or place in places:
            raise DaermError(f"{run.name} is unfinished, or repeats a job. Give the folder of one finished sweep.")
        places.add(place)
        checkpoint_freq = run.records[1]["step"]
        schedule = schedule_of(run.algorithm, run.hparams, run.given, last_steps[dataset] + 1, checkpoint_freq)
        jobs[SweepJob(run.name, *place, schedule)] = run
    return jobs


def winner_among(draws: list[int], cell: Cell, runs: Runs) -> tuple[float, int, float]:
    """The validation accuracy, the draw and the test accuracy of the checkpoint that `daerm report` would choose."""
    results = []
    for draw in draws:
        candidates = METHODS[cell.selection].candidates([runs[job] for job in cell.jobs[draw]], cell.test_env)
        if not candidates:
            raise DaermError(f"The draw of {cell.jobs[draw][0].name} lacks some of its jobs. Finish the sweep.")
        best = max(candidates, key=lambda candidate: candidate.val)
        results.append((100 * best.val, draw, 100 * score(best.record, cell.test_env, "in", best.run.metric)))
    return max(results)


def replay(runs: Runs, selection: str) -> pd.DataFrame:
    """A row for each cell. A job that serves two cells has its steps divided between them."""
    halving = Halving(runs, selection)
    full_winners = [winner_among(cell.contenders, cell, runs) for cell in halving.cells]
    steps_run: dict[SweepJob, int] = defaultdict(int)

    def find(probes: list[Probe]) -> Findings:
        findings = Findings()
        for probe in probes:
            steps_run[probe.job] += probe.step + 1
            findings.records[probe] = [record for record in runs[probe.job].records if record["step"] <= probe.step]
        return findings

    halving.run(find)
    for job in halving.chosen():
        steps_run[job] += job.schedule.steps

    rows = []
    for cell, (full_val, full_draw, full_test) in zip(halving.cells, full_winners):
        val, draw, test = winner_among(cell.contenders, cell, runs)
        jobs = cell.jobs_of(cell.jobs)
        example = cell.jobs[draw][0]
        rows.append(
            {
                "dataset": example.dataset,
                "algorithm": example.algorithm,
                "env": cell.test_env,
                "draw": draw,
                "steps_run": sum(steps_run[job] / len(job.test_envs) for job in jobs),
                "all_steps": sum(job.schedule.steps / len(job.test_envs) for job in jobs),
                "same": float(draw == full_draw),
                "val_change": val - full_val,
                "full": full_test,
                "pruned": test,
            }
        )
    return pd.DataFrame(rows)


def summary(name: str, cells: pd.DataFrame) -> dict[str, object]:
    """One line of the output. The interval is a 95% t interval, paired over the cells."""
    changes = (cells["pruned"] - cells["full"]).to_numpy()
    return {
        "": name,
        "cells": len(cells),
        "steps": f"{cells['steps_run'].sum() / cells['all_steps'].sum():.1%}",
        "same winner": f"{cells['same'].mean():.0%}",
        "validation": f"{cells['val_change'].mean():+.2f}",
        "test, full": f"{cells['full'].mean():.1f}",
        "test, pruned": f"{cells['pruned'].mean():.1f}",
        "change": f"{changes.mean():+.2f} +/- {margin_of(changes):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="SWEEP_DIR")
    parser.add_argument("--selection", choices=SELECTIONS, default=SELECTIONS[0])
    args = parser.parse_args()
    try:
        runs = read_finished_sweep(args.folder)
        cells = replay(runs, args.selection)
    except DaermError as error:
        sys.exit(str(error))

    lines = [summary(dataset, part) for dataset, part in cells.groupby("dataset")]
    lines += [summary(algorithm, part) for algorithm, part in cells.groupby("algorithm")]
    lines.append(summary("all", cells))
    print(pd.DataFrame(lines).to_string(index=False))


if __name__ == "__main__":
    main()
