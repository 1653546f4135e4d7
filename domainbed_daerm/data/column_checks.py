"""Columns of a table that would give a number for the wrong task: ids, leaks of the label, a continuous target."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.errors import DaermError, few, option
from ..settings.reading import Reading
from .readers.cells import Feature

_FEW = 20  # So few distinct values are no sign of an id or of a measurement.
_SAMPLE = 2000  # rows, which clear nearly every column at no cost
_MOST_SENTENCES = 10
_MOST_TO_DROP = 100
_ROWS_FOR_EACH_VALUE = 5  # with fewer, a column's values would each go with one class by chance
_LEFT_OVER = 0.1  # a column is a near copy of the label if it leaves this share of the errors that a guess makes
_FEWEST_EXPECTED = 15  # rows of a class, whose absence is then no chance
_CODES = (-99999, -9999, -999, -99)
_FEWEST_IDS = 50
_ID_NAME = re.compile(
    r"(.*[\W_])?(id|Id|ID|idx|uuid)|.*[a-z](Id|ID)|(?i:index|row|rowid|row_?number)|Unnamed: [\d.]+"
    r"|(?i:(patient|subject|participant|person|donor|animal|pat|subj)[\W_]?(id|no|nr|nbr|num|number|code)?|mrn|pid|ptid|rid|usubjid)"
)
_DATE_OR_MEASUREMENT = re.compile(r"[<>~+-]?\s*\d.*|.*\d{4}")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


class Problem(NamedTuple):
    """What is suspect about a feature, as the rest of a sentence that begins with its name."""

    predicate: str
    may_name_subjects: bool = False
    has_stray_text: bool = False


@dataclass(frozen=True)
class Rows:
    """Each row's class and domain, and its subject if the table names those."""

    labels: np.ndarray
    envs: np.ndarray
    subjects: np.ndarray | None

    @functools.cached_property
    def independent(self) -> np.ndarray | slice:
        """One row of each subject. What is constant for a subject goes with a single class by nature."""
        return slice(None) if self.subjects is None else np.unique(self.subjects, return_index=True)[1]


def column_problem(name: str, feature: Feature, rows: Rows) -> Problem | None:
    """What is suspect about a feature."""
    if feature.doubt:
        return Problem(feature.doubt, has_stray_text=True)
    values = feature.values
    if as_id := _as_id(name, feature):
        repeats = _repeats(values[~np.isnan(values)])
        return Problem(f"{as_id}, and it repeats" if repeats else as_id, repeats)
    if as_text := _as_measurement_in_text(feature):
        return Problem(as_text)
    if rows.subjects is None and feature.categories is None and _repeats_within_domains(values, rows.envs):
        return Problem("looks like an id, since each of its many values repeats, and in one domain only", True)

    values = values[rows.independent]
    labels = rows.labels[rows.independent]
    envs = rows.envs[rows.independent]
    lowest = np.fmin.reduce(values)
    is_lowest = values == lowest
    has_amounts = (
        feature.categories is None
        and lowest <= 0
        and is_lowest.sum() >= _FEW
        and len(pd.unique(values[:_SAMPLE])) > _FEW
    )
    if has_amounts and _is_copy_of_label(is_lowest.astype(np.float32), labels):
        return Problem(f"gives the label away, since it is {lowest:g} for just one of the classes")
    if _is_copy_of_label(values, labels):
        predicate = "looks like a copy of the label, since its values go with single classes"
        return Problem(predicate, may_name_subjects=len(np.unique(values)) > _FEW)
    is_filled = ~np.isnan(values) & ~(is_lowest & (lowest in _CODES))
    for state, is_chosen in (("filled", is_filled), ("empty", ~is_filled)):
        if _lack_a_class(is_chosen, labels, envs):
            return Problem(f"gives the label away, since it is hardly ever {state} for one of the classes")
    return None


def problems_in_words(problems: Mapping[str, Problem], errors: Sequence[str], reading: Reading) -> list[str]:
    """Sentences that name every suspect column, after the `errors` about those that cannot be read at all."""
    sentences = [*errors, *(f"The column {name!r} {problem.predicate}." for name, problem in problems.items())]
    if len(sentences) > _MOST_SENTENCES:
        sentences[_MOST_SENTENCES:] = [f"{len(sentences) - _MOST_SENTENCES} more columns are suspect."]
    if any(problem.has_stray_text for problem in problems.values()):
        sentences.append(
            f"Write a number in place of such a text, or say that it is missing with {option('na_values')}."
        )
    subject = next((name for name, problem in problems.items() if problem.may_name_subjects), None)
    if subject is not None and "subject" not in reading.named_columns():
        sentences.append(
            f"If {subject!r} names a subject, such as a patient, pass {option('columns', 'subject=' + subject)}, "
            "which keeps a subject's rows on one side of every split."
        )
    if problems:
        to_drop = [*reading.dropped(), *list(problems)[:_MOST_TO_DROP]]
        sentences.append(
            f"To leave {'that' if len(problems) == 1 else 'those'} out, pass {option('drop', ','.join(to_drop))}."
        )
    return sentences


def names_subjects(name: str, column: pd.Series) -> bool:
    """Whether a column is named like an id, and has many values that repeat."""
    if not _ID_NAME.fullmatch(name) or name.startswith("Unnamed"):
        return False
    ids = pd.factorize(column.dropna())[0]
    return ids.max(initial=0) >= _FEW and _repeats(ids)


def _repeats(ids: np.ndarray) -> bool:
    """A counter of rows may start again in each domain, and that is no subject."""
    return len(pd.unique(ids)) < len(ids) and not _counts_rows(ids)


def _counts_rows(values: np.ndarray) -> bool:
    return bool(np.mean(np.diff(values[:_SAMPLE]) == 1) > 0.9)


def _as_id(name: str, feature: Feature) -> str | None:
    categories = feature.categories
    if categories is None:
        return "looks like an id" if _is_numbered_id(name, feature.values) else None
    if len(categories) <= _FEW:
        return None
    if len(categories) > np.count_nonzero(~np.isnan(feature.values)) / 2 or _ID_NAME.fullmatch(name):
        return f"looks like an id, with {len(categories)} different texts in {len(feature.values)} rows"
    return None


def _as_measurement_in_text(feature: Feature) -> str | None:
    categories = feature.categories
    if categories is None or len(categories) <= _FEW:
        return None
    with_digits = sum(bool(_DATE_OR_MEASUREMENT.fullmatch(category)) for category in categories)
    if with_digits > 0.9 * len(categories) and not feature.is_declared:
        example = min(categories, key=lambda category: bool(_NUMBER.fullmatch(category)))
        return f"looks like ids, dates or measurements that are written as text, such as {example!r}"
    return None


def _repeats_within_domains(values: np.ndarray, envs: np.ndarray) -> bool:
    """A measurement that repeats would also take some of its values in other domains."""
    sample = values[:_SAMPLE].astype(np.float64)
    if envs.max() == 0 or not np.isfinite(sample).all() or (sample % 1 != 0).any():
        return False
    places, distinct = pd.factorize(np.nan_to_num(values))
    is_often_enough = max(_FEWEST_IDS, 3 * (envs.max() + 1)) <= len(distinct) <= len(values) / 1.5
    return is_often_enough and _errors_by_group(places, envs) == 0


def _is_numbered_id(name: str, values: np.ndarray) -> bool:
    first_values = values[:_SAMPLE].astype(np.float64)
    first_values = first_values[np.isfinite(first_values)]
    if len(first_values) <= _FEW or (first_values % 1 != 0).any():
        return False
    if _counts_rows(first_values):
        return True
    if _ID_NAME.fullmatch(name):
        return len(np.unique(values)) > _FEW
    # A measurement with so narrow a range would repeat some of its values.
    is_narrow = float(values.max()) - float(values.min()) < len(values) ** 2 / 20
    has_no_repeats = len(np.unique(first_values)) == len(first_values)
    return is_narrow and has_no_repeats and len(np.unique(values)) == len(values)


def _is_copy_of_label(values: np.ndarray, labels: np.ndarray) -> bool:
    stride = len(values) // _SAMPLE + 1
    if not _determines(values[::stride], labels[::stride]):
        return False
    return stride == 1 or _determines(values, labels)


def _determines(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether most rows have a value, those values repeat, and each nearly always goes with one class.

    A measurement may well tell the classes apart that closely. So a column with many values must do it without fail.
    """
    is_present = ~np.isnan(values)
    if is_present.mean() < 0.5:
        return False
    labels = labels[is_present]
    places, distinct = pd.factorize(values[is_present])
    if len(labels) < max(_ROWS_FOR_EACH_VALUE * len(distinct), _FEW):
        return False
    class_sizes = np.bincount(labels)
    errors_of_guess = len(labels) - class_sizes.max()
    has_few_values = len(distinct) <= max(_FEW, 2 * len(class_sizes))
    allowed = _LEFT_OVER * errors_of_guess if has_few_values else 0
    return bool(errors_of_guess) and _errors_by_group(places, labels) <= allowed


def _errors_by_group(groups: np.ndarray, labels: np.ndarray) -> int:
    """How many rows have another class than the commonest of their group. Both are numbered from 0."""
    classes = labels.max() + 1
    pairs, counts = np.unique(groups * classes + labels, return_counts=True)
    commonest = np.zeros(groups.max() + 1, dtype=np.int64)
    np.maximum.at(commonest, pairs // classes, counts)
    return len(labels) - int(commonest.sum())


def _lack_a_class(is_chosen: np.ndarray, labels: np.ndarray, envs: np.ndarray) -> bool:
    """Whether the rows have a good part of one class, and next to none of another that their domains have."""
    if is_chosen.all() or not is_chosen.any():
        return False
    others, found = np.bincount(2 * labels + is_chosen, minlength=2 * labels.max() + 2).reshape(-1, 2).T
    class_sizes = others + found
    has_good_part = (found >= _FEWEST_EXPECTED) & (found >= class_sizes / 4)
    # Nearly every column ends here, which spares a large table the count for each domain.
    if not has_good_part.any() or (found > _LEFT_OVER * class_sizes).all():
        return False
    share_by_env = np.bincount(envs, is_chosen) / np.bincount(envs)
    expected = np.bincount(labels, share_by_env[envs])
    is_common = expected >= max(_FEWEST_EXPECTED, 0.1 * expected.sum())
    return bool((is_common & (found <= _LEFT_OVER * expected)).any())


def refuse_id_as(role: str, names: Sequence[str], rows: int, column: str | None) -> None:
    """Stop if the labels or the domains have these `names`, and those are nearly as many as the rows."""
    is_measurement = role == "label" and any(_NUMBER.fullmatch(name) and not name.isdecimal() for name in names)
    if len(names) > max(_FEW, rows / 2) and not is_measurement:
        raise DaermError(
            f"The {role}{_in_column(column)} has {len(names)} different values in {rows} rows, such as "
            f"{few(names, 3)}. That is an id or a measurement, and no {role}. Name another column as the {role}."
        )


def target_problem(classes: list[str], rows: int, column: str | None) -> str | None:
    """What to say if the labels look like measurements, and not like classes."""
    if not all(_NUMBER.fullmatch(name) for name in classes):
        return None
    values = np.array([float(name.replace(",", ".")) for name in classes])
    if (values % 1 != 0).any():
        is_continuous = len(classes) > min(_FEW / 2, rows / 2)
    else:
        are_class_numbers = values.min() in (0, 1) and values.max() < 1.1 * len(classes)
        is_continuous = len(classes) > _FEW and not are_class_numbers
    if not is_continuous:
        return None
    return (
        f"The label{_in_column(column)} has {len(classes)} different values, such as {few(classes, 3)}, so it looks "
        "continuous. This tool classifies, and does no regression. Cut the values into classes, or name another column "
        "as the label."
    )


def _in_column(column: str | None) -> str:
    return f" in {column!r}" if column else ""
