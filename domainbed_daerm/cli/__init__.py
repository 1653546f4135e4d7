"""The `daerm` command. Each module adds its arguments, and imports what is slow only inside `run`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..core.errors import DaermError, explaining_lack_of_memory
from ..core.processes import reuse_freed_memory
from . import (
    cache,
    compare,
    consistency,
    dataset,
    demo,
    doctor,
    evaluate,
    export,
    features,
    geoyfcc,
    longtail,
    predict,
    report,
    train,
)

_COMMANDS = (
    demo,
    compare,
    train,
    evaluate,
    predict,
    export,
    report,
    features,
    dataset,
    doctor,
    cache,
    consistency,
    longtail,
    geoyfcc,
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="daerm", description="Domain-adaptive domain generalization.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        # No abbreviations: a flag added later would break the scripts that used one.
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, strays = parser.parse_known_args(argv)
    if strays:
        hint = ". Put a pattern like '*.txt' in quotes." if all(map(os.path.isfile, strays)) else ""
        parser.error(f"unrecognized arguments: {' '.join(strays)}{hint}")
    module = next(module for module in _COMMANDS if module.__name__.endswith(f".{args.command}"))
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not stop the work
    try:
        with warnings.catch_warnings(), explaining_lack_of_memory():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            return module.run(args) or 0
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DaermError, OSError) as error:
        print(f"daerm {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
