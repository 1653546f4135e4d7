"""Turns the paths that a manifest or list has into this machine's."""

import os
import re
import unicodedata
from pathlib import Path


class Locator:
    """Plain ASCII paths never touch the disk. `cut` leading parts of each path are another machine's."""

    def __init__(self, folder: Path, cut: int = 0) -> None:
        self.folder, self.cut = os.path.realpath(folder), cut  # real, so that ".." means what it does on disk

    @classmethod
    def fitting(cls, folder: Path, example: str) -> "Locator":
        """Published lists lie beside the images or a level away, and often begin with their author's folders."""
        cuts = range(max(len(re.split(r"[\\/]", example)) - 2, 1))
        options = (cls(base, cut) for cut in cuts for base in (folder, folder / "..", folder / "images"))
        return next((option for option in options if os.path.exists(option(example))), cls(folder))

    def __call__(self, written: str) -> str:
        written = re.split(r"[\\/]", written, maxsplit=self.cut)[-1] if self.cut else written
        path = os.path.normpath(os.path.join(self.folder, written))
        if (written.isascii() and "\\" not in written and written[1:2] != ":") or os.path.exists(path):
            return path
        parts = written.replace("\\", "/").split("/")
        # C:\photos\a\b.jpg was written on another machine: look for its longest tail beside the manifest.
        foreign = bool(re.match(r"[A-Za-z]:[\\/]|\\\\", written))
        tails = ["/".join(parts[i:]).lstrip("/") for i in range(1, len(parts))] if foreign else ["/".join(parts)]
        forms = [unicodedata.normalize(form, tail) for tail in tails for form in ("NFC", "NFD")]
        # We write a file name's bytes that are not UTF-8 as \xe9.
        forms.append(re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), written))
        candidates = [os.path.normpath(os.path.join(self.folder, tail)) for tail in forms]
        return next((c for c in candidates if os.path.exists(c)), path if foreign else candidates[0])
