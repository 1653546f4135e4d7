"""Adapt a model to each site's unlabelled inputs, and classify them."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..core.errors import DaermError, few
from .common import add_device, add_model, add_output, add_unlabelled, check_output, open_for, path

if TYPE_CHECKING:
    import numpy as np

    from ..data.sites import Unlabelled
    from ..model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm predict`."""
    add_model(parser)
    parser.add_argument("images", type=path, metavar="IMAGES", help="a folder, manifest, table, or .npz with `x`")
    parser.add_argument("--support", type=path, help="other inputs of the same sites, to adapt to (default: IMAGES)")
    parser.add_argument("--probabilities", action="store_true", help="add a column for every class")
    add_output(parser, "FILE.csv")
    add_unlabelled(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Write a CSV with a row for each input, in the order in which they were read."""
    check_output(args, ".csv")

    from ..core.devices import choose_device
    from ..data.readers.manifest import write_manifest
    from ..model import load

    model = load(args.model).to(choose_device(args.device))
    inputs = open_for(model, args.images, args, adapts=not args.support)
    support = open_for(model, args.support, args) if args.support else inputs
    probabilities = _probabilities(model, inputs, support)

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


def _probabilities(model: Model, inputs: Unlabelled, support: Unlabelled) -> np.ndarray:
    """Each input's class probabilities, by the model as adapted to that input's site."""
    import numpy as np
    import torch

    rows_by_site = inputs.by_site()
    support_by_site = _supports_for(rows_by_site, support.by_site())
    probabilities = np.empty((len(inputs.names), len(model.classes)), dtype=np.float32)
    for site, rows in rows_by_site.items():
        adapted: Any = model.adapt(model.read(support.inputs.take(support_by_site[site]), "Adapting"))
        if adapted.prototype:
            whose = "Prototype" if site is None else f"Prototype of {site}"
            radius = adapted.prototype.radius()
            print(f"{whose} from {adapted.prototype.count} inputs, with 95% error radius {radius:.3g}.")
        batches = model.read(inputs.inputs.take(rows), "Predicting")
        with torch.no_grad():
            probabilities[rows] = torch.cat([adapted(x).softmax(1).cpu() for x in batches]).numpy()
    if not np.isfinite(probabilities).all():
        raise DaermError("Some predictions are NaN. Check that the inputs are scaled as in training.")
    return probabilities


def _supports_for(
    sites: dict[str | None, np.ndarray],
    supports: dict[str | None, np.ndarray],
) -> dict[str | None, np.ndarray]:
    """The rows of the support for each site. If both hold one site, only one of them needs to name it."""
    if len(sites) == len(supports) == 1 and None in {*sites, *supports}:
        return dict(zip(sites, supports.values()))
    lacking = {str(site) for site in sites if site not in supports}
    if lacking:
        raise DaermError(f"--support has no inputs of the sites {few(lacking)}. Name the same in both.")
    return supports
