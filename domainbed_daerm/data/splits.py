"""Which domains train, validate and test, and each one's `in` and `out` split."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import DaermError, choices_hint, few, option
from ..core.progress import note
from ..core.seeding import seed_of
from .dataset import Dataset, Domain
from .names import TEST, TRAIN, VAL, spelt_as_in, tidy

HOLDOUT = 0.2
_MOST_NAMED = 10


@dataclass(frozen=True)
class Splits:
    """A dataset, divided for one run.

    Parameters
    ----------
    ins, outs
        Each domain's two splits, by environment index. A training domain is trained on its `in` split and validated
        on its `out` split. A held-out domain is scored on its `in` split, with the `out` split as its support.
    tests
        The training domains' test rows, if the data has any. They are scored, and never select a model.
    train, validation, test
        The environment indices of each role. A training domain's position is its place in `train`.
    """

    ins: list[Domain]
    outs: list[Domain]
    tests: dict[int, Domain]
    train: list[int]
    validation: list[int]
    test: list[int]

    @classmethod
    def of(cls, dataset: Dataset, validation: list[int], test: list[int], fraction: float, trial_seed: int) -> "Splits":
        """Hold out the domains `validation` and `test`, and train on the others.

        Where the data fixes no splits, `trial_seed` draws `fraction` of each domain for its `out` split.
        """
        roles = _roles(dataset, validation, test)
        _refuse_unfit_roles(dataset, roles)

        ins = []
        outs = []
        small = []
        for env, domain in enumerate(dataset.domains):
            in_rows, out_rows = _in_and_out_rows(domain, roles[env], fraction, trial_seed, env)
            ins.append(domain.take(in_rows))
            outs.append(domain.take(out_rows))
            if len(in_rows) == 0 or len(out_rows) == 0:
                small.append(domain)
        if small:
            raise DaermError(f"{too_small(small)} {_fix_for_small()}")

        train = [env for env, role in enumerate(roles) if role == TRAIN]
        tests = {}
        for env in train:
            domain = dataset.domains[env]
            if domain.splits is not None and TEST in domain.splits:
                tests[env] = domain.take(np.flatnonzero(domain.splits == TEST))
        return cls(ins, outs, tests, train, validation, test)


def _roles(dataset: Dataset, validation: list[int], test: list[int]) -> list[int]:
    """TRAIN, VAL or TEST for each domain."""
    in_both = set(validation) & set(test)
    if in_both:
        name = dataset.names[min(in_both)]
        raise DaermError(f"Domain {name!r} is both a validation and a test domain. Choose one.")
    held_out_roles = dict.fromkeys(validation, VAL) | dict.fromkeys(test, TEST)
    roles = [held_out_roles.get(env, TRAIN) for env in range(len(dataset.domains))]
    if TRAIN not in roles:
        raise DaermError("No domain is left to train on. Hold out fewer.")
    return roles


def _refuse_unfit_roles(dataset: Dataset, roles: list[int]) -> None:
    unfit = [domain.name for domain, role in zip(dataset.domains, roles) if _earliest_role(domain) > role]
    if unfit:
        raise DaermError(
            f"The domains {few(unfit, 50)} have no rows for their role: only train rows are trained on, and test "
            f"rows never select a model. Hold them out with {option('test_envs')}, "
            f"or those of val rows with {option('val_envs')}."
        )


def _earliest_role(domain: Domain) -> int:
    """The first of TRAIN, VAL and TEST that the domain has rows for."""
    return TRAIN if domain.splits is None else int(domain.splits.min())


def held_out(domain: Domain, fraction: float, env: int) -> tuple[Domain, Domain]:
    """The part of a domain that is scored, and its support, as for the test domain `env` in trial 0."""
    scored_rows, support_rows = _in_and_out_rows(domain, TEST, fraction, trial_seed=0, env=env)
    if len(scored_rows) == 0 or len(support_rows) == 0:
        raise DaermError(f"{too_small([domain])} {_fix_for_small()}")
    return domain.take(scored_rows), domain.take(support_rows)


def holdout(size: int, fraction: float, trial_seed: int, env: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers of the `in` and `out` splits of a domain of `size` rows. A test holds them equal to DomainBed's."""
    return _cut(_shuffled_rows(size, trial_seed, env), fraction)


def _shuffled_rows(size: int, trial_seed: int, env: int) -> np.ndarray:
    return np.random.RandomState(seed_of(trial_seed, env)).permutation(size)


def _cut(rows: np.ndarray, fraction: float, subjects: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    out_size = int(len(rows) * fraction)
    if subjects is None or out_size == 0:
        return rows[out_size:], rows[:out_size]
    return cut_between_subjects(rows, subjects, out_size)


def cut_between_subjects(rows: np.ndarray, subjects: np.ndarray, out_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The `in` and `out` rows, with whole subjects on each side.

    Parameters
    ----------
    rows
        Some of a domain's row numbers, in random order.
    subjects
        The subject of each of the domain's rows.
    out_size
        The `out` split gets as nearly this many rows as it can, and leaves one subject at least.
    """
    _, places, sizes = np.unique(subjects[rows], return_inverse=True, return_counts=True)
    # A subject is drawn where its first row is. Otherwise those with many rows would tend to come first.
    first_rows = np.full(len(sizes), len(subjects))
    np.minimum.at(first_rows, places, rows)
    drawn = places[rows == first_rows[places]]
    count = min(int(np.argmin(abs(np.cumsum(sizes[drawn]) - out_size))) + 1, len(drawn) - 1)
    is_out = np.isin(places, drawn[:count])
    return rows[~is_out], rows[is_out]


def _in_and_out_rows(
    domain: Domain, role: int, fraction: float, trial_seed: int, env: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = _shuffled_rows(len(domain), trial_seed, env)
    if domain.splits is None:
        return _cut(rows, fraction, domain.subjects)

    if role != TEST:  # Test rows neither train nor select a model.
        rows = rows[domain.splits[rows] != TEST]
    splits = domain.splits[rows]
    is_in_last_split = splits == splits.max(initial=TRAIN)
    if is_in_last_split.all():
        return _cut(rows, fraction, domain.subjects)

    last = rows[is_in_last_split]
    earlier = rows[~is_in_last_split]
    if role == TRAIN:
        return earlier, last
    # A held-out domain is scored on the last split that its role allows, and the earlier ones are its support.
    return last, earlier


def too_small(domains: list[Domain]) -> str:
    """The sentence that names domains that cannot be split."""
    named = ", ".join(f"{domain.name!r} ({len(domain)})" for domain in domains[:_MOST_NAMED])
    more = f", and {len(domains) - _MOST_NAMED} more" if len(domains) > _MOST_NAMED else ""
    units = "inputs" if domains[0].subjects is None else "inputs or subjects"
    return f"{len(domains)} domains have so few {units} that it leaves one of their splits empty: {named}{more}."


def small_domains(dataset: Dataset, fraction: float) -> list[Domain]:
    """The domains whose `in` or `out` split would be empty."""
    small = []
    for domain in dataset.domains:
        in_rows, out_rows = _in_and_out_rows(domain, _earliest_role(domain), fraction, trial_seed=0, env=0)
        if len(in_rows) == 0 or len(out_rows) == 0:
            small.append(domain)
    return small


def without_small_domains(dataset: Dataset, fraction: float) -> Dataset:
    """The dataset without its `small_domains`, which are named in a note."""
    small = small_domains(dataset, fraction)
    if len(small) == len(dataset.domains):
        raise DaermError(f"{too_small(small)} That is all of them. Check which column or level names the domains.")
    if small:
        note(f"{too_small(small)} They are left out.")
    small_names = {domain.name for domain in small}
    kept = [domain for domain in dataset.domains if domain.name not in small_names]
    return dataclasses.replace(dataset, domains=kept)


def find_domains(wanted: Sequence[str | int], names: list[str]) -> list[int]:
    """The sorted environment indices that `wanted` stands for.

    Each item is one of `names`, an index, or a range of indices like 40-46. It may begin with `name:` or `index:`.
    """
    envs: set[int] = set()
    for item in wanted:
        envs.update(_find(tidy(str(item)), names))
    return sorted(envs)


def _find(text: str, names: list[str]) -> list[int]:
    prefix, _, wanted = text.partition(":")
    if text in names or prefix not in ("name", "index"):
        prefix = ""
        wanted = text

    name = wanted if prefix == "index" else spelt_as_in(names, [wanted])[0]
    by_name = [names.index(name)] if prefix != "index" and name in names else []
    by_index = _indices_in(wanted, len(names)) if prefix != "name" else []
    if by_name and by_index and by_name != by_index:
        raise DaermError(f"{wanted} is one domain's name and another's index. Write name:{wanted} or index:{wanted}.")
    if not by_name and not by_index:
        hint = choices_hint(wanted, names)
        raise DaermError(f"There is no domain {text!r}. {hint} Indices end at {len(names) - 1}.")
    return by_name or by_index


def _indices_in(text: str, count: int) -> list[int]:
    """The indices that `3` or `40-46` stands for, or none if that is no range of the `count` domains."""
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]*))?", text)
    if match is None:
        return []
    first = int(match[1])
    last = int(match[2] or first)
    return list(range(first, last + 1)) if last < count else []


def balanced_chances(labels: np.ndarray) -> np.ndarray:
    """Chances of drawing each row that make every class equally likely. A label set counts as its first label."""
    first_labels = labels.reshape(len(labels), -1)[:, 0]
    class_sizes = np.bincount(first_labels)
    weights = 1 / class_sizes[first_labels]
    return weights / weights.sum()


def _fix_for_small() -> str:
    return (
        f"Check what names the domains, add inputs, change {option('holdout_fraction')}, "
        f"or pass {option('skip_small_domains', True)}."
    )
