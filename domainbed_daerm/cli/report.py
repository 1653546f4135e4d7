"""Tables, gains and plots for sweeps' folders, with the reason for every empty cell."""

import argparse

from .common import add_metric, path, refuse_run_file

_SELECTIONS = ("training-domain", "leave-one-out", "oracle")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("folders", type=path, nargs="+", metavar="DIR", help="sweeps' folders, or single runs'")
    add("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    add("--selection", choices=_SELECTIONS, help="only this method of model selection (default: all)")
    add_metric(parser, "what to select by and show, where the records hold it (default: the runs' own)")
    add("--baseline", metavar="ROW", help="give every row's gain over this one (default: over each algorithm's own)")
    add("--table", metavar="NAME", help="only this one: a dataset's name, averages, gains or winners")
    add("--output", type=path, metavar="FILE", help="default: standard output")
    add("--plots", type=path, metavar="DIR", help="also save plots here, by the first method shown")
    add("--configs", type=path, metavar="DIR", help="also save its winners, for `daerm train --config`")


def run(args: argparse.Namespace) -> None:
    """Print or save the tables, and then the configs and plots that were asked for."""
    refuse_run_file(args.output)

    from ..core.progress import note
    from ..report.contents import build, only
    from ..report.selection import METHODS, select
    from ..report.sweep import read_sweep
    from ..report.tables import render
    from ..storage.files import write_text

    sweep = read_sweep(*args.folders, baseline=args.baseline, metric=args.metric)
    methods = sweep.pruning.supported([args.selection] if args.selection else _SELECTIONS)
    tables = build(sweep, methods)
    if args.table:
        tables = [only(tables, args.table)]
    text = render(tables, args.format)
    caveats = {table.caveat for table in tables if table.caveat}
    warnings = sweep.warnings + sorted(caveats)
    if args.output:
        write_text(args.output, text)
        note(f"Wrote the tables to {args.output}.")
    else:
        print(text, end="", flush=True)
    if args.output or args.table:  # a file may not be read to its end, and a single table does not have them
        warnings += sweep.doubts
    for warning in warnings:
        note(f"Warning: {warning}")

    if not args.configs and not args.plots:
        return
    selected = select(sweep.records, METHODS[methods[0]])
    if args.configs:
        from ..report.configs import write_configs

        configs = write_configs(sweep.records, selected, args.configs)
        note(f"Saved {len(configs)} configs in {args.configs}.")
    if args.plots:
        from ..report.plots import plot_sweep

        plots = [str(plot) for plot in plot_sweep(sweep.records, selected, args.plots, sweep.pruning.mark)]
        note(f"Saved {', '.join(plots) or 'no plots: they need runs with one test domain'}.")
