"""Measure the accuracy of a run, or of a sweep's selected models, against the size of the support."""

from __future__ import annotations

import argparse
import contextlib
import io
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import DaermError
from .common import add_device, add_root, add_splits, path, positive, refuse_run_file

if TYPE_CHECKING:
    import pandas as pd

    from ..data.intake import Intake
    from ..evaluation.consistency import HeldOut

_KEYS_OF_A_RUN = ["dataset", "algorithm", "trial", "folder"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm consistency`."""
    parser.add_argument("folder", type=path, metavar="RUN", help="a run of `daerm train` or of DomainBed, or a sweep")
    parser.add_argument("--data", metavar="DATA", help="where its data is now, if that has moved")
    add_root(parser)
    add_splits(parser, " (default: the run's)")
    parser.add_argument("--repeats", type=positive, default=20, help="random supports of each size (default: 20)")
    parser.add_argument("--plot", type=path, metavar="FILE.png", help="default: RUN/consistency.png")
    parser.add_argument("--output", type=path, metavar="FILE.csv", help="default: RUN/consistency.csv")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Print the table, and save it with its plot."""
    import pandas as pd

    from ..data.text import write_csv
    from ..report.plots import plot_consistency
    from ..report.tables import Score, Table, render

    refuse_run_file(args.plot)
    refuse_run_file(args.output)
    is_sweep = any(args.folder.glob("*/results.jsonl")) and not (args.folder / "results.jsonl").exists()
    if is_sweep:
        by_run = _of_sweep(args)
        results = _averaged(by_run)
        title = f"Accuracy, and its standard deviation over {args.repeats} supports, as means over the selected models"
    else:
        by_run = results = _of_run(args.folder, args)
        title = f"Accuracy, and its standard deviation over {args.repeats} supports"

    rows = []
    for result in results.itertuples():
        score = Score(result.accuracy, None if pd.isna(result.spread) else result.spread)
        radius = "" if pd.isna(result.radius) else f"{result.radius:.3g}"
        rows.append([result.domain, result.points or "none", score, radius])
    print(render([Table(title, ["Domain", "Points", "Accuracy", "Error radius"], rows)], "text"))
    table_file = args.output or args.folder / "consistency.csv"
    write_csv(table_file, list(by_run.columns), by_run.round(4).fillna("").itertuples(index=False))
    print(f"Saved {table_file} and {plot_consistency(results, args.plot or args.folder / 'consistency.png')}.")


def _of_run(folder: Path, args: argparse.Namespace, envs: Collection[int] | None = None) -> pd.DataFrame:
    """On these held-out domains, or on all."""
    from ..core.devices import choose_device
    from ..evaluation.consistency import consistency
    from ..model import load
    from ..report.runs import read_run
    from ..storage.provenance import read_provenance

    model = load(folder).to(choose_device(args.device))
    records = read_run(folder, [])
    if not records or not records[0]["args"]["test_envs"]:
        raise DaermError(f"{folder} has no records of a held-out domain. Train with --test_envs.")
    record = records[0]
    for option in ("root", "splits"):
        if getattr(args, option):
            record["args"][option] = getattr(args, option)
    domains = _held_out(record, args.data, model.intake, read_provenance(folder)["identity"]["data"])
    held_out = sorted(record["args"]["test_envs"])
    chosen = [domain for env, domain in zip(held_out, domains) if envs is None or env in envs]
    return consistency(model.trained, chosen, args.repeats)


def _of_sweep(args: argparse.Namespace) -> pd.DataFrame:
    """For each run with prototypes that training-domain validation selects."""
    import pandas as pd

    from ..core.progress import note, progress
    from ..report.results import has_prototypes
    from ..report.selection import TRAINING_DOMAIN, select
    from ..report.sweep import read_sweep

    selected = select(read_sweep(args.folder).records, TRAINING_DOMAIN)
    selected = selected[[has_prototypes(run) for run in selected["run"]]]
    if selected.empty:
        raise DaermError(f"{args.folder} has no results of an algorithm with prototypes. Give a sweep of DAERM.")
    if any(run.is_from_domainbed for run in selected["run"]):
        note("DomainBed keeps only a job's last step, so these are the selected draws at that step.")
    selected = selected.assign(folder=[str(run.folder) for run in selected["run"]])
    parts = []
    for (dataset, algorithm, trial, folder), chosen in progress(selected.groupby(_KEYS_OF_A_RUN), "Runs"):
        with contextlib.redirect_stdout(io.StringIO()):  # each would describe its data again
            results = _of_run(Path(folder), args, set(chosen["env"]))
        parts.append(results.assign(dataset=dataset, algorithm=algorithm, trial=trial, folder=folder))
    return pd.concat(parts)


def _averaged(by_run: pd.DataFrame) -> pd.DataFrame:
    """Over the trials. Each curve is named in `domain`."""
    curves = by_run["algorithm"] + " on " + by_run["dataset"] + ", " + by_run["domain"].astype(str)
    return (
        by_run.assign(domain=curves)
        .groupby(["domain", "points"])[["accuracy", "spread", "radius"]]
        .mean()
        .reset_index()
    )


def _held_out(record: dict[str, Any], moved_data: str | None, intake: Intake, digest: str | None) -> list[HeldOut]:
    """The domains that the run of this record did not train on, split as they were then. `digest` is its data's."""
    from ..data.identity import data_digest, refuse_other_data
    from ..data.sources import is_named, open_dataset
    from ..data.splits import Splits
    from ..data.standardizing import transformed
    from ..data.summary import summary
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
