"""Tables, gains and plots for sweeps' folders, with the reason for every empty cell."""

import argparse

from .common import path, refuse_run_file

_SELECTIONS = ("training-domain", "leave-one-out", "oracle")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=path, nargs="+", metavar="DIR", help="sweeps' folders, or single runs'")
    parser.add_argument("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    parser.add_argument("--selection", choices=_SELECTIONS, help="only this method of model selection (default: all)")
    parser.add_argument("--output", type=path, metavar="FILE", help="default: standard output")
    parser.add_argument("--plots", type=path, metavar="DIR", help="also save plots here, by the first method shown")
    parser.add_argument("--configs", type=path, metavar="DIR", help="also save its winners, for `daerm train --config`")


def run(args: argparse.Namespace) -> None:
    refuse_run_file(args.output)

    from ..core.progress import note
    from ..report.records import read_sweep
    from ..report.rendering import render
    from ..report.selection import METHODS, select
    from ..report.tables import build
    from ..storage.atomic import write_text

    sweep, methods = read_sweep(*args.folders), [args.selection] if args.selection else list(_SELECTIONS)
    text = render(build(sweep, methods), args.format)
    if args.output:
        write_text(args.output, text)
    else:
        print(text, end="", flush=True)
    for warning in sweep.warnings + (sweep.doubts if args.output else []):
        note(f"Warning: {warning}")
    selected = select(sweep.records, METHODS[methods[0]]) if args.plots or args.configs else None
    if args.configs:
        from ..report.configs import write_configs

        note(f"Saved {len(write_configs(sweep.records, selected, args.configs))} configs in {args.configs}.")
    if args.plots:
        from ..report.plots import plot_sweep

        saved = plot_sweep(sweep.records, selected, args.plots)
        note(f"Saved {', '.join(map(str, saved)) or 'no plots: they need runs with one test domain'}.")
