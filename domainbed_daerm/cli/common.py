"""Arguments that several commands share."""

import argparse
from pathlib import Path

from ..core.errors import DaermError

DATA_HELP = "a domain/class/image folder, a CSV or TSV manifest, an .npz, or a dataset's name"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def natural(text: str) -> int:
    return 0 if text == "0" else positive(text)


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_skip_unreadable(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip_unreadable", action="store_true", help="name unreadable images and go on without them")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")


def add_output(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("--output", type=path, required=True, metavar=example)
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def check_output(args: argparse.Namespace, *suffixes: str) -> None:
    """Before the work, not after it."""
    if args.output.suffix.lower() not in suffixes or args.output.is_dir():
        raise DaermError(f"--output must name a {' or '.join(suffixes)} file, not {args.output}.")
    if args.output.exists() and not args.overwrite:
        raise DaermError(f"{args.output} exists. Choose another --output, or pass --overwrite.")
    args.output.parent.mkdir(parents=True, exist_ok=True)
