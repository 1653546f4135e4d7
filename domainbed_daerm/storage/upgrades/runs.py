"""What earlier releases stored of an unfinished run."""

from typing import Any

from ...settings.job import Job


def upgraded_identity(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A stored identity with every part that today's, `now`, has.

    An option that did not exist yet had its default. A digest that was not taken cannot be compared, and counts as
    equal.
    """
    default_options = Job(data="", output_dir="").identity()
    return {**now, **default_options, **stored}
