"""Gathers the runs of some folders into one table of records, with all that is doubtful about them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..core.errors import DaermError, choices_hint, few, option
from ..settings.job import ACCURACY, METRICS, Metric, metric_of_job
from ..storage.models import TRANSFORM_KEY
from ..storage.pruning import Entry
from .pruned import Pruning
from .rows import (
    NOT_COMPARED,
    STOCK_SETTINGS,
    Rows,
    differing_names,
    name_in,
    recorded_settings,
    used_among,
    weights_path,
)
from .runs import Run, data_path, dataset_labels, env_count, find_runs, holds

# Runs that must not reach a table unmarked. We pool them as collect_results does, but say so.

_TASK_FLAGS = ("holdout_fraction", "task", "layout", "columns", "splits", "metric")
_BUDGET_FLAGS = ("steps", "epochs")


@dataclass(frozen=True)
class Doubt:
    """Why the results that rest on these runs are marked. With a `baseline`, only their gain over that row is."""

    runs: Sequence[Run]
    reason: str
    baseline: str | None = None


@dataclass
class Search:
    """The draws and the trials of one row. Those that pruning has stopped count too."""

    draws: set[int] = field(default_factory=set)
    trials: set[int] = field(default_factory=set)


def doubts_about_run(run: Run) -> Iterator[Doubt]:
    """Whether a run that has records has all of them."""
    if not run.is_done:
        yield Doubt([run], f"{run.name} is unfinished, and counts up to step {run.records[-1]['step']}.")
    elif not _has_every_record(run):
        yield Doubt(
            [run],
            f"{run.name} is marked done but lacks records, as after `delete_incomplete` on a live sweep. "
            "Delete it and relaunch.",
        )


def doubts_about_repeats(runs: Sequence[Run]) -> Iterator[Doubt]:
    """`runs` are all that were found of one job."""
    if len(runs) > 1:
        names = " and ".join(run.name for run in runs)
        yield Doubt(runs, f"{names} are the same job, and are pooled. Keep just one.")


def doubts_about_row(dataset: str, label: str, runs: Sequence[Run]) -> Iterator[Doubt]:
    """Whether the runs that one row pools were made alike."""
    flags = [option(name) for name in (*_TASK_FLAGS, "env_names") if _differ(run.args.get(name) for run in runs)]
    differing = flags + _unexplained_settings(runs)
    if "standardize" not in differing and _scales_differ(runs):
        differing.append("standardize")
    if differing:
        yield Doubt(runs, f"The runs of {label} on {dataset} differ in {', '.join(differing)}, and are pooled.")
    paths = _paths_of_unproven_data(runs)
    if paths:
        yield Doubt(
            runs,
            f"The runs of {label} on {dataset} read {few(paths)}, and are pooled. "
            "No digest shows that those hold the same data.",
        )


def doubts_about_search(
    dataset: str, label: str, runs: Sequence[Run], baseline: str, own: Search, theirs: Search
) -> Iterator[Doubt]:
    """Whether a row and its baseline had as many draws and trials. More draws make a better winner."""
    for what, (ours, baselines) in {"draws": (own.draws, theirs.draws), "trials": (own.trials, theirs.trials)}.items():
        if len(ours) != len(baselines):
            reason = f"{label} on {dataset} has {len(ours)} {what}, and its baseline {baseline} {len(baselines)}."
            yield Doubt(runs, reason, baseline)


def doubts_about_gain(
    dataset: str, label: str, runs: Sequence[Run], baseline: str, baseline_runs: Sequence[Run]
) -> Iterator[Doubt]:
    """Whether a row and its baseline had the same data, task, network and budget."""
    if runs[0].is_peer or baseline_runs[0].is_peer:
        return
    pair = f"{label} and its baseline {baseline} on {dataset}"
    differing = _unlike(runs, baseline_runs)
    if _weights_differ([*runs, *baseline_runs]):
        differing.append("backbone_weights")
    if "standardize" not in differing and _scales_differ([*runs, *baseline_runs]):
        differing.append("standardize")
    if differing:
        yield Doubt(runs, f"{pair} differ in {', '.join(differing)}.", baseline)
    paths = _paths_of_unproven_data([*runs, *baseline_runs])
    if paths:
        yield Doubt(runs, f"{pair} read {few(paths)}. No digest shows that those hold the same data.", baseline)


def _has_every_record(run: Run) -> bool:
    """Records come at step 0, then at even intervals, and at the last step."""
    steps = [record["step"] for record in run.records]
    planned_steps = run.args.get("steps")
    if steps[0] != 0 or (isinstance(planned_steps, int) and steps[-1] != planned_steps - 1):
        return False
    intervals = [later - earlier for earlier, later in itertools.pairwise(steps)]
    if not intervals:
        return True
    frequency = run.args.get("checkpoint_freq")
    if not isinstance(frequency, int):
        frequency = intervals[0]
    return all(interval == frequency for interval in intervals[:-1]) and intervals[-1] <= frequency


def _paths_of_unproven_data(runs: Sequence[Run]) -> set[str]:
    """The runs' paths, if they have several and digests do not vouch for them all. Else nothing."""
    paths = {data_path(run) for run in runs}
    vouched_for = {data_path(run) for run in runs if run.data_digest is not None}
    known_paths = {path for path in paths if path is not None}
    if len(known_paths) < 2 or known_paths <= vouched_for:
        return set()
    return known_paths


def _weights_differ(runs: Sequence[Run]) -> bool:
    """By digest where the runs have one, and by path where they do not."""
    digests = {run.weights_digest for run in runs if run.weights_digest is not None}
    paths = {weights_path(run) for run in runs}
    vouched_for = {weights_path(run) for run in runs if run.weights_digest is not None}
    return len(digests) > 1 or (len(paths) > 1 and paths != vouched_for)


def _scales_differ(runs: Sequence[Run]) -> bool:
    """Whether some runs standardised their vectors, and others are of a release that took no digest and never did."""
    has_earlier_run = any(run.data_digest is None and not _is_standardized(run) for run in runs)
    return has_earlier_run and any(map(_is_standardized, runs))


def _is_standardized(run: Run) -> bool:
    transform = run.hparams.get(TRANSFORM_KEY) or {}
    return bool(run.args.get("standardized") or transform.get("deviations"))


def _unlike(runs: Sequence[Run], baseline_runs: Sequence[Run]) -> list[str]:
    """The flags in which two rows differ, and the settings that both take and that only one was given so."""
    ours = runs[0]
    theirs = baseline_runs[0]
    flags = [option(name) for name in (*_BUDGET_FLAGS, *_TASK_FLAGS) if ours.args.get(name) != theirs.args.get(name)]
    given = used_among(used_among(ours.given | theirs.given, ours), theirs)
    if ours.algorithm == theirs.algorithm:  # this is an ablation, and the labels say of what
        given = {}

    def values(name: str, row: Sequence[Run]) -> set[str]:
        return {repr(run.hparams.get(name)) for run in row}

    # A backbone may also come from a class's defaults, or from the driver.
    names = {*given, "backbone"} - NOT_COMPARED
    return flags + sorted(name for name in names if values(name, runs) != values(name, baseline_runs))


def _unexplained_settings(runs: Sequence[Run]) -> list[str]:
    """The settings in which runs of one draw differ. Their values cannot name a row, since each draw has others."""
    # Draw 0 is the defaults in every trial. Any other draw is the same for all test domains of its trial.
    by_draw = defaultdict(list)
    for run in runs:
        draw = run.args["hparams_seed"]
        trial = run.args["trial_seed"] if draw > 0 else None
        by_draw[draw, trial].append(recorded_settings(run))
    return sorted({name for tables in by_draw.values() for name in differing_names(tables)})


def _differ(values: Iterable[object]) -> bool:
    return any(earlier != later for earlier, later in itertools.pairwise(values))


# Gathers the runs of some folders into one table of records, with all that is doubtful about them.

_MOST_CAUSES = 10
RowKey = tuple[str, str]  # a dataset and a label


class JobKey(NamedTuple):
    """A job's place in a sweep. `dataset` and `algorithm` are as the tables call them."""

    dataset: str
    algorithm: str
    trial: int
    test_envs: tuple[int, ...]
    draw: int


@dataclass
class Sweep:
    """All that a report is made from.

    Attributes
    ----------
    records
        A row for each record. Its columns are the fields of JobKey, `baseline` (the label of the row with which it
        is compared, or None), `run` (a Run), `step`, `marked` and `record`.
    jobs
        Each run's job, also for runs that have no record yet.
    warnings
        What was skipped.
    doubts
        Why runs are marked.
    pruning
        What `DAERM_PRUNE` has done.
    held_back
        The jobs that it has not run to the end.
    searches
        The draws and trials of each row.
    controls
        The label of each row's control, for the rows that have one.
    """

    records: pd.DataFrame
    jobs: dict[Run, JobKey]
    warnings: list[str]
    doubts: list[str]
    pruning: Pruning
    held_back: dict[JobKey, Entry]
    searches: dict[RowKey, Search]
    controls: dict[RowKey, str]


def read_sweep(*folders: Path, baseline: str | None = None, metric: str | None = None) -> Sweep:
    """Read the runs in some folders.

    Parameters
    ----------
    folders
        Each is one run, or holds a run in each subfolder.
    baseline
        The label of the row with which all others are compared. By default each adaptive algorithm is compared
        with its own baseline.
    metric
        What to select by and to show. By default it is the runs' own, if they share one, and else the accuracy.
    """
    warnings: list[str] = []
    runs = find_runs(folders, warnings)
    _check_for_records(folders, runs, warnings)
    runs = _scored_by(METRICS[metric] if metric else _shared_metric(runs), runs, warnings)

    jobs = {}
    baselines = {}
    controls = {}
    for dataset, runs_on_dataset in _by_dataset(runs).items():
        rows = Rows(runs_on_dataset)
        for run in runs_on_dataset:
            jobs[run] = JobKey(dataset, rows.label(run), run.args["trial_seed"], run.held_out, run.args["hparams_seed"])
            baselines[run] = rows.baseline(run)
            controls[run] = rows.control(run) if baseline is None else None
    jobs = _without_needless_repeats(jobs, warnings)
    recorded = {run: job for run, job in jobs.items() if run.records}
    if baseline is not None:
        baselines = _against_one_row(baseline, recorded, warnings)
    else:
        warnings += _lost_gains(recorded, baselines)

    pruning = Pruning(runs)
    held_back = _held_back(pruning, jobs)
    searches: dict[RowKey, Search] = defaultdict(Search)
    for job in [*jobs.values(), *held_back]:
        searches[job.dataset, job.algorithm].draws.add(job.draw)
        searches[job.dataset, job.algorithm].trials.add(job.trial)
    doubts = _doubts_about(recorded, [baselines, controls], searches)
    marked = set()
    for doubt in doubts:
        for run in doubt.runs:
            if doubt.baseline is None:
                marked.add(run)
            else:
                run.unlike_rows.add(doubt.baseline)
    lines = []
    for run, job in recorded.items():
        lines += [(*job, baselines[run], run, record["step"], run in marked, record) for record in run.records]
    records = pd.DataFrame(lines, columns=[*JobKey._fields, "baseline", "run", "step", "marked", "record"])
    control_of = {(job.dataset, job.algorithm): control for run, job in jobs.items() if (control := controls[run])}
    reasons = list(dict.fromkeys(doubt.reason for doubt in doubts))
    return Sweep(records, jobs, warnings, reasons, pruning, held_back, searches, control_of)


def _lost_gains(jobs: Mapping[Run, JobKey], baselines: Mapping[Run, str | None]) -> list[str]:
    """Why a row that should have a gain has none."""
    rows = {(job.dataset, job.algorithm) for job in jobs.values()}
    reasons = set()
    for run, job in jobs.items():
        baseline = baselines[run]
        if baseline is not None and (job.dataset, baseline) not in rows:
            reasons.add(f"{job.algorithm} on {job.dataset} has no gain, since its baseline {baseline} has no results.")
        elif baseline is None and run.algorithm not in STOCK_SETTINGS and not run.is_peer:
            reasons.add(
                f"{job.algorithm} has no gain, since its runs name no baseline. Name one with {option('baseline')}."
            )
    return sorted(reasons)


def _held_back(pruning: Pruning, jobs: Mapping[Run, JobKey]) -> dict[JobKey, Entry]:
    """Such a job has no run. It belongs to the row of those that one command launched with it, on its algorithm."""
    by_folder = {run.folder.resolve(): job for run, job in jobs.items()}
    held_back = {}
    for launch in pruning.launches:
        rows = {
            (entry.dataset, entry.algorithm): by_folder[path] for path, entry in launch.items() if path in by_folder
        }
        for path, entry in launch.items():
            row = rows.get((entry.dataset, entry.algorithm))
            if row is not None and path not in by_folder:
                held_back[row._replace(trial=entry.trial, test_envs=entry.test_envs, draw=entry.draw)] = entry
    return held_back


def _check_for_records(folders: Sequence[Path], runs: list[Run], warnings: list[str]) -> None:
    """Raise if no folder has records, and warn of each that has none."""
    with_records = set()
    for run in runs:
        if run.records:
            with_records |= {run.folder.resolve(), run.folder.parent.resolve()}
    for folder in folders:
        if folder.resolve() in with_records:
            continue
        message = f"There are no records in {folder} or its subfolders."
        if not with_records:
            causes = [f"{run.name} {run.fate()}" for run in runs if not run.is_done] + warnings
            listed = "".join(f"\n  {cause}" for cause in causes[:_MOST_CAUSES])
            raise DaermError(f"{message} Give a sweep's --output_dir.{listed}")
        warnings.append(message)


def _shared_metric(runs: list[Run]) -> Metric:
    metrics = {metric_of_job(run.args) for run in runs if run.records}
    return metrics.pop() if len(metrics) == 1 else ACCURACY


def _scored_by(metric: Metric, runs: list[Run], warnings: list[str]) -> list[Run]:
    """The runs whose records hold this metric, each set to show it."""
    lacking = [run for run in runs if not all(holds(record, metric) for record in run.records)]
    kept = [replace(run, metric=metric) for run in runs if run not in lacking]
    who_records = (
        "DomainBed's own script and earlier releases record the accuracy alone, and with over two classes "
        f"`daerm train` records the AUROC only under {option('metric', 'auroc')}."
    )
    if not any(run.records for run in kept):
        raise DaermError(
            f"No run's records hold the {metric.words}. {who_records} Leave out {option('metric')}, or train again."
        )
    if lacking:
        warnings.append(
            f"{len(lacking)} runs, such as {lacking[0].name}, are left out, since their records lack the "
            f"{metric.words}. {who_records}"
        )
    return kept


def _by_dataset(runs: list[Run]) -> dict[str, list[Run]]:
    labels = dataset_labels(runs)
    groups = defaultdict(list)
    for run in runs:
        groups[labels[run]].append(run)
    for dataset, group in groups.items():
        if len({env_count(run.records[0]) for run in group if run.records}) > 1:
            raise DaermError(f"The runs on {dataset} differ in their number of domains. Report on them separately.")
    return groups


def _without_needless_repeats(jobs: dict[Run, JobKey], warnings: list[str]) -> dict[Run, JobKey]:
    """An ablation's sweep runs the baselines again, with settings that they ignore. Each such job counts once."""
    finished_first = sorted(jobs, key=lambda run: not (run.is_done and run.records))
    originals: dict[tuple[object, ...], Run] = {}
    repeats = []
    for run in finished_first:
        source = (run.args.get("data_dir"), run.args.get("seed"), run.validation_envs)
        original = originals.setdefault((jobs[run], repr(source)), run)
        has_other_words = run.given != original.given
        if has_other_words and used_among(run.hparams, run) == used_among(original.hparams, original):
            repeats.append(run)
    if repeats:
        warnings.append(
            f"{len(repeats)} runs, such as {repeats[0].name}, are left out. Each repeats another run, "
            "and differs from it only in settings that its algorithm ignores."
        )
    left_out = set(repeats)
    return {run: job for run, job in jobs.items() if run not in left_out}


def _against_one_row(wanted: str, jobs: Mapping[Run, JobKey], warnings: list[str]) -> dict[Run, str | None]:
    """Each run's baseline, where the user has named it. An algorithm with a single row needs no more than its name."""
    labels = sorted({job.algorithm for job in jobs.values()})
    matches = [label for label in labels if label.replace(" ", "") == wanted.replace(" ", "")]
    namesakes = [label for label in labels if name_in(label) == wanted]
    if not matches and len(namesakes) == 1:
        matches = namesakes
    if not matches:
        raise DaermError(
            f"{option('baseline')} must be a row of the tables, not {wanted!r}. {choices_hint(wanted, labels)}"
        )
    baseline = matches[0]
    datasets = {job.dataset for job in jobs.values()}
    with_baseline = {job.dataset for job in jobs.values() if job.algorithm == baseline}
    for dataset in sorted(datasets - with_baseline):
        warnings.append(f"{dataset} has no row {baseline}, and so no gains.")
    return {run: None if job.algorithm == baseline else baseline for run, job in jobs.items()}


def _doubts_about(
    jobs: Mapping[Run, JobKey], pairings: Sequence[Mapping[Run, str | None]], searches: Mapping[RowKey, Search]
) -> list[Doubt]:
    by_job = defaultdict(list)
    by_row = defaultdict(list)
    doubts: list[Doubt] = []
    for run, job in jobs.items():
        doubts += doubts_about_run(run)
        by_job[job, run.validation_envs].append(run)
        by_row[job.dataset, job.algorithm].append(run)
    for _, runs in sorted(by_job.items()):
        doubts += doubts_about_repeats(runs)
    for (dataset, label), runs in sorted(by_row.items()):
        doubts += doubts_about_row(dataset, label, runs)
    for (dataset, label), runs in sorted(by_row.items()):
        for baseline in (pairing[runs[0]] for pairing in pairings):
            if baseline is None or (dataset, baseline) not in by_row:
                continue
            doubts += doubts_about_gain(dataset, label, runs, baseline, by_row[dataset, baseline])
            doubts += doubts_about_search(
                dataset, label, runs, baseline, searches[dataset, label], searches[dataset, baseline]
            )
    return doubts
