"""One manifest or list, or several that a pattern names, as one listing."""

from pathlib import Path

from ...core.errors import DaermError
from ...core.progress import note
from ...settings.reading import Reading
from ..names import TRAIN, WHOLE, refuse_blanks, respellings, split_in
from .listing import Listing
from .lists import is_list, name_domains, read_list, refuse_renumbered
from .manifest import read_manifest
from .text import read_text


def read_tables(files: list[Path], reading: Reading) -> Listing:
    splits = {file: split_in(file.stem)[0] for file in files}
    owner = {file: (file.parent, split_in(file.stem)[1]) for file in files}
    trained = {owner[file] for file in files if splits[file] == TRAIN}
    splits |= {
        file: TRAIN
        for file in files
        if trained and splits[file] == WHOLE and owner[file][1] and owner[file] not in trained
    }
    if trained and (whole := [file for file in files if splits[file] == WHOLE]):
        note(f"Ignoring {', '.join(file.name for file in whole)}, which would repeat the splits beside them.")
        files = [file for file in files if file not in whole]
    parts = [_read(file, reading) for file in files]
    if len({(bool(part.domains), part.has_sets) for part in parts}) > 1:
        raise DaermError(f"{files[0]} and the files beside it are not all of one kind. Narrow the pattern.")
    for file, part in zip(files, parts):
        if len(files) > 1 and not part.splits and (split := splits[file]) is not None and split != WHOLE:
            part.splits = [split] * len(part.paths)
    if any(part.splits for part in parts) and (lacking := [f for f, part in zip(files, parts) if not part.splits]):
        raise DaermError(f"{lacking[0]} names no split, as the others do. Rename it, or narrow the pattern.")
    listing = Listing.joined(parts)
    if not listing.domains:
        name_domains(listing)
        refuse_renumbered(listing)
    for role, column in (("label", listing.labels), ("domain", listing.domains)):
        refuse_blanks(column, role, listing.where, reading)
        if spelt := respellings(column, reading):
            column[:] = [spelt.get(name, name) for name in column]
    _refuse_repeats(listing)
    return listing


def _read(file: Path, reading: Reading) -> Listing:
    text = read_text(file, reading.encoding)
    return read_list(text, file) if is_list(text) else read_manifest(text, file, reading)


def _refuse_repeats(listing: Listing) -> None:
    """With fixed splits an image may serve several domains or labels, if it stays on one side of the split."""
    if len(set(listing.paths)) == len(listing.paths):
        return
    first: dict[str, int] = {}
    first_alike: dict[tuple[str, str, str], int] = {}
    for row, cells in enumerate(zip(listing.paths, listing.labels, listing.domains)):
        other, same = first.setdefault(cells[0], row), first_alike.setdefault(cells, row)
        if same != row or (other != row and not (listing.splits and listing.splits[row] == listing.splits[other])):
            raise DaermError(
                f"{listing.where(row)} repeats the image of {listing.where(other)}, so it could be both trained on "
                "and scored. Keep one row. For several labels, name the column `labels` and join them with '|'."
            )
