"""The labels that a user has for a few inputs of a new site, from Python or from a file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import DaermError, few
from ..settings.declared import Settings
from ..settings.reading import Reading
from .dataset import Domain
from .in_memory import refuse_other_orders
from .inputs import Inputs
from .names import spelt_as_in
from .readers.cells import as_name
from .sites import open_for_scoring
from .sources import Checking


def labelled_rows(inputs: Inputs, labels: Any, classes: Sequence[str], own_labels: np.ndarray) -> Domain:
    """Those of the inputs that have a label, with the number of each one's class.

    Parameters
    ----------
    inputs : Inputs
    labels : array-like
        An entry for each input, which is None or NaN where the label is unknown.
    classes, own_labels
        The model's classes as text, and as its `predict` gives them. A label may be either.
    """
    entries = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels, dtype=object)
    if entries.shape not in ((len(inputs),), (len(inputs), 1)):
        raise DaermError(
            f"There are {len(inputs)} inputs, but `labels` has the shape {entries.shape}. Give one entry for each "
            "input, with None or NaN where the label is unknown."
        )
    names = spelt_as_in(classes, map(as_name, entries.ravel()))
    # A label from `predict` may have become a float beside the NaNs, as True does.
    by_value = {label: number for number, label in enumerate(own_labels.tolist())}
    by_name = {name: number for number, name in enumerate(classes)}
    rows = np.flatnonzero(names)
    numbers = [by_name.get(names[row], by_value.get(entries.flat[row])) for row in rows]
    _refuse_unseen({names[row] for row, number in zip(rows, numbers) if number is None}, classes)
    return Domain("", inputs.take(rows), np.array(numbers, dtype=np.int64))


def labels_beside(x: Any, labels: Any) -> tuple[Any, Any]:
    """The inputs and their labels, where `labels` may name a column of the DataFrame `x`."""
    is_frame = isinstance(x, pd.DataFrame)
    if isinstance(labels, str):
        if not is_frame or labels not in x.columns:
            raise DaermError(f"`labels` names the column {labels!r}, which the inputs lack. Give each row's label.")
        return x.drop(columns=labels), x[labels]
    refuse_other_orders(x=x, labels=labels)
    return x, labels


def open_few_labels(
    source: Path,
    sites: Collection[str | None],
    classes: Sequence[str],
    settings: Settings,
    reading: Reading,
    checking: Checking,
) -> dict[str | None, Domain]:
    """The labelled inputs in a file or folder, by site, with the classes numbered as the model's.

    Parameters
    ----------
    source : Path
        Anything that `daerm evaluate` reads. A table's rows without a label are passed over.
    sites : collection
        Those of the unlabelled inputs. The one unnamed site is None.
    classes, settings
        The model's.
    reading, checking
        How to read and check the source.
    """
    dataset = open_for_scoring(str(source), classes, settings, reading, checking)
    own_classes = spelt_as_in(classes, dataset.classes)
    _refuse_unseen(set(own_classes) - set(classes), classes)
    if dataset.domains[0].labels.ndim > 1:
        raise DaermError(f"{source} gives some inputs several labels. Give each input one.")
    numbers = np.array([classes.index(name) for name in own_classes])
    by_site = {domain.name: Domain(domain.name, domain.inputs, numbers[domain.labels]) for domain in dataset.domains}

    if len(by_site) == len(sites) == 1:
        ((name, domain),) = by_site.items()
        is_named_after_its_file = name in str(source.absolute())
        if None in sites or is_named_after_its_file:
            return dict.fromkeys(sites, domain)
    strays = by_site.keys() - set(sites)
    if strays:
        raise DaermError(
            f"{source} has labels of the sites {few(strays)}, but no input is of those. Name the same in both."
        )
    return dict(by_site.items())


def _refuse_unseen(unseen: set[str], classes: Sequence[str]) -> None:
    if unseen:
        raise DaermError(
            f"Training never saw the labels {few(unseen)}. The model's classes are {few(classes)}. Correct those "
            "labels or leave them empty. To add a class, train again."
        )
