"""Score a saved model on labelled sites, per site and class, with and without adapting."""

import argparse
from collections.abc import Iterator
from typing import Any

from ..core.errors import DaermError, few, warn
from .common import DATA_HELP, add_device, add_model, add_output, add_reading, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", help=f"one site's folder of classes; or {DATA_HELP}")
    parser.add_argument("--test_envs", nargs="+", metavar="NAME_OR_INDEX", help="the sites to score (default: all)")
    parser.add_argument("--holdout_fraction", type=float, default=0.2, help="adapted to, and not scored (default: 0.2)")
    add_output(parser, "FILE.csv")
    add_reading(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    check_output(args, ".csv")
    if not 0 < args.holdout_fraction < 1:
        raise DaermError(f"--holdout_fraction must lie between 0 and 1, not {args.holdout_fraction}.")

    from ..core.devices import choose_device
    from ..data.readers.manifest import write_manifest
    from ..data.sites import open_labelled
    from ..data.splits import find_domains, held_out
    from ..model import load
    from ..report.rendering import render
    from ..report.tables import Score, Table
    from ..settings.reading import Reading

    model, reading = load(args.model).to(choose_device(args.device)), Reading.among(vars(args))
    dataset = open_labelled(args.data, model.classes, model.trained.settings, reading, args.skip_unreadable)
    envs = find_domains(args.test_envs, dataset.names) if args.test_envs else range(len(dataset.domains))
    if seen := [dataset.names[env] for env in envs if dataset.names[env] in model.domains]:
        warn(f"The model was trained on {few(seen)}, so those scores say nothing of a new site. See --test_envs.")
    parts = [held_out(dataset.domains[env], args.holdout_fraction, env) for env in envs]
    for scored, _ in parts:
        model.check_inputs(scored.inputs, dataset.preprocessing, reading)
    rows = [row for scored, support in parts for row in _scores(model, scored, support, dataset.classes)]
    header = ["domain", "class", "count", "accuracy", "unadapted"]
    write_manifest(args.output, header, [(*row[:3], *(f"{share:.4f}" for share in row[3:])) for row in rows])
    shown = [[site, count, *(Score(100 * s) for s in shares)] for site, name, count, *shares in rows if not name]
    print(render([Table("Accuracy in percent", ["Site", "Inputs scored", "Adapted", "Unadapted"], shown)], "text"))
    sizes = [min(len(support), model.trained.settings.proto_points) for _, support in parts]
    print(
        f"Each site was adapted to other inputs than those: {' to '.join(map(str, sorted({min(sizes), max(sizes)})))}."
    )
    print(f"Wrote these, and each class's, as fractions to {args.output}.")


def _scores(model: Any, scored: Any, support: Any, classes: list[str]) -> Iterator[tuple[Any, ...]]:
    import numpy as np
    import torch

    some = support.inputs.take(np.arange(len(support))[: model.trained.settings.proto_points])
    networks = model.adapt(model.read(some, f"Adapting to {scored.name}")), model.unadapted()
    batches = model.read(scored.inputs, f"Scoring {scored.name}")
    found = torch.cat([torch.stack([network(x).argmax(1) for network in networks], 1) for x in batches]).cpu().numpy()
    labels = scored.labels.reshape(len(scored), -1)
    hits = (found[:, :, None] == labels[:, None]).any(2)
    yield scored.name, "", len(hits), *hits.mean(0)
    for label in np.unique(labels[labels >= 0]):
        own = hits[(labels == label).any(1)]
        yield scored.name, classes[label], len(own), *own.mean(0)
