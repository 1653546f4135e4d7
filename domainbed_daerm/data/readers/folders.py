"""Image trees: with levels for domains, splits and classes, with classes alone, or just images."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import DaermError, few, listed
from ...core.progress import note
from ...settings.reading import FirstReading, Reading
from ..images import EXTENSIONS
from ..names import SPLITS, TRAIN, WHOLE, split_in, tidy
from .layout import infer_layout
from .listing import Listing

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "icon\r"}
_SYSTEM_NAMES |= {"$recycle.bin", "system volume information"}


def read_domain_tree(root: Path, reading: Reading) -> tuple[Listing, Reading]:
    """Also returns `reading`, with the layout that was used."""
    images, listing = _by_folder(root), Listing()
    levels = reading.levels() if reading.layout else _layout(root, images, reading)
    _refuse_strays(root, images, levels)
    roles = [dict(zip(levels, folder)) for folder in images]
    splits = _splits(roles) if "split" in levels else [None] * len(roles)
    for paths, names, split in zip(images.values(), roles, splits):
        if split != WHOLE:
            listing.paths += paths
            listing.labels += [names["class"]] * len(paths)
            listing.domains += [names["domain"]] * len(paths)
            listing.splits += [] if split is None else [split] * len(paths)
    found = set(listing.domains)
    parents = {Path(paths[0]).parents[len(folder) - levels.index("domain")] for folder, paths in images.items()}
    empty = [e.path for parent in parents for e in _visible(parent) if e.is_dir() and tidy(e.name) not in found]
    if empty:
        raise DaermError(f"The domain folder {min(empty)} holds no images. Fill it, or move it out of {root}.")
    return listing, dataclasses.replace(reading, layout="/".join(levels))


def read_class_tree(root: Path) -> list[tuple[str, str]]:
    """(path, class) for each image."""
    images = _by_folder(root)
    _refuse_strays(root, images, ["class"])
    names = {folder[0] for folder in images}
    if min(map(len, images)) > 1 and (len(names) == 1 or all(split_in(name)[0] is not None for name in names)):
        raise DaermError(f"The folders {few(names)} are not classes. Give the folder that holds one for each class.")
    return [(path, folder[0]) for folder, paths in images.items() for path in paths]


def _layout(root: Path, images: dict[tuple[str, ...], list[str]], reading: Reading) -> list[str]:
    if not isinstance(reading, FirstReading):
        return infer_layout(images)
    try:
        if (levels := infer_layout(images)) != ["domain", "class"]:
            reading.suspect(f"{root} is read as domain/class, but looks like {'/'.join(levels)}.")
    except DaermError as error:
        reading.suspect(f"{root} is read as domain/class. {error}")
    return ["domain", "class"]


def _splits(roles: list[dict[str, str]]) -> list[int | None]:
    """Each folder's split, or WHOLE for one to leave out."""
    splits = [split_in(names["split"])[0] for names in roles]
    if None in splits:
        raise DaermError(
            f"The folder {roles[splits.index(None)]['split']!r} is none of {few(SPLITS)}. Rename or move it."
        )
    if set(splits) == {WHOLE}:
        return [None] * len(splits)
    trained = {names["domain"] for names, split in zip(roles, splits) if split == TRAIN}
    splits = [TRAIN if s == WHOLE and names["domain"] not in trained else s for names, s in zip(roles, splits)]
    if whole := {names["split"] for names, split in zip(roles, splits) if split == WHOLE}:
        note(f"Ignoring the folders {few(whole)}, which would repeat the splits beside them.")
    return splits


def find_images(root: Path) -> list[str]:
    """Every image at or below `root`, in the order of torchvision's ImageFolder."""
    if root.is_file():
        return [str(root)]
    if not root.is_dir():
        raise DaermError(f"There is no file or folder {root}. Check the path.")
    images: list[str] = []
    others: list[str] = []
    for path in _walk(str(root), ()):
        (images if os.path.splitext(path)[1].lower() in EXTENSIONS else others).append(path)
    if others:
        note(f"Ignoring {len(others)} files that are not named like images:{listed(others, limit=3)}")
    if not images:
        arrays = any(path.lower().endswith((".npy", ".npz")) for path in others)
        fix = "Arrays must be in one .npz, as x, y and domain." if arrays else "Check the path."
        raise DaermError(f"There are no images under {root}. {fix}")
    return images


def _by_folder(root: Path) -> dict[tuple[str, ...], list[str]]:
    images: dict[tuple[str, ...], list[str]] = {}
    for folder, paths in itertools.groupby(find_images(root), os.path.dirname):
        images.setdefault(tuple(map(tidy, Path(folder).relative_to(root).parts)), []).extend(paths)
    return images


def _refuse_strays(root: Path, images: dict[tuple[str, ...], list[str]], levels: list[str]) -> None:
    for folder, paths in images.items():
        if len(folder) < len(levels):
            missing = next(role for role in [*levels[len(folder) :], "class"] if role != "*")
            raise DaermError(
                f"{paths[0]} is not inside a {missing} folder. Lay {root} out as {'/'.join(levels)}/image, "
                "or move that file."
            )


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise DaermError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error
    return sorted(shown, key=lambda entry: tidy(entry.name))


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return  # a link back up the tree
    entries = _visible(folder)
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path) and not os.path.splitext(entry.name)[1]:
            raise DaermError(f"The link {entry.path} leads nowhere. Repair or remove it.")  # it may be a whole class
        if not os.path.isdir(entry.path):
            yield entry.path
    for entry in entries:
        if os.path.isdir(entry.path):
            yield from _walk(entry.path, (*ancestors, real))
