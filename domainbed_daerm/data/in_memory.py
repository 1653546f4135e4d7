"""Arrays, tensors and DataFrames from a caller in Python, read as the same data in a file would be."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.errors import DaermError, few
from ..settings.declared import Settings
from ..settings.reading import Reading
from .domains import Dataset
from .files import ImageFiles
from .inputs import Inputs, TensorInputs
from .intake import Intake
from .preprocessing import Preprocessing
from .readers.array_file import ArrayFile
from .readers.arrays import dataset_of_arrays
from .readers.cells import Origin
from .readers.frames import dataset_of_frame, numbered
from .readers.tables import table_of_frame
from .sites import Unlabelled, open_unlabelled

_ORIGIN = Origin("The data", lambda row: f"row {row}")
_NO_INPUTS = "There are no inputs. Give at least one row."
_CPU = torch.device("cpu")
# There is no flag with which to go on, so inputs that look wrong to a model get a warning, as in `Model.adapt`.
_WARNING_ONLY = Reading(allow_suspect=True)


def labelled(x: Any, y: Any, domains: Any, settings: Settings, reading: Reading) -> tuple[Dataset, np.ndarray | None]:
    """The dataset, and the caller's own label for each of its classes. One-hot labels give None for those.

    Parameters
    ----------
    x : array, tensor or DataFrame
    y, domains : array-like, str or None
        An entry for each row. For a DataFrame, each may also name a column, or be None for one with a usual name.
    settings, reading
        Those of the job.
    """
    if reading.layout or reading.encoding or reading.root:
        raise DaermError("layout, encoding and root are for files, and this data is in memory. Leave them out.")
    if isinstance(x, pd.DataFrame):
        table = table_of_frame(x, {"label": _as_column(y), "domain": _as_column(domains)}, reading)
        for role, argument in (("label", "y"), ("domain", "domains")):
            if role not in table.roles:
                raise DaermError(f"Say in `{argument}` which column has the {role}, or give one for each row.")
        y = table.roles["label"]
        without_drop = dataclasses.replace(reading, drop=None)  # those columns are gone by now
        domains = table.roles["domain"]
        dataset = dataset_of_frame(table.features, y, domains, settings, without_drop, splits=table.splits)
    else:
        dataset = _dataset_of_arrays(x, y, domains, settings, reading)
    return dataclasses.replace(dataset, reading=reading), _own_labels(y, dataset)


def unlabelled(x: Any, domains: Any, intake: Intake, settings: Settings) -> Unlabelled:
    """Inputs for a trained model, with their sites if `domains` or the data itself names those.

    Parameters
    ----------
    x : array, tensor, DataFrame, path, image paths, PIL images or loader
    domains : array-like, str or None
        The site of each row, or the column of a DataFrame that has them.
    intake, settings
        Those of the model.
    """
    if isinstance(x, (str, os.PathLike)):
        path = Path(x).expanduser()
        found = open_unlabelled(path, _WARNING_ONLY, None, settings, intake.input_shape, False, intake.columns)
        if found.made_by is not None:  # `Model.adapt` checks the values, but cannot know which backbone made them
            intake.check_arrays(found.inputs, found.made_by, _WARNING_ONLY)
    elif isinstance(x, pd.DataFrame):
        table = table_of_frame(x, {"domain": _as_column(domains)}, _WARNING_ONLY, intake.columns)
        domains = table.roles.get("domain")
        found = _unnamed(TensorInputs(intake.from_frame(table.features)))
    else:
        found = _unnamed(_inputs_for_model(x, intake, settings))
    if domains is None:
        return found
    if isinstance(domains, str):
        raise DaermError(f"`domains` names the column {domains!r}, but `x` is no DataFrame. Give each row's site.")
    names, numbers = numbered(_as_column(domains), "domain", len(found.inputs), _ORIGIN, _WARNING_ONLY)
    return dataclasses.replace(found, sites=np.array(names)[numbers])


def of_one_site(x: Any, intake: Intake, settings: Settings) -> Unlabelled:
    """`unlabelled`, for a module that serves one site. Pooling several would give each the others' corrections."""
    found = unlabelled(x, None, intake, settings)
    sites = [str(site) for site in found.by_site()]
    if len(sites) > 1:
        column = (intake.columns.roles if intake.columns else {}).get("domain", "domain")
        raise DaermError(
            f"The column {column!r} names the {len(sites)} sites {few(sites)}, and an adapted model is for "
            "one. Give the rows of one site, or use the trained model's `predict`, which adapts to each."
        )
    return found


def _unnamed(inputs: Inputs) -> Unlabelled:
    if len(inputs) == 0:
        raise DaermError(_NO_INPUTS)
    return Unlabelled(inputs, [f"row {row}" for row in range(len(inputs))], None)


def _inputs_for_model(x: Any, intake: Intake, settings: Settings) -> Inputs:
    is_list = isinstance(x, (list, tuple))
    if is_list and len(x) == 0:
        raise DaermError(_NO_INPUTS)
    if _holds_paths(x) and intake.columns is None:
        return ImageFiles([os.fspath(path) for path in x], Preprocessing(intake.input_shape))
    is_nested_list = is_list and isinstance(x[0], (list, tuple)) and not isinstance(x[0][0], (Tensor, np.ndarray))
    if not is_nested_list and not isinstance(x, (Tensor, np.ndarray)):
        batches = list(intake.batches(x, _CPU))  # a loader may give its inputs just once, or in a new order each time
        return TensorInputs(torch.cat(batches) if batches else torch.zeros(0))

    if intake.columns is not None:
        return TensorInputs(_rows_for_table_model(x, intake))
    array = _as_array(x, "x")
    rows = array[None] if array.shape == intake.input_shape else array
    inputs = ArrayFile({"x": rows}, _ORIGIN.name, _WARNING_ONLY).inputs(settings, intake.input_shape)
    intake.checked(inputs.read(np.arange(1)))  # which refuses another shape
    return inputs


def _holds_paths(x: Any) -> bool:
    is_column = isinstance(x, (list, tuple, pd.Series)) or (isinstance(x, np.ndarray) and x.ndim == 1)
    return is_column and len(x) > 0 and all(isinstance(item, (str, os.PathLike)) for item in x)


def _rows_for_table_model(x: Any, intake: Intake) -> Tensor:
    """A tensor is what `Model.preprocess` gives. Any other array holds the table's cells, in its order of columns."""
    assert intake.columns is not None
    if isinstance(x, Tensor):
        return intake.checked(x.detach().cpu().float())
    names = intake.columns.names
    cells = np.atleast_2d(x if isinstance(x, np.ndarray) else np.array(x, dtype=object))
    if cells.shape[1:] != (len(names),):
        raise DaermError(
            f"This model takes the {len(names)} columns {few(names)}, but got an array of shape {cells.shape}. "
            "Give a DataFrame, whose columns are matched by name."
        )
    return intake.from_frame(pd.DataFrame(cells, columns=names))


def _dataset_of_arrays(x: Any, y: Any, domains: Any, settings: Settings, reading: Reading) -> Dataset:
    if reading.columns or reading.drop or reading.splits:
        raise DaermError("columns, drop and splits are for tables, and `x` is an array. Leave them out.")
    inputs = _as_array(x, "x")
    if inputs.dtype.kind in "OUS" or (inputs.ndim == 2 and inputs.dtype.kind == "f" and np.isnan(inputs).any()):
        raise DaermError(
            "`x` holds text, missing values or other objects than numbers. Give a table with such cells as a "
            "pandas DataFrame, and image files as a folder or a manifest."
        )
    arrays = {"x": inputs, "y": _as_names(y, "y", reading), "domain": _as_names(domains, "domains", reading)}
    return dataset_of_arrays(ArrayFile(arrays, _ORIGIN.name, reading), settings)


def _as_names(column: Any, argument: str, reading: Reading) -> np.ndarray:
    """The column as an .npz would hold it: numbers or strings."""
    if column is None or isinstance(column, str):
        raise DaermError(f"`{argument}` must have an entry for each row of `x`, and not be {column!r}.")
    array = _as_array(column, argument)
    if array.dtype.kind in "buifUS":
        return array
    role = "label" if argument == "y" else "domain"
    names, numbers = numbered(array, role, len(np.atleast_1d(array)), _ORIGIN, reading)
    return np.array(names)[numbers]


def _as_column(column: Any) -> Any:
    """Entries for each row as a Series. The name of a column, or None, stays as it is."""
    if column is None or isinstance(column, (str, pd.Series)):
        return column
    entries = _as_array(column, "labels or domains")
    if entries.shape[1:] not in ((), (1,)):
        raise DaermError(f"Give one label and one domain for each row, and not an array of shape {entries.shape}.")
    return pd.Series(entries.ravel())


def _as_array(values: Any, argument: str) -> np.ndarray:
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()  # NumPy has no bfloat16
    if hasattr(values, "toarray"):
        raise DaermError(f"`{argument}` is a sparse matrix. Give {argument}.toarray().")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DaermError(f"The rows of `{argument}` differ in shape. Give them all the same one.") from error
    return array if array.flags.writeable else array.copy()  # torch would warn of a read-only array


def _own_labels(y: Any, dataset: Dataset) -> np.ndarray | None:
    given = _as_array(y, "y")
    if given.size != dataset.size:
        return None
    # Each domain's inputs are rows of the one array that was given.
    rows = np.concatenate([domain.inputs.rows for domain in dataset.domains])
    numbers = np.concatenate([domain.labels for domain in dataset.domains])
    _, first_of_each_class = np.unique(numbers, return_index=True)
    return given.ravel()[rows[first_of_each_class]]
