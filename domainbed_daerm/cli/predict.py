"""Adapt a model to each site's unlabelled inputs, and classify them."""

import argparse
from typing import Any

from ..core.errors import DaermError, few
from .common import add_device, add_model, add_output, add_unlabelled, check_output, open_for, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("images", type=path, metavar="IMAGES", help="a folder, a manifest, or an .npz with `x`")
    parser.add_argument("--support", type=path, help="other inputs of the same sites, to adapt to (default: IMAGES)")
    parser.add_argument("--probabilities", action="store_true", help="add a column for every class")
    add_output(parser, "FILE.csv")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    check_output(args, ".csv")

    import torch

    from ..core.devices import choose_device
    from ..data.readers.manifest import write_manifest
    from ..model import load

    model = load(args.model).to(choose_device(args.device))
    scored = open_for(model, args.images, args, adapts=not args.support)
    support = open_for(model, args.support, args) if args.support else scored
    sites, supports = scored.by_site(), support.by_site()
    if len(sites) == len(supports) == 1 and None in {*sites, *supports}:
        supports = dict(zip(sites, supports.values()))
    if lacking := sites.keys() - supports.keys():
        raise DaermError(f"--support has no inputs of the sites {few(set(map(str, lacking)))}. Name the same in both.")
    rows: list[Any] = [None] * len(scored.names)
    for site, own in sites.items():
        adapted: Any = model.adapt(model.read(support.inputs.take(supports[site]), "Adapting"))
        if prototype := adapted.prototype:
            whose = "Prototype" if site is None else f"Prototype of {site}"
            print(f"{whose} from {prototype.count} inputs, with 95% error radius {prototype.radius():.3g}.")
        batches = (adapted(x).softmax(1).cpu() for x in model.read(scored.inputs.take(own), "Predicting"))
        for row, chances in zip(own, (chances for batch in batches for chances in batch)):
            if not torch.isfinite(chances).all():
                raise DaermError("Some predictions are NaN. Check that the inputs are scaled as in training.")
            rows[row] = [scored.names[row], model.classes[chances.argmax()], f"{chances.max():.4f}"]
            rows[row] += [site] * (site is not None) + [f"{p:.6f}" for p in chances.tolist() if args.probabilities]
    header = ["path", "label", "probability"] + ["domain"] * (scored.sites is not None)
    write_manifest(args.output, header + [f"p_{name}" for name in model.classes if args.probabilities], rows)
    print(f"Wrote {len(rows)} predictions to {args.output}.")
