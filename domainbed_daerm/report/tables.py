"""The report's tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..storage import catalog
from .gaps import gaps
from .records import Sweep, env_count
from .selection import METHODS, select
from .statistics import Gain, differences, mean_and_error
from .variants import name_in

_DOMAIN_NAMES = {
    "RotatedDigits": " ".join(str(angle) for angle in range(0, 360, 30)),
    "RotatedMNIST": "0 15 30 45 60 75",
    "ColoredMNIST": "+90% +80% -90%",
    "VLCS": "C L S V",
    "PACS": "A C P S",
    "OfficeHome": "A C P R",
    "TerraIncognita": "L100 L38 L43 L46",
    "DomainNet": "clip info paint quick real sketch",
}


@dataclass(frozen=True)
class Score:
    """A percentage, with its standard error if it has one. It is `marked` if it rests on a doubtful run."""

    mean: float
    error: float | None = None
    marked: bool = False


@dataclass(frozen=True)
class Table:
    """A cell is text, a number, a Score, or None where there is no result. If `is_ranked`, its rows compete."""

    title: str
    header: list[str]
    rows: list[list[Any]]
    is_ranked: bool = False


def domain_names(records: pd.DataFrame, dataset: str) -> list[str]:
    record = records[records["dataset"] == dataset]["record"].iloc[0]
    entry, count = catalog.entries().get(dataset), env_count(record)
    names = record["args"].get("env_names") or (entry.domains if entry else _DOMAIN_NAMES.get(dataset, "").split())
    return [str(name) for name in (names if isinstance(names, list) and len(names) == count else range(count))]


def algorithm_order(records: pd.DataFrame) -> list[str]:
    ours = set(records.dropna(subset=["baseline"])["algorithm"])
    return sorted(set(records["algorithm"]), key=lambda label: (label in ours, name_in(label) != "ERM", label))


def build(sweep: Sweep, methods: list[str]) -> list[Table]:
    tables = list(_fixed_split_table(sweep.records))
    only_fixed = tables and not any(len(envs) == 1 for envs in sweep.records["test_envs"])
    for method in [] if only_fixed else [METHODS[name] for name in methods]:
        selected = select(sweep.records, method)
        if len(selected):
            for dataset in sorted(set(sweep.records["dataset"])):
                tables.append(accuracy_table(sweep.records, selected, dataset, method.title))
            tables += [_averages(sweep.records, selected, method.title), gain_table(selected, method.title)]
            tables.append(_winners(sweep.records, selected, method.title))
        header = ["Dataset", "Algorithm", "Test domain", "Cell", "Reason and missing jobs"]
        missing = gaps(sweep, selected, method, lambda dataset: domain_names(sweep.records, dataset))
        tables.append(Table(f"Empty and incomplete cells, by {method.title}", header, missing))
    tables.append(Table("Why results are marked *", ["Mark", "Reason"], [["*", reason] for reason in sweep.doubts]))
    return [table for table in tables if table.rows]


def accuracy_table(records: pd.DataFrame, selected: pd.DataFrame, dataset: str, title: str) -> Table:
    names, rows = domain_names(records, dataset), []
    for algorithm in algorithm_order(records[records["dataset"] == dataset]):
        own = selected[(selected["dataset"] == dataset) & (selected["algorithm"] == algorithm)]
        rows.append(_row(algorithm, [own[own["env"] == env] for env in range(len(names))]))
    return Table(f"{dataset}, by {title}", ["Algorithm", *names, "Avg"], rows, is_ranked=True)


def gain_table(selected: pd.DataFrame, title: str) -> Table:
    rows = []
    for key, paired in differences(selected).groupby(["dataset", "algorithm", "baseline"]):
        gain, marked = Gain.of(paired), paired["marked"].any()
        bounds = [Score(gain.mean + sign * gain.margin, None, marked) if gain.count > 1 else None for sign in (-1, 1)]
        rows.append([*key, Score(gain.mean, None, marked), *bounds, f"{gain.count} {gain.unit}"])
    header = ["Dataset", "Algorithm", "Baseline", "Gain", "95% from", "95% to", "Paired over"]
    return Table(f"Gain over the baseline, by {title}", header, rows)


def _row(label: str, columns: list[pd.DataFrame]) -> list[Any]:
    """Each column has the `test` accuracy of each trial, and whether it is `marked`."""
    scores = [
        Score(*mean_and_error(column["test"]), column["marked"].any()) if len(column) else None for column in columns
    ]
    means, marked = [score.mean for score in scores if score], any(score.marked for score in scores if score)
    return [label, *scores, Score(sum(means) / len(means), None, marked) if len(means) == len(scores) else None]


def _averages(records: pd.DataFrame, selected: pd.DataFrame, title: str) -> Table:
    datasets, rows = sorted(set(records["dataset"])), []
    for algorithm in algorithm_order(records):
        own = selected[selected["algorithm"] == algorithm]
        trials = [own[own["dataset"] == name].groupby("trial")[["test", "marked"]].mean() for name in datasets]
        rows.append(_row(algorithm, trials))
    return Table(f"Averages, by {title}", ["Algorithm", *datasets, "Avg"], rows, is_ranked=True)


def _winners(records: pd.DataFrame, selected: pd.DataFrame, title: str) -> Table:
    rows = []
    for (dataset, algorithm), chosen in selected.groupby(["dataset", "algorithm"]):
        runs = records[(records["dataset"] == dataset) & (records["algorithm"] == algorithm)].drop_duplicates("run")
        draws = [record["hparams"] for record in runs["record"]]
        searched = [name for name in draws[0] if len({repr(draw.get(name)) for draw in draws}) > 1]
        names = domain_names(records, dataset)
        for row in chosen.sort_values(["env", "trial"]).itertuples():
            settings = ", ".join(f"{name}={_brief(row.hparams.get(name))}" for name in searched) or "only one draw"
            place = [dataset, algorithm, names[row.env], row.trial, row.draw, row.step]
            rows.append([*place, *(Score(100 * value, None, row.marked) for value in (row.val, row.test)), settings])
    header = ["Dataset", "Algorithm", "Test domain", "Trial", "Draw", "Step", "Validation", "Test", "Settings"]
    return Table(f"Winning settings, by {title}", header, rows)


def _brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _fixed_split_table(records: pd.DataFrame) -> Iterator[Table]:
    """Runs of `daerm train` that are not leave-one-domain-out: validation domains, or no or several test domains."""
    metrics = ("val_acc", "val_top5", "test_acc", "test_top5")
    wanted = [
        all(isinstance(record.get(name, None if name == "val_acc" else 0.0), float) for name in metrics)
        and (len(envs) != 1 or bool(record["args"].get("val_envs")))
        for record, envs in zip(records["record"], records["test_envs"])
    ]
    ours, rows = records[wanted], []
    ours = ours.assign(val_envs=[_ranges(record["args"].get("val_envs")) for record in ours["record"]])
    for (*names, held_out, validation), group in ours.groupby(["dataset", "algorithm", "test_envs", "val_envs"]):
        best = [max(trial["record"], key=lambda record: record["val_acc"]) for _, trial in group.groupby("trial")]
        marked = group["marked"].any()
        seen = [
            _over_trials([_on_training_domains(record, name) for record in best], marked) for name in ("acc", "top5")
        ]
        scores = seen + [_over_trials([record.get(name) for record in best], marked) for name in metrics]
        rows.append([*names, _ranges(list(held_out)), validation, len(best), *scores])
    if rows:
        header = ["Dataset", "Algorithm", "Held out", "Validating", "Trials"]
        header += ["Train top-1", "Train top-5", "Val top-1", "Val top-5", "Test top-1", "Test top-5"]
        is_ranked = len({(row[0], *row[2:4]) for row in rows}) == 1
        yield Table("Runs with a fixed split of domains, by validation", header, rows, is_ranked)


def _on_training_domains(record: dict[str, Any], metric: str) -> float | None:
    """On their test rows, or else on their `out` splits if those did not select the model."""
    envs = set(range(env_count(record))) - set(record["args"]["test_envs"]) if record["args"].get("val_envs") else ()
    scores = [record.get(f"train_test_{metric}")] if f"train_test_{metric}" in record else []
    scores = scores or [record.get(f"env{env}_out_{metric}") for env in envs]
    return sum(scores) / len(scores) if scores and all(isinstance(s, float) for s in scores) else None  # type: ignore


def _over_trials(accuracies: list[Any], marked: bool) -> Score | None:
    if None in accuracies:
        return None
    mean, error = mean_and_error(accuracies)
    return Score(mean, error if len(accuracies) > 1 else None, marked)


def _ranges(envs: Any) -> str:
    """[1, 2, 3, 7] as "1-3 7"."""
    known = sorted(env for env in envs if isinstance(env, int)) if isinstance(envs, list) else []
    firsts, lasts = ([env for env in known if env + side not in known] for side in (-1, 1))
    return " ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts)) or "none"
