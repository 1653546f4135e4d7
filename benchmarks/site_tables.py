"""The tables of sites.py. A figure is a mean over a dataset's test sites, then over seeds, and then over datasets."""

import pandas as pd
from site_protocol import KINDS, WHOLE

from domainbed_daerm.report.selection import margin_of
from domainbed_daerm.report.tables import Table

PEERS = ("logistic regression", "extra trees", "gradient boosting")
NO_LABELS = "no labels"
WITH_LABELS = "30 labels"
LABELS_ALONE = "logistic regression on those labels alone"


def tables(results: pd.DataFrame) -> list[Table]:
    """The summary, and then each method by kind of site and by dataset. `results` has the rows of `Work.rows`."""
    methods = list(results["method"].unique())
    by_kind = [[kind, *(f"{_by_data(results, method, kind).mean():.1f}" for method in methods)] for kind in KINDS]
    accuracies = pd.DataFrame({method: _by_data(results, method) for method in methods})
    by_data = [[name, *(f"{value:.1f}" for value in values)] for name, values in accuracies.iterrows()]
    return [
        Table(f"DAMatch on {len(accuracies)} datasets", ["Measure", "Value"], _summary(results)),
        Table("Accuracy by kind of site", ["The site", *methods], by_kind),
        Table("Accuracy on whole sites", ["Dataset", *methods], by_data),
        *([_of_the_prototype(results)] if {"DAERM", "DAControl"} <= set(methods) else []),
    ]


def _of_the_prototype(results: pd.DataFrame) -> Table:
    """The paper claims most where there are many domains."""
    gains = _by_data(results, "DAERM") - _by_data(results, "DAControl")
    sites = _by_data(results, "DAERM", measure="training_sites")
    groups = gains.groupby(
        pd.cut(sites, [0, 4, 10, float("inf")], labels=["up to 4", "5 to 10", "over 10"]), observed=True
    )
    rows = [[name, len(own), _with_interval(own)] for name, own in [*groups, ("any", gains)]]
    return Table("DAERM's gain over DAControl, on whole sites", ["Training sites", "Datasets", "Gain"], rows)


def _summary(results: pd.DataFrame) -> list[list[object]]:
    ours = _by_data(results, "DAMatch")
    best_peer = max(PEERS, key=lambda peer: _by_data(results, peer).mean())
    rows: list[list[object]] = [
        ["accuracy on whole sites", f"{ours.mean():.1f}"],
        [f"lead over the best peer, {best_peer}", _with_interval(ours - _by_data(results, best_peer))],
    ]
    for kind in KINDS:
        gains = _by_data(results, "DAMatch", kind) - _by_data(results, "ERM", kind)
        rows.append(
            [f"gain over ERM, {kind}", f"{_with_interval(gains)}; at worst {gains.min():.1f} ({gains.idxmin()})"]
        )

    labelled = _by_data(results, "DAMatch", WITH_LABELS)
    for other in (NO_LABELS, LABELS_ALONE):
        rows.append([f"{WITH_LABELS} against {other}", _with_interval(labelled - _by_data(results, "DAMatch", other))])
    excess = _by_data(results, "DAMatch", measure="log_loss") - _by_data(results, "ERM", measure="log_loss")
    rows.append(["datasets with a log loss no worse than ERM's", f"{(excess <= 0).sum()} of {len(excess)}"])
    seconds = _by_data(results, "DAMatch", measure="seconds")
    rows.append(["median processor time of a fit", f"{seconds.median():.1f} s"])
    return rows


def _by_data(results: pd.DataFrame, method: str, kind: str = WHOLE, measure: str = "accuracy") -> pd.Series:
    own = results[(results["method"] == method) & (results["kind"] == kind)]
    return own.groupby("data")[measure].mean()


def _with_interval(gains: pd.Series) -> str:
    """The mean gain, and its 95% interval over the datasets."""
    if len(gains) < 2:
        return f"{gains.mean():.1f}"
    margin = margin_of(gains.to_numpy())
    return f"{gains.mean():.1f} ({gains.mean() - margin:.1f} to {gains.mean() + margin:.1f})"
