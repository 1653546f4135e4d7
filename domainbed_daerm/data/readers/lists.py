"""Lists of `path label` lines, as DomainNet and Office-Home have them: a file for each domain and split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ...core.errors import DaermError, option
from ...settings.reading import Reading
from ..images import EXTENSIONS
from ..names import split_in, tidy
from .cells import Origin
from .listing import Listing
from .locator import Locator

_LINE = re.compile(r'"?(?P<path>.*?\.\w{3,4})"?[ \t]+"?(?P<label>\S+?)"?')


def is_list(text: str) -> bool:
    """Whether the first line that says anything is an image's path and a label."""
    _, first_line = next(_numbered_lines(text[:10_000]), (0, ""))
    match = _LINE.fullmatch(first_line)
    return match is not None and os.path.splitext(match["path"])[1].lower() in EXTENSIONS


def read_list(text: str, file: Path, reading: Reading) -> tuple[pd.DataFrame, Origin]:
    """The columns `path` and `label`, from the `text` of `file`."""
    if reading.splits:
        raise DaermError(
            f"{option('splits')} is for a split column or level, and the list {file} has none. Leave it out."
        )
    rows = []
    lines = []
    locate = None
    for number, line in _numbered_lines(text):
        match = _LINE.fullmatch(line)
        if match is None:
            raise DaermError(f"{file}, line {number} is not an image's path, a space and a label. Mend it.")
        if locate is None:
            locate = Locator.fitting(reading.start_of_paths(file), match["path"])
        rows.append((locate(match["path"]), match["label"]))
        lines.append(number)
    return pd.DataFrame(rows, columns=["path", "label"], dtype=object), Origin.of_lines(file, lines)


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments."""
    for number, line in enumerate(text.splitlines(), start=1):
        line = line.strip()
        if line and not line.startswith("#"):
            yield number, line


def domains_by_image_folder(listing: Listing) -> list[str]:
    """The folders just below the one that holds all images, unless they are classes or splits. Then that one."""
    top = os.path.commonpath(list({os.path.dirname(path) for path in listing.paths}))
    subfolders = []
    labels_in = defaultdict(set)
    for path, label in zip(listing.paths, listing.labels):
        below_top = path[len(top) + 1 :]
        subfolder = below_top.partition(os.sep)[0] if os.sep in below_top else ""
        subfolders.append(subfolder)
        labels_in[subfolder].add(label)

    are_classes = all(len(labels) == 1 for labels in labels_in.values())
    are_splits = split_in(min(labels_in)).split is not None
    if "" in labels_in or are_classes or are_splits:
        return [tidy(os.path.basename(top))] * len(subfolders)
    return [tidy(subfolder) for subfolder in subfolders]


def refuse_renumbered(listing: Listing) -> None:
    """Stop if lists that were made one by one give the same class folder different numbers."""
    folders = (os.path.basename(os.path.dirname(path)) for path in listing.paths)
    triples = set(zip(listing.domains, folders, listing.labels))
    domain_folders = {(domain, folder) for domain, folder, _ in triples}
    domain_labels = {(domain, label) for domain, _, label in triples}
    # The folders are classes only if, within each domain, they and the labels pair off one to one.
    if not len(domain_folders) == len(domain_labels) == len(triples):
        return

    first_seen: dict[str, tuple[str, str]] = {}
    for domain, folder, label in sorted(triples):
        first_domain, first_label = first_seen.setdefault(folder, (domain, label))
        if label != first_label:
            raise DaermError(
                f"The folder {folder!r} is class {first_label} in {first_domain!r} and class {label} in {domain!r}. "
                "Number the lists alike, or give the folder of images in their place."
            )
