"""Measure a trained run's accuracy on its held-out domains against the number of prototype points."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..core.errors import DaermError
from .common import add_device, add_root, add_splits, path, positive, refuse_run_file

if TYPE_CHECKING:
    from ..data.intake import Intake
    from ..evaluation.consistency import HeldOut


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm consistency`."""
    parser.add_argument("folder", type=path, metavar="RUN", help="a run of `daerm train` or of DomainBed")
    parser.add_argument("--data", metavar="DATA", help="where its data is now, if that has moved")
    add_root(parser)
    add_splits(parser, " (default: the run's)")
    parser.add_argument("--repeats", type=positive, default=20, help="random supports of each size (default: 20)")
    parser.add_argument("--plot", type=path, metavar="FILE.png", help="default: RUN/consistency.png")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Print the table, and save the plot."""
    from ..core.devices import choose_device
    from ..evaluation.consistency import consistency
    from ..model import load
    from ..report.plots import plot_consistency
    from ..report.records import read_run
    from ..report.rendering import render
    from ..report.tables import Score, Table
    from ..storage.provenance import read_provenance

    refuse_run_file(args.plot)
    model = load(args.folder).to(choose_device(args.device))
    records = read_run(args.folder, [])
    if not records or not records[0]["args"]["test_envs"]:
        raise DaermError(f"{args.folder} has no records of a held-out domain. Train with --test_envs.")
    record = records[0]
    for option in ("root", "splits"):
        if getattr(args, option):
            record["args"][option] = getattr(args, option)
    digest = read_provenance(args.folder)["identity"]["data"]
    results = consistency(model.trained, _held_out(record, args.data, model.intake, digest), args.repeats)

    rows = []
    for result in results.itertuples():
        rows.append([result.domain, result.points, Score(result.accuracy, result.spread), f"{result.radius:.3g}"])
    title = f"Accuracy, and its standard deviation over {args.repeats} supports"
    print(render([Table(title, ["Domain", "Points", "Accuracy", "Error radius"], rows)], "text"))
    print(f"Saved {plot_consistency(results, args.plot or args.folder / 'consistency.png')}.")


def _held_out(record: dict[str, Any], moved_data: str | None, intake: Intake, digest: str | None) -> list[HeldOut]:
    """The domains that the run of this record did not train on, split as they were then. `digest` is its data's."""
    from ..data.checks.summary import summary
    from ..data.identity import data_digest, refuse_other_data
    from ..data.sources import is_named, open_dataset
    from ..data.splits import Splits
    from ..data.standardizing import transformed
    from ..evaluation.consistency import HeldOut
    from ..evaluation.scoring import with_labels
    from ..plugin.rebuilding import held_out_domains
    from ..settings.declared import data_settings
    from ..settings.reading import Reading

    args = record["args"]
    hparams = {"normalise_all": False} | record["hparams"]  # a job records that setting where it is true
    is_domainbeds_dataset = "env_names" not in args and not is_named(args["dataset"])
    if is_domainbeds_dataset:
        args = {**args, "data_dir": moved_data or args["data_dir"]}
        return [HeldOut(*parts) for parts in held_out_domains(args, hparams, digest)]

    source = moved_data or (args["dataset"] if is_named(args["dataset"]) else args["data_dir"])
    dataset = open_dataset(source, data_settings(hparams), Reading.among(args), holdout=args["holdout_fraction"])
    print(summary(dataset))
    if dataset.names != args.get("env_names", dataset.names):
        raise DaermError(f"The run had the domains {args['env_names']}; this data has {dataset.names}. Check --data.")
    refuse_other_data(data_digest(dataset, source), digest, source)
    validation = args.get("val_envs", [])
    test = [env for env in args["test_envs"] if env not in validation]
    splits = Splits.of(dataset, validation, test, args["holdout_fraction"], args["trial_seed"])
    if intake.transform:
        dataset = transformed(dataset, intake.transform, splits.outs)
        splits = Splits.of(dataset, validation, test, args["holdout_fraction"], args["trial_seed"])
    domains = []
    for env in sorted(validation + test):
        scored = splits.ins[env]
        domains.append(HeldOut(scored.name, splits.outs[env].inputs, with_labels(scored.inputs.batches(), scored)))
    return domains
