"""Image trees: with levels for domains, splits and classes, with classes alone, or just images."""

import dataclasses
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NoReturn

from ...core.errors import DaermError, few, listed, option, warn
from ...core.progress import note
from ...settings.reading import Reading, warn_of_kept_reading
from ..images import EXTENSIONS
from ..names import SPLITS, TRAIN, WHOLE, likeness, split_in, split_named, tidy
from .formats import ARRAY_SUFFIXES, AS_NPZ
from .listing import Listing

Folder = tuple[str, ...]  # the names from the root down

ImagesByFolder = dict[Folder, list[str]]

_SYSTEM_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "lost+found",
    "icon\r",
    "$recycle.bin",
    "system volume information",
}


def read_domain_tree(root: Path, reading: Reading) -> tuple[Listing, Reading]:
    """The images under `root`, and `reading` with the layout that was used."""
    images = _images_by_folder(root)
    levels = _choose_layout(root, images, reading)
    _refuse_strays(root, images, levels)
    listing = _listing_of(images, levels, reading)
    _refuse_empty_domains(root, images, levels.index("domain"), set(listing.domains))
    return listing, dataclasses.replace(reading, layout="/".join(levels))


def read_site_tree(root: Path, levels: list[str], reading: Reading) -> Listing:
    """The images of one site, which is named after `root`. `levels` are those of a layout, without the domain.

    With no levels, `root` is itself the folder of a class.
    """
    images = _images_by_folder(root)
    _refuse_strays(root, images, levels)
    site = tidy(root.resolve().name)
    above = (site,) if levels else (site, site)
    below_site = {(*above, *folder): paths for folder, paths in images.items()}
    return _listing_of(below_site, ["domain", *(levels or ["class"])], reading)


def read_class_tree(root: Path) -> list[tuple[str, str]]:
    """(path, class) for each image of a tree that has a folder for each class."""
    images = _images_by_folder(root)
    _refuse_strays(root, images, ["class"])
    names = {folder[0] for folder in images}
    all_have_subfolders = all(len(folder) > 1 for folder in images)
    are_splits = all(split_in(name).split is not None for name in names)
    if all_have_subfolders and (len(names) == 1 or are_splits):
        raise DaermError(f"The folders {few(names)} are not classes. Give the folder that holds one for each class.")
    return [(path, folder[0]) for folder, paths in images.items() for path in paths]


def find_images(root: Path) -> list[str]:
    """Every image at or below `root`, in the order of torchvision's ImageFolder."""
    if root.is_file():
        return [str(root)]
    if not root.is_dir():
        raise DaermError(f"There is no file or folder {root}. Check the path.")
    images = []
    others = []
    for path in _walk(str(root), ancestors=()):
        if os.path.splitext(path)[1].lower() in EXTENSIONS:
            images.append(path)
        else:
            others.append(path)
    if others:
        note(f"Ignoring {len(others)} files that are not named like images:{listed(others, limit=3)}")
    if not images:
        has_arrays = any(path.lower().endswith(ARRAY_SUFFIXES) for path in others)
        fix = AS_NPZ if has_arrays else "Check the path."
        raise DaermError(f"There are no images under {root}. {fix}")
    return images


def _images_by_folder(root: Path) -> ImagesByFolder:
    images: ImagesByFolder = {}
    for directory, paths in itertools.groupby(find_images(root), os.path.dirname):
        folder = tuple(tidy(name) for name in Path(directory).relative_to(root).parts)
        images.setdefault(folder, []).extend(paths)
    return images


def _choose_layout(root: Path, images: ImagesByFolder, reading: Reading) -> list[str]:
    if reading.layout:
        return reading.levels()
    if not reading.assume_domain_class:
        return infer_layout(images)

    assumed = ["domain", "class"]
    try:
        inferred = infer_layout(images)
    except DaermError as error:
        warn_of_kept_reading(f"{root} is read as domain/class. {error}")
    else:
        if inferred != assumed:
            warn_of_kept_reading(f"{root} is read as domain/class, but looks like {'/'.join(inferred)}.")
    return assumed


def _listing_of(images: ImagesByFolder, levels: list[str], reading: Reading) -> Listing:
    if reading.splits and "split" not in levels:
        raise DaermError(
            f"{option('splits')} is given, but no folder level holds splits. Name it with {option('layout')}."
        )
    names_by_role = {folder: dict(zip(levels, folder)) for folder in images}
    split_of = _splits_of_folders(names_by_role, reading.split_codes()) if "split" in levels else {}
    listing = Listing()
    for folder, paths in images.items():
        if split_of.get(folder) == WHOLE:
            continue
        listing.paths += paths
        listing.labels += [names_by_role[folder]["class"]] * len(paths)
        listing.domains += [names_by_role[folder]["domain"]] * len(paths)
        if split_of:
            listing.splits += [split_of[folder]] * len(paths)
    return listing


def _splits_of_folders(names_by_role: dict[Folder, dict[str, str]], codes: dict[str, str]) -> dict[Folder, int]:
    """Each folder's split, or WHOLE for one to leave out. It is empty if the folders fix no splits after all."""
    split_of = {}
    for folder, names in names_by_role.items():
        split = split_named(names["split"], codes)
        if split is None:
            raise DaermError(
                f"The folder {names['split']!r} is none of {few(SPLITS)}. Rename or move it, or see {option('splits')}."
            )
        split_of[folder] = split
    if set(split_of.values()) == {WHOLE}:
        return {}

    domains_with_train = {names["domain"] for folder, names in names_by_role.items() if split_of[folder] == TRAIN}
    ignored = set()
    for folder, names in names_by_role.items():
        if split_of[folder] != WHOLE:
            continue
        if names["domain"] in domains_with_train:
            ignored.add(names["split"])
        else:
            split_of[folder] = TRAIN  # It is all that there is of that domain to train on.
    if ignored:
        note(f"Ignoring the folders {few(ignored)}, which would repeat the splits beside them.")
    return split_of


def _refuse_strays(root: Path, images: ImagesByFolder, levels: list[str]) -> None:
    for folder, paths in images.items():
        if len(folder) < len(levels):
            missing_roles = [role for role in levels[len(folder) :] if role != "*"] or ["class"]
            raise DaermError(
                f"{paths[0]} is not inside a {missing_roles[0]} folder. Lay {root} out as {'/'.join(levels)}/image, "
                "or move that file."
            )


def _refuse_empty_domains(root: Path, images: ImagesByFolder, domain_depth: int, domains: set[str]) -> None:
    """To pass over a folder that stands among the domains would shift the indices of those after it."""
    # These come from the images' own paths, because the tidied names in `folder` may be spelt otherwise on disk.
    holders_of_domains = {Path(paths[0]).parents[len(folder) - domain_depth] for folder, paths in images.items()}
    empty = []
    for holder in holders_of_domains:
        empty += [entry.path for entry in subfolders(holder) if tidy(entry.name) not in domains]
    if empty:
        raise DaermError(f"The domain folder {min(empty)} holds no images. Fill it, or move it out of {root}.")


def subfolders(folder: str | Path) -> list[os.DirEntry[str]]:
    """The folders in `folder`, without hidden and system ones."""
    return [entry for entry in _visible(folder) if entry.is_dir()]


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not _is_hidden(entry.name)]
    except OSError as error:
        raise DaermError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error
    return sorted(shown, key=lambda entry: tidy(entry.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """The files of `folder`, and then those of each of its subfolders. Links are followed."""
    real_path = os.path.realpath(folder)
    if real_path in ancestors:  # This is a link back up the tree.
        return
    inner_folders = []
    for entry in _visible(folder):
        is_broken_link = entry.is_symlink() and not os.path.exists(entry.path)
        has_extension = bool(os.path.splitext(entry.name)[1])
        if is_broken_link and not has_extension:  # It may be a whole class.
            raise DaermError(f"The link {entry.path} leads nowhere. Repair or remove it.")
        if os.path.isdir(entry.path):
            inner_folders.append(entry.path)
        else:
            yield entry.path
    for inner in inner_folders:
        yield from _walk(inner, (*ancestors, real_path))


# Works out from a tree's structure which of its levels are the domains, the splits and the classes.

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
