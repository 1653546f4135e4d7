"""Runs that must not reach a table unmarked. We pool them as collect_results does, but say so."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..core.errors import few, option
from ..storage.models import TRANSFORM_KEY
from .datasets import data_path
from .relevance import used_among
from .runs import Run
from .variants import NOT_COMPARED, differing_names, recorded_settings, weights_path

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
