"""The winning settings, as files for `daerm train --config`."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from ..core.progress import note
from ..data.sources import is_named
from ..settings.declared import ADAPTIVE, LOOP
from ..settings.job import metric_of_job
from ..settings.reading import Reading
from ..storage import catalog
from ..storage.files import write_text
from ..storage.upgrades import upgraded_hparams
from ..variants.registry import registered
from .rows import added_by_plugin, name_in
from .runs import DOMAINBED_FOLDERS, Run, domain_names
from .tables import file_stem

_COPIED_FLAGS = ("steps", "epochs", "checkpoint_freq", "holdout_fraction", "metric", "seed", "trial_seed")


def write_configs(records: pd.DataFrame, selected: pd.DataFrame, folder: Path) -> list[Path]:
    """For each dataset, algorithm and test domain, write the winner of the trial with the best validation score."""
    is_ours = selected["algorithm"].map(name_in).isin(list(registered()))
    if not is_ours.all():
        others = sorted(set(selected[~is_ours]["algorithm"]))
        note(f"No configs for {', '.join(others)}, which `daerm train` lacks.")
    cell = ["dataset", "algorithm", "env"]
    winners = selected[is_ours].sort_values("val").drop_duplicates(cell, keep="last")

    paths: list[Path] = []
    for winner in winners.sort_values(cell).itertuples():
        domain = domain_names(records, winner.dataset)[winner.env]
        stem = file_stem(f"{winner.dataset}-{winner.algorithm}-{domain}")
        if folder / f"{stem}.json" in paths:  # two names may differ only in what a file name cannot hold
            stem = f"{stem}-{len(paths)}"
        config = _config(winner.run) | {"output_dir": f"runs/{stem}"}
        paths.append(folder / f"{stem}.json")
        write_text(paths[-1], json.dumps(config, indent=2) + "\n")
    return paths


def _config(run: Run) -> dict[str, Any]:
    args = run.args
    config: dict[str, Any] = {"algorithm": run.algorithm, "test_envs": [f"index:{env}" for env in args["test_envs"]]}
    config |= {name: args[name] for name in _COPIED_FLAGS if args.get(name) is not None}
    if run.metric != metric_of_job(args):
        config["metric"] = run.metric.name  # so that it selects the step that the report did
    config |= Reading.among(args).options()
    data = _data_of(run)
    if data is None:
        note(f"`daerm train` cannot read {args['dataset']}, so give that config your own DATA.")
    else:
        config["data"] = data
    config["hparams"] = _hparams_of(run)
    return config


def _data_of(run: Run) -> str | None:
    """The DATA that gives `daerm train` the run's dataset."""
    name = run.args["dataset"]
    data_dir = run.args.get("data_dir")
    if not run.is_from_domainbed:
        return data_dir
    if is_named(name):
        return name
    if name in DOMAINBED_FOLDERS and data_dir:
        return str(Path(data_dir, DOMAINBED_FOLDERS[name]))
    return None


def _hparams_of(run: Run) -> dict[str, Any]:
    """Those of the run's settings that `daerm train` takes, and that make it train the same network."""
    hparams = dict(upgraded_hparams(run.hparams))
    if _had_domainbeds_resnet(run):
        hparams["backbone"] = _timm_name_of_resnet(hparams)
    kind = registered()[run.algorithm]
    # A sweep's --hparams reach DomainBed's own classes too. They ignore most of ours, but `daerm train` would not.
    is_stock_class = run.is_from_domainbed and kind.name == kind.baseline
    ignored_scopes = (ADAPTIVE, LOOP) if is_stock_class else ()
    taken = {name for name, setting in kind.declared().items() if setting.scope not in ignored_scopes}
    taken.update(added_by_plugin(run))
    if hparams.get("fast"):
        taken.add("bf16")
    return {name: value for name, value in sorted(hparams.items()) if name in taken}


def _had_domainbeds_resnet(run: Run) -> bool:
    name = run.args["dataset"]
    entry = catalog.entries().get(name)
    has_large_images = name in DOMAINBED_FOLDERS or (entry is not None and not entry.small)
    return has_large_images and "resnet50_augmix" in run.hparams and not run.hparams.get("backbone")


def _timm_name_of_resnet(hparams: dict[str, Any]) -> str:
    if hparams["resnet50_augmix"]:
        return "resnet50.ram_in1k"
    return "resnet18.tv_in1k" if hparams.get("resnet18") else "resnet50.tv_in1k"
