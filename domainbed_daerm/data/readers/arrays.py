"""Datasets in an .npz: `x` (inputs), `y` (labels) and `domain`, one entry per row."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from ...settings.declared import Settings
from ...settings.reading import Reading, warn_of_kept_reading
from ...storage.atomic import replacing
from ..domains import Dataset, domains_of
from ..inputs import TensorInputs
from ..names import SPLITS, TRAIN
from ..preprocessing import Preprocessing
from .array_file import FORMAT_VERSION, SUBJECTS, ArrayFile
from .split_column import splits_from

VECTOR_STEPS = 1001
VECTOR_CHECKPOINT_FREQ = 100


def read_arrays(path: Path, settings: Settings, reading: Reading, needs_domain: bool = True) -> Dataset:
    """The dataset in an .npz of the user's, or in one that `write_arrays` wrote.

    Unless `needs_domain`, a file without that array is one site, which is named after the file.
    """
    file = ArrayFile.load(path, reading)
    if not needs_domain and "domain" not in file:
        rows = len(np.atleast_1d(file["x"]))
        file.look_for_sites(rows)
        file.arrays["domain"] = np.full(rows, path.stem)
    return dataset_of_arrays(file, settings)


def dataset_of_arrays(file: ArrayFile, settings: Settings) -> Dataset:
    """The dataset that the arrays hold, whether they come from a file or from memory."""
    inputs = file.inputs(settings)
    shape = tuple(inputs.tensor.shape[1:])
    file.check_length("y", len(inputs))
    file.check_length("domain", len(inputs))

    header = file.header()
    if header is None:
        classes, labels = file.numbered("y")
        domain_names, envs = file.numbered("domain")
        # An image file can stand for an array only if that is grey or RGB.
        preprocessing = inputs.preprocessing if shape[0] in (1, 3) else None
        has_repeats = False
    else:
        classes = header["classes"]
        labels = file["y"]
        domain_names = header["domains"]
        envs = file["domain"]
        preprocessing = Preprocessing.from_json(header["preprocessing"])
        has_repeats = header["has_repeats"]

    subjects = None
    if "subject" in file:
        file.check_length("subject", len(inputs))
        subjects = file.numbered("subject")[1]
    domains = domains_of(domain_names, envs, inputs, labels, _splits_of(file, len(inputs)), subjects)
    has_text_labels = file["y"].dtype.kind in "US"
    dataset = Dataset(domains, classes, shape, preprocessing, has_repeats=has_repeats, has_text_labels=has_text_labels)
    if len(shape) == 1:
        return dataclasses.replace(dataset, steps=VECTOR_STEPS, checkpoint_freq=VECTOR_CHECKPOINT_FREQ)
    return dataset


def _splits_of(file: ArrayFile, rows: int) -> np.ndarray | None:
    roles = [role for role in ("split", "is_train") if role in file]
    if "split" in roles and file.reading.ignore_split_column:
        roles.remove("split")
        warn_of_kept_reading(f"The split array of {file.origin} is ignored, so test rows are trained on.")
    columns = {}
    for role in roles:
        file.check_length(role, rows)
        columns[role] = file.texts(role)
    splits = splits_from(columns.get("split"), columns.get("is_train"), file.where, file.reading.split_codes())
    return np.array(splits, dtype=np.int8) if splits else None


def read_unlabelled(
    path: Path, settings: Settings, shape: tuple[int, ...], reading: Reading
) -> tuple[TensorInputs, list[str] | None, Preprocessing | None]:
    """The inputs, turned to `shape` if they can be. If the file says, also each one's domain, and what made them."""
    file = ArrayFile.load(path, reading)
    inputs = file.inputs(settings, known_shape=shape)
    header = file.header()
    made_by = Preprocessing.from_json(header["preprocessing"]) if header else None
    if "domain" not in file:
        file.look_for_sites(len(inputs))
        return inputs, None, made_by
    file.check_length("domain", len(inputs))
    names, envs = file.numbered("domain")
    if header is not None:  # Then the array holds indices into the header's names.
        names = [header["domains"][int(index)] for index in names]
    return inputs, [names[env] for env in envs], made_by


def write_arrays(path: Path, x: np.ndarray, like: Dataset, preprocessing: Preprocessing | None) -> None:
    """Save a dataset as an .npz, with a header that keeps the order of its names.

    Parameters
    ----------
    path
        The file to write.
    x
        The inputs, one for each row of `like`, domain after domain.
    like
        The dataset whose labels, domains, splits and subjects they have.
    preprocessing
        How an image file becomes a row of `x`, if that is known.
    """
    header = {
        "version": FORMAT_VERSION,
        "classes": like.classes,
        "domains": like.names,
        "preprocessing": dataclasses.asdict(preprocessing) if preprocessing else None,
        "has_repeats": like.repeats_images(),
    }
    sizes = [len(domain) for domain in like.domains]
    arrays: dict[str, Any] = {
        "x": x,
        "y": np.concatenate([domain.labels for domain in like.domains]),
        "domain": np.repeat(np.arange(len(sizes)), sizes),
        "daerm": np.array(json.dumps(header)),
    }
    if like.is_split:
        splits = np.concatenate([domain.splits for domain in like.domains if domain.splits is not None])
        arrays["split"] = np.array(SPLITS)[splits]
        arrays["is_train"] = splits == TRAIN
    if like.has_subjects:
        arrays[SUBJECTS] = np.concatenate([domain.subjects for domain in like.domains if domain.subjects is not None])
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)
