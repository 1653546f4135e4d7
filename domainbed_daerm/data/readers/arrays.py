"""Datasets in an .npz: `x` (inputs), `y` (labels) and `domain`, one entry per row."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import torch

from ...core.errors import DaermError, warn
from ...settings.declared import Settings
from ...settings.reading import FirstReading, Reading
from ...storage.atomic import replacing
from ..domains import Dataset, Domain
from ..inputs import TensorInputs
from ..names import SPLITS, TRAIN, ordered, refuse_blanks, respellings, tidy
from ..preprocessing import Preprocessing
from .split_column import splits_from

FORMAT_VERSION = 2
_NAMES = {
    "x": ("x", "features", "images", "inputs"),
    "y": ("y", "labels", "label"),
    "domain": ("domain", "domains", "d"),
}
_ROLES = {"path": "x", "label": "y", "labels": "y"}  # what --columns calls them


def _renamed(arrays: dict[str, np.ndarray], path: Path, reading: Reading) -> dict[str, np.ndarray]:
    for role, name in reading.named_columns().items():
        if name and name.lower() not in arrays:
            raise DaermError(f"{path} has no array `{name}`, only {', '.join(arrays)}. Check --columns.")
        if name:
            arrays[_ROLES.get(role, role)] = arrays[name.lower()]
        else:
            arrays.pop(role, None)
    return arrays


def read_arrays(path: Path, settings: Settings, reading: Reading) -> Dataset:
    arrays = _renamed(_load(path), path, reading)
    inputs = _inputs(_channels_first(_pick(arrays, "x", path), path, reading), path, settings)
    shape, y, domain = tuple(inputs.tensor.shape[1:]), _pick(arrays, "y", path), _pick(arrays, "domain", path)
    if "split" in arrays and isinstance(reading, FirstReading):
        del arrays["split"]
        reading.suspect(f"The split array of {path} is ignored, so test rows are trained on.")
    columns = {name: arrays[name] for name in ("split", "is_train") if name in arrays}
    for name, column in [("y", y), ("domain", domain), *columns.items()]:
        if (rows := len(column) if column.ndim else 1) != len(inputs):
            raise DaermError(f"{path}: `x` has {len(inputs)} rows but `{name}` has {rows}. Give one per row.")
    metadata = json.loads(str(arrays["daerm"])) if "daerm" in arrays else {}
    if metadata:  # written by write_arrays, with its names in order
        if metadata["version"] > FORMAT_VERSION:
            raise DaermError(f"{path} has a format version from a later release. Upgrade domainbed-daerm.")
        classes, names = metadata["classes"], metadata["domains"]
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
    else:
        (classes, y), (names, domain) = _numbered(y, "y", path, reading), _numbered(domain, "domain", path, reading)
        preprocessing = inputs.preprocessing if shape[0] in (1, 3) else None
    split, is_train = (_texts(columns[name], name, path) if name in columns else None for name in ("split", "is_train"))
    splits = np.array(splits_from(split, is_train, lambda row: f"{path}, row {row}"), dtype=np.int8)
    members = [np.flatnonzero(domain == number) for number in range(len(names))]
    domains = [Domain(n, inputs.take(r), y[r], splits[r] if len(splits) else None) for n, r in zip(names, members)]
    dataset = Dataset(domains, classes, shape, preprocessing, has_repeats=metadata.get("has_repeats", False))
    return dataclasses.replace(dataset, steps=1001, checkpoint_freq=100) if len(shape) == 1 else dataset


def read_unlabelled(
    path: Path, settings: Settings, shape: tuple[int, ...], reading: Reading
) -> tuple[TensorInputs, list[str] | None]:
    """The inputs, turned to `shape` if they can be, and each one's domain if the file says."""
    arrays = _renamed(_load(path), path, reading)
    x = _pick(arrays, "x", path)
    inputs = _inputs(x if x.shape[1:] == shape else _channels_first(x, path, Reading()), path, settings)
    if not arrays.keys() & _NAMES["domain"]:
        return inputs, None
    names, numbers = _numbered(_pick(arrays, "domain", path), "domain", path, reading)
    if len(numbers) != len(inputs):
        raise DaermError(f"{path}: `x` has {len(inputs)} rows but `domain` has {len(numbers)}. Give one per row.")
    if "daerm" in arrays:
        names = [json.loads(str(arrays["daerm"]))["domains"][int(name)] for name in names]
    return inputs, [names[number] for number in numbers]


def write_arrays(path: Path, x: np.ndarray, like: Dataset, preprocessing: Preprocessing | None) -> None:
    """Save `x` as the inputs of the rows of `like`, domain after domain."""
    stored = preprocessing and dataclasses.asdict(preprocessing)
    metadata = {"version": FORMAT_VERSION, "classes": like.classes, "domains": like.names, "preprocessing": stored}
    metadata["has_repeats"] = like.repeats_images()
    arrays: dict = {
        "x": x,
        "y": np.concatenate([domain.labels for domain in like.domains]),
        "domain": np.repeat(np.arange(len(like.domains)), [len(domain) for domain in like.domains]),
        "daerm": np.array(json.dumps(metadata)),
    }
    if like.is_split:
        splits = np.concatenate([domain.splits for domain in like.domains])  # type: ignore[type-var]
        arrays |= {"split": np.array(SPLITS)[splits], "is_train": splits == TRAIN}
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        if path.suffix.lower() == ".npy":
            return {"x": np.load(path, allow_pickle=False)}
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
    raise DaermError(f"{path} has no array `{role}`, only {', '.join(arrays) or 'none'}. Rename, or use --columns.")


def _channels_first(x: np.ndarray, path: Path, reading: Reading) -> np.ndarray:
    """The channels are the axis that a square leaves over, or else the shortest."""
    if x.ndim != 4 or x.shape[1] <= 4:
        return x[:, None] if x.ndim == 3 else x
    first, middle, last = x.shape[1:]
    is_last = last <= 4 or (middle != last and (first == middle or last < min(first, middle)))
    if is_last and last > 4 and isinstance(reading, FirstReading):
        reading.suspect(f"The images of {path} are read as {first} channels, but look like {last}.")
        return x
    if last > 4 and len({first, middle, last}) != 2:
        warn(
            f"The images of {path} are read as {last if is_last else first} channels. If that is wrong, transpose them."
        )
    return x.transpose(0, 3, 1, 2) if is_last else x


def _inputs(x: np.ndarray, path: Path, settings: Settings) -> TensorInputs:
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or x.size == 0:
        raise DaermError(f"{path}: `x` must be numbers, as rows of vectors or images; it is {x.dtype} {x.shape}.")
    if x.ndim == 4 and x.dtype == np.uint8:
        return TensorInputs(torch.from_numpy(np.ascontiguousarray(x)), Preprocessing.of(x.shape[1:], settings))
    with np.errstate(over="ignore"):
        tensor = torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))
    if len(bad := (~tensor.isfinite().flatten(1).all(1)).nonzero()):
        raise DaermError(f"{path}: row {int(bad[0])} of `x` holds NaN or infinity. Repair or remove such rows.")
    return TensorInputs(tensor)


def _texts(column: np.ndarray, role: str, path: Path) -> list[str]:
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    elif column.ndim == 2 and column.dtype.kind in "buif" and np.isin(column, (0, 1)).all():
        if len(bad := np.flatnonzero(column.sum(1) != 1)):
            raise DaermError(
                f"{path}: `{role}` is one-hot, but not in {len(bad)} rows, such as row {bad[0]}. Mend them."
            )
        column = column.argmax(1)
    known = column[~np.isnan(column)] if column.dtype.kind == "f" else np.zeros(0)
    if column.ndim != 1 or column.dtype.kind not in "buifUS" or not ((abs(known) < 2**53) & (known % 1 == 0)).all():
        raise DaermError(f"{path}: `{role}` must hold one integer or string per row, not {column.dtype}{column.shape}.")
    values, inverse = np.unique(column, return_inverse=True)
    plain = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()]
    texts = [f"{v + 0:.0f}" if isinstance(v, float) else tidy(str(v)) for v in plain]
    return [texts[i] for i in inverse.tolist()]


def _numbered(column: np.ndarray, role: str, path: Path, reading: Reading) -> tuple[list[str], np.ndarray]:
    """The distinct values as names, and each row's number among them."""
    texts = _texts(column, role, path)
    refuse_blanks(texts, "label" if role == "y" else role, lambda row: f"{path}, row {row}", reading)
    spelt = respellings(texts, reading)
    names = ordered(spelt.get(text, text) for text in set(texts))
    number = {name: i for i, name in enumerate(names)}
    return names, np.array([number[spelt.get(text, text)] for text in texts], dtype=np.int64)
