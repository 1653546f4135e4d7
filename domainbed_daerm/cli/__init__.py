"""The `daerm` command. Each module adds its arguments, and imports what is slow only inside `run`."""

import argparse
import io
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from .. import __version__
from ..core.errors import DaermError, explaining_lack_of_memory, option_spelling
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


_BAD_INPUT = 2
# A shell reports a program that a signal ended as 128 plus the signal's number.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def _commands_by_name() -> dict[str, ModuleType]:
    """A command has the name of its module, whose docstring is its help."""
    return {module.__name__.rpartition(".")[2]: module for module in _COMMANDS}


def build_parser() -> argparse.ArgumentParser:
    """The parser of `daerm` and all its commands."""
    parser = argparse.ArgumentParser(prog="daerm", description="Domain-adaptive domain generalization.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _commands_by_name().items():
        # Flags cannot be abbreviated, because a flag added later would break the scripts that did so.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in the process's own arguments, and return its exit code."""
    args = _parse(argv)
    command = _commands_by_name()[args.command]
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not stop the work
    spelling = option_spelling.set(_as_flag)
    try:
        with warnings.catch_warnings(), explaining_lack_of_memory():
            warnings.showwarning = _show_warning
            return command.run(args) or 0
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes stdout once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (DaermError, OSError) as error:
        print(f"daerm {args.command}: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return _INTERRUPTED
    finally:
        option_spelling.reset(spelling)


def _as_flag(name: str, value: object) -> str:
    return f"--{name}" if value is None or value is True else f"--{name} {shlex.quote(str(value))}"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if "--na_values" in words[:-1]:  # argparse would take a value such as -999,-1 for a flag
        place = words.index("--na_values")
        words[place : place + 2] = ["=".join(words[place : place + 2])]
    args, unknown = parser.parse_known_args(words)
    if unknown:
        message = f"unrecognized arguments: {' '.join(unknown)}"
        if all(os.path.isfile(word) for word in unknown):  # the shell has expanded a pattern
            message += ". Put a pattern like '*.txt' in quotes."
        parser.error(message)
    return args


def _show_warning(message: Warning | str, *details: object, **more_details: object) -> None:
    """Print a warning without the file and line that it came from, which mean nothing to a user."""
    print(f"Warning: {message}", file=sys.stderr)
