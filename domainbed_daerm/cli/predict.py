"""Adapt a model to each site's unlabelled inputs, and classify them."""

from __future__ import annotations

import argparse
import textwrap
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    import numpy as np
    from torch import nn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm predict`."""
    add_model(parser)
    parser.add_argument("images", type=path, metavar="IMAGES", help="a folder, manifest, table, or .npz with `x`")
    parser.add_argument("--support", type=path, help="other inputs of the same sites, to adapt to (default: IMAGES)")
    parser.add_argument("--probabilities", action="store_true", help="add a column for every class")
    add_labelled(parser)
    add_class_mix(parser)
    add_output(parser, "FILE.csv")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Write a CSV with a row for each input, in the order in which they were read."""
    check_output(args, ".csv")

    from ..core.devices import choose_device
    from ..data.readers.manifest import write_manifest
    from ..evaluation.predicting import probabilities_of
    from ..model import load

    model = load(args.model).to(choose_device(args.device))
    inputs = open_for(model, args.images, args, adapts=not args.support)
    support = open_for(model, args.support, args) if args.support else inputs
    labelled = open_labels_for(model, inputs, args)

    def adapt_to_site(site: str | None, support_rows: np.ndarray, rows: np.ndarray) -> nn.Module:
        adapted = model.adapt_to_rows(
            support,
            support_rows,
            args.class_mix,
            is_representative=not args.support,
            to_come=inputs.inputs.take(rows),
            labelled=labelled.get(site),
        )
        print(adapted.summary if site is None else f"{site}:\n{textwrap.indent(str(adapted.summary), '  ')}")
        return adapted

    probabilities = probabilities_of(inputs, support, adapt_to_site, model.read)

    header = ["path", "label", "probability"]
    if inputs.sites is not None:
        header.append("domain")
    if args.probabilities:
        header += [f"p_{name}" for name in model.classes]
    rows = []
    for number, chances in enumerate(probabilities):
        row = [inputs.names[number], model.classes[chances.argmax()], f"{chances.max():.4f}"]
        if inputs.sites is not None:
            row.append(str(inputs.sites[number]))
        if args.probabilities:
            row += [f"{chance:.6f}" for chance in chances]
        rows.append(row)
    write_manifest(args.output, header, rows)
    print(f"Wrote {len(rows)} predictions to {args.output}.")
