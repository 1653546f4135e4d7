"""Datasets in an .npz: `x` (inputs), `y` (labels) and `domain`, one entry per row."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import torch

from ..core.errors import DaermError
from ..settings.declared import Settings
from ..storage.atomic import replacing
from .domains import Dataset, Domain, ordered
from .inputs import TensorInputs
from .listing import tidy
from .preprocessing import Preprocessing

FORMAT_VERSION = 2
_NAMES = {
    "x": ("x", "features", "images", "inputs"),
    "y": ("y", "labels", "label"),
    "domain": ("domain", "domains", "d"),
}


def read_arrays(path: Path, settings: Settings) -> Dataset:
    arrays = _load(path)
    inputs = _inputs(_pick(arrays, "x", path), path, settings)
    shape = tuple(inputs.tensor.shape[1:])
    y, domain = _pick(arrays, "y", path), _pick(arrays, "domain", path)
    if "daerm" in arrays:  # written by write_arrays, with its names in order
        metadata = json.loads(str(arrays["daerm"]))
        if metadata["version"] > FORMAT_VERSION:
            raise DaermError(f"{path} has a format version from a later release. Upgrade domainbed-daerm.")
        classes, names = metadata["classes"], metadata["domains"]
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
    else:
        (classes, y), (names, domain) = _numbered(y, "y", path), _numbered(domain, "domain", path)
        preprocessing = inputs.preprocessing if shape[0] in (1, 3) else None
    is_train = arrays.get("is_train")
    if is_train is not None and (is_train.ndim != 1 or not np.isin(is_train, (0, 1)).all()):
        raise DaermError(f"{path}: `is_train` must hold one true or false per row.")
    for name, column in (("y", y), ("domain", domain), ("is_train", is_train)):
        if column is not None and len(column) != len(inputs):
            raise DaermError(f"{path}: `x` has {len(inputs)} rows but `{name}` has {len(column)}. Give one per row.")
    members = [np.flatnonzero(domain == number) for number in range(len(names))]
    domains = [
        Domain(name, inputs.take(rows), y[rows], None if is_train is None else is_train[rows].astype(bool))
        for name, rows in zip(names, members)
    ]
    dataset = Dataset(domains, classes, shape, preprocessing)
    return dataclasses.replace(dataset, steps=1001, checkpoint_freq=100) if len(shape) == 1 else dataset


def read_unlabelled(path: Path, settings: Settings) -> TensorInputs:
    return _inputs(_pick(_load(path), "x", path), path, settings)


def write_arrays(path: Path, x: np.ndarray, like: Dataset, preprocessing: Preprocessing | None) -> None:
    """Save `x` as the inputs of the rows of `like`, domain after domain."""
    stored = preprocessing and dataclasses.asdict(preprocessing)
    metadata = {"version": FORMAT_VERSION, "classes": like.classes, "domains": like.names, "preprocessing": stored}
    fixed = [domain.is_train for domain in like.domains if domain.is_train is not None]
    arrays: dict = {
        "x": x,
        "y": np.concatenate([domain.labels for domain in like.domains]),
        "domain": np.repeat(np.arange(len(like.domains)), [len(domain) for domain in like.domains]),
        "daerm": np.array(json.dumps(metadata)),
        **({"is_train": np.concatenate(fixed)} if fixed else {}),
    }
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name.lower(): np.asarray(file[name]) for name in file.files}
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise DaermError(
            f"Cannot read {path} ({type(error).__name__}: {error}). Save it with numpy.savez, from arrays of "
            "numbers or strings; object arrays are never loaded."
        ) from error


def _pick(arrays: dict[str, np.ndarray], role: str, path: Path) -> np.ndarray:
    for name in _NAMES[role]:
        if name in arrays:
            return arrays[name]
    raise DaermError(f"{path} has no array `{role}`, only {', '.join(arrays) or 'none'}. Name them x, y and domain.")


def _inputs(x: np.ndarray, path: Path, settings: Settings) -> TensorInputs:
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or x.size == 0:
        raise DaermError(f"{path}: `x` must be numbers, as rows of vectors or images; it is {x.dtype} {x.shape}.")
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.dtype == np.uint8:
        return TensorInputs(torch.from_numpy(np.ascontiguousarray(x)), Preprocessing.of(x.shape[1:], settings))
    with np.errstate(over="ignore"):
        tensor = torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))
    if len(bad := (~tensor.isfinite().flatten(1).all(1)).nonzero()):
        raise DaermError(f"{path}: row {int(bad[0])} of `x` holds NaN or infinity. Repair or remove such rows.")
    return TensorInputs(tensor)


def _numbered(column: np.ndarray, role: str, path: Path) -> tuple[list[str], np.ndarray]:
    """The distinct values as names, and each row's number among them."""
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.dtype.kind == "f" and (np.abs(column) < 2**53).all() and (column == np.round(column)).all():
        column = column.astype(np.int64)
    if column.ndim != 1 or column.dtype.kind not in "buiUS":
        raise DaermError(f"{path}: `{role}` must hold one integer or string per row, not {column.dtype}{column.shape}.")
    values, inverse = np.unique(column, return_inverse=True)
    texts = [tidy(v.decode(errors="replace") if isinstance(v, bytes) else str(v)) for v in values.tolist()]
    names = ordered(texts)
    number = {name: i for i, name in enumerate(names)}
    return names, np.array([number[text] for text in texts], dtype=np.int64)[inverse]
