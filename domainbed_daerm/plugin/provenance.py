"""Notes what one of DomainBed's jobs is made from, and keeps a sweep to one version of data, weights and code."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import ImageFolder

from ..core.devices import choose_device
from ..core.errors import DaermError
from ..data.identity import Identity, data_digest, differ, labelled_digest, weights_digest
from ..storage.cache import images_digest
from ..storage.provenance import read_provenance, write_provenance
from ..storage.pruning import folders_beside
from ..variants.registry import about_algorithm
from .datasets import DomainView
from .fit import imported_package
from .networks import job_settings, without_theirs
from .script import script_args, script_variable

# A sweep names each job's folder by a hash of its arguments. A probe's name also has its steps.
_SWEEP_JOB = re.compile(r"[0-9a-f]{32}(-\d+)?")


def note_provenance(kind: type) -> None:
    """Write the provenance of the running job, which trains this class. The script has opened its data by now."""
    args = script_args()
    if args is None or not getattr(args, "output_dir", None):
        return
    folder = Path(args.output_dir)
    settings = job_settings(without_theirs(script_variable("hparams") or {}))
    identity = Identity(dataset_digest(script_variable("dataset")), weights_digest(settings))
    sources = {"data": getattr(args, "dataset", None), "weights": settings.backbone_weights or settings.backbone}
    made_from = {"identity": asdict(identity), "sources": sources, "algorithm": about_algorithm(kind)}
    if _SWEEP_JOB.fullmatch(folder.name):
        _refuse_mixed_sweep(folder, _digests_in(made_from))

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output_dir")
    _, other_flags = parser.parse_known_args()
    words = ["-m", f"domainbed.scripts.{Path(sys.argv[0]).stem}", *other_flags]
    write_provenance(folder, words, choose_device(None), made_from, imported_package().parent.absolute())


def dataset_digest(dataset: Any) -> str | None:
    """The digest of one of our datasets, or of DomainBed's image folders.

    Any other is known by its name alone. Its content may follow from the job's seed, as RotatedMNIST's does.
    """
    domains = getattr(dataset, "datasets", None)
    if not isinstance(domains, list) or not domains:
        return None
    if all(isinstance(domain, DomainView) for domain in domains):
        return data_digest(domains[0].dataset, type(dataset).__name__)
    parents = [parent.__name__ for parent in type(dataset).__mro__]
    if "MultipleEnvironmentImageFolder" in parents and all(type(domain) is ImageFolder for domain in domains):
        return _folders_digest(domains)
    return None


def _folders_digest(folders: Sequence[ImageFolder]) -> str:
    images = images_digest([str(path) for folder in folders for path, _ in folder.samples])
    names = [Path(folder.root).name for folder in folders]
    labels = [np.array([label for _, label in folder.samples]) for folder in folders]
    return labelled_digest(images, names, folders[-1].classes, labels)


def _digests_in(provenance: Mapping[str, Any]) -> dict[tuple[str, str | None], str]:
    """Those that were taken, by the part and by what the job calls it."""
    digests = {(part, provenance["sources"].get(part)): digest for part, digest in provenance["identity"].items()}
    algorithm = provenance["algorithm"]
    digests["code", f"The code of {algorithm.get('name')}"] = algorithm.get("code")
    return {source: digest for source, digest in digests.items() if digest is not None}


def _refuse_mixed_sweep(folder: Path, digests: Mapping[tuple[str, str | None], str]) -> None:
    """DomainBed's own tables go by names, and would pool the jobs from before and after a file changed."""
    unconfirmed = dict(digests)
    for other in folders_beside(folder):
        if not unconfirmed:
            return
        if other == folder or not _SWEEP_JOB.fullmatch(other.name) or not (other / "results.jsonl").exists():
            continue
        # Every job with records has passed this check, so one of them speaks for all.
        for source, their_digest in _digests_in(read_provenance(other)).items():
            if differ(their_digest, unconfirmed.pop(source, None)):
                raise DaermError(
                    f"{source[1]} has changed since this sweep's job {other.name} used it, and tables would mix "
                    "the two. Restore it, or launch the sweep into a new --output_dir."
                )
