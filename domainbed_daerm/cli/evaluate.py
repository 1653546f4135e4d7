"""Score a saved model on labelled sites, per site and class, with and without adapting."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..core.errors import DaermError, few, warn
from ..settings.job import ACCURACY, BALANCED, METRICS, Metric, metrics_to_show
from .common import DATA_HELP, add_device, add_metric, add_model, add_output, add_reading, check_output, positive

if TYPE_CHECKING:
    from ..data.dataset import Domain
    from ..evaluation.scoring import Predict, Scores
    from ..model import Model

    Adapt = Callable[..., Predict]  # takes a support, and as `doubt` what to tell of anything that looks wrong
    ScoresBySite = dict[str, dict[str, Scores]]  # by site, and then by method

_MOST_PRINTED = 20  # sites; the CSV has them all
_ADAPTED = "adapted"
_UNADAPTED = "unadapted"
_MEANING_OF_UNADAPTED = (
    "Unadapted is this same model before it sees the site. It is not ERM, and is often worse, since the model was "
    "trained to rely on adapting. For the gain over ERM, use `daerm compare`."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm evaluate`."""
    add_model(parser)
    parser.add_argument("data", metavar="DATA", help=f"one site's folder of classes; or {DATA_HELP}")
    parser.add_argument("--test_envs", nargs="+", metavar="NAME_OR_INDEX", help="the sites to score (default: all)")
    parser.add_argument("--holdout_fraction", type=float, default=0.2, help="adapted to, and not scored (default: 0.2)")
    add_metric(parser, "what the table shows (default: accuracy)", default="accuracy")
    parser.add_argument(
        "--calibrate",
        nargs="+",
        default=[],
        metavar="RECIPE",
        help="also score the same weights with each of these values of the setting calibrate, such as none or t3a",
    )
    parser.add_argument(
        "--labels",
        nargs="*",
        type=positive,
        default=[10, 30, 100],
        metavar="COUNT",
        help="also score with so many labels of the inputs that are adapted to (default: 10 30 100)",
    )
    add_output(parser, "FILE.csv")
    add_reading(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Score each site, print a table, and write the CSV."""
    check_output(args, ".csv")
    if not 0 < args.holdout_fraction < 1:
        raise DaermError(f"--holdout_fraction must lie between 0 and 1, not {args.holdout_fraction}.")

    from ..core.devices import choose_device
    from ..core.progress import progress
    from ..data.sites import open_labelled
    from ..data.splits import find_domains, held_out
    from ..data.standardizing import warn_by_site
    from ..model import load
    from ..settings.reading import Reading

    model = load(args.model).to(choose_device(args.device))
    methods = _methods(model, args.calibrate)
    reading = Reading.among(vars(args))
    settings = model.trained.settings
    dataset = open_labelled(args.data, model.classes, settings, reading, args.skip_unreadable, model.intake.columns)
    envs = find_domains(args.test_envs, dataset.names) if args.test_envs else range(len(dataset.domains))
    trained_on = [dataset.names[env] for env in envs if dataset.names[env] in model.domains]
    if trained_on:
        warn(f"The model was trained on {few(trained_on)}, so those scores say nothing of a new site. See --test_envs.")
    parts = [held_out(dataset.domains[env], args.holdout_fraction, env) for env in envs]
    for scored, _ in parts:
        model.intake.check_arrays(scored.inputs, dataset.preprocessing, reading)

    metric = METRICS[args.metric]
    classes = len(dataset.classes)
    scores = {}
    doubts: dict[str | None, list[str]] = {}
    for scored, support in progress(parts, "Sites", leave=False):
        found = _wild_cells(model, scored, support)
        own_methods = methods | _learning_methods(model, support, args.labels)
        own_methods = {name: functools.partial(adapt, doubt=found.append) for name, adapt in own_methods.items()}
        scores[scored.name] = _score(model, own_methods, scored, support, classes, metric)
        doubts[scored.name] = list(dict.fromkeys(found))
    warn_by_site(doubts)
    learners = [_with_labels(count) for count in sorted(set(args.labels))]
    learners = [name for name in learners if any(name in by_method for by_method in scores.values())]
    _write_csv(args, scores, list(methods), learners, dataset.classes, metric)
    support_sizes = [min(len(support), model.trained.settings.proto_points) for _, support in parts]
    size_range = " to ".join(map(str, sorted({min(support_sizes), max(support_sizes)})))
    print(f"The model adapted to {size_range} inputs of each site, without their labels. Those are not scored.\n")
    _print_tables(scores, list(methods), learners, metric)
    if model.trained.reads_support:
        print(_MEANING_OF_UNADAPTED)
    print(f"Wrote these, and each class's accuracy, to {args.output}. It has fractions, not percent.")


def _methods(model: Model, recipes: list[str]) -> dict[str, Adapt]:
    def adapting(model: Model) -> Adapt:
        return functools.partial(model.adapt_to, is_representative=True)

    methods: dict[str, Adapt] = {_ADAPTED: adapting(model), _UNADAPTED: lambda _, doubt: model.unadapted()}
    for recipe in recipes:
        methods[f"calibrate={recipe}"] = adapting(model.calibrated_by(recipe))
    return methods


def _learning_methods(model: Model, support: Domain, counts: list[int]) -> dict[str, Adapt]:
    """Adapting with the first labels of the support, for each count that it has. Its rows are never scored."""
    import numpy as np

    if support.labels.ndim > 1 or not model.takes_labels:
        return {}
    known_rows = np.flatnonzero(support.labels < len(model.classes))
    return {
        _with_labels(count): functools.partial(
            model.adapt_to, is_representative=True, labelled=support.take(known_rows[:count])
        )
        for count in counts
        if count <= len(known_rows)
    }


def _wild_cells(model: Model, scored: Domain, support: Domain) -> list[str]:
    if not model.intake.has_limits:
        return []
    import torch

    intake, _ = model.intake.at_site(list(support.inputs.batches()))
    return intake.wild_cells(torch.cat([*scored.inputs.batches(), *support.inputs.batches()]))


def _with_labels(count: int) -> str:
    return f"labels={count}"


def _score(
    model: Model,
    methods: dict[str, Adapt],
    scored: Domain,
    unscored: Domain,
    classes: int,
    metric: Metric,
) -> dict[str, Scores]:
    import numpy as np

    from ..data.feed import Support
    from ..evaluation.scoring import Site, score_site, with_labels

    support = unscored.inputs.take(np.arange(len(unscored))[: model.trained.settings.proto_points])
    site = Site(
        Support(list(model.read(support, f"Adapting to {scored.name}"))),  # each method reads it
        {"in": with_labels(model.read(scored.inputs, f"Scoring {scored.name}"), scored)},
    )
    by_method = score_site(methods, site, classes, with_auroc=metric.name == "auroc")
    return {method: by_split["in"] for method, by_split in by_method.items()}


def _value(by_method: dict[str, Scores], method: str, metric: str) -> float:
    """NaN if the metric is undefined, or the site has too few labels for the method."""
    return by_method[method].value(metric) if method in by_method else math.nan


def _write_csv(
    args: argparse.Namespace,
    scores: ScoresBySite,
    methods: list[str],
    learners: list[str],
    classes: list[str],
    metric: Metric,
) -> None:
    """Each method's accuracy comes first, for sites and classes. The rest is for sites only."""
    from ..data.text import write_csv

    other_metrics = [name for name in dict.fromkeys([BALANCED.name, metric.name, "log_loss"]) if name != ACCURACY.name]
    header = ["domain", "class", "count", "accuracy", *methods[1:]]
    header += [name if method == _ADAPTED else f"{method}_{name}" for name in other_metrics for method in methods]
    header += learners

    rows = []
    for site, by_method in scores.items():
        adapted = by_method[_ADAPTED]
        values = [by_method[method].value(name) for name in [ACCURACY.name, *other_metrics] for method in methods]
        values += [_value(by_method, learner, ACCURACY.name) for learner in learners]
        rows.append([site, "", adapted.count, *("" if math.isnan(value) else f"{value:.4f}" for value in values)])
        for label, count in enumerate(adapted.class_counts):
            if count:
                row = [site, classes[label], count]
                row += [f"{by_method[method].class_accuracies[label]:.4f}" for method in methods]
                rows.append(row + [""] * (len(header) - len(row)))
    write_csv(args.output, header, rows)


def _print_tables(scores: ScoresBySite, methods: list[str], learners: list[str], metric: Metric) -> None:
    import pandas as pd

    from ..report.tables import Score, Table, render

    def table(title: str, name: str, as_cell: Callable[[float], object], headings: dict[str, str]) -> Table:
        rows = []
        for site, by_method in itertools.islice(scores.items(), _MOST_PRINTED):
            values = [_value(by_method, method, name) for method in headings]
            cells = [None if math.isnan(value) else as_cell(value) for value in values]
            rows.append([site, by_method[_ADAPTED].count, *cells])
        if len(scores) > _MOST_PRINTED:
            by_site = pd.DataFrame([[_value(own, method, name) for method in headings] for own in scores.values()])
            cells = [None if math.isnan(mean) else as_cell(mean) for mean in by_site.mean()]
            rows.append([f"mean of all {len(scores)}", sum(own[_ADAPTED].count for own in scores.values()), *cells])
        return Table(title, ["Site", "Inputs scored", *headings.values()], rows)

    def percent(value: float) -> Score:
        return Score(100 * value)

    headings = {method: method for method in methods} | {_ADAPTED: "Adapted", _UNADAPTED: "Unadapted"}
    imbalance = max(by_method[_ADAPTED].imbalance for by_method in scores.values())
    shown = metrics_to_show(metric, imbalance)
    tables = [table(f"{each.title} in percent", each.name, percent, headings) for each in shown]
    tables.append(table("Log loss, of which less is better", "log_loss", lambda value: f"{value:.3f}", headings))
    if learners:
        by_count = {_ADAPTED: _with_labels(0)} | {learner: learner for learner in learners}
        title = f"{metric.title} in percent, with labels for some of the inputs that were adapted to"
        tables.append(table(title, metric.name, percent, by_count))
    print(render(tables, "text"))
