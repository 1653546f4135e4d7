"""The check of what both penalties take."""

from collections.abc import Sequence

from torch import Tensor

from ...core.devices import at_least_float32
from ...core.errors import DaermError


def checked_features(features: Sequence[Tensor], penalty: str, min_rows: int) -> list[Tensor]:
    """One (rows, width) tensor for each domain, in float32 or better."""
    shapes = [tuple(domain.shape) for domain in features]
    are_matrices = bool(shapes) and all(len(shape) == 2 for shape in shapes)
    if not are_matrices or len({width for _, width in shapes}) > 1:
        raise DaermError(f"{penalty} needs one (rows, width) tensor per domain, all equally wide; got {shapes}.")
    if any(rows < min_rows for rows, _ in shapes):
        raise DaermError(f"{penalty} needs {min_rows} or more rows per domain; got {shapes}. Raise batch_size.")
    return [at_least_float32(domain) for domain in features]
