"""Measure a trained run's accuracy on its held-out domains against the number of prototype points."""

import argparse
from collections.abc import Iterator
from typing import Any

from ..core.errors import DaermError
from .common import add_device, add_root, add_splits, path, positive, refuse_run_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=path, metavar="RUN", help="a run of `daerm train` or of DomainBed")
    parser.add_argument("--data", metavar="DATA", help="where its data is now, if that has moved")
    add_root(parser)
    add_splits(parser, " (default: the run's)")
    parser.add_argument("--repeats", type=positive, default=20, help="random supports of each size (default: 20)")
    parser.add_argument("--plot", type=path, metavar="FILE.png", help="default: RUN/consistency.png")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..core.devices import choose_device
    from ..model import load
    from ..report.consistency import HeldOut, consistency
    from ..report.plots import plot_consistency
    from ..report.records import read_run
    from ..report.rendering import render
    from ..report.tables import Score, Table

    refuse_run_file(args.plot)
    model, records = load(args.folder).to(choose_device(args.device)), read_run(args.folder, [])
    if not records or not records[0]["args"]["test_envs"]:
        raise DaermError(f"{args.folder} has no records of a held-out domain. Train with --test_envs.")
    records[0]["args"] |= {name: getattr(args, name) for name in ("root", "splits") if getattr(args, name)}
    table = consistency(model, [HeldOut(*parts) for parts in _held_out(records[0], args.data)], args.repeats)
    rows = [[r.domain, r.points, Score(r.accuracy, r.spread), f"{r.radius:.3g}"] for r in table.itertuples()]
    title = f"Accuracy, and its standard deviation over {args.repeats} supports"
    print(render([Table(title, ["Domain", "Points", "Accuracy", "Error radius"], rows)], "text"))
    print(f"Saved {plot_consistency(table, args.plot or args.folder / 'consistency.png')}.")


def _held_out(record: dict[str, Any], data: str | None) -> Iterator[tuple[Any, ...]]:
    import torch

    from ..data.checks.summary import summary
    from ..data.inputs import BATCH
    from ..data.sources import is_named, open_dataset
    from ..data.splits import Splits
    from ..plugin.rebuilding import held_out_domains
    from ..settings.declared import data_settings
    from ..settings.reading import Reading

    args, hparams = record["args"], {"normalise_all": False} | record["hparams"]
    if "env_names" not in args and not is_named(args["dataset"]):  # one of DomainBed's own datasets
        yield from held_out_domains({**args, "data_dir": data or args["data_dir"]}, hparams)
        return
    source = data or (args["dataset"] if is_named(args["dataset"]) else args["data_dir"])
    dataset = open_dataset(source, data_settings(hparams), Reading.among(args), holdout=args["holdout_fraction"])
    print(summary(dataset))
    if dataset.names != args.get("env_names", dataset.names):
        raise DaermError(f"The run had the domains {args['env_names']}; this data has {dataset.names}. Check --data.")
    validation = args.get("val_envs", [])
    test = [env for env in args["test_envs"] if env not in validation]
    splits = Splits.of(dataset, validation, test, args["holdout_fraction"], args["trial_seed"])
    for env in sorted(validation + test):
        scored = splits.ins[env]
        batches = zip(scored.inputs.batches(), torch.from_numpy(scored.labels).split(BATCH))
        yield scored.name, splits.outs[env].inputs, batches
