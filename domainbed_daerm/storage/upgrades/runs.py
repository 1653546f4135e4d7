"""What earlier releases stored of an unfinished run, of a comparison, and of a run's provenance."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...settings.job import Job
from ..fingerprints import images_digest

Fingerprints = Callable[[], dict[str, str]]  # gives `earlier_fingerprints` of today's data


def earlier_fingerprints(
    names: list[str], classes: list[str], splits: Iterable[tuple[str, np.ndarray]], paths: Sequence[str]
) -> dict[str, str]:
    """The two hashes by which earlier releases knew a job's data.

    Parameters
    ----------
    names, classes
        Those of the dataset.
    splits
        The digest of the inputs, and the labels, of each `in` split and then of each `out` split. Rows that the job
        left unused were in none.
    paths
        All image files.
    """
    digest = hashlib.sha256(json.dumps([names, classes]).encode())
    for inputs, labels in splits:
        digest.update(inputs.encode() + labels.tobytes())
    return {"the data": digest.hexdigest(), "the images": images_digest(paths)}


def upgraded_description(stored: Mapping[str, Any], now: Mapping[str, Any], earlier: Fingerprints) -> dict[str, Any]:
    """The stored description of a job or a comparison, with every entry that today's, `now`, has.

    An option that did not exist yet had its default. A digest that was not taken cannot be compared, and counts as
    equal. That of the data counts as equal if the earlier fingerprints are.
    """
    default_options = Job().identity()
    upgraded = {**now, **default_options, **stored}
    if "data_digest" not in stored:
        has_changed = any(stored.get(name, value) != value for name, value in earlier().items())
        if has_changed:
            upgraded["data_digest"] = stored["the data"]
    return upgraded


def keeps_no_digests(description: Mapping[str, Any]) -> bool:
    """Whether this is a comparison's description of version 1, which says nothing of its runs' settings either."""
    return description.get("version") == 1


def upgraded_provenance(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's provenance with every entry that it has today. Version 1 did not say what the run was made from."""
    return {"identity": {"data": None, "weights": None}, "sources": {}, "algorithm": {}, "settings": None, **stored}
