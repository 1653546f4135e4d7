"""Finds the data that would give a number for another task than was meant."""

import hashlib
import itertools
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.errors import DaermError, few, option, warn
from ..core.progress import progress
from ..networks.choice import DEFAULT_BACKBONE, is_large
from ..settings.declared import Settings
from ..settings.reading import Reading
from .dataset import Dataset, Domain
from .images import picture_problem
from .inputs import in_batches
from .names import TRAIN, likeness, split_in
from .splits import Splits
from .standardizing import own_vocabularies

# Finds inputs that two domains or two splits share, as after a folder was copied or linked.
#
# Each labelled input gets a *mark*, a hash of its content and its label, and the marks are compared.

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


# Checks of the task itself. Data can be well formed, and still give a number for something else than was meant.

_MOST_OVERLAPS = 5
_MOST_NAMED = 10
_STRAY_SHARE = 0.05
_SMALLEST_SPREAD = 0.003  # of the values of arrays that are read as images
_CODES_FOR_NO_LABEL = {"-1", "-9", "-99", "-100", "-999", "-9999", "99", "255", "999", "9999"}
_WORDS_FOR_NO_LABEL = {"unlabeled", "unlabelled", "nolabel"}


class Finding(NamedTuple):
    """Something suspect about the data, and whether it stops the work or only costs a warning."""

    stops: bool
    message: str


def _stop(message: str) -> Finding:
    return Finding(True, message)


def _warning(message: str) -> Finding:
    return Finding(False, message)


def act_on(found: Iterable[tuple[bool, str]], reading: Reading) -> None:
    """Give the warnings, and then stop once with all the graver findings, unless `reading` allows suspect data."""
    grave = []
    for stops, message in found:
        if stops:
            grave.append(message)
        else:
            warn(message)
    if grave:
        reading.suspect("\n".join(grave))


def findings(dataset: Dataset, is_for_scoring: bool = False) -> Iterator[Finding]:
    """What is suspect, whichever domains are held out. It also fills in `dataset.copies`.

    Data on which a model is only scored may have a single class.
    """
    yield from map(_stop, dataset.doubts)
    if len(dataset.classes) < 2 and not is_for_scoring:
        yield _stop(
            f"There is only the class {dataset.classes[0]!r}. Check the labels, or name the {option('layout')}."
        )
    yield from _classes_spelt_alike(dataset)
    yield from _odd_domain_names(dataset.names)
    yield from _marks_for_no_label(dataset.classes)
    lonely = lonely_domains(dataset)
    if not is_for_scoring:
        yield from _classes_that_go_with_domains(dataset, lonely)
        yield from _shifted_labels(dataset)
        yield from map(_warning, own_vocabularies(dataset))
    if dataset.has_subjects:
        yield from _divided_subjects(dataset)
    if dataset.has_files:
        yield from _spoilt_pictures(dataset)
    if not dataset.has_repeats:
        yield from _copies(dataset)


def _classes_that_go_with_domains(dataset: Dataset, lonely: list[str]) -> Iterator[Finding]:
    """Whatever tells the domains apart would then tell the classes apart, and validation would not show it."""
    if len(dataset.domains) < 2 or len(dataset.classes) < 2:
        return
    roles = dataset.columns.roles if dataset.columns else {}
    named = [roles[role] for role in ("label", "domain") if role in roles]
    checked = f"the columns {few(named)}" if named else "the labels and the domains"
    advice = f"A model would learn to tell the sites apart, and not the classes. Check {checked}."
    counts = np.stack([domain.class_counts(len(dataset.classes)) for domain in dataset.domains])
    outside_commonest = counts.sum() - counts.sum(0).max()
    if counts.sum() - counts.max(1).sum() <= _STRAY_SHARE * outside_commonest:
        yield _stop(f"Each domain has a single class, or nearly so. {advice}")
    elif len(lonely) == len(dataset.domains):
        yield _stop(f"No class occurs in two domains. {advice}")
    elif lonely:
        # In a table, that is mostly a site that writes its labels in other words.
        yield Finding(dataset.columns is not None, f"No other domain has any class of {few(lonely)}.")


def _shifted_labels(dataset: Dataset) -> Iterator[Finding]:
    """Such as 1 and 2 at one site, where the others have 0 and 1."""
    if len(dataset.classes) < 3 or not all(name.isdecimal() for name in dataset.classes):
        return
    has_class = _has_class(dataset.domains, dataset.classes)
    lacks_first = ~has_class[:, 0] & has_class[:, 1:].all(1)
    lacks_last = has_class[:, :-1].all(1) & ~has_class[:, -1]
    if lacks_first.any() and lacks_last.any() and (lacks_first | lacks_last).all():
        first, second = dataset.classes[:2]
        names = np.array(dataset.names)[lacks_first].tolist()
        yield _stop(
            f"The labels of {few(names)} start at {second}, and those of the others at {first}. Number them alike."
        )


def _divided_subjects(dataset: Dataset) -> Iterator[Finding]:
    """Subjects whose rows no split could keep on one side."""
    by_domain = []
    across_splits = 0
    for domain in dataset.domains:
        assert domain.subjects is not None
        by_domain.append(np.unique(domain.subjects))
        if domain.splits is not None:
            pairs = np.unique(np.column_stack([domain.subjects, domain.splits]), axis=0)
            across_splits += int((np.bincount(pairs[:, 0]) > 1).sum())
    across_domains = int((np.bincount(np.concatenate(by_domain)) > 1).sum())
    if across_domains:
        yield _stop(
            f"{across_domains} subjects have rows in several domains, so they could be trained on in one and scored in "
            "another. Keep each in one domain. If every site numbers its own subjects, it is meant as it is."
        )
    if across_splits:
        yield _stop(f"{across_splits} subjects have rows in several of the data's own splits. Put each into one.")


def lonely_domains(dataset: Dataset) -> list[str]:
    """The names of the domains that share no class with any other."""
    if len(dataset.domains) < 2:
        return []
    has_class = _has_class(dataset.domains, dataset.classes)
    is_shared_class = has_class.sum(0) > 1
    has_shared_class = (has_class & is_shared_class).any(1)
    return [name for name, has_company in zip(dataset.names, has_shared_class) if not has_company]


def _has_class(domains: Iterable[Domain], classes: list[str]) -> np.ndarray:
    """Booleans of shape (domains, classes)."""
    return np.stack([domain.class_counts(len(classes)) > 0 for domain in domains])


def _lookalikes(names: list[str]) -> list[list[int]]:
    """The groups of names that are spelt nearly alike, as indices into `names`."""
    groups = defaultdict(list)
    for number, name in enumerate(names):
        groups[likeness(name)].append(number)
    return [group for group in groups.values() if len(group) > 1]


def _classes_spelt_alike(dataset: Dataset) -> Iterator[Finding]:
    has_class = _has_class(dataset.domains, dataset.classes)
    clashes = []
    side_by_side = []
    for group in _lookalikes(dataset.classes):
        # `A` and `a` side by side in one domain are two real classes.
        if (has_class[:, group].sum(1) > 1).any():
            side_by_side += [dataset.classes[label] for label in group]
            continue
        spellings = []
        for label in group:
            envs = np.flatnonzero(has_class[:, label])
            if len(envs):
                spellings.append(f"{dataset.classes[label]!r} in {dataset.names[envs[0]]}")
        clashes.append(" and ".join(spellings))

    if clashes:
        shown = "; ".join(clashes[:_MOST_NAMED])
        if len(clashes) > _MOST_NAMED:
            shown += f"; and {len(clashes) - _MOST_NAMED} more"
        yield _stop(f"The domains spell {len(clashes)} classes differently: {shown}. Give each class one spelling.")
    if side_by_side:
        yield _warning(f"The classes {few(side_by_side)} are spelt nearly alike, and count as different.")


def _odd_domain_names(names: list[str]) -> Iterator[Finding]:
    for group in _lookalikes(names)[:_MOST_NAMED]:
        alike = [names[env] for env in group]
        yield _stop(f"The domains {few(alike)} count as different, so one may be trained on while the other is scored.")

    parsed = [split_in(name) for name in names]
    sites = {name.rest for name in parsed}
    if all(name.split is not None for name in parsed) and len(sites) < len(names):
        yield _warning(f"The domains {few(names)} look like splits. Give each site one domain.")


def _marks_for_no_label(classes: list[str]) -> Iterator[Finding]:
    if len(classes) < 3:  # Two classes are often written as -1 and 1.
        return
    numbers = [int(name) for name in classes if re.fullmatch(r"-?[0-9]{1,18}", name)]
    for name in classes:
        if likeness(name) in _WORDS_FOR_NO_LABEL or (name in _CODES_FOR_NO_LABEL and _stands_apart(int(name), numbers)):
            yield _warning(f"The label {name} counts as a class. If it marks unlabelled rows, remove them.")


def _stands_apart(code: int, numbers: list[int]) -> bool:
    """Whether a code is no part of the scale that the other classes form, as -1 is of -2 to 2, or 99 of 0 to 99."""
    others = [number for number in numbers if number != code]
    if code < 0:
        return code - 1 not in others and all(number >= -1 for number in others)
    return all(number < code / 2 for number in others)


def array_findings(dataset: Dataset, settings: Settings) -> Iterator[Finding]:
    """Stop before arrays of floats that are no pictures get a network for pictures."""
    is_of_bytes = dataset.domains[0].inputs.preprocessing is not None
    if is_of_bytes or len(dataset.input_shape) == 1:
        return
    yield from _tiny_values(dataset)
    if settings.backbone is None and is_large(dataset.input_shape):
        yield from _signals(dataset.input_shape)


def _tiny_values(dataset: Dataset) -> Iterator[Finding]:
    domains = dataset.domains[:: len(dataset.domains) // 8 + 1]
    first_inputs = [domain.inputs.read(np.arange(min(len(domain), 8))).numpy() for domain in domains]
    spread = np.concatenate(first_inputs).std(dtype=np.float64)
    if 0 < spread < _SMALLEST_SPREAD:
        yield _stop(
            f"The values vary by only {spread:.2g}. Arrays of the shape {dataset.input_shape} are read as images and "
            f"keep their scale, on which nothing would be learnt. Divide them by {spread:.2g}, or give one vector for "
            "each row, as in x.reshape(len(x), -1), since vectors are standardised."
        )


def _signals(shape: tuple[int, ...]) -> Iterator[Finding]:
    """Such as channels by time."""
    channels, height, width = shape
    # Floats in three channels are mostly photographs that were prepared by hand, so those may be wider.
    most_elongated = 4 if channels == 3 else 2
    if max(height, width) >= most_elongated * min(height, width):
        yield _stop(
            f"Each input is {height} by {width}, which looks like a signal and not a picture. It would be taken for an "
            f"image, and {DEFAULT_BACKBONE}, which was pretrained on ImageNet, would be fine-tuned on it. To train an "
            "MLP, give one vector for each row, such as features of the signal or x.reshape(len(x), -1). To use an "
            "image network, name it in the setting `backbone`."
        )


def _spoilt_pictures(dataset: Dataset) -> Iterator[Finding]:
    stride = len(dataset.domains) // 100 + 1
    problems = {}
    for domain in dataset.domains[::stride]:
        problem = picture_problem(list(domain.inputs.rows))
        if problem:
            problems[domain.name] = problem
    if problems:
        first_problem = next(iter(problems.values()))
        yield _stop(f"In {few(problems)}: {first_problem}")


def _copies(dataset: Dataset) -> Iterator[Finding]:
    overlaps = sorted(shared_inputs(dataset), key=lambda overlap: overlap.is_large, reverse=True)
    pairs = [(overlap.first, overlap.second) for overlap in overlaps if overlap.is_large]
    # One person of forty who was recorded twice hardly moves a mean. Whether it matters depends on what is held out,
    # so such pairs are left for `held_out_findings` to judge.
    are_rare = all(first != second for first, second in pairs) and len(pairs) <= len(dataset.domains) / 20
    dataset.copies[:] = pairs if are_rare else []
    for overlap in overlaps[:_MOST_OVERLAPS]:
        message = f"{overlap.sentence} Those can be both trained on and scored. Remove the copies."
        yield Finding(overlap.is_large and not are_rare, message)


def held_out_findings(dataset: Dataset, splits: Splits) -> Iterator[Finding]:
    """What is suspect about training on some of the domains and scoring the others."""
    if len(dataset.classes) < 2:
        raise DaermError(f"There is only the class {dataset.classes[0]!r}, so there is nothing to learn.")
    trained = [splits.ins[env] for env in splits.train]
    is_trained_class = _has_class(trained, dataset.classes).sum(0) > 0
    if is_trained_class.sum() < 2:
        only_class = dataset.classes[is_trained_class.argmax()]
        yield _stop(f"The training domains have only the class {only_class!r}. Hold out others.")

    yield from _copies_in_training(dataset, splits.validation, splits.train)
    yield from _copies_in_training(dataset, splits.test, splits.train)

    # Only a manifest with fixed splits may list a file more than once.
    trained_paths: set[str] = set()
    if dataset.has_files and dataset.is_split:
        trained_paths.update(*(domain.inputs.rows for domain in trained))
    leaked = sum(_count_among(trained_paths, splits.outs[env]) for env in splits.train)
    if leaked:
        yield _warning(f"{leaked} validation images are trained on too, since rows repeat. Give the data `val` rows.")

    untrained = (_untrained_classes(splits.ins[env], is_trained_class) for env in splits.validation + splits.test)
    yield from sorted(itertools.chain(*untrained), key=lambda finding: not finding.stops)[:_MOST_NAMED]
    for env in splits.validation + splits.test:
        scored = splits.ins[env]
        leaked = _count_among(trained_paths, scored)
        if leaked:
            yield _stop(f"{leaked} of the images on which {scored.name!r} is scored are trained on. Hold out another.")


def _count_among(paths: set[str], domain: Domain) -> int:
    return len(paths.intersection(domain.inputs.rows)) if paths else 0


def _copies_in_training(dataset: Dataset, held_out: list[int], train: list[int]) -> Iterator[Finding]:
    copied = set()
    for first, second in dataset.copies:
        if first in held_out and second in train:
            copied.add(dataset.names[first])
        if second in held_out and first in train:
            copied.add(dataset.names[second])
    if len(copied) > MANY * len(held_out):
        yield _stop(f"A copy of the held-out {few(copied)} is trained on. Remove it.")


def _untrained_classes(scored: Domain, is_trained_class: np.ndarray) -> Iterator[Finding]:
    label_sets = scored.labels.reshape(len(scored), -1)
    has_trained_label = (is_trained_class[label_sets] & (label_sets >= 0)).any(1)
    untrained_share = 1 - has_trained_label.mean()
    if untrained_share == 1:
        yield _stop(f"The held-out domain {scored.name!r} shares no class with the training domains. Check its labels.")
    elif untrained_share > 0.05:
        yield _warning(f"{untrained_share:.0%} of {scored.name!r} is of classes that no training domain has.")
