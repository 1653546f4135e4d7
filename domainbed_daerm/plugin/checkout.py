"""Finds the user's DomainBed checkout."""

import os
from pathlib import Path


def find_checkout() -> Path | None:
    """$DOMAINBED_DIR if it is set; otherwise the current folder, or ~/DomainBed."""
    named = os.environ.get("DOMAINBED_DIR")
    places = [Path(place).expanduser().absolute() for place in ([named] if named else [".", "~/DomainBed"])]
    return next((place for place in places if (place / "domainbed" / "algorithms.py").is_file()), None)
