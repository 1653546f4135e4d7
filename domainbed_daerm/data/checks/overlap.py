"""Finds inputs that two domains or two splits share, as after a folder was copied or linked.

Each labelled input gets a *mark*, a hash of its content and its label, and the marks are compared.
"""

import hashlib
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.progress import progress
from ..domains import Dataset, Domain
from ..inputs import in_batches
from ..names import TRAIN

MANY = 0.2  # the share of a domain's inputs from which copies spoil its score
_MOST_FILES = 50_000  # Past this many files, a sample is compared.
_MOST_ROWS = 500_000  # The same for the rows of arrays.
_SAMPLE = 5000
_MOST_OWNERS = 20  # An input that every domain has would otherwise make a pair of any two.

Marks = dict[int, bytes]  # by row number


class Overlap(NamedTuple):
    """Inputs that the domains `first` and `second` share. If those are one domain, its splits share them."""

    is_large: bool
    sentence: str
    first: int
    second: int


def shared_inputs(dataset: Dataset) -> Iterator[Overlap]:
    """The overlaps between the splits of each domain, and then those between domains, the largest first."""
    stride = _stride(dataset)
    seen_paths: set[str] = set()
    marks = []
    for domain in progress(dataset.domains, "Comparing domains", leave=False):
        if dataset.has_files:
            marks.append(_file_marks(domain, stride, seen_paths))
        else:
            marks.append(_array_marks(domain, stride))
    yield from _between_splits(dataset, marks, stride)
    yield from _between_domains(dataset, marks, stride)


def _stride(dataset: Dataset) -> int:
    """About one input in this many is compared."""
    if dataset.has_files:
        return dataset.size // _SAMPLE if dataset.size > _MOST_FILES else 1
    # A row is chosen by the sum of its bytes, and the sums of short rows are too small for a longer stride.
    return min(dataset.size // _SAMPLE, 101) if dataset.size > _MOST_ROWS else 1


def _between_splits(dataset: Dataset, marks: list[Marks], stride: int) -> Iterator[Overlap]:
    for env, domain in enumerate(dataset.domains):
        if domain.splits is None:
            continue
        trained = [mark for row, mark in marks[env].items() if domain.splits[row] == TRAIN]
        others = {mark for row, mark in marks[env].items() if domain.splits[row] != TRAIN}
        shared = len(others.intersection(trained))
        repeat_rate = _repeat_rate(trained)
        is_large = _is_large(shared, len(others), repeat_rate)
        if shared and (is_large or _is_beyond_chance(dataset, repeat_rate)):
            sentence = f"In {domain.name!r}, the train split and the others share {shared * stride} {_noun(dataset)}."
            yield Overlap(is_large, sentence, env, env)


def _between_domains(dataset: Dataset, marks: list[Marks], stride: int) -> Iterator[Overlap]:
    names = dataset.names
    distinct = [set(own.values()) for own in marks]
    repeat_rates = [_repeat_rate(list(own.values())) for own in marks]
    for (first, second), shared in _shared_counts(distinct).most_common():
        smaller, larger = sorted((first, second), key=lambda env: len(distinct[env]))
        is_large = _is_large(shared, len(distinct[smaller]), repeat_rates[larger])
        if is_large or _is_beyond_chance(dataset, repeat_rates[larger]):
            amount = f"about {shared * stride}" if stride > 1 else f"{shared} of {len(dataset.domains[smaller])}"
            sentence = f"The domains {names[first]!r} and {names[second]!r} share {amount} {_noun(dataset)}."
            yield Overlap(is_large, sentence, first, second)


def _shared_counts(distinct: list[set[bytes]]) -> Counter[tuple[int, int]]:
    """For each pair of domains, the number of marks that both have."""
    owners = defaultdict(list)
    for env, own in enumerate(distinct):
        for mark in own:
            owners[mark].append(env)
    counts: Counter[tuple[int, int]] = Counter()
    for envs in owners.values():
        for second in envs[1:]:
            counts.update((first, second) for first in envs[:_MOST_OWNERS] if first < second)
    return counts


def _repeat_rate(marks: list[bytes]) -> float:
    """The share of marks that repeat another. Rows of a few discrete values repeat by chance, in any two sets."""
    return 1 - len(set(marks)) / max(len(marks), 1)


def _is_large(shared: int, total: int, repeat_rate: float) -> bool:
    return shared > 2 and shared / total > MANY + 2 * repeat_rate


def _is_beyond_chance(dataset: Dataset, repeat_rate: float) -> bool:
    return dataset.has_files or repeat_rate < 0.01


def _noun(dataset: Dataset) -> str:
    return "images" if dataset.has_files else "inputs"


def _file_marks(domain: Domain, stride: int, seen_paths: set[str]) -> Marks:
    paths = domain.inputs.rows
    rows = []
    for row, path in enumerate(paths):
        # The sample goes by the file's name, so that it takes a copy along with its original.
        is_chosen = stride == 1 or zlib.crc32(os.fsencode(os.path.basename(path))) % stride == 0
        # A manifest that lists one file twice means to, so only its first row is marked.
        if is_chosen and path not in seen_paths:
            seen_paths.add(path)
            rows.append(row)

    def mark_of(row: int) -> bytes:
        path = paths[row]
        content = Path(path).read_bytes() if os.path.isfile(path) else os.fsencode(path)
        return _mark(content, domain.labels[row])

    rows = rows[: 10 * _SAMPLE]  # If all files have the same name, the sample may hold them all.
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(rows, pool.map(mark_of, rows)))


def _array_marks(domain: Domain, stride: int) -> Marks:
    marks = {}
    for rows in in_batches(np.arange(len(domain)), 1024):
        x = domain.inputs.load(rows).flatten(1).numpy()
        # The sample goes by the content, so that it takes a copy along with its original.
        is_chosen = x.view(np.uint8).sum(1) % stride == 0
        for row, values in zip(rows[is_chosen], x[is_chosen]):
            marks[row] = _mark(values.tobytes(), domain.labels[row])
    return marks


def _mark(content: bytes, label: np.ndarray) -> bytes:
    return hashlib.sha256(content + label.tobytes()).digest()
