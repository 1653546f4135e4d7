"""Works out from a tree's structure which of its levels are the domains, the splits and the classes."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NoReturn

from ...core.errors import DaermError, few, listed, option, warn
from ..names import WHOLE, likeness, split_in

Folder = tuple[str, ...]  # the names from the root down
Folders = Collection[Folder]  # those that hold images

# Names that say nothing about what a folder holds.
CONTAINER = re.compile(r"(images?|imgs?|pictures|photos|jpe?gs?|pngs?|data(set)?|raw|files)\d*")
# Sets that stand beside the splits, and are none of them.
_UNLABELLED = re.compile(r"(seg_)?(unlabell?ed|extra|pred(ict)?|inference)", re.IGNORECASE)


def infer_layout(folders: Folders) -> list[str]:
    """A role for each level down to the class. Where two readings are plausible it refuses, and shows both."""
    levels: list[str] = []
    while "class" not in levels:
        levels.append(_Level(folders, levels).role())
    _check_below_the_classes(folders, levels)
    return levels


class _Level:
    """The level of the tree that lies below those whose roles are `above`."""

    def __init__(self, folders: Folders, above: list[str]) -> None:
        self.folders = folders
        self.above = above
        self.depth = len(above)
        self.roles_left = ["class"] if "domain" in above else ["domain", "class"]
        self.siblings = _siblings(folders, self.depth)
        self.names = set().union(*self.siblings.values())
        # Below a deep folder, the roles that are left would fit even if this level had none of them.
        deep_folders = [folder for folder in folders if len(folder) > self.depth + len(self.roles_left)]
        self.deep_names = {folder[self.depth] for folder in deep_folders}
        # Most are enough, since a stray image must be reported as one, and not change the reading.
        self.can_be_spared = len(deep_folders) > len(folders) / 2

    def role(self) -> str:
        """One of split, domain, class, and * for a level to skip."""
        if "split" not in self.above and self._holds_splits():
            return "split"
        has_no_branches = all(len(group) == 1 for group in self.siblings.values())
        if self.can_be_spared and has_no_branches:
            return self._role_without_branches()
        return self.roles_left[0]

    def _holds_splits(self) -> bool:
        if self.names and all(are_splits(group) for group in self.siblings.values()):
            if self.can_be_spared:
                return True
            if len(self.names) > 1:
                self._refuse_for_lack_of_levels()

        # The splits whose folder is named by the bare word, like `train`, and has room for the other roles below it.
        bare_splits = {split for split, rest in map(split_in, self.deep_names) if not rest} - {None, WHOLE}
        named_splits = {split_in(name).split for name in self.names}
        if self.can_be_spared and None not in named_splits:
            if bare_splits:  # as in train, val_id and val_ood
                return True
            if len(named_splits) > 1:
                self._refuse_as_mixed()

        has_unlabelled_set = any(_UNLABELLED.fullmatch(name) for name in self.deep_names)
        if len(bare_splits) > 1 or (bare_splits and has_unlabelled_set):
            self._refuse_as_mixed()
        return False

    def _role_without_branches(self) -> str:
        """Every folder above holds just one folder of this level, which is mostly a wrapper like `images`."""
        if len(self.names) == 1:
            return "domain" if "domain" not in self.above and self._is_one_domain() else "*"
        if all(_is_wrapper(name, parent) for parent, (name,) in self.siblings.items()):
            return "*"
        _refuse(self.folders, [*self.above, *self.roles_left], [*self.above, "*", *self.roles_left])

    def _is_one_domain(self) -> bool:
        """Whether the two levels below are classes with subfolders of their own, and not domains with classes."""
        lowest_groups = _siblings(self.folders, self.depth + 2).values()
        has_two_levels_below = max(len(folder) for folder in self.folders) == self.depth + 3
        return has_two_levels_below and len(lowest_groups) > 1 and not _share_a_name(lowest_groups)

    def _refuse_for_lack_of_levels(self) -> NoReturn:
        role = self.roles_left[0]
        flag = _flag([*self.above, *self.roles_left])
        raise DaermError(
            f"The folders {few(self.names)} look like splits, which leaves no level for the {role}. Lay the images "
            f"out as domain/split/class/image. If they do name the {role}, pass {flag}."
        )

    def _refuse_as_mixed(self) -> NoReturn:
        others = {name for name in self.names if split_in(name).split is None}
        advice = f" For the second, first move {few(others)} into a split, or out of the way." if others else ""
        without_splits = [*self.above, *self.roles_left]
        with_splits = [*self.above, "split", *self.roles_left]
        _refuse(self.folders, without_splits, with_splits, advice=advice)


def are_splits(names: set[str]) -> bool:
    """Whether each name speaks of a split, and they differ in nothing else that matters."""
    rests = set()
    for split, rest in map(split_in, names):
        if split is None:
            return False
        rests.add(CONTAINER.sub("", likeness(rest)).removesuffix("set"))
    return len(rests) == 1


def _siblings(folders: Folders, depth: int) -> dict[Folder, set[str]]:
    """The names at `depth`, grouped by the folder that holds them."""
    groups = defaultdict(set)
    for folder in folders:
        if len(folder) > depth:
            groups[folder[:depth]].add(folder[depth])
    return groups


def _is_wrapper(name: str, parent: Folder) -> bool:
    return bool(CONTAINER.fullmatch(name.lower())) or likeness(parent[-1]) in likeness(name)


def _share_a_name(groups: Collection[set[str]]) -> bool:
    """Whether any name is in two of the groups, as classes are in domains."""
    seen: set[str] = set()
    for group in groups:
        alike = {likeness(name) for name in group}
        if alike & seen:
            return True
        seen |= alike
    return False


def _check_below_the_classes(folders: Folders, levels: list[str]) -> None:
    """Folders below the classes are pooled. This looks for signs that they are the real classes, or splits."""
    domain_depth = levels.index("domain")
    class_depth = len(levels) - 1
    classes_by_domain = _names_by(folders, class_depth, domain_depth)
    subfolders_by_domain = _names_by(folders, class_depth + 1, domain_depth)
    subfolders_by_class = _names_by(folders, class_depth + 1, class_depth)
    _refuse_uneven_depth(classes_by_domain, subfolders_by_domain, levels)

    one_level_deeper = [*levels[:-1], "*", "class"]
    if not _share_a_name(classes_by_domain.values()) and _share_a_name(subfolders_by_domain.values()):
        _refuse(folders, levels, one_level_deeper)

    groups = _siblings(folders, class_depth + 1).values()
    if groups and "split" not in levels and all(are_splits(group) for group in groups):
        warn(f"The folders below the classes are pooled. If they are splits, pass {_flag([*levels, 'split'])}.")
    elif _share_a_name(subfolders_by_class.values()):
        if "*" in levels:
            lowest_two_levels = ["*"] * class_depth + ["domain", "class"]
            _refuse(folders, levels, one_level_deeper, lowest_two_levels)
        pooled = few(set().union(*groups))
        warn(
            f"The folders {pooled} below the classes are pooled. "
            f"If they are the classes, pass {_flag(one_level_deeper)}."
        )


def _names_by(folders: Folders, depth: int, key_depth: int) -> dict[str, set[str]]:
    """The names at `depth`, grouped by the name above them at `key_depth`."""
    groups = defaultdict(set)
    for folder in folders:
        if len(folder) > depth:
            groups[folder[key_depth]].add(folder[depth])
    return groups


def _refuse_uneven_depth(classes: dict[str, set[str]], subfolders: dict[str, set[str]], levels: list[str]) -> None:
    """Stop if one domain's subfolders are another domain's classes. Both arguments go by domain."""
    for deep_domain, names in subfolders.items():
        for other_domain, other_classes in classes.items():
            has_most_of_them = len(names & other_classes) > len(other_classes) / 2
            if has_most_of_them and not classes[deep_domain] & other_classes:
                raise DaermError(
                    f"The classes {few(other_classes)} lie a level deeper in {deep_domain!r} than in {other_domain!r}. "
                    f"Give all domains the same levels. If {few(classes[deep_domain])} are classes, "
                    f"pass {_flag(levels)}."
                )


def _refuse(folders: Folders, *layouts: list[str], advice: str = "") -> NoReturn:
    choices = [_described(folders, levels) for levels in layouts]
    raise DaermError(f"These folders can be read in several ways. Choose one.{advice}{listed(choices)}")


def _described(folders: Folders, levels: list[str]) -> str:
    """The flag for a layout, and the names that each role would then have."""
    roles = []
    for depth, role in enumerate(levels):
        if role != "*":
            names = {folder[depth] for folder in folders if len(folder) > depth}
            roles.append(f"{role} {few(names)}")
    return f"{_flag(levels)}: {'; '.join(roles)}"


def _flag(levels: list[str]) -> str:
    return option("layout", "/".join(levels))
