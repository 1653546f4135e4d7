"""Turns the paths that a manifest or list has into this machine's."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import DaermError, option
from ...settings.reading import Reading

_SEPARATOR = re.compile(r"[\\/]")
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")  # a drive or a network share
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")


class Locator:
    """A function from a path as it is written to the file's path here.

    Parameters
    ----------
    folder
        Where relative paths start.
    cut
        How many leading parts of each path are another machine's, and are dropped.
    """

    def __init__(self, folder: Path, cut: int = 0) -> None:
        self.folder = os.path.realpath(folder)  # With links resolved, ".." means what it does on disk.
        self.cut = cut

    @classmethod
    def fitting(cls, folder: Path, example: str) -> "Locator":
        """The locator that finds the path `example` of a list in `folder`, or else the plain one.

        Published lists lie beside the images or a level away, and often begin with their author's folders.
        """
        parts = len(_SEPARATOR.split(example))
        most_cut = max(parts - 3, 0)  # The domain, the class and the file's name always stay.
        for cut in range(most_cut + 1):
            for start in (folder, folder / "..", folder / "images"):
                locator = cls(start, cut)
                if os.path.exists(locator(example)):
                    return locator
        return cls(folder)

    def __call__(self, written: str) -> str:
        if self.cut:
            written = _SEPARATOR.split(written, maxsplit=self.cut)[-1]
        as_written = self._from_folder(written)
        # A plain path has only one spelling. Not asking the disk about it keeps a million rows quick.
        is_plain = written.isascii() and "\\" not in written and written[1:2] != ":"
        if is_plain or os.path.exists(as_written):
            return as_written

        candidates = [self._from_folder(spelling) for spelling in _other_spellings(written)]
        for candidate in candidates:
            if os.path.exists(candidate):
                return candidate
        # The file is missing, and this is the path by which the error will name it.
        return as_written if _WINDOWS_ROOT.match(written) else candidates[0]

    def _from_folder(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))


def _other_spellings(written: str) -> list[str]:
    parts = written.replace("\\", "/").split("/")
    if _WINDOWS_ROOT.match(written):
        # C:\photos\a\b.jpg was written on another machine, so we look for its tails here, the longest first.
        tails = ["/".join(parts[start:]).lstrip("/") for start in range(1, len(parts))]
    else:
        tails = ["/".join(parts)]
    spellings = []
    for tail in tails:
        spellings.append(unicodedata.normalize("NFC", tail))
        spellings.append(unicodedata.normalize("NFD", tail))
    # `write_csv` writes the bytes of a name that are not UTF-8 as \xe9, and Python holds them as surrogates.
    spellings.append(_ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), written))
    return spellings


def refuse_misplaced(paths: Sequence[str], file: Path, reading: Reading) -> None:
    """Stop if none of the `paths` that were located for `file` exists, since they then start from another folder."""
    if not paths or any(os.path.exists(path) for path in paths):
        return
    written = os.path.relpath(paths[0], os.path.realpath(reading.start_of_paths(file)))
    here = file.absolute().parent
    nearby = [here, *sorted(here.glob("*/")), here.parent]
    fitting = [folder for folder in nearby if os.path.isfile(folder / written)]
    example = str(fitting[0]) if fitting else "DIR"
    raise DaermError(
        f"None of the {len(paths)} images that {file} names is there; the first would be {paths[0]}. "
        f"Name the folder from which its paths start, with {option('root', example)}\n"
        f"If it is a table of features, pass {option('columns', 'path=')} or leave that column out with "
        f"{option('drop', 'NAME')}"
    )
