"""Image trees: with levels for domains, splits and classes, with classes alone, or just images."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import DaermError, few, listed, option
from ...core.progress import note
from ...settings.reading import Reading, warn_of_kept_reading
from ..images import EXTENSIONS
from ..names import SPLITS, TRAIN, WHOLE, split_in, split_named, tidy
from .layout import Folder, infer_layout
from .listing import Listing
from .other_formats import ARRAY_SUFFIXES, AS_NPZ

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
