"""Adapt a model to one site, and write it as a file that runs without this package."""

import argparse
import json

from ..core.errors import DaermError, few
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm export`."""
    add_model(parser)
    parser.add_argument("--support", type=path, required=True, metavar="IMAGES", help="the site's unlabelled inputs")
    parser.add_argument("--test_envs", metavar="NAME", help="the site to adapt to, if the support holds several")
    add_labelled(parser)
    add_class_mix(parser)
    add_output(parser, "FILE.pt2|FILE.onnx")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Write the adapted network, and beside it a JSON file that describes its inputs and outputs."""
    check_output(args, ".pt2", ".onnx")
    description_file = args.output.with_name(args.output.name + ".json")

    from ..core.devices import choose_device
    from ..model import load
    from ..storage.exports import check_exportable, write_export
    from ..storage.files import write_text

    check_exportable(args.output)
    model = load(args.model)
    # An export runs on a CPU, and what an algorithm's own `adapt` has captured cannot be moved there afterwards.
    model.to(choose_device("cpu" if model.trained.overrides("adapt") else args.device))
    support = open_for(model, args.support, args)
    site = _chosen_site(list(support.by_site()), args)
    rows = support.by_site()[site]
    labelled = open_labels_for(model, support, args)
    if labelled and site not in labelled:
        raise DaermError(f"{args.labelled} has no labels of the site {site!r}. Add some, or leave out --labelled.")
    adapted = model.adapt_to_rows(support, rows, args.class_mix, labelled=labelled.get(site))
    print(adapted.summary)
    first_inputs = support.inputs.take(rows[:5])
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


def _chosen_site(sites: list[str | None], args: argparse.Namespace) -> str | None:
    """The support's only site, or the one that --test_envs names."""
    from ..data.names import ordered
    from ..data.splits import find_domains

    if args.test_envs is None and len(sites) == 1:
        return sites[0]
    names = ordered(site for site in sites if site is not None)
    if not names:
        raise DaermError(f"{args.support} names no sites. Leave out --test_envs, or see --columns and --layout.")
    chosen = find_domains([args.test_envs], names) if args.test_envs else range(len(names))
    if len(chosen) > 1:
        raise DaermError(
            f"{args.support} holds {len(names)} sites, and an export is adapted to one. "
            f"Name one of {few(names)} in --test_envs."
        )
    return names[chosen[0]]
