"""Run a frozen backbone over a dataset once, and save its features as a dataset. Resumes if interrupted."""

import argparse

from .common import DATA_HELP, add_device, add_output, add_reading, check_output, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `daerm features`."""
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--backbone", required=True, metavar="NAME", help="a timm model, or transformers:NAME")
    parser.add_argument("--backbone_weights", type=path, metavar="FILE", help="its weights, in place of a download")
    parser.add_argument(
        "--image_size", type=int, metavar="PIXELS", help="default: 224 for files; arrays keep their size"
    )
    parser.add_argument("--fast", action="store_true", help="compute in bfloat16, if the GPU or processor has it")
    add_output(parser, "FILE.npz")
    add_reading(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Open the images, and write their features."""
    check_output(args, ".npz")

    from ..core.devices import choose_device
    from ..data.features import write_features
    from ..data.sources import Checking, open_checked
    from ..settings.declared import Settings
    from ..settings.reading import Reading
    from ..training.preparation import default_workers

    settings = Settings.read(
        {
            "backbone": args.backbone,
            "backbone_weights": str(args.backbone_weights) if args.backbone_weights else None,
            "image_size": args.image_size,
            "fast": args.fast,
            "digits_as_images": True,
        }
    )
    dataset = open_checked(args.data, settings, Reading.among(vars(args)), Checking(args.skip_unreadable))
    write_features(dataset, settings, args.output, choose_device(args.device), default_workers(dataset))
    print(f"Wrote the features of {dataset.size} images to {args.output}.")
