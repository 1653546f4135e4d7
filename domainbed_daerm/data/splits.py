"""Which domains train, validate and test, and each one's `in` and `out` split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import DaermError, choices_hint
from ..core.seeding import seed_of
from .domains import Dataset, Domain
from .listing import tidy


@dataclass(frozen=True)
class Splits:
    """`ins` and `outs` go by environment index. A training domain's position is its place in `train`."""

    ins: list[Domain]
    outs: list[Domain]
    train: list[int]
    validation: list[int]
    test: list[int]

    @classmethod
    def of(cls, dataset: Dataset, validation: list[int], test: list[int], fraction: float, trial_seed: int) -> "Splits":
        if both := set(validation) & set(test):
            raise DaermError(f"Domain {dataset.names[min(both)]!r} is both a validation and a test domain. Choose one.")
        train = [env for env in range(len(dataset.domains)) if env not in validation + test]
        if not train:
            raise DaermError("No domain is left to train on. Hold out fewer.")
        pairs = [_split(d, env, env in train, fraction, trial_seed) for env, d in enumerate(dataset.domains)]
        return cls([pair[0] for pair in pairs], [pair[1] for pair in pairs], train, validation, test)


def holdout(size: int, fraction: float, trial_seed: int, env: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers of a domain's `in` and `out` splits. A test holds them equal to DomainBed's."""
    order, cut = np.random.RandomState(seed_of(trial_seed, env)).permutation(size), int(size * fraction)
    return order[cut:], order[:cut]


def _split(domain: Domain, env: int, trained: bool, fraction: float, trial_seed: int) -> tuple[Domain, Domain]:
    if domain.is_train is None:
        inside, outside = holdout(len(domain), fraction, trial_seed, env)
        fix = "Add inputs, or change --holdout_fraction."
    else:
        order, _ = holdout(len(domain), 0, trial_seed, env)
        inside, outside = order[domain.is_train[order]], order[~domain.is_train[order]]
        if not trained:  # scored on its test rows, with a prototype from the others
            inside, outside = outside, inside
        fix = "Give it rows with is_train true and rows with is_train false."
    if len(inside) == 0 or len(outside) == 0:
        raise DaermError(f"Domain {domain.name!r} has {len(domain)} inputs, leaving one of its splits empty. {fix}")
    return domain.take(inside), domain.take(outside)


def find_domains(wanted: Sequence[str | int], names: list[str]) -> list[int]:
    """Environment indices for names, indices, and ranges of indices like 40-46."""
    return sorted({env for item in wanted for env in _find(item, names)})


def _find(item: str | int, names: list[str]) -> Sequence[int]:
    text = tidy(str(item))
    kind, _, rest = text.partition(":")
    if text in names or kind not in ("name", "index"):
        kind, rest = "", text
    first, _, last = rest.partition("-")
    numeric = kind != "name" and all(part.isascii() and part.isdigit() for part in (first, last or first))
    by_index = range(int(first), int(last or first) + 1) if numeric else range(0)
    valid = bool(by_index) and by_index[-1] < len(names)
    if kind != "index" and rest in names:
        if not kind and valid and list(by_index) != [names.index(rest)]:
            raise DaermError(f"{rest} is one domain's name and another's index. Write name:{rest} or index:{rest}.")
        return [names.index(rest)]
    if not valid:
        raise DaermError(f"There is no domain {text!r}. {choices_hint(rest, names)} Indices end at {len(names) - 1}.")
    return by_index


def balanced_chances(labels: np.ndarray) -> np.ndarray:
    """Chances of drawing each row that make every class equally likely. A label set counts as its first."""
    first = labels.reshape(len(labels), -1)[:, 0]
    weights = 1 / np.bincount(first)[first]
    return weights / weights.sum()
