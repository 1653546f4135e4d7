"""Works out from a tree's structure which of its levels are the domains, the splits and the classes."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NoReturn

from ...core.errors import DaermError, few, listed, warn
from ..names import WHOLE, likeness, split_in

Folders = Collection[tuple[str, ...]]  # those that hold images, as the names from the root down
_CONTAINER = re.compile(r"(images?|imgs?|pictures|photos|jpe?gs?|pngs?|data(set)?|raw|files)\d*")
_UNLABELLED = re.compile(r"(?i)(seg_)?(unlabell?ed|extra|pred(ict)?|inference)")  # sets that stand beside the splits


def infer_layout(folders: Folders) -> list[str]:
    """A role for each level down to the class. Where two readings are plausible it refuses, and shows both."""
    levels: list[str] = []
    while "class" not in levels:
        levels.append(_role(folders, levels))
    _check_the_level_below(folders, levels)
    return levels


def _role(folders: Folders, above: list[str]) -> str:
    depth, wanted = len(above), ["class"] if "domain" in above else ["domain", "class"]
    siblings = _siblings(folders, depth)
    names = set().union(*siblings.values())
    # Most, since a stray image must be reported as one, and not change the reading.
    has_room = sum(len(folder) > depth + len(wanted) for folder in folders) > len(folders) / 2
    if "split" not in above and names and all(map(_are_splits, siblings.values())):
        if has_room:
            return "split"
        if len(names) > 1:
            raise DaermError(
                f"The folders {few(names)} look like splits, which leaves no level for the {wanted[0]}. Lay the images "
                f"out as domain/split/class/image. If they do name the {wanted[0]}, pass {_flag([*above, *wanted])}."
            )
    deep = {folder[depth] for folder in folders if len(folder) > depth + len(wanted)}
    kinds, all_named = {split for split, rest in map(split_in, deep) if not rest} - {None, WHOLE}, _kinds(names)
    if "split" not in above and has_room and kinds and None not in all_named:  # as train, val_id and val_ood are
        return "split"
    many = len(kinds) + any(map(_UNLABELLED.fullmatch, deep)) > 1 or (
        has_room and None not in all_named and len(all_named) > 1
    )
    if "split" not in above and many and (kinds or None not in all_named):
        _refuse_mixed(folders, above, names, wanted)
    if has_room and all(len(group) == 1 for group in siblings.values()):
        if len(names) == 1 and "domain" not in above:  # or one domain, with subfolders below its classes
            return "domain" if _is_one_domain(folders, depth) else "*"
        if len(names) == 1 or all(_is_wrapper(parent, *group) for parent, group in siblings.items()):
            return "*"
        _refuse(folders, [*above, *wanted], [*above, "*", *wanted])
    return wanted[0]


def _siblings(folders: Folders, depth: int) -> dict[tuple[str, ...], set[str]]:
    found = defaultdict(set)
    for folder in folders:
        if len(folder) > depth:
            found[folder[:depth]].add(folder[depth])
    return found


def _kinds(names: set[str]) -> set[int | None]:
    return {split_in(name)[0] for name in names}


def _are_splits(names: set[str]) -> bool:
    rests = {_CONTAINER.sub("", likeness(split_in(name)[1])).removesuffix("set") for name in names}
    return None not in _kinds(names) and len(rests) == 1


def _is_wrapper(parent: tuple[str, ...], name: str) -> bool:
    return bool(_CONTAINER.fullmatch(name.lower())) or likeness(parent[-1]) in likeness(name)


def _is_one_domain(folders: Folders, depth: int) -> bool:
    below = _siblings(folders, depth + 2)
    shallow = max(map(len, folders)) == depth + 3
    return shallow and len(below) > 1 and not _is_shared(below.values())


def _is_shared(groups: Collection[set[str]]) -> bool:
    """Whether any name is in two of the groups, as classes are in domains."""
    alike = [{likeness(name) for name in group} for group in groups]
    return len(set().union(*alike)) < sum(map(len, alike))


def _check_the_level_below(folders: Folders, levels: list[str]) -> None:
    at, depth = levels.index("domain"), len(levels)
    classes: dict[str, set[str]] = defaultdict(set)
    below: dict[str, set[str]] = defaultdict(set)
    by_class: dict[str, set[str]] = defaultdict(set)
    for folder in (folder for folder in folders if len(folder) >= depth):
        classes[folder[at]].add(folder[depth - 1])
        below[folder[at]].update(folder[depth : depth + 1])
        by_class[folder[depth - 1]].update(folder[depth : depth + 1])
    for deep, names in below.items():
        for other, theirs in classes.items() if names else ():
            if len(names & theirs) > len(theirs) / 2 and not classes[deep] & theirs:
                raise DaermError(
                    f"The classes {few(theirs)} lie a level deeper in {deep!r} than in {other!r}. Give all domains "
                    f"the same levels. If {few(classes[deep])} are classes, pass {_flag(levels)}."
                )
    deeper, groups = [*levels[:-1], "*", "class"], _siblings(folders, depth).values()
    if not _is_shared(classes.values()) and _is_shared(below.values()):
        _refuse(folders, levels, deeper)
    if groups and "split" not in levels and all(map(_are_splits, groups)):
        warn(f"The folders below the classes are pooled. If they are splits, pass {_flag([*levels, 'split'])}.")
    elif _is_shared(by_class.values()) and "*" in levels:
        _refuse(folders, levels, deeper, ["*"] * (depth - 1) + ["domain", "class"])
    elif _is_shared(by_class.values()):
        pooled = few(set().union(*groups))
        warn(f"The folders {pooled} below the classes are pooled. If they are the classes, pass {_flag(deeper)}.")


def _refuse_mixed(folders: Folders, above: list[str], names: set[str], wanted: list[str]) -> NoReturn:
    others = few({name for name in names if split_in(name)[0] is None})
    fix = f" For the second, first move {others} into a split, or out of the way."
    _refuse(folders, [*above, *wanted], [*above, "split", *wanted], more=fix * bool(others))


def _refuse(folders: Folders, *readings: list[str], more: str = "") -> NoReturn:
    def shown(levels: list[str]) -> str:
        found = [(role, {f[depth] for f in folders if len(f) > depth}) for depth, role in enumerate(levels)]
        return f"{_flag(levels)}: " + "; ".join(f"{role} {few(names)}" for role, names in found if role != "*")

    raise DaermError(
        f"These folders can be read in several ways. Choose one.{more}{listed(list(map(shown, readings)))}"
    )


def _flag(levels: list[str]) -> str:
    return f"--layout '{'/'.join(levels)}'"
