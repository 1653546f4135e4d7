"""Adapt a model to one site, and write it as a file that runs without this package."""

import argparse
import json

from ..core.errors import DaermError
from .common import add_device, add_model, add_output, add_unlabelled, check_output, open_for, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm export`."""
    add_model(parser)
    parser.add_argument("--support", type=path, required=True, metavar="IMAGES", help="the site's unlabelled inputs")
    add_output(parser, "FILE.pt2|FILE.onnx")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Write the adapted network, and beside it a JSON file that describes its inputs and outputs."""
    check_output(args, ".pt2", ".onnx")
    description_file = args.output.with_name(args.output.name + ".json")

    import numpy as np

    from ..core.devices import choose_device
    from ..model import load
    from ..storage.atomic import write_text
    from ..storage.exports import check_exportable, write_export

    check_exportable(args.output)
    model = load(args.model).to(choose_device(args.device))
    support = open_for(model, args.support, args)
    sites = len(support.by_site())
    if sites > 1:
        raise DaermError(f"{args.support} holds {sites} sites, and an export is adapted to one. Give one's inputs.")
    adapted = model.adapt(model.read(support.inputs, "Adapting"))
    first_inputs = support.inputs.take(np.arange(min(len(support.names), 5)))
    network, example, preprocessing = model.for_export(adapted, first_inputs)
    error = write_export(network, example, args.output)
    description = {
        "version": 1,
        "algorithm": model.algorithm,
        "classes": model.classes,
        "input_shape": example.shape[1:],
        "preprocessing": preprocessing,
    }
    write_text(description_file, json.dumps(description, indent=2) + "\n")
    print(f"Wrote {args.output}, and its classes and preprocessing to {description_file}.")
    print(f"Its logits are within {error:.1g} of the adapted model's.")
