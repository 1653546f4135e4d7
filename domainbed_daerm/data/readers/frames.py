"""A DataFrame of features as a dataset, or as the inputs of a model that was trained on such a table."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...core.errors import DaermError, few, warn
from ...settings.declared import Settings
from ...settings.reading import Reading
from ..checks.columns import code_for_missing, column_problem, target_problem
from ..columns import Columns
from ..domains import Dataset, Domain
from ..inputs import TensorInputs
from ..names import ordered, refuse_blanks, respelt
from .arrays import VECTOR_CHECKPOINT_FREQ, VECTOR_STEPS
from .cells import Cells, Origin, as_name
from .header import column_key

_BLOCK = 2000  # Rows are put together this many at a time, which stay in the processor's cache.
_USUAL_CLASS_SIZE = 10  # Beside classes of this many rows, one of a single row is likely a slip of the pen.
_FEWEST_STEPS = 100  # of float32 across a column's range, below which rounding is worth a warning


def dataset_of_frame(
    features: pd.DataFrame,
    labels: Any,
    domains: Any,
    settings: Settings,
    reading: Reading,
    *,
    origin: Origin | None = None,
    splits: np.ndarray | None = None,
    known: Columns | None = None,
) -> Dataset:
    """The dataset of a table. Its rows stay in their own units until a job has chosen its training domains.

    Parameters
    ----------
    features
        Numbers, text and missing cells. The columns that `reading.drop` names are left out.
    labels, domains
        A Series, array or list with an entry for each row. They go by position, whatever their index.
    settings
        Those of the job, as for the other readers. None of them changes how a table is read.
    reading
        Whether suspect columns stop the work.
    origin
        Where the table comes from, for messages.
    splits
        TRAIN, VAL or TEST for each row, if the data fixes its splits.
    known
        The columns of the model that is to be scored on the table. By default they are worked out.
    """
    origin = origin or Origin.in_memory()
    if len(features) == 0:
        raise DaermError(f"{origin.name} has no rows. Add one for each input.")
    classes, label_numbers = numbered(labels, "label", len(features), origin, reading)
    domain_names, envs = numbered(domains, "domain", len(features), origin, reading)

    named = {"label": getattr(labels, "name", None), "domain": getattr(domains, "name", None)}
    roles = {role: as_name(name) for role, name in named.items() if name is not None}

    if known is None:
        problem = target_problem(classes, len(features))
        if problem:
            reading.suspect(problem)
        _warn_of_stray_labels(classes, label_numbers, origin)
        x, categories = _read_features(_kept_columns(features, origin, reading), label_numbers, reading)
        text_columns = {name: texts for name, texts in categories.items() if texts is not None}
        columns = Columns(list(categories), text_columns, roles)
    else:
        x = rows_of_frame(features, known, origin)
        columns = Columns(known.names, known.categories, roles)

    inputs = TensorInputs(x)
    rows_by_env = np.split(np.argsort(envs, kind="stable"), np.cumsum(np.bincount(envs))[:-1])
    parts = []
    for name, rows in zip(domain_names, rows_by_env):
        own_splits = None if splits is None else splits[rows]
        parts.append(Domain(name, inputs.take(rows), label_numbers[rows], own_splits))
    shape = (len(columns.names),)
    return Dataset(parts, classes, shape, None, VECTOR_STEPS, VECTOR_CHECKPOINT_FREQ, reading, columns=columns)


def rows_of_frame(frame: pd.DataFrame, known: Columns, origin: Origin | None = None) -> Tensor:
    """The raw rows for a model with the `known` columns, which are found by name. Other columns are passed over."""
    origin = origin or Origin.in_memory()
    places = places_of(known.names, [as_name(name) for name in frame.columns], origin.name)
    cells = [Cells(frame.iloc[:, place], name, origin) for name, place in zip(known.names, places)]
    values = []
    for column in cells:
        categories = known.categories.get(column.name)
        values.append(column.as_numbers() if categories is None else column.as_codes(categories))
    return _as_rows(values, cells)


def rows_by_position(frame: pd.DataFrame, origin: Origin | None = None) -> Tensor:
    """The rows for a model that was trained on arrays, which knows no names, categories or missing cells."""
    origin = origin or Origin.in_memory()
    cells = [Cells(frame.iloc[:, place], as_name(name), origin) for place, name in enumerate(frame.columns)]
    if not cells:
        raise DaermError(f"{origin.name} has no column of features. Add those that the model was trained on.")
    x = _as_rows([column.as_numbers() for column in cells], cells)
    if x.isnan().any():
        row, place = x.isnan().nonzero()[0].tolist()
        raise DaermError(
            f"The column {cells[place].name!r} has a missing cell ({origin.where(row)}), and this model was trained "
            "on arrays, which have none. Fill it in."
        )
    return x


def places_of(wanted: Sequence[str], names: Sequence[str], table: str) -> list[int]:
    """Where each of a model's columns is among a table's `names`: as it is spelt, or else by its `column_key`."""
    exact = defaultdict(list)
    alike = defaultdict(list)
    wanted_names = set(wanted)
    for place, name in enumerate(names):
        exact[name].append(place)
        if name not in wanted_names:
            alike[column_key(name)].append(place)
    # `CD4+` must not stand in for `CD4-`, so a key counts only if it tells the model's columns apart.
    key_counts = Counter(map(column_key, wanted))

    found = {}
    for name in wanted:
        key = column_key(name)
        found[name] = exact[name] or (alike[key] if key and key_counts[key] == 1 else [])
    missing = [name for name, places in found.items() if not places]
    if missing:
        raise DaermError(
            f"{table} lacks the columns {few(missing, 30)}, on which the model was trained. Add or rename them; "
            "a column's cells may be empty."
        )
    _refuse_repeated([name for name, places in found.items() if len(places) > 1], table)
    return [places[0] for places in found.values()]


def numbered(column: Any, role: str, rows: int, origin: Origin, reading: Reading) -> tuple[list[str], np.ndarray]:
    """The distinct names in a column of labels or domains, and each row's number among them."""
    if not isinstance(column, pd.Series):
        entries = np.asarray(column)
        if entries.shape[1:] not in ((), (1,)):
            raise DaermError(f"Give one {role} for each row, and not an array of shape {entries.shape}.")
        column = pd.Series(entries.ravel())
    if len(column) != rows:
        raise DaermError(f"{origin.name} has {rows} rows, but there are {len(column)} {role}s. Give one per row.")

    texts, places = Cells(column, role, origin).as_names()
    text_by_row = np.array(texts, dtype=object)[places].tolist()
    if "" in texts:
        raise DaermError(
            f"{text_by_row.count('')} rows have no {role}; the first is {origin.where(text_by_row.index(''))}. "
            "Fill them in, or remove them."
        )
    refuse_blanks(text_by_row, role, origin.where, reading)
    texts = respelt(texts, reading)
    names = ordered(texts)
    number_of = {name: number for number, name in enumerate(names)}
    return names, np.array([number_of[text] for text in texts], dtype=np.int64)[places]


def _warn_of_stray_labels(classes: list[str], labels: np.ndarray, origin: Origin) -> None:
    counts = np.bincount(labels)
    if counts.min() == 1 and np.median(counts) >= _USUAL_CLASS_SIZE:
        label = int(counts.argmin())
        row = int(np.argmax(labels == label))
        warn(f"The label {classes[label]!r} is in one row only ({origin.where(row)}), and counts as a class.")


def _kept_columns(features: pd.DataFrame, origin: Origin, reading: Reading) -> list[Cells]:
    names = [as_name(name) for name in features.columns]
    dropped = reading.dropped_among(names, origin.name)
    kept = [Cells(features.iloc[:, place], name, origin) for place, name in enumerate(names) if name not in dropped]
    if not kept:
        raise DaermError(f"{origin.name} has no column of features. For images, name theirs with --columns path=NAME.")
    counts = Counter(column.name for column in kept)
    _refuse_repeated([name for name, count in counts.items() if count > 1], origin.name)
    return kept


def _refuse_repeated(names: list[str], table: str) -> None:
    if names:
        raise DaermError(f"{table} has several columns named {few(names)}. Remove or rename all but one.")


def _read_features(
    cells: list[Cells], labels: np.ndarray, reading: Reading
) -> tuple[Tensor, dict[str, list[str] | None]]:
    """The raw rows, and each column's categories, which are None for numbers."""
    values = []
    categories = {}
    problems = {}
    for column in cells:
        own_values, categories[column.name] = column.read(reading)
        values.append(own_values)
        problem = column_problem(column.name, own_values, categories[column.name], labels)
        if problem:
            problems[column.name] = f"The column {column.name!r} {problem}."
    if problems:
        to_drop = shlex.quote(",".join(problems))
        reading.suspect(f"{' '.join(problems.values())} Leave that out with --drop {to_drop}.")
    for column, own_values in zip(cells, values):
        _warn_of_rounding(column.name, own_values)
        code = code_for_missing(own_values) if categories[column.name] is None else None
        if code is not None:
            warn(f"In the column {column.name!r}, {code} counts as a number. If it means missing, empty those cells.")
    return _as_rows(values, cells), categories


def _warn_of_rounding(name: str, values: np.ndarray) -> None:
    sample = values[:: len(values) // _BLOCK + 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if len(sample) and 0 < np.ptp(sample) < _FEWEST_STEPS * np.finfo(np.float32).eps * abs(sample[0]):
        warn(f"The column {name!r} varies only past its 5th digit, and about 7 are kept. Subtract {sample[0]:.6g}.")


def _as_rows(values: list[np.ndarray], cells: list[Cells]) -> Tensor:
    rows = np.empty((len(values[0]), len(values)), dtype=np.float32)
    for start in range(0, len(rows), _BLOCK):
        with np.errstate(over="ignore"):  # What overflows becomes infinite, and is reported next.
            block = np.array([column[start : start + _BLOCK] for column in values], dtype=np.float32)
        if np.isinf(block).any():
            place, row = np.argwhere(np.isinf(block))[0]
            column = cells[place]
            raise DaermError(
                f"The column {column.name!r} has a value that is infinite or too large "
                f"({column.origin.where(start + row)}). Mend it, or empty the cell."
            )
        rows[start : start + _BLOCK] = block.T
    return torch.from_numpy(rows)
