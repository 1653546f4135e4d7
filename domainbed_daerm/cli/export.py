"""Adapt a model to one site, and write it as a file that runs without this package."""

import argparse
import json

from ..core.errors import DaermError
from .common import add_device, add_model, add_output, add_unlabelled, check_output, open_for, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--support", type=path, required=True, metavar="IMAGES", help="the site's unlabelled inputs")
    add_output(parser, "FILE.pt2|FILE.onnx")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    check_output(args, ".pt2", ".onnx")
    beside = args.output.with_name(args.output.name + ".json")

    import numpy as np

    from ..core.devices import choose_device
    from ..model import load
    from ..storage.atomic import write_text
    from ..storage.exports import check_exportable, write_export

    check_exportable(args.output)
    model = load(args.model).to(choose_device(args.device))
    support = open_for(model, args.support, args)
    if len(sites := support.by_site()) > 1:
        raise DaermError(
            f"{args.support} holds {len(sites)} sites, and an export is adapted to one. Give one's inputs."
        )
    adapted = model.adapt(model.read(support.inputs, "Adapting"))
    network, example, preprocessing = model.for_export(adapted, support.inputs.take(np.arange(len(support.names))[:5]))
    error = write_export(network, example, args.output)
    about = {"version": 1, "algorithm": model.algorithm, "classes": model.classes, "input_shape": example.shape[1:]}
    write_text(beside, json.dumps(about | {"preprocessing": preprocessing}, indent=2) + "\n")
    print(f"Wrote {args.output}, and its classes and preprocessing to {beside}.")
    print(f"Its logits are within {error:.1g} of the adapted model's.")
