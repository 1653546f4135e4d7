"""The tables of selected results: accuracies, averages and winning settings.

Each function takes `records`, which are a Sweep's, or `selected`, which is what `select` made of them. `method`
is the title of the method that selected.
"""

from dataclasses import replace

import pandas as pd

from ..settings.metrics import ACCURACY, AUROC, BALANCED, flatters
from .datasets import domain_names
from .records import has_auroc, holds
from .relevance import used_among
from .runs import Run
from .selection import metric_in, rescored
from .statistics import mean_and_error
from .tables import Score, Table
from .variants import name_in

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
