"""Adapt a model to a folder of images from one domain, and classify them."""

import argparse
from pathlib import Path
from typing import Any

from ..core.errors import DaermError, few, warn
from .common import add_allow_suspect, add_device, add_output, add_skip_unreadable, check_output, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="RUN", help="a run folder, model.safetensors or model.pkl")
    parser.add_argument("images", type=path, metavar="IMAGES", help="a folder, searched in depth; or an .npz with `x`")
    parser.add_argument("--support", type=path, help="other inputs of that domain, to adapt to (default: IMAGES)")
    add_output(parser, "FILE.csv")
    add_skip_unreadable(parser)
    add_allow_suspect(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    check_output(args, ".csv")

    import torch

    from ..core.devices import choose_device
    from ..data.manifest import write_manifest
    from ..model import load

    device = choose_device(args.device)
    model = load(args.model).to(device)
    names, batches = _open(model, args.images, args, adapts=not args.support)
    support = _open(model, args.support, args, adapts=True)[1] if args.support else batches
    adapted: Any = model.adapt(support("Adapting"))
    if prototype := adapted.prototype:
        print(f"Prototype from {prototype.count} inputs, with 95% error radius {prototype.radius():.3g}.")
    best = [adapted(x.to(device)).softmax(1).cpu().max(1) for x in batches("Predicting")]
    chances, numbers = (torch.cat(column).tolist() for column in zip(*best))
    if any(chance != chance for chance in chances):
        raise DaermError("Some predictions are NaN. Check that the inputs are scaled as in training.")
    rows = ((name, model.classes[number], f"{chance:.4f}") for name, number, chance in zip(names, numbers, chances))
    write_manifest(args.output, ["path", "label", "probability"], rows)
    print(f"Wrote {len(names)} predictions to {args.output}.")


def _open(model: Any, source: Any, args: argparse.Namespace, adapts: bool) -> tuple[list[str], Any]:
    """The inputs' names, and a function that reads them in batches under a progress bar."""
    import numpy as np

    from ..core.progress import progress
    from ..data.arrays import read_unlabelled
    from ..data.folders import find_images
    from ..data.images import dim_range, unreadable
    from ..settings.reading import Reading

    arrays = None
    if source.suffix.lower() in (".npz", ".npy"):
        arrays, count = read_unlabelled(source, model.trained.settings, model.input_shape)
        names, parts = [f"{source}[{row}]" for row in range(len(arrays))], f"{count} domains" * (count > 1)
        problem = model.scale_problem(model.checked(arrays.read(np.arange(len(arrays))[:: len(arrays) // 256 + 1])))
    else:
        names = find_images(source)
        skipped = set(unreadable(names, args.skip_unreadable))
        names = [name for name in names if name not in skipped]
        if not names:
            raise DaermError(f"No image under {source} can be read. Check the path.")
        others = {folder for name in names for folder in Path(name).relative_to(source).parts[:-1]} - set(model.classes)
        problem, parts = dim_range(names), f"the folders {few(others)}" * (len(others) > 1)
    print(f"Read {len(names)} inputs from {source}.")
    if problem:
        Reading(allow_suspect=args.allow_suspect).suspect(problem)
    if parts and adapts:
        warn(
            f"{source} holds {parts}, and all get one prototype. If they are different sites, predict each on its own."
        )

    def batches(label: str) -> Any:
        for start in progress(range(0, len(names), 64), label, leave=False):
            rows = np.arange(start, min(start + 64, len(names)))
            yield (model.preprocess(names[start : start + 64]) if arrays is None else model.checked(arrays.read(rows)))

    return names, batches
