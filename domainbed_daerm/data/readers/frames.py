"""From a `Table` to a dataset of features, or to the listing of the images that it names."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...core.errors import DaermError, option, warn
from ...core.progress import progress
from ...settings.reading import Reading, na_values_of
from ..column_checks import Rows, column_problem, problems_in_words, refuse_id_as, target_problem
from ..columns import Columns
from ..dataset import Dataset, domains_of
from ..inputs import TensorInputs
from .arrays import VECTOR_CHECKPOINT_FREQ, VECTOR_STEPS
from .cells import Cells, Feature, Origin, as_name, numbered_column, texts_of
from .listing import LABEL_SEPARATOR, Listing, domains_by_image_folder, refuse_renumbered
from .roles import column_key, feature_places, refuse_repeated
from .tables import Table

# A table of features as a dataset, or as the inputs of a model that was trained on such a table.

_BLOCK = 2000  # Rows are put together this many at a time, which stay in the processor's cache.
_USUAL_CLASS_SIZE = 10  # Beside classes of this many rows, one of a single row is likely a slip of the pen.
_FEWEST_STEPS = 100  # of float32 across a column's range, below which rounding is worth a warning


def dataset_of_table(table: Table, reading: Reading, known: Columns | None = None) -> Dataset:
    """The dataset of a table. Its rows stay in their own units until a job has chosen its training domains.

    Parameters
    ----------
    table
        It has a label and a domain.
    reading
        How to read the cells.
    known
        The columns of the model that is to be scored on the table. By default they are worked out.
    """
    origin = table.origin
    classes, labels = numbered_column(table.roles["label"], "label", origin, reading)
    domain_names, envs = numbered_column(table.roles["domain"], "domain", origin, reading)
    subjects = (
        numbered_column(table.roles["subject"], "subject", origin, reading)[1] if "subject" in table.roles else None
    )
    roles = {role: as_name(column.name) for role, column in table.roles.items() if column.name is not None}

    doubts: list[str] = []
    if known is None:
        refuse_id_as("label", classes, len(table), roles.get("label"))
        refuse_id_as("domain", domain_names, len(table), roles.get("domain"))
        _warn_of_stray_labels(classes, labels, origin)
        x, columns, doubts = _read_features(table, Rows(labels, envs, subjects), reading)
        doubts += filter(None, [target_problem(classes, len(table), roles.get("label"))])
    else:
        x = rows_of_frame(table.features, known, origin, reading)
        columns = known

    return Dataset(
        domains_of(domain_names, envs, TensorInputs(x), labels, table.splits, subjects),
        classes,
        (len(columns.names),),
        None,
        VECTOR_STEPS,
        VECTOR_CHECKPOINT_FREQ,
        reading,
        columns=dataclasses.replace(columns, roles=roles),
        doubts=doubts,
        has_text_labels=origin.declares_types and isinstance(table.roles["label"].iloc[0], str),
    )


def rows_of_frame(frame: pd.DataFrame, known: Columns, origin: Origin, reading: Reading) -> Tensor:
    """The raw rows for a model with the `known` columns, which are found by name. Other columns are passed over.

    The frame's columns are named by text, as those of a `Table` are.
    """
    places = feature_places(known, frame.columns.tolist(), origin.name)
    na_values = na_values_of(",".join(filter(None, [known.na_values, reading.na_values])), known.names)
    has_number_type = _have_number_types(frame)
    converted = {}
    for number, (name, place) in enumerate(zip(known.names, places)):
        categories = known.categories.get(name)
        if place is None or (has_number_type[place] and categories is None and name not in na_values):
            continue
        cells = Cells(frame.iloc[:, place], name, origin, na_values.get(name, ()))
        if categories is not None:
            converted[number] = cells.as_codes(categories)
            continue
        feature = cells.as_numbers()
        if feature.is_percent and known.percentages is not None and name not in known.percentages:
            raise DaermError(
                f"The column {name!r} has percent signs, and had none in training, so 45% may stand for 45 or for "
                "0.45. Write it as in training."
            )
        converted[number] = feature.values
    return _as_rows(frame, places, converted, known.names, origin)


def rows_by_position(frame: pd.DataFrame, origin: Origin) -> Tensor:
    """The rows for a model that was trained on arrays, which knows no names, categories or missing cells."""
    names = frame.columns.tolist()
    if not names:
        raise DaermError(f"{origin.name} has no column of features. Add those that the model was trained on.")
    others = np.flatnonzero(~_have_number_types(frame)).tolist()
    converted = {place: Cells(frame.iloc[:, place], names[place], origin).as_numbers().values for place in others}
    x = _as_rows(frame, range(len(names)), converted, names, origin)
    if x.isnan().any():
        row, place = x.isnan().nonzero()[0].tolist()
        raise DaermError(
            f"The column {names[place]!r} has a missing cell ({origin.where(row)}), and this model was trained "
            "on arrays, which have none. Fill it in."
        )
    return x


def _have_number_types(frame: pd.DataFrame) -> np.ndarray:
    """Such columns are read all at once."""
    types = frame.dtypes.tolist()
    is_number = {kind: isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in set(types)}
    return np.array([is_number[kind] for kind in types], dtype=bool)


def _warn_of_stray_labels(classes: list[str], labels: np.ndarray, origin: Origin) -> None:
    counts = np.bincount(labels)
    if counts.min() == 1 and np.median(counts) >= _USUAL_CLASS_SIZE:
        label = int(counts.argmin())
        row = int(np.argmax(labels == label))
        warn(f"The label {classes[label]!r} is in one row only ({origin.where(row)}), and counts as a class.")


def _read_features(table: Table, rows: Rows, reading: Reading) -> tuple[Tensor, Columns, list[str]]:
    """The raw rows, what their columns are, and what is suspect about those."""
    frame = table.features
    names = frame.columns.tolist()
    if not names:
        raise DaermError(
            f"{table.origin.name} has no column of features. For images, "
            f"name theirs with {option('columns', 'path=NAME')}."
        )
    refuse_repeated(frame.columns[frame.columns.duplicated()].unique().tolist(), table.origin.name)
    na_values = na_values_of(reading.na_values, names)

    features: dict[str, Feature] = {}
    problems = {}
    errors = []
    for name, cells in progress(frame.items(), "Checking columns", total=len(names), leave=False):
        try:
            feature = features[name] = Cells(cells, name, table.origin, na_values.get(name, ())).read(reading)
        except DaermError as error:
            errors.append(str(error))
            continue
        _warn_of_rounding(name, feature.values)
        if problem := column_problem(name, feature, rows):
            problems[name] = problem
    doubts = problems_in_words(problems, errors, reading)
    if errors:
        raise DaermError("\n".join(doubts))

    categories = {name: feature.categories for name, feature in features.items() if feature.categories is not None}
    percentages = [name for name, feature in features.items() if feature.is_percent]
    columns = Columns(names, categories, na_values=reading.na_values, percentages=percentages)
    is_converted = ~_have_number_types(frame) | [name in na_values for name in names]
    converted = {place: features[names[place]].values for place in np.flatnonzero(is_converted).tolist()}
    return _as_rows(frame, range(len(names)), converted, names, table.origin), columns, doubts


def _warn_of_rounding(name: str, values: np.ndarray) -> None:
    sample = values[:: len(values) // _BLOCK + 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if len(sample) and 0 < np.ptp(sample) < _FEWEST_STEPS * np.finfo(np.float32).eps * abs(sample[0]):
        warn(f"The column {name!r} varies only past its 5th digit, and about 7 are kept. Subtract {sample[0]:.6g}.")


def _as_rows(
    frame: pd.DataFrame,
    places: Sequence[int | None],
    converted: Mapping[int, np.ndarray],
    names: Sequence[str],
    origin: Origin,
) -> Tensor:
    """Each column has its `converted` values, or else the frame's numbers at its place. With neither, it is missing."""
    plain = np.array([number for number, place in enumerate(places) if place is not None and number not in converted])
    plain_places = [places[number] for number in plain.tolist()]
    numbers = frame if plain_places == list(range(frame.shape[1])) else frame.iloc[:, plain_places]

    rows = np.empty((len(frame), len(places)), dtype=np.float32)
    for start in range(0, len(rows), _BLOCK):
        own_rows = slice(start, start + _BLOCK)
        block = np.full(rows[own_rows].shape[::-1], np.nan, dtype=np.float32)
        with np.errstate(over="ignore"):  # What overflows becomes infinite, and is reported next.
            block[plain.astype(int)] = (
                (numbers.iloc[own_rows] if len(rows) > _BLOCK else numbers).to_numpy(np.float32).T
            )
            for number, values in converted.items():
                block[number] = values[own_rows]
        if np.isinf(block).any():
            number, row = np.argwhere(np.isinf(block))[0]
            raise DaermError(
                f"The column {names[number]!r} has a value that is infinite or too large "
                f"({origin.where(start + row)}). Mend it, or empty the cell."
            )
        rows[own_rows] = block.T
    return torch.from_numpy(rows)


# A table with a column of paths, as a listing of images.


def listing_of(table: Table, reading: Reading) -> Listing:
    """The labelled images of a manifest or list that has been `located`."""

    def names_of(role: str) -> list[str]:
        names, numbers = numbered_column(table.roles[role], role, table.origin, reading)
        return np.array(names, dtype=object)[numbers].tolist()

    listing = Listing(paths=table.roles["path"].tolist(), labels=names_of("label"))
    listing.has_sets = "labels" in reading.named_columns() or column_key(str(table.roles["label"].name)) == "labels"
    if listing.has_sets:
        _refuse_empty_sets(table)
    listing.domains = names_of("domain") if "domain" in table.roles else domains_by_image_folder(listing)
    if "subject" in table.roles:
        listing.subjects = numbered_column(table.roles["subject"], "subject", table.origin, reading)[1].tolist()
    if table.splits is not None:
        listing.splits = table.splits.tolist()
    if table.is_list:
        refuse_renumbered(listing)
    _refuse_repeats(listing, table)
    return listing


def _refuse_empty_sets(table: Table) -> None:
    for row, cell in enumerate(texts_of(table.roles["label"])):
        if not cell.strip(f"{LABEL_SEPARATOR} "):
            raise DaermError(f"{table.origin.where(row)} has no label. Fill it in, or remove the row.")


def _refuse_repeats(listing: Listing, table: Table) -> None:
    """With fixed splits an image may serve several domains or labels, if it stays on one side of the split."""
    if len(set(listing.paths)) == len(listing.paths):
        return
    where = table.origin.where
    first_row_of: dict[str, int] = {}
    seen = set()
    for row, (path, label, domain) in enumerate(zip(listing.paths, listing.labels, listing.domains)):
        first = first_row_of.setdefault(path, row)
        is_in_same_split = bool(listing.splits) and listing.splits[row] == listing.splits[first]
        if (path, label, domain) in seen or (row != first and not is_in_same_split):
            raise DaermError(
                f"{where(row)} repeats the image of {where(first)}, so it could be both trained on and scored. "
                "Keep one row. For several labels, name the column `labels` and join them with '|'."
            )
        seen.add((path, label, domain))
