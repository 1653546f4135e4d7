"""Image trees: `domain/class/image`, `class/image`, or just images."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import DaermError, listed
from ..core.progress import note
from .images import EXTENSIONS
from .listing import Listing, tidy

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "icon\r"}
_SYSTEM_NAMES |= {"$recycle.bin", "system volume information"}


def read_domain_tree(root: Path) -> Listing:
    listing = Listing()
    for path, (domain, label) in _nested(root, ("domain", "class")):
        listing.paths.append(path)
        listing.labels.append((label,))
        listing.domains.append(domain)
    if empty := sorted({tidy(entry.name) for entry in _visible(root) if entry.is_dir()} - set(listing.domains)):
        raise DaermError(f"The domain folder {root / empty[0]} holds no images. Fill it, or move it out of {root}.")
    return listing


def read_class_tree(root: Path) -> list[tuple[str, str]]:
    """(path, class) for each image."""
    return [(path, label) for path, (label,) in _nested(root, ("class",))]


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
        raise DaermError(f"There are no images under {root}. Check the path.")
    return images


def _nested(root: Path, levels: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    for path in find_images(root):
        parts = os.path.relpath(path, root).split(os.sep)
        if len(parts) <= len(levels):
            raise DaermError(
                f"{path} is not inside a {levels[len(parts) - 1]} folder. "
                f"Lay {root} out as {'/'.join(levels)}/image, or move that file."
            )
        yield path, tuple(tidy(part) for part in parts[: len(levels)])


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
