"""The tables and the picture of the evidence benchmark."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from domainbed_daerm import load
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import Splits
from domainbed_daerm.report.records import env_count
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.sweep import read_sweep
from domainbed_daerm.report.tables import Score, Table
from domainbed_daerm.settings.declared import data_settings

TITLES = {
    "digits": "RotatedDigits",
    "fashion": "Rotated Fashion",
    "longtail": "Long-tailed Fashion",
    "pacs": "PACS features",
    "images": "Digits, 28x28",
}
_PEERS = ("ERM", "CORAL", "MMD", "MTL", "ARM")
_DRAWN = {"ERM": "#999999", "DAERM": "#56B4E9", "DAERMPlus": "#D55E00"}


def scores(benchmark: Path) -> pd.DataFrame:
    """One row per method, trial and held-out set: the test accuracy of what training-domain validation picks."""
    rows = []
    for folder in sorted(benchmark.iterdir()):
        for (algorithm, trial, envs), group in read_sweep(folder).records.groupby(["algorithm", "trial", "test_envs"]):
            method = algorithm if folder.name == "sweep" else folder.name
            best = max(group.itertuples(), key=lambda row: (_validation(row.record), row.draw, -row.step))
            found = {method: np.mean([best.record[f"env{env}_in_acc"] for env in envs])}
            if method in ("DAERM", "DAERMPlus"):
                found |= {f"{method}-{name}": v for name, v in _other_prototypes(best.run.folder, best.record).items()}
            rows += [(name, trial, 100 * accuracy) for name, accuracy in found.items()]
    return pd.DataFrame(rows, columns=["method", "trial", "accuracy"])


def _validation(record: dict[str, Any]) -> float:
    trained = [env for env in range(env_count(record)) if env not in record["args"]["test_envs"]]
    return float(np.mean([record[f"env{env}_out_acc"] for env in trained]))


@torch.no_grad()
def _other_prototypes(run: Path, record: dict[str, Any]) -> dict[str, float]:
    """The same weights with each training domain's prototype, and with 50 of the test domain's points or all.

    The stock sweep keeps only the last step's weights, so there these are not the selected step's.
    """
    args, selected = record["args"], run / f"model_step{record['step']}.pkl"
    model, rng = load(selected if selected.exists() else run).trained, np.random.default_rng(0)
    dataset = open_dataset(args["dataset"], data_settings(record["hparams"]))
    splits = Splits.of(dataset, [], args["test_envs"], args["holdout_fraction"], args["trial_seed"])
    found: dict[str, list[float]] = {"wrong": [], "50": [], "all": []}
    for env in splits.test:
        scored, support = (split.inputs.read(np.arange(len(split))) for split in (splits.ins[env], splits.outs[env]))
        features, labels, points = (
            model.network.featurizer(scored),
            torch.from_numpy(splits.ins[env].labels),
            model.encoder.embedding(support),
        )
        prototypes = {
            "wrong": list(model.encoder.prototypes),
            "50": [points[rng.choice(len(points), 50, replace=False)].mean(0) for _ in range(20)],
            "all": [points.mean(0)],
        }
        for name, options in prototypes.items():
            guesses = (
                model.network.head(features, model.encoder.standardise(prototype))[1].argmax(1) for prototype in options
            )
            found[name] += [(guess == labels).double().mean().item() for guess in guesses]
    return {name: float(np.mean(values)) for name, values in found.items()}


def _score(by_trial: pd.Series | None) -> Score | None:
    return None if by_trial is None else Score(by_trial.mean(), by_trial.sem())


def print_tables(benchmarks: list[Path], picture: Path) -> None:
    trials = {TITLES[b.name]: scores(b).pivot_table("accuracy", "trial", "method") for b in benchmarks}
    methods = sorted({method for table in trials.values() for method in table}, key=lambda m: (m not in _PEERS, m))
    accuracies = [[method, *(_score(table.get(method)) for table in trials.values())] for method in methods]

    def best_peer(table: pd.DataFrame) -> pd.Series:
        return max((table[peer] for peer in _PEERS if peer in table), key=pd.Series.mean)

    comparisons = {
        "DAERM - ERM": lambda t: t["DAERM"] - t["ERM"],
        "DAERMPlus - ERM": lambda t: t["DAERMPlus"] - t["ERM"],
        "DAERMPlus - best peer": lambda t: t["DAERMPlus"] - best_peer(t),
        "DAERMPlus - DAERM": lambda t: t["DAERMPlus"] - t["DAERM"],
        "DAERMPlus: 50 points - all": lambda t: t["DAERMPlus-50"] - t["DAERMPlus-all"],
    }
    gaps = [[name, *(_score(gap(table)) for table in trials.values())] for name, gap in comparisons.items()]
    tables = [
        Table("Accuracy", ["Method", *trials], accuracies),
        Table("Paired by trial", ["Difference", *trials], gaps),
    ]
    print(render(tables, "markdown"))
    _draw(trials, picture)


def _draw(trials: dict[str, pd.DataFrame], path: Path) -> None:
    figure = Figure(figsize=(8, 3.4), dpi=110, constrained_layout=True)
    axes = figure.add_subplot(ylabel="accuracy on unseen domains (%)", axisbelow=True, ylim=(0, 100))
    for number, (method, colour) in enumerate(_DRAWN.items()):
        means, errors = ([getattr(table[method], name)() for table in trials.values()] for name in ("mean", "sem"))
        places = np.arange(len(trials)) + (number - 1) * 0.27
        bars = axes.bar(places, means, 0.27, yerr=errors, color=colour, label=method, error_kw={"lw": 0.8})
        axes.bar_label(bars, fmt="%.0f", fontsize=8, padding=1)
    axes.set_xticks(range(len(trials)), list(trials))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncol=3, loc="upper center", bbox_to_anchor=(0.5, -0.1))
    figure.savefig(path)
    print(f"Saved {path}.")
