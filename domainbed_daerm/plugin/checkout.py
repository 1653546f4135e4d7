"""Finds the user's DomainBed checkout."""

import os
from pathlib import Path


def find_checkout() -> Path | None:
    """The folder that DOMAINBED_DIR names if that is set, and otherwise the current folder or ~/DomainBed.

    None means that no such folder holds DomainBed.
    """
    named = os.environ.get("DOMAINBED_DIR")
    places = [named] if named else [".", "~/DomainBed"]
    for place in places:
        folder = Path(place).expanduser().absolute()
        if (folder / "domainbed" / "algorithms.py").is_file():
            return folder
    return None
