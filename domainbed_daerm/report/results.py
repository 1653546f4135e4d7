"""The tables of selected results: accuracies, averages and winning settings.

Each function takes `records`, which are a Sweep's, or `selected`, which is what `select` made of them. `method`
is the title of the method that selected.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from ..settings.job import ACCURACY, AUROC, BALANCED, Metric, flatters, metrics_to_show
from ..variants.daerm import DACORAL, DAERM, DAMMD, DAControl
from ..variants.registry import registered
from .rows import name_in, used_among
from .runs import Record, Run, domain_names, env_count, has_auroc, holds, training_envs
from .selection import Candidate, Gain, as_table, choice_of, differences, mean_and_error, metric_in, rescored
from .tables import Score, Table

_PARTIAL = "A starred average may be over only some of the test domains."


def algorithm_order(records: pd.DataFrame) -> list[str]:
    """The rows' labels: those that have no baseline, and then those that have. ERM leads either part."""
    with_baseline = set(records.dropna(subset=["baseline"])["algorithm"])
    labels = set(records["algorithm"])
    return sorted(labels, key=lambda label: (label in with_baseline, name_in(label) != "ERM", label))


def score_of(trials: pd.DataFrame) -> Score | None:
    """The mean of a table's `test` column, which has a row for each trial."""
    if trials.empty:
        return None
    mean, error = mean_and_error(trials["test"])
    return Score(mean, error, bool(trials["marked"].any()))


def scores_by_domain(chosen: pd.DataFrame, domain_count: int) -> list[Score | None]:
    """One row of the accuracy table, from the part of `selected` that belongs to it: each domain, then their mean."""
    scores = [score_of(chosen[chosen["env"] == env]) for env in range(domain_count)]
    return [*scores, _mean_of([scores[env] for env in _envs_to_average(chosen, domain_count)])]


def accuracy_table(records: pd.DataFrame, selected: pd.DataFrame, dataset: str, method: str) -> Table:
    """Each algorithm's score on each test domain of one dataset."""
    names = domain_names(records, dataset)
    on_dataset = selected[selected["dataset"] == dataset]
    rows = []
    for algorithm in algorithm_order(records[records["dataset"] == dataset]):
        chosen = on_dataset[on_dataset["algorithm"] == algorithm]
        rows.append([algorithm, *scores_by_domain(chosen, len(names))])
    legend = f"{metric_in(selected).title} in percent on each held-out domain{_over_trials(on_dataset)}."
    title = f"{dataset}{in_metric(selected)}, by {method}"
    return Table(title, ["Algorithm", *names, "Avg"], rows, is_ranked=True, legend=legend, kind="accuracy")


def uneven_tables(records: pd.DataFrame, selected: pd.DataFrame, dataset: str, method: str) -> list[Table]:
    """The balanced accuracy of the same checkpoints, if the classes are so uneven that the accuracy flatters."""
    on_dataset = selected[selected["dataset"] == dataset]
    if not accuracy_flatters(on_dataset):
        return []
    table = accuracy_table(records, rescored(on_dataset, BALANCED), dataset, method)
    return [replace(table, title=f"{table.title} of the accuracy", kind="")]


def accuracy_flatters(selected: pd.DataFrame) -> bool:
    """Whether these results are accuracies on uneven classes, and their records also hold the balanced accuracy."""
    if selected.empty or not all(holds(record, BALANCED) for record in selected["record"]):
        return False
    imbalance = max(record.get("imbalance", 1) for record in selected["record"])
    return flatters(metric_in(selected), imbalance)


def averages_table(records: pd.DataFrame, selected: pd.DataFrame, method: str) -> Table:
    """Each algorithm's mean over the test domains of each dataset."""
    domain_counts = {dataset: len(domain_names(records, dataset)) for dataset in sorted(set(selected["dataset"]))}
    datasets = sorted(set(records["dataset"]))
    rows = []
    for algorithm in algorithm_order(records):
        scores = []
        for dataset in datasets:
            chosen = selected[(selected["algorithm"] == algorithm) & (selected["dataset"] == dataset)]
            scores.append(None if chosen.empty else _over_domains(chosen, domain_counts[dataset]))
        rows.append([algorithm, *scores, _mean_of(scores)])
    metric = metric_in(selected).title
    legend = f"{metric} in percent, averaged over each dataset's held-out domains{_over_trials(selected)}."
    title = f"Averages{in_metric(selected)}, by {method}"
    is_partial = any(
        _lacks_domains(chosen, domain_counts[dataset])
        for (dataset, _), chosen in selected.groupby(["dataset", "algorithm"])
    )
    is_starred = any(isinstance(score, Score) and score.marked for row in rows for score in row[1:])
    note = _PARTIAL if is_partial and is_starred else ""
    return Table(
        title, ["Algorithm", *datasets, "Avg"], rows, is_ranked=True, legend=legend, note=note, kind="averages"
    )


def winners_table(records: pd.DataFrame, selected: pd.DataFrame, method: str) -> Table:
    """The folder, draw and step behind each result, with the settings that the search chose."""
    rows = []
    has_search = False
    for (dataset, algorithm), chosen in selected.groupby(["dataset", "algorithm"]):
        names = domain_names(records, dataset)
        in_row = records[(records["dataset"] == dataset) & (records["algorithm"] == algorithm)]
        searched = _searched_settings(list(in_row["run"].drop_duplicates()))
        if searched or (in_row["draw"] != 0).any():
            has_search = True
        for choice in chosen.sort_values(["env", "trial"]).itertuples():
            place = [dataset, algorithm, names[choice.env], choice.trial, choice.draw, choice.step]
            val = Score(100 * choice.val, None, choice.marked)
            test = Score(100 * choice.test, None, choice.marked)
            settings = ", ".join(f"{name}={_brief(choice.run.hparams.get(name))}" for name in searched)
            rows.append([*place, val, test, choice.run.name, settings or "only one draw"])
    header = [
        "Dataset",
        "Algorithm",
        "Test domain",
        "Trial",
        "Draw",
        "Step",
        "Validation",
        "Test",
        "Folder",
        "Settings",
    ]
    legend = f"The selected checkpoints, with their {metric_in(selected).words} in percent."
    return Table(
        f"Winning settings, by {method}", header, rows, legend=legend, is_detail=not has_search, kind="winners"
    )


def in_metric(selected: pd.DataFrame) -> str:
    """What a title says of the metric."""
    metric = metric_in(selected)
    return "" if metric == ACCURACY else f", in {metric.words}"


def _envs_to_average(chosen: pd.DataFrame, domain_count: int) -> list[int]:
    """All domains but those that have one class, and so no AUROC."""
    if metric_in(chosen) != AUROC:
        return list(range(domain_count))
    return [env for env in range(domain_count) if all(has_auroc(record, env) for record in chosen["record"])]


def _mean_of(scores: list[Score | None]) -> Score | None:
    """None unless every score is there."""
    present = [score for score in scores if score is not None]
    if not present or len(present) < len(scores):
        return None
    mean = sum(score.mean for score in present) / len(present)
    return Score(mean, None, any(score.marked for score in present))


def _over_domains(chosen: pd.DataFrame, domain_count: int) -> Score | None:
    """Each trial's mean over the domains, and then the mean over trials.

    collect_results averages over whichever domains a trial has, and for DomainBed's runs so do we. With
    `daerm train` it is usual to hold out just some domains, and their mean is not the dataset's.
    """
    by_trial = chosen.groupby("trial")
    trials = by_trial[["test", "marked"]].mean()
    if not all(run.is_from_domainbed for run in chosen["run"]):
        trials = trials[by_trial.size() == len(_envs_to_average(chosen, domain_count))]
    elif _lacks_domains(chosen, domain_count):
        trials["marked"] = True
    return score_of(trials)


def _lacks_domains(chosen: pd.DataFrame, domain_count: int) -> bool:
    """Whether some trial of one row has no result for some test domain."""
    return bool(chosen.groupby("trial").size().min() < len(_envs_to_average(chosen, domain_count)))


def _over_trials(selected: pd.DataFrame) -> str:
    if selected["trial"].nunique() > 1:
        return ": the mean over trials, and after it, as plus or minus, its standard error"
    return ", in one trial"


def _searched_settings(runs: list[Run]) -> list[str]:
    """The settings that had an effect, and in which the runs of one row differ."""
    names = used_among(runs[0].hparams, runs[0])
    return [name for name in names if len({repr(run.hparams.get(name)) for run in runs}) > 1]


def _brief(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


# The table of paired gains, and what each gain includes.

_ONE_TRIAL = "A gain that rests on one trial has no interval, and cannot be told from noise."
_OTHER_SEEDS = (
    "DomainBed seeds a job by its algorithm's name, so a pair shares its splits and draws, and not its seeds."
)
# What a setting adds, unless it is off.
_ADDED_BY = {
    "weight_average": "averaging",
    "calibrate": "calibration",
    "centred_scale": "centring",
    "virtual_domains": "blended domains",
}


def gain_table(selected: pd.DataFrame, method: str, controls: Mapping[tuple[str, str], str] | None = None) -> Table:
    """Each row's paired gain over its baseline, and over its control if it has one, with a 95% interval.

    Parameters
    ----------
    selected, method
        What `select` gave, and the title of the method that selected.
    controls
        Those of a Sweep.
    """
    keys = list(zip(selected["dataset"], selected["algorithm"]))
    run_of_row = dict(zip(keys, selected["run"]))
    with_controls = selected.assign(baseline=[(controls or {}).get(key) for key in keys])
    pairs = pd.concat([differences(selected), differences(with_controls)]) if controls else differences(selected)

    rows = []
    caveat = ""
    for (dataset, algorithm, baseline), paired in pairs.groupby(["dataset", "algorithm", "baseline"]):
        gain = Gain.of(paired)
        marked = bool(paired["marked"].any())
        bounds: list[Score | None] = [None, None]
        if gain.trials > 1:
            bounds = [Score(gain.mean - gain.margin, None, marked), Score(gain.mean + gain.margin, None, marked)]
        else:
            caveat = _ONE_TRIAL
        included = _included(run_of_row[dataset, algorithm], run_of_row[dataset, baseline])
        rows.append(
            [dataset, algorithm, baseline, Score(gain.mean, None, marked), *bounds, _basis(gain, paired), included]
        )
    header = ["Dataset", "Algorithm", "Baseline", "Gain", "95% from", "95% to", "Paired over", "The gain includes"]
    legend = (
        f"The difference in {metric_in(selected).words} on held-out domains, in points, with its paired 95% t interval."
    )
    note = _OTHER_SEEDS if any(run.is_from_domainbed for run in pairs["run"]) else ""
    title = f"Gain over the baseline{in_metric(selected)}, by {method}"
    return Table(title, header, rows, legend=legend, caveat=caveat, note=note, kind="gains")


def has_prototypes(run: Run) -> bool:
    """Whether the run's network takes the prototype of a domain."""
    return "the prototype" in _parts(run)


def sees_test_inputs(run: Run) -> bool:
    """Whether the run's algorithm adapts to unlabelled inputs."""
    return has_prototypes(run) or "calibration" in _parts(run)


def _basis(gain: Gain, paired: pd.DataFrame) -> str:
    covered = paired["env"].nunique()
    domains = env_count(paired["record"].iloc[0])
    return gain.basis if covered == domains else f"{gain.basis}, {covered} of {domains} domains"


def _included(run: Run, baseline: Run) -> str:
    """What the run's algorithm has, and its baseline lacks."""
    theirs = _parts(baseline)
    return ", ".join(part for part in _parts(run) if part not in theirs) or "other settings"


def _parts(run: Run) -> list[str]:
    if run.is_peer:
        return ["another model"]
    kind = registered().get(run.algorithm)
    parts = []
    if kind is not None and issubclass(kind, DAERM) and run.hparams.get("proto_source") != "none":
        parts += ["a larger head"] if issubclass(kind, DAControl) else ["the prototype", "a larger head"]
    if kind is not None and kind.baseline in (DAMMD.baseline, DACORAL.baseline):
        parts.append(f"the {kind.baseline} penalty")
    if kind is None or not kind.__module__.startswith("domainbed_daerm."):
        parts.append(f"the code of {run.algorithm}")
    used = used_among(run.hparams, run)
    return parts + [part for name, part in _ADDED_BY.items() if used.get(name) not in (None, False, "none")]


# Runs of `daerm train` that are not leave-one-domain-out: with validation domains, or no or several test domains.

_METRICS = ("val_acc", "val_top5", "test_acc", "test_top5")
_HEADER = ["Dataset", "Algorithm", "Testing", "Validating", "Trials"]


class _Split(NamedTuple):
    dataset: str
    test_envs: tuple[int, ...]
    validation_envs: tuple[int, ...]


def has_fixed_split(run: Run) -> bool:
    """Whether the run belongs in these tables, and not in those with a column for each test domain."""
    return not run.scored_envs and all(_has_metrics(record) for record in run.records)


def fixed_split_tables(records: pd.DataFrame) -> list[Table]:
    """The runs' accuracies, and for each split of the domains the gains on it. `records` are a Sweep's."""
    metric = metric_in(records)
    columns = _columns(metric, records)
    jobs_by_row = defaultdict(list)
    for job in records.drop_duplicates("run").itertuples():
        if has_fixed_split(job.run):
            validation_envs = job.run.validation_envs
            test_envs = tuple(env for env in job.run.held_out if env not in validation_envs)
            jobs_by_row[_Split(job.dataset, test_envs, validation_envs), job.algorithm].append(job)

    rows = []
    choices = defaultdict(list)
    for (split, algorithm), jobs in sorted(jobs_by_row.items()):
        winners = _winner_of_each_trial([job.run for job in jobs])
        marked = any(job.marked for job in jobs)
        scores = _scores([winner.record for winner in winners], list(columns), marked)
        domains = [_as_ranges(split.test_envs), _as_ranges(split.validation_envs)]
        rows.append([split.dataset, algorithm, *domains, len(winners), *scores])
        for winner in winners:
            for env in split.test_envs:
                choices[split].append(choice_of(winner, split.dataset, algorithm, jobs[0].baseline, env, marked))

    splits = {split for split, _ in jobs_by_row}
    header = _HEADER + [f"{group} {name}" for group in ("Train", "Val", "Test") for name in columns.values()]
    legend = f"{metric.title} in percent. The domains are given by their numbers."
    tables = [Table("Runs with a fixed split of domains, by validation", header, rows, len(splits) == 1, legend)]
    for split, chosen in choices.items():
        method = f"validation, testing {_as_ranges(split.test_envs)} and validating {_as_ranges(split.validation_envs)}"
        tables.append(gain_table(as_table(chosen), method))
    return tables


def _has_metrics(record: Record) -> bool:
    """Only `daerm train` records these. A run without test domains has just the first two."""
    return "val_acc" in record and all(isinstance(record[name], float) for name in _METRICS if name in record)


def _winner_of_each_trial(runs: list[Run]) -> list[Candidate]:
    by_trial: dict[int, list[Candidate]] = defaultdict(list)
    for run in runs:
        key = f"val_{run.metric.ending}"
        by_trial[run.args["trial_seed"]] += [Candidate(record[key], run, record) for record in run.records]
    return [max(by_trial[trial], key=lambda candidate: candidate.val) for trial in sorted(by_trial)]


def _columns(metric: Metric, records: pd.DataFrame) -> dict[str, str]:
    """The ending of the keys of each metric that is shown, and what the header calls it."""
    if metric != ACCURACY:
        return {metric.ending: metric.words}
    imbalance = max(record.get("imbalance", 1) for record in records["record"])
    unasked = metrics_to_show(metric, imbalance)[1:]
    return {"acc": "top-1", "top5": "top-5"} | {other.ending: other.name for other in unasked}


def _scores(winners: list[Record], endings: list[str], marked: bool) -> list[Score | None]:
    """The columns of numbers, from each trial's selected record."""
    columns = [[_on_training_domains(record, ending) for record in winners] for ending in endings]
    for group in ("val", "test"):
        columns += [[record.get(f"{group}_{ending}") for record in winners] for ending in endings]
    scores: list[Score | None] = []
    for column in columns:
        values = [value for value in column if value is not None]
        scores.append(Score(*mean_and_error(values), marked) if len(values) == len(column) else None)
    return scores


def _on_training_domains(record: Record, metric: str) -> float | None:
    """On their test rows, or else on their `out` splits if those did not select the model."""
    if f"train_test_{metric}" in record:
        names = [f"train_test_{metric}"]
    elif record["args"].get("val_envs"):
        names = [f"env{env}_out_{metric}" for env in training_envs(record)]
    else:
        return None
    if not all(isinstance(record.get(name), float) for name in names):
        return None
    return sum(record[name] for name in names) / len(names)


def _as_ranges(envs: tuple[int, ...]) -> str:
    """(1, 2, 3, 7) as "1-3 7"."""
    firsts = [env for env in envs if env - 1 not in envs]
    lasts = [env for env in envs if env + 1 not in envs]
    ranges = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts)]
    return " ".join(ranges) or "none"
