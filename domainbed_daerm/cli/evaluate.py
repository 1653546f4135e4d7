"""Score a saved model on labelled sites, per site and class, with and without adapting."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING

from ..core.errors import DaermError, few, warn
from .common import DATA_HELP, add_device, add_model, add_output, add_reading, check_output

if TYPE_CHECKING:
    from ..data.domains import Domain
    from ..evaluation.metrics import Scores
    from ..model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm evaluate`."""
    add_model(parser)
    parser.add_argument("data", metavar="DATA", help=f"one site's folder of classes; or {DATA_HELP}")
    parser.add_argument("--test_envs", nargs="+", metavar="NAME_OR_INDEX", help="the sites to score (default: all)")
    parser.add_argument("--holdout_fraction", type=float, default=0.2, help="adapted to, and not scored (default: 0.2)")
    add_output(parser, "FILE.csv")
    add_reading(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Score each site, print a table, and write the CSV."""
    check_output(args, ".csv")
    if not 0 < args.holdout_fraction < 1:
        raise DaermError(f"--holdout_fraction must lie between 0 and 1, not {args.holdout_fraction}.")

    from ..core.devices import choose_device
    from ..data.sites import open_labelled
    from ..data.splits import find_domains, held_out
    from ..model import load
    from ..settings.reading import Reading

    model = load(args.model).to(choose_device(args.device))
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

    scores = {scored.name: _score(model, scored, support, len(dataset.classes)) for scored, support in parts}
    _write_csv(args, scores, dataset.classes)
    _print_table(scores)
    support_sizes = [min(len(support), model.trained.settings.proto_points) for _, support in parts]
    size_range = " to ".join(map(str, sorted({min(support_sizes), max(support_sizes)})))
    print(f"Each site was adapted to other inputs than those: {size_range}.")
    print(f"Wrote these, and each class's, as fractions to {args.output}.")


def _score(model: Model, scored: Domain, unscored: Domain, classes: int) -> dict[str, Scores]:
    import numpy as np

    from ..data.feeding.support import Support
    from ..evaluation.scoring import Site, score_site, with_labels

    support = unscored.inputs.take(np.arange(len(unscored))[: model.trained.settings.proto_points])
    site = Site(
        Support(model.read(support, f"Adapting to {scored.name}")),
        {"in": with_labels(model.read(scored.inputs, f"Scoring {scored.name}"), scored)},
    )
    adapt = functools.partial(model.adapt_to, is_representative=True)
    methods = {"adapted": adapt, "unadapted": lambda _: model.unadapted()}
    return {method: by_split["in"] for method, by_split in score_site(methods, site, classes).items()}


def _write_csv(args: argparse.Namespace, scores: dict[str, dict[str, Scores]], classes: list[str]) -> None:
    from ..data.readers.manifest import write_manifest

    rows = []
    for site, by_method in scores.items():
        methods = list(by_method.values())
        rows.append([site, "", methods[0].count, *(f"{method.accuracy:.4f}" for method in methods)])
        for label, count in enumerate(methods[0].class_counts):
            if count:
                accuracies = [f"{method.class_accuracies[label]:.4f}" for method in methods]
                rows.append([site, classes[label], count, *accuracies])
    write_manifest(args.output, ["domain", "class", "count", "accuracy", "unadapted"], rows)


def _print_table(scores: dict[str, dict[str, Scores]]) -> None:
    from ..report.rendering import render
    from ..report.tables import Score, Table

    rows = []
    for site, by_method in scores.items():
        accuracies = [Score(100 * method.accuracy) for method in by_method.values()]
        rows.append([site, by_method["adapted"].count, *accuracies])
    print(render([Table("Accuracy in percent", ["Site", "Inputs scored", "Adapted", "Unadapted"], rows)], "text"))
