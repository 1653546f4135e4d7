"""Which domains train, validate and test, and each one's `in` and `out` split."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import DaermError, choices_hint, few
from ..core.progress import note
from ..core.seeding import seed_of
from .domains import Dataset, Domain
from .names import TEST, TRAIN, VAL, tidy

HOLDOUT = 0.2


@dataclass(frozen=True)
class Splits:
    """`ins` and `outs` go by environment index. A training domain's position is its place in `train`.

    `tests` are the training domains' test rows, if the data has any. They are scored, and never select a model.
    """

    ins: list[Domain]
    outs: list[Domain]
    tests: dict[int, Domain]
    train: list[int]
    validation: list[int]
    test: list[int]

    @classmethod
    def of(cls, dataset: Dataset, validation: list[int], test: list[int], fraction: float, trial_seed: int) -> "Splits":
        if both := set(validation) & set(test):
            raise DaermError(f"Domain {dataset.names[min(both)]!r} is both a validation and a test domain. Choose one.")
        roles = [TEST if env in test else VAL if env in validation else TRAIN for env in range(len(dataset.domains))]
        if TRAIN not in roles:
            raise DaermError("No domain is left to train on. Hold out fewer.")
        pairs, tests = list(zip(dataset.domains, roles)), {}
        if unfit := [d.name for d, role in pairs if d.splits is not None and d.splits.min() > role]:
            raise DaermError(
                f"The domains {few(unfit, 50)} have no rows for their role: only train rows are trained on, and test "
                "rows never select a model. Hold them out with --test_envs, or those of val rows with --val_envs."
            )
        rows = [_rows(domain, role, fraction, trial_seed, env) for env, (domain, role) in enumerate(pairs)]
        if small := [domain for domain, both in zip(dataset.domains, rows) if min(map(len, both)) == 0]:
            raise DaermError(f"{too_small(small)} Add inputs, change --holdout_fraction, or pass --skip_small_domains.")
        for env, (domain, role) in enumerate(pairs):
            if role == TRAIN and domain.splits is not None and TEST in domain.splits:
                tests[env] = domain.take(np.flatnonzero(domain.splits == TEST))
        ins, outs = ([domain.take(both[side]) for domain, both in zip(dataset.domains, rows)] for side in (0, 1))
        return cls(ins, outs, tests, [env for env, role in enumerate(roles) if role == TRAIN], validation, test)


def held_out(domain: Domain, fraction: float, env: int) -> tuple[Domain, Domain]:
    """The part that is scored and the support, as for a test domain of trial 0."""
    scored, support = map(domain.take, _rows(domain, TEST, fraction, 0, env))
    if not len(scored) or not len(support):
        raise DaermError(f"{too_small([domain])} Add inputs, change --holdout_fraction, or pass --skip_small_domains.")
    return scored, support


def holdout(size: int, fraction: float, trial_seed: int, env: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers of a domain's `in` and `out` splits. A test holds them equal to DomainBed's."""
    order, cut = np.random.RandomState(seed_of(trial_seed, env)).permutation(size), int(size * fraction)
    return order[cut:], order[:cut]


def _rows(domain: Domain, role: int, fraction: float, trial_seed: int, env: int) -> tuple[np.ndarray, np.ndarray]:
    """A held-out domain is scored on its last split that its role allows, with a prototype from the other rows."""
    order = holdout(len(domain), 0, trial_seed, env)[0]
    if domain.splits is not None:
        order = order[domain.splits[order] <= max(role, VAL)]
        last = domain.splits[order] == domain.splits[order].max(initial=0)
        if not last.all():
            return (order[~last], order[last]) if role == TRAIN else (order[last], order[~last])
    cut = int(len(order) * fraction)
    return order[cut:], order[:cut]


def too_small(domains: list[Domain]) -> str:
    named = ", ".join(f"{domain.name!r} ({len(domain)})" for domain in domains)
    return f"{len(domains)} domains have so few inputs that it leaves one of their splits empty: {named}."


def small_domains(dataset: Dataset, fraction: float) -> list[Domain]:
    def is_small(domain: Domain) -> bool:
        role = TRAIN if domain.splits is None else int(domain.splits.min())
        return min(map(len, _rows(domain, role, fraction, 0, 0))) == 0

    return list(filter(is_small, dataset.domains))


def without_small_domains(dataset: Dataset, fraction: float) -> Dataset:
    small = small_domains(dataset, fraction)
    if len(small) == len(dataset.domains):
        raise DaermError(f"{too_small(small)} That is all of them. Check which column or level names the domains.")
    if small:
        note(f"{too_small(small)} They are left out.")
    names = {domain.name for domain in small}
    return dataclasses.replace(dataset, domains=[domain for domain in dataset.domains if domain.name not in names])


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
