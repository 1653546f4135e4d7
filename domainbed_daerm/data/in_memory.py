"""Arrays, tensors and DataFrames from a caller in Python, read as the same data in a file would be."""

import dataclasses
import itertools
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
from .dataset import Dataset
from .images import ImageFiles
from .inputs import Inputs, TensorInputs
from .intake import Intake
from .preprocessing import Preprocessing
from .readers.arrays import SUBJECTS, ArrayFile, dataset_of_arrays
from .readers.cells import Origin, as_name, numbered_column
from .readers.frames import dataset_of_table, rows_by_position, rows_of_frame
from .readers.tables import Table, table_of_frame
from .sites import Unlabelled, open_unlabelled

_ORIGIN = Origin("The data", lambda row: f"row {row}")
_NO_INPUTS = "There are no inputs. Give at least one row."
_CPU = torch.device("cpu")
# There is no flag with which to go on, so inputs that look wrong to a model get a warning, as in `Model.adapt`.
_WARNING_ONLY = Reading(allow_suspect=True)


def labelled(
    x: Any, y: Any, domains: Any, settings: Settings, reading: Reading, subjects: Any = None
) -> tuple[Dataset, np.ndarray | None]:
    """The dataset, and the caller's own label for each of its classes. One-hot labels give None for those.

    Parameters
    ----------
    x : array, tensor or DataFrame
    y, domains : array-like, str or None
        An entry for each row. For a DataFrame, each may also name a column, or be None for one with a usual name.
    settings, reading
        Those of the job.
    subjects : array-like or str, optional
        The subject of each row, or the column that has them.
    """
    if reading.layout or reading.encoding or reading.root:
        raise DaermError("layout, encoding and root are for files, and this data is in memory. Leave them out.")
    refuse_other_orders(x=x, y=y, domains=domains, subjects=subjects)
    if isinstance(x, pd.DataFrame):
        given = {"label": _as_column(y), "domain": _as_column(domains), "subject": _as_column(subjects)}
        table = table_of_frame(x, given, reading)
        for role, argument in (("label", "y"), ("domain", "domains")):
            if role not in table.roles:
                raise DaermError(f"Say in `{argument}` which column has the {role}, or give one for each row.")
        y = table.roles["label"]
        dataset = dataset_of_table(table, reading)
    else:
        dataset = _dataset_of_arrays(x, y, domains, subjects, settings, reading)
    return dataclasses.replace(dataset, reading=reading), _own_labels(y, dataset)


def refuse_other_orders(**arguments: Any) -> None:
    """Stop if the indices of these arguments show that they hold the same rows in different orders.

    Rows are matched by position. An index with other entries may have been reset, and so shows nothing.
    """
    indices = {name: value.index for name, value in arguments.items() if isinstance(value, (pd.Series, pd.DataFrame))}
    for (first_name, first), (name, index) in itertools.combinations(indices.items(), 2):
        if len(index) == len(first) and not index.equals(first) and index.isin(first).all() and first.isin(index).all():
            raise DaermError(
                f"`{name}` has the rows of `{first_name}` in another order, as its index shows. Give "
                f"{name}.loc[{first_name}.index], or {name}.to_numpy() if the rows do match by position."
            )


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
    if isinstance(x, pd.Series) and intake.columns is not None:  # it is one row
        x = x.to_frame().T.infer_objects()
    refuse_other_orders(x=x, domains=domains)
    if isinstance(x, (str, os.PathLike)):
        path = Path(x).expanduser()
        found = open_unlabelled(path, _WARNING_ONLY, None, settings, intake.input_shape, False, intake.columns)
        if found.made_by is not None:  # `Model.adapt` checks the values, but cannot know which backbone made them
            intake.check_arrays(found.inputs, found.made_by, _WARNING_ONLY)
    elif isinstance(x, pd.DataFrame):
        table = table_of_frame(x, {"domain": _as_column(domains)}, _WARNING_ONLY, intake.columns)
        domains = table.roles.get("domain")
        if domains is None:
            table.look_for_sites(_WARNING_ONLY, intake.columns)
        found = _unnamed(TensorInputs(_rows_of(table, intake)))
    else:
        found = _unnamed(_inputs_for_model(x, intake, settings))
    if domains is None:
        return found
    if isinstance(domains, str):
        raise DaermError(f"`domains` names the column {domains!r}, but `x` is no DataFrame. Give each row's site.")
    column = _as_column(domains)
    if len(column) != len(found.inputs):
        raise DaermError(f"There are {len(found.inputs)} inputs, but {len(column)} domains. Give one per row.")
    names, numbers = numbered_column(column, "domain", _ORIGIN, _WARNING_ONLY)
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


def _rows_of(table: Table, intake: Intake) -> Tensor:
    """The columns go by name, or by position if the model was trained on an array."""
    if intake.columns is not None:
        return rows_of_frame(table.features, intake.columns, table.origin, _WARNING_ONLY)
    return intake.checked(rows_by_position(table.features, table.origin))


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
    return rows_of_frame(pd.DataFrame(cells, columns=names), intake.columns, _ORIGIN, _WARNING_ONLY)


def _dataset_of_arrays(x: Any, y: Any, domains: Any, subjects: Any, settings: Settings, reading: Reading) -> Dataset:
    if reading.columns or reading.drop or reading.na_values or reading.splits:
        raise DaermError("columns, drop, na_values and splits are for tables, and `x` is an array. Leave them out.")
    inputs = _as_array(x, "x")
    if inputs.dtype.kind in "OUS" or (inputs.ndim == 2 and inputs.dtype.kind == "f" and np.isnan(inputs).any()):
        raise DaermError(
            "`x` holds text, missing values or other objects than numbers. Give a table with such cells as a "
            "pandas DataFrame, and image files as a folder or a manifest."
        )
    arrays = {"x": inputs, "y": _as_names(y, "y", reading), "domain": _as_names(domains, "domains", reading)}
    if subjects is not None:
        arrays[SUBJECTS] = _as_names(subjects, "subjects", reading)
    return dataset_of_arrays(ArrayFile(arrays, _ORIGIN.name, reading), settings)


def _as_names(column: Any, argument: str, reading: Reading) -> np.ndarray:
    """The column as an .npz would hold it: numbers or strings."""
    if column is None or isinstance(column, str):
        raise DaermError(f"`{argument}` must have an entry for each row of `x`, and not be {column!r}.")
    array = _as_array(column, argument)
    if array.dtype.kind in "buifUS":
        return array
    role = "label" if argument == "y" else argument.removesuffix("s")
    names, numbers = numbered_column(_as_column(array), role, _ORIGIN, reading)
    return np.array(names)[numbers]


def _as_column(column: Any) -> Any:
    """Entries for each row as a Series. The name of a column, or None, stays as it is."""
    if column is None or isinstance(column, (str, pd.Series)):
        return column
    entries = _as_array(column, "labels, domains or subjects")
    if entries.shape[1:] not in ((), (1,)):
        raise DaermError(f"Give one label, domain or subject for each row, and not an array of shape {entries.shape}.")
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
    labels = given.ravel()[rows[first_of_each_class]]
    for number, name in enumerate(dataset.classes):
        if isinstance(labels[number], str) and as_name(labels[number]) != name:  # it is typed in several ways
            labels[number] = name
    return labels
