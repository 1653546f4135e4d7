"""One manifest or list, or several that a pattern names, as one listing."""

from pathlib import Path

from ...core.errors import DaermError
from ...core.progress import note
from ...settings.reading import Reading
from ..names import TEST, TRAIN, WHOLE, refuse_blanks, respelt, split_in, tidy
from .listing import Listing
from .lists import is_list, name_domains, read_list, refuse_renumbered
from .manifest import read_manifest
from .other_formats import refuse_other_format
from .text import read_text


def read_tables(files: list[Path], reading: Reading, needs_domain: bool = True) -> Listing:
    """The rows of all the manifests or lists. Where there are several, their names may give the splits.

    Unless `needs_domain`, a manifest without that column is one site, which is named after the file.
    """
    split_of = splits_by_name(files)
    parts = {file: _read(file, reading, needs_domain) for file in split_of}
    kinds = {(bool(part.domains), part.has_sets) for part in parts.values()}
    if len(kinds) > 1:
        raise DaermError(f"{files[0]} and the files beside it are not all of one kind. Narrow the pattern.")
    if len(parts) > 1:
        _give_splits(parts, split_of)
        parts = _without_whole_test_lists(parts)

    listing = Listing.joined(list(parts.values()))
    if not listing.domains:
        listing.domains = name_domains(listing)
        refuse_renumbered(listing)
    refuse_blanks(listing.labels, "label", listing.where, reading)
    refuse_blanks(listing.domains, "domain", listing.where, reading)
    listing.labels = respelt(listing.labels, reading)
    listing.domains = respelt(listing.domains, reading)
    _refuse_repeats(listing)
    return listing


def _read(file: Path, reading: Reading, needs_domain: bool) -> Listing:
    refuse_other_format(file)
    text = read_text(file, reading.encoding)
    if is_list(text):
        return read_list(text, file, reading)
    listing = read_manifest(text, file, reading, needs_domain)
    if not listing.domains:
        site = split_in(file.stem).rest or file.absolute().parent.name
        listing.domains = [tidy(site)] * len(listing.paths)
    return listing


def _family(file: Path) -> tuple[Path, str]:
    """What the files for the splits of one domain have in common: their folder, and the rest of their name."""
    return file.parent, split_in(file.stem).rest


def splits_by_name(files: list[Path]) -> dict[Path, int | None]:
    """The files to read, each with the split that its name gives, if any."""
    named = {file: split_in(file.stem) for file in files}
    families_with_train = {_family(file) for file in files if named[file].split == TRAIN}
    split_of: dict[Path, int | None] = {}
    ignored = []
    for file, (split, rest) in named.items():
        if split != WHOLE:
            split_of[file] = split
        elif not families_with_train:
            split_of[file] = None
        elif rest and _family(file) not in families_with_train:
            split_of[file] = TRAIN  # `west_all` is all that there is of that domain to train on.
        else:
            ignored.append(file)
    _note_ignored(ignored)
    return split_of


def _give_splits(parts: dict[Path, Listing], split_of: dict[Path, int | None]) -> None:
    """A file without a split column takes the split of its name. Then all must have splits, or none."""
    for file, part in parts.items():
        split = split_of[file]
        if not part.splits and split is not None:
            part.splits = [split] * len(part.paths)
    lacking = [file for file, part in parts.items() if not part.splits]
    if 0 < len(lacking) < len(parts):
        raise DaermError(f"{lacking[0]} names no split, as the others do. Rename it, or narrow the pattern.")


def _without_whole_test_lists(parts: dict[Path, Listing]) -> dict[Path, Listing]:
    """In PACS's official lists, a domain's `test` is just its `train` and `crossval` again, so it counts as `full`."""
    test_files = [file for file, part in parts.items() if set(part.splits) == {TEST}]
    other_rows: dict[tuple[Path, str], set[tuple[str, str]]] = {_family(file): set() for file in test_files}
    for file, part in parts.items():
        if file not in test_files and _family(file) in other_rows:
            other_rows[_family(file)].update(zip(part.paths, part.labels))

    whole = []
    for file in test_files:
        if set(zip(parts[file].paths, parts[file].labels)) == other_rows[_family(file)]:
            whole.append(file)
    _note_ignored(whole)
    return {file: part for file, part in parts.items() if file not in whole}


def _note_ignored(files: list[Path]) -> None:
    if files:
        note(f"Ignoring {', '.join(file.name for file in files)}, which would repeat the splits beside them.")


def _refuse_repeats(listing: Listing) -> None:
    """With fixed splits an image may serve several domains or labels, if it stays on one side of the split."""
    if len(set(listing.paths)) == len(listing.paths):
        return
    first_row_of: dict[str, int] = {}
    seen = set()
    for row, (path, label, domain) in enumerate(zip(listing.paths, listing.labels, listing.domains)):
        first = first_row_of.setdefault(path, row)
        is_in_same_split = bool(listing.splits) and listing.splits[row] == listing.splits[first]
        if (path, label, domain) in seen or (row != first and not is_in_same_split):
            raise DaermError(
                f"{listing.where(row)} repeats the image of {listing.where(first)}, so it could be both trained on "
                "and scored. Keep one row. For several labels, name the column `labels` and join them with '|'."
            )
        seen.add((path, label, domain))
