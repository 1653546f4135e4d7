"""Finds inputs that two domains or two splits share, as after a folder was copied or linked."""

import hashlib
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ...core.progress import progress
from ..domains import Dataset, Domain
from ..files import ImageFiles
from ..inputs import in_batches
from ..names import TRAIN

MANY = 0.2  # of a domain's inputs
_MOST_FILES, _MOST_ROWS, _SAMPLE, _MOST_OWNERS = 50_000, 500_000, 5000, 20


def shared_inputs(dataset: Dataset) -> Iterator[tuple[bool, str, int, int]]:
    """For pairs of domains that share labelled inputs: whether those are many, a sentence on it, and the pair."""
    total, are_files = sum(map(len, dataset.domains)), isinstance(dataset.domains[0].inputs, ImageFiles)
    stride = total // _SAMPLE if total > (_MOST_FILES if are_files else _MOST_ROWS) else 1
    stride, what = (stride, "images") if are_files else (min(stride, 101), "inputs")
    owners, sizes, chance, seen = defaultdict(list), [], [], set[str]()
    for env, domain in enumerate(progress(dataset.domains, "Comparing domains", leave=False)):
        marks = _file_marks(domain, stride, seen) if are_files else _array_marks(domain, stride)
        if domain.splits is not None:
            train, rest = (
                [m for row, m in marks.items() if (domain.splits[row] == TRAIN) == side] for side in (True, False)
            )
            count, repeats = len(set(train) & set(rest)), 1 - len(set(train)) / max(len(train), 1)
            many = count > 2 and count / len(set(rest)) > MANY + 2 * repeats
            if count and (many or are_files or repeats < 0.01):
                yield (
                    many,
                    f"In {domain.name!r}, the train split and the others share {count * stride} {what}.",
                    env,
                    env,
                )
        for mark in set(marks.values()):
            owners[mark].append(env)
        sizes.append(len(set(marks.values())))
        chance.append(1 - sizes[-1] / max(len(marks), 1))  # rows of a few discrete values repeat within a domain too
    pairs = Counter((a, b) for envs in owners.values() for b in envs[1:] for a in envs[:_MOST_OWNERS] if a < b)
    for (a, b), count in pairs.most_common():
        smaller, larger = sorted((a, b), key=sizes.__getitem__)
        many = count > 2 and count / sizes[smaller] > MANY + 2 * chance[larger]
        if many or are_files or chance[larger] < 0.01:
            amount = f"about {count * stride}" if stride > 1 else f"{count} of {len(dataset.domains[smaller])}"
            names = dataset.names
            yield many, f"The domains {names[a]!r} and {names[b]!r} share {amount} {what}.", a, b


def _file_marks(domain: Domain, stride: int, seen: set[str]) -> dict[int, bytes]:
    """A sample goes by the file's name, so that it takes a copy along with its original."""
    paths, rows = domain.inputs.rows, []
    for row, path in enumerate(paths):
        chosen = stride == 1 or zlib.crc32(os.fsencode(path[path.rfind(os.sep) + 1 :])) % stride == 0
        if chosen and path not in seen:  # a manifest that lists one file twice means to
            seen.add(path)
            rows.append(row)

    def mark(row: int) -> bytes:
        content = Path(paths[row]).read_bytes() if os.path.isfile(paths[row]) else os.fsencode(paths[row])
        return hashlib.sha256(content + domain.labels[row].tobytes()).digest()

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(rows, pool.map(mark, rows[: 10 * _SAMPLE])))


def _array_marks(domain: Domain, stride: int) -> dict[int, bytes]:
    marks: dict[int, bytes] = {}
    for rows in in_batches(np.arange(len(domain)), 1024):
        x = domain.inputs.load(rows).flatten(1).numpy()
        # A sample goes by the content, so that it takes a copy along with its original.
        chosen = np.flatnonzero(x.view(np.uint8).sum(1) % stride == 0)
        marks |= {rows[i]: hashlib.sha256(x[i].tobytes() + domain.labels[rows[i]].tobytes()).digest() for i in chosen}
    return marks
