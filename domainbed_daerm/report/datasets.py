"""Which data each run was made from, and what the tables call that data and its domains."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..storage import catalog
from .records import env_count
from .runs import Run

# Where DomainBed's own image datasets lie in its --data_dir.
DOMAINBED_FOLDERS = {
    "PACS": "PACS",
    "VLCS": "VLCS",
    "OfficeHome": "office_home",
    "DomainNet": "domain_net",
    "TerraIncognita": "terra_incognita",
    "SVIRO": "sviro",
}
_DOMAIN_NAMES = {
    "RotatedDigits": [str(angle) for angle in range(0, 360, 30)],
    "RotatedMNIST": ["0", "15", "30", "45", "60", "75"],
    "ColoredMNIST": ["+90%", "+80%", "-90%"],
    "VLCS": ["C", "L", "S", "V"],
    "PACS": ["A", "C", "P", "S"],
    "OfficeHome": ["A", "C", "P", "R"],
    "TerraIncognita": ["L100", "L38", "L43", "L46"],
    "DomainNet": ["clip", "info", "paint", "quick", "real", "sketch"],
}
SHORT_DIGEST = 8  # characters


def dataset_labels(runs: Sequence[Run]) -> dict[Run, str]:
    """Each run's dataset in the tables.

    That is its name. Where digests show that one name stands for several datasets, each gets an addition that
    tells it from the others, as in "features (weak)".
    """
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.args["dataset"]].append(run)

    labels: dict[Run, str] = {}
    for name, namesakes in by_name.items():
        by_digest = _grouped_by_digest(namesakes)
        if len(by_digest) == 1:
            labels |= dict.fromkeys(namesakes, name)
            continue
        for group, addition in zip(by_digest.values(), _telling_additions(by_digest)):
            labels |= dict.fromkeys(group, f"{name} ({addition})")
    return labels


def data_path(run: Run) -> str | None:
    """The file or folder that the run read, or None if it knew its data by name alone."""
    name = run.args["dataset"]
    data_dir = run.args.get("data_dir")
    if not data_dir:
        return None
    if run.is_from_domainbed:
        return run.whole_path(f"{data_dir}/{DOMAINBED_FOLDERS[name]}") if name in DOMAINBED_FOLDERS else None
    is_named = data_dir == name and (name in _DOMAIN_NAMES or name in catalog.entries())
    return None if is_named and name not in DOMAINBED_FOLDERS else run.whole_path(data_dir)


def domain_names(records: pd.DataFrame, dataset: str) -> list[str]:
    """The names of a dataset's domains, or their numbers if those are not known. `dataset` is as in the tables."""
    record = records[records["dataset"] == dataset]["record"].iloc[0]
    name = record["args"]["dataset"]
    entry = catalog.entries().get(name)
    names = record["args"].get("env_names") or (entry.domains if entry else _DOMAIN_NAMES.get(name))
    count = env_count(record)
    if isinstance(names, list) and len(names) == count:
        return [str(name) for name in names]
    return [str(env) for env in range(count)]


def _grouped_by_digest(runs: list[Run]) -> dict[str | None, list[Run]]:
    """A run without a digest joins the only dataset that it can be of. If several could be, it joins none."""
    groups: dict[str | None, list[Run]] = defaultdict(list)
    for run in runs:
        if run.data_digest is not None:
            groups[run.data_digest].append(run)
    paths = {digest: {data_path(run) for run in group} for digest, group in groups.items()}
    for run in runs:
        if run.data_digest is None:
            candidates = [digest for digest in paths if data_path(run) in paths[digest]] or list(paths)
            groups[candidates[0] if len(candidates) == 1 else None].append(run)
    return groups


def _telling_additions(by_digest: dict[str | None, list[Run]]) -> list[str]:
    """The data's folders if those differ, else the folders of the runs, else the starts of the digests."""
    first_runs = [group[0] for group in by_digest.values()]
    data_paths = [data_path(run) for run in first_runs]
    data_folders = [Path(path).parent for path in data_paths if path is not None]
    run_folders = [run.folder.resolve() for run in first_runs]
    sweep_folders = [folder.parent for folder in run_folders]
    choices = [data_folders, sweep_folders]
    if all(len(group) == 1 for group in by_digest.values()):
        choices.append(run_folders)
    for folders in choices:
        if len(set(folders)) == len(by_digest):
            return _shortest_distinct_ends(folders)
    return [f"digest {digest[:SHORT_DIGEST]}" if digest else "no digest" for digest in by_digest]


def _shortest_distinct_ends(folders: list[Path]) -> list[str]:
    """For /a/x/data and /a/y/data, that is x/data and y/data. The folders must differ."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]
