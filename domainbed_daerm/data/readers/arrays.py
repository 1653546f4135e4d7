"""Arrays as data: an .npz, an .npy, or those that a caller holds in memory."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.errors import DaermError, option, refuse_later_version, warn
from ...settings.declared import Settings
from ...settings.reading import Reading, warn_of_kept_reading
from ...storage.files import replacing
from ...storage.upgrades import upgraded_features_header
from ..dataset import Dataset, domains_of
from ..inputs import TensorInputs
from ..names import SPLITS, TRAIN, numbered, tidy
from ..preprocessing import Preprocessing
from .roles import splits_from, warn_of_unused_sites

# The arrays of an .npz, as inputs and as columns of names.

FORMAT_VERSION = 4  # of the header that `write_arrays` adds
SUBJECTS = "daerm_subject"  # An array that is just called `subject` counts only if --columns says so.

# For each role, the names of the arrays that may play it, in the order of preference.
_NAMES = {
    "x": ("x", "features", "images", "inputs"),
    "y": ("y", "labels", "label"),
    "domain": ("domain", "domains", "d"),
    "subject": (SUBJECTS,),
    "split": ("split",),
    "is_train": ("is_train",),
}
# The name under which the array is kept that --columns gives a role.
_ROLE_OF_COLUMN = {"path": "x", "label": "y", "labels": "y", "subject": SUBJECTS}
_NUMBER_KINDS = "buif"  # NumPy's letters for booleans, unsigned and signed integers, and floats
_TEXT_KINDS = "US"
_MOST_COLOURS = 4  # An axis that is no longer than this holds channels. Longer ones may too, as a satellite's bands.


class ArrayFile:
    """Arrays by the role that they play: `x`, `y`, `domain`, `subject`, `split` or `is_train`.

    Parameters
    ----------
    arrays
        By name, in lower case.
    origin
        What messages call them, such as the file's path.
    reading
        Its `columns` may give the roles to arrays of other names.
    """

    def __init__(self, arrays: dict[str, np.ndarray], origin: str, reading: Reading) -> None:
        self.arrays = dict(arrays)
        self.origin = origin
        self.reading = reading
        for column, name in reading.named_columns().items():
            if not name:
                self.arrays.pop(column, None)
            elif name.lower() in self.arrays:
                self.arrays[_ROLE_OF_COLUMN.get(column, column)] = self.arrays[name.lower()]
            else:
                raise DaermError(
                    f"{origin} has no array `{name}`, only {', '.join(self.arrays)}. Check {option('columns')}."
                )

    @classmethod
    def load(cls, path: Path, reading: Reading) -> "ArrayFile":
        """Read an .npz, or an .npy as the inputs alone. Nothing is unpickled."""
        try:
            if path.suffix.lower() == ".npy":
                arrays = {"x": np.load(path, allow_pickle=False)}
            else:
                with np.load(path, allow_pickle=False) as file:
                    arrays = {name.lower(): np.asarray(file[name]) for name in file.files}
        except Exception as error:  # zipfile, zlib and NumPy each have their own.
            raise DaermError(
                f"Cannot read {path} ({type(error).__name__}: {error}). Save it with numpy.savez, from arrays of "
                "numbers or strings; object arrays are never loaded."
            ) from error
        return cls(arrays, str(path), reading)

    def __contains__(self, role: str) -> bool:
        return any(name in self.arrays for name in _NAMES[role])

    def __getitem__(self, role: str) -> np.ndarray:
        for name in _NAMES[role]:
            if name in self.arrays:
                return self.arrays[name]
        present = ", ".join(self.arrays) or "none"
        raise DaermError(f"{self.origin} has no array `{role}`, only {present}. Rename, or use {option('columns')}.")

    def where(self, row: int) -> str:
        """The file and number of a row, for a message."""
        return f"{self.origin}, row {row}"

    def header(self) -> dict[str, Any] | None:
        """What `write_arrays` says about the arrays, if it wrote them."""
        if "daerm" not in self.arrays:
            return None
        stored = json.loads(str(self.arrays["daerm"]))
        refuse_later_version(stored["version"], FORMAT_VERSION, self.origin)
        return upgraded_features_header(stored)

    def inputs(self, settings: Settings, known_shape: tuple[int, ...] | None = None) -> TensorInputs:
        """`x`, as vectors or as images with channels first. Rows that have `known_shape` are never turned."""
        x = self["x"]
        if x.shape[1:] != known_shape:
            x = self._channels_first(x)
        if x.dtype.kind not in _NUMBER_KINDS or x.ndim not in (2, 3, 4) or x.size == 0:
            raise DaermError(
                f"{self.origin}: `x` must be numbers, as rows of vectors or images; it is {x.dtype} {x.shape}."
            )
        if x.ndim == 4 and x.dtype == np.uint8:
            return TensorInputs(torch.from_numpy(np.ascontiguousarray(x)), Preprocessing.of(x.shape[1:], settings))

        with np.errstate(over="ignore"):  # What overflows becomes infinite, and is reported next.
            x = np.ascontiguousarray(x, dtype=np.float32)
        is_finite = np.isfinite(x)
        if not is_finite.all():
            first = is_finite.argmin() // x[0].size
            raise DaermError(f"{self.origin}: row {first} of `x` holds NaN or infinity. Repair or remove such rows.")
        return TensorInputs(torch.from_numpy(x))

    def check_length(self, role: str, rows: int) -> None:
        """Stop unless the array has as many `rows` as `x`."""
        own_rows = len(np.atleast_1d(self[role]))
        if own_rows != rows:
            raise DaermError(f"{self.origin}: `x` has {rows} rows but `{role}` has {own_rows}. Give one per row.")

    def texts(self, role: str) -> list[str]:
        """An array of integers, strings or one-hot rows, as a name for each row."""
        names, places = self._distinct_texts(role)
        return [names[place] for place in places.tolist()]

    def _distinct_texts(self, role: str) -> tuple[list[str], np.ndarray]:
        column = self[role]
        if column.ndim == 2 and column.shape[1] == 1:
            column = column[:, 0]
        elif column.ndim == 2 and column.dtype.kind in _NUMBER_KINDS and np.isin(column, (0, 1)).all():
            column = self._from_one_hot(column, role)
        if not _holds_names(column):
            raise DaermError(
                f"{self.origin}: `{role}` must hold one integer or string per row, not {column.dtype}{column.shape}."
            )
        values, places = np.unique(column, return_inverse=True)
        return [_as_name(value) for value in values.tolist()], places

    def numbered(self, role: str) -> tuple[list[str], np.ndarray]:
        """The distinct names in an array, and each row's number among them."""
        return numbered(*self._distinct_texts(role), "label" if role == "y" else role, self.where, self.reading)

    def look_for_sites(self, rows: int) -> None:
        """For a file without `domain`: warn if another array, with an entry for each of the `rows`, may name sites."""
        named = self.reading.named_columns()
        if "domain" in named:
            return
        used = {name for names in _NAMES.values() for name in names} | {name.lower() for name in named.values()}
        unused = {}
        for name, array in self.arrays.items():
            has_one_per_row = array.shape in ((rows,), (rows, 1))
            if name not in used and has_one_per_row and _holds_names(array.ravel()):
                unused[name] = [_as_name(value) for value in array.ravel().tolist()]
        warn_of_unused_sites(self.origin, "array", unused)

    def _from_one_hot(self, column: np.ndarray, role: str) -> np.ndarray:
        bad_rows = np.flatnonzero(column.sum(1) != 1)
        if len(bad_rows):
            raise DaermError(
                f"{self.origin}: `{role}` is one-hot, but not in {len(bad_rows)} rows, such as row {bad_rows[0]}. "
                "Mend them."
            )
        return column.argmax(1)

    def _channels_first(self, x: np.ndarray) -> np.ndarray:
        if x.ndim == 3:  # These are grey images.
            return x[:, None]
        if x.ndim != 4 or x.shape[1] <= _MOST_COLOURS:
            return x
        if x.shape[3] <= _MOST_COLOURS or self._has_bands_last(*x.shape[1:]):
            return x.transpose(0, 3, 1, 2)
        return x

    def _has_bands_last(self, first: int, middle: int, last: int) -> bool:
        """The bands are the axis that a square leaves over, or else the shortest."""
        are_last = middle != last and (first == middle or last < min(first, middle))
        if are_last and self.reading.bands_come_first:
            warn_of_kept_reading(f"The images of {self.origin} are read as {first} channels, but look like {last}.")
            return False
        is_plain_to_see = len({first, middle, last}) == 2
        if not is_plain_to_see:
            bands = last if are_last else first
            warn(f"The images of {self.origin} are read as {bands} channels. If that is wrong, transpose them.")
        return are_last


def _holds_names(column: np.ndarray) -> bool:
    """Whether it has one integer or string for each row. Floats pass if they are exact integers, or NaN."""
    if column.ndim != 1 or column.dtype.kind not in _NUMBER_KINDS + _TEXT_KINDS:
        return False
    if column.dtype.kind != "f":
        return True
    values = column[~np.isnan(column)]
    return bool((abs(values) < 2**53).all() and (values % 1 == 0).all())


def _as_name(value: bytes | str | float) -> str:
    if isinstance(value, bytes):
        return tidy(value.decode(errors="replace"))
    if isinstance(value, float):
        return f"{value + 0:.0f}"  # Adding zero turns -0.0 into 0.0.
    return tidy(str(value))


# Datasets in an .npz: `x` (inputs), `y` (labels) and `domain`, one entry per row.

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
