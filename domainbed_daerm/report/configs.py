"""The winning settings, as files for `daerm train --config`."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from ..core.progress import note
from ..data.sources import is_named
from ..method.algorithms.registry import registered
from ..settings.earlier import completed
from ..settings.reading import Reading
from ..storage import catalog
from ..storage.atomic import write_text
from .rendering import file_stem
from .tables import domain_names
from .variants import name_in

_FOLDERS = {"PACS": "PACS", "VLCS": "VLCS", "OfficeHome": "office_home", "DomainNet": "domain_net"}
_FOLDERS |= {"TerraIncognita": "terra_incognita", "SVIRO": "sviro"}
_SAME = ("steps", "epochs", "checkpoint_freq", "holdout_fraction", "seed", "trial_seed")


def write_configs(records: pd.DataFrame, selected: pd.DataFrame, folder: Path) -> list[Path]:
    """For each dataset, algorithm and test domain, the winner of the trial with the best validation accuracy."""
    known, paths = selected["algorithm"].map(name_in).isin(list(registered())), list[Path]()
    if not known.all():
        note(f"No configs for {', '.join(sorted(set(selected[~known]['algorithm'])))}, which `daerm train` lacks.")
    best = selected[known].sort_values("val").drop_duplicates(["dataset", "algorithm", "env"], keep="last")
    for row in best.sort_values(["dataset", "algorithm", "env"]).itertuples():
        stem = file_stem(f"{row.dataset}-{row.algorithm}-{domain_names(records, row.dataset)[row.env]}")
        paths.append(folder / f"{stem}{f'-{len(paths)}' * (folder / f'{stem}.json' in paths)}.json")
        config = _config(row.record) | {"output_dir": f"runs/{paths[-1].stem}"}
        write_text(paths[-1], json.dumps(config, indent=2) + "\n")
    return paths


def _config(record: dict[str, Any]) -> dict[str, Any]:
    args, hparams = record["args"], dict(completed(record["hparams"]))
    name, entry = args["dataset"], catalog.entries().get(args["dataset"])
    config = {"algorithm": args["algorithm"], "test_envs": [f"index:{env}" for env in args["test_envs"]]}
    config |= {key: args[key] for key in _SAME if args.get(key) is not None} | Reading.among(args).options()
    if is_named(name) or "env_names" in args:
        config["data"] = name if is_named(name) else args["data_dir"]
    elif name in _FOLDERS and args.get("data_dir"):
        config["data"] = str(Path(args["data_dir"], _FOLDERS[name]))
    else:
        note(f"`daerm train` cannot read {name}, so give that config your own DATA.")
    if (
        "resnet50_augmix" in hparams
        and not hparams.get("backbone")
        and (name in _FOLDERS or (entry and not entry.small))
    ):
        usual = "resnet18.tv_in1k" if hparams.get("resnet18") else "resnet50.tv_in1k"  # DomainBed's own, in timm
        hparams["backbone"] = "resnet50.ram_in1k" if hparams["resnet50_augmix"] else usual
    kind = registered()[args["algorithm"]]
    # A sweep's --hparams reach DomainBed's own classes too, which ignore those of the adaptive algorithms.
    ignored = ("adaptive",) if kind.name == kind.baseline and "env_names" not in args else ()
    taken = {key for key, setting in kind.declared().items() if setting.scope not in ignored}
    taken |= {"bf16"} if hparams.get("fast") else set()
    return config | {"hparams": {key: value for key, value in sorted(hparams.items()) if key in taken}}
