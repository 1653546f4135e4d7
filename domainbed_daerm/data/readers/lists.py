"""Lists of `path label` lines, as DomainNet and Office-Home have them: a file for each domain and split."""

import os
import re
from collections import defaultdict
from pathlib import Path

from ...core.errors import DaermError
from ..images import EXTENSIONS
from ..names import split_in, tidy
from .listing import Listing
from .locator import Locator

_LINE = re.compile(r'"?(.*?\.\w{3,4})"?[ \t]+"?(\S+?)"?')
_FILLER = re.compile(r"[_.-](list|kfold|labels?|images?)$|^(list|image_list)[_.-]", re.I)


def is_list(text: str) -> bool:
    first = next((line for line in map(str.strip, text[:10_000].splitlines()) if line and line[0] != "#"), "")
    match = _LINE.fullmatch(first)
    return match is not None and os.path.splitext(match[1])[1].lower() in EXTENSIONS


def read_list(text: str, file: Path) -> Listing:
    """Its domains are left for `name_domains`."""
    listing, locate = Listing(), None
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if line and line[0] != "#":
            if not (match := _LINE.fullmatch(line)):
                raise DaermError(f"{file}, line {number} is not an image's path, a space and a label. Mend it.")
            locate = locate or Locator.fitting(file.parent, match[1])
            listing.paths.append(locate(match[1]))
            listing.labels.append(tidy(match[2]))
            listing.lines.append(number)
    listing.files = [file] * len(listing.paths)
    return listing


def name_domains(listing: Listing) -> None:
    """By whichever tells them apart: the lists' names, the lists' folders, or the images' folders."""
    files = dict.fromkeys(listing.files)
    stems = {file: tidy(_FILLER.sub("", split_in(file.stem)[1])) for file in files}
    for names in (stems, {file: tidy(split_in(file.absolute().parent.name)[1]) for file in files}):
        if len(set(names.values())) > 1 and all(names.values()):
            listing.domains = [names[file] for file in listing.files]
            return
    top = os.path.commonpath(list({os.path.dirname(path) for path in listing.paths}))
    below = [path[len(top) + 1 :].split(os.sep)[:-1] for path in listing.paths]
    labels = defaultdict(set)
    for folders, label in zip(below, listing.labels):
        labels[folders[0] if folders else ""].add(label)
    are_domains = "" not in labels and max(map(len, labels.values())) > 1 and split_in(min(labels))[0] is None
    listing.domains = [tidy(folders[0] if are_domains else os.path.basename(top)) for folders in below]


def refuse_renumbered(listing: Listing) -> None:
    """Lists that were made one by one may number the same class folder differently."""
    triples = set(zip(listing.domains, (os.path.basename(os.path.dirname(p)) for p in listing.paths), listing.labels))
    if len({triple[:2] for triple in triples}) == len({triple[::2] for triple in triples}) == len(triples):
        first: dict[str, tuple[str, str]] = {}
        for domain, folder, label in sorted(triples):
            other, its_label = first.setdefault(folder, (domain, label))
            if its_label != label:
                raise DaermError(
                    f"The folder {folder!r} is class {its_label} in {other!r} and class {label} in {domain!r}. "
                    "Number the lists alike, or give the folder of images in their place."
                )
