"""Checks of the task itself. Data can be well formed, and still give a number for something else than was meant."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...core.errors import DaermError, few, warn
from ...settings.reading import Reading
from ..domains import Dataset, Domain
from ..files import ImageFiles
from ..images import dim_range
from ..names import likeness, split_in
from ..splits import Splits
from .overlap import MANY, shared_inputs

Finding = tuple[bool, str]  # whether it stops the work, and what to say
_MOST_PAIRS = 5


def findings(dataset: Dataset) -> Iterator[Finding]:
    """What is suspect, whichever domains are held out."""
    present = [_classes_in(domain) for domain in dataset.domains]
    if len(dataset.classes) < 2:
        yield True, f"There is only the class {dataset.classes[0]!r}. Check the labels, or name the --layout."
    yield from _spelt_differently(dataset, present)
    for group in _lookalikes(dataset.names):
        yield (
            False,
            f"The domains {few([dataset.names[env] for env in group])} count as different. Rename if they are one.",
        )
    parts = [split_in(name) for name in dataset.names]
    if all(split is not None for split, _ in parts) and len({rest for _, rest in parts}) < len(parts):
        yield False, f"The domains {few(dataset.names)} look like splits. Give each site one domain."
    if "-1" in dataset.classes and len(dataset.classes) > 3 and "-2" not in dataset.classes:
        yield False, "The label -1 counts as a class. If it marks unlabelled rows, remove them."
    if lonely := lonely_domains(dataset):
        yield False, f"No other domain has any class of {few(lonely)}."
    some = (
        dataset.domains[:: len(dataset.domains) // 100 + 1] if isinstance(dataset.domains[0].inputs, ImageFiles) else []
    )
    if dim := {domain.name: message for domain in some if (message := dim_range(list(domain.inputs.rows)))}:
        yield True, f"In {few(dim)}: {next(iter(dim.values()))}"
    if not dataset.has_repeats:
        shared = sorted(shared_inputs(dataset), key=lambda found: not found[0])
        # One person of forty recorded twice hardly moves a mean. Whether it matters depends on what is held out.
        pairs = [(a, b) for many, _, a, b in shared if many]
        are_rare = all(a != b for a, b in pairs) and len(pairs) <= len(dataset.domains) / 20
        dataset.copies[:] = pairs if are_rare else []
        for many, sentence, _, _ in shared[:_MOST_PAIRS]:
            yield many and not are_rare, f"{sentence} Those can be both trained on and scored. Remove the copies."


def act_on(found: list[Finding], reading: Reading) -> None:
    for stops, message in found:
        if not stops:
            warn(message)
    if grave := [message for stops, message in found if stops]:
        reading.suspect("\n".join(grave))


def lonely_domains(dataset: Dataset) -> list[str]:
    present = np.stack([_classes_in(domain, len(dataset.classes)) for domain in dataset.domains])
    shared = (present & (present.sum(0) > 1)).any(1)
    return [name for name, has_company in zip(dataset.names, shared) if not has_company and len(present) > 1]


def held_out_findings(dataset: Dataset, splits: Splits) -> Iterator[Finding]:
    """What is suspect about training on some of the domains and scoring the others."""
    trained = [splits.ins[env] for env in splits.train]
    known = np.any([_classes_in(domain, len(dataset.classes)) for domain in trained], axis=0)
    if len(dataset.classes) < 2:
        raise DaermError(f"There is only the class {dataset.classes[0]!r}, so there is nothing to learn.")
    if known.sum() < 2:
        yield True, f"The training domains have only the class {dataset.classes[known.argmax()]!r}. Hold out others."
    for held_out in (splits.validation, splits.test):
        leaked = {a for pair in dataset.copies for a, b in (pair, pair[::-1]) if a in held_out and b in splits.train}
        if len(leaked) > MANY * len(held_out):
            yield (
                True,
                f"A copy of the held-out {few({dataset.names[env] for env in leaked})} is trained on. Remove it.",
            )
    are_files = isinstance(trained[0].inputs, ImageFiles)
    used = set().union(*(domain.inputs.rows for domain in trained)) if are_files and dataset.is_split else set()
    if used and (count := sum(len(used.intersection(splits.outs[env].inputs.rows)) for env in splits.train)):
        yield False, f"{count} validation images are trained on too, since rows repeat. Give the data `val` rows."
    for scored in (splits.ins[env] for env in splits.validation + splits.test):
        labels = scored.labels.reshape(len(scored), -1)
        if (unknown := 1 - (known[labels] & (labels >= 0)).any(1).mean()) == 1:
            yield (
                True,
                f"The held-out domain {scored.name!r} shares no class with the training domains. Check its labels.",
            )
        elif unknown > MANY / 4:
            yield False, f"{unknown:.0%} of {scored.name!r} is of classes that no training domain has."
        if count := len(used.intersection(scored.inputs.rows)) if used else 0:
            yield True, f"{count} of the images on which {scored.name!r} is scored are trained on. Hold out another."


def _classes_in(domain: Domain, classes: int = 0) -> np.ndarray:
    return np.bincount(domain.labels[domain.labels >= 0], minlength=classes) > 0


def _lookalikes(names: list[str]) -> list[list[int]]:
    groups = defaultdict(list)
    for number, name in enumerate(names):
        groups[likeness(name)].append(number)
    return [group for group in groups.values() if len(group) > 1]


def _spelt_differently(dataset: Dataset, present: list[np.ndarray]) -> Iterator[Finding]:
    """`A` and `a` side by side in one domain are two real classes."""
    clashes, together = [], []
    for group in _lookalikes(dataset.classes):
        users = [{env for env, has in enumerate(present) if n < len(has) and has[n]} for n in group]
        if len(set().union(*users)) < sum(map(len, users)):
            together += [dataset.classes[n] for n in group]
        else:
            spellings = (
                f"{dataset.classes[n]!r} in {dataset.names[min(envs)]}" for n, envs in zip(group, users) if envs
            )
            clashes.append(" and ".join(spellings))
    if clashes:
        shown = "; ".join(clashes[:10]) + f"; and {len(clashes) - 10} more" * (len(clashes) > 10)
        yield True, f"The domains spell {len(clashes)} classes differently: {shown}. Give each class one spelling."
    if together:
        yield False, f"The classes {few(together)} are spelt nearly alike, and count as different."
