"""Adapt a model to each site's unlabelled inputs, and classify them."""

import argparse
import itertools
import textwrap
from collections.abc import Iterable

from .common import (
    add_class_mix,
    add_device,
    add_labelled,
    add_model,
    add_output,
    add_unlabelled,
    check_output,
    open_for,
    open_labels_for,
    path,
)

_MOST_SUMMARIES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm predict`."""
    add_model(parser)
    parser.add_argument("images", type=path, metavar="IMAGES", help="a folder, manifest, table, or .npz with `x`")
    parser.add_argument("--support", type=path, help="other inputs of the same sites, to adapt to (default: IMAGES)")
    parser.add_argument("--probabilities", action="store_true", help="add a column for every class")
    parser.add_argument("--keep", metavar="COLUMNS", help="columns to carry into the output, like id,visit")
    add_labelled(parser)
    add_class_mix(parser)
    add_output(parser, "FILE.csv")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Write a CSV with a row for each input, in the order in which they were read."""
    check_output(args, ".csv")

    from ..core.devices import choose_device
    from ..data.text import write_csv
    from ..model import load

    model = load(args.model).to(choose_device(args.device))
    keep = [name.strip() for name in (args.keep or "").split(",") if name.strip()]
    inputs = open_for(model, args.images, args, adapts=not args.support, keep=keep)
    support = open_for(model, args.support, args) if args.support else None
    probabilities, summaries = model.classify(inputs, support, args.class_mix, open_labels_for(model, inputs, args))
    _print_summaries(summaries)

    columns: dict[str, Iterable[object]] = {
        "path": inputs.names,
        "label": (model.classes[label] for label in probabilities.argmax(1)),
        "probability": map("{:.4f}".format, probabilities.max(1)),
    }
    if inputs.sites is not None:
        columns["domain"] = inputs.sites
    if args.probabilities:
        for name, chances in zip(model.classes, probabilities.T):
            columns[f"p_{name}"] = map("{:.6f}".format, chances)
    for name, cells in inputs.kept.items():
        columns[f"input_{name}" if name in columns else name] = cells
    write_csv(args.output, list(columns), zip(*columns.values()))
    print(f"Wrote {len(probabilities)} predictions to {args.output}.")


def _print_summaries(summaries: dict[str | None, str]) -> None:
    for site, summary in itertools.islice(summaries.items(), _MOST_SUMMARIES):
        print(summary if site is None else f"{site}:\n{textwrap.indent(summary, '  ')}")
    if len(summaries) > _MOST_SUMMARIES:
        print(f"The model was adapted to {len(summaries) - _MOST_SUMMARIES} more sites.")
