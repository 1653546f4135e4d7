"""Columns that a new site seems to give in other units than the training domains did."""

import numpy as np
from torch import Tensor

from ...core.errors import few
from ..column_transform import ColumnTransform

_FEWEST_CELLS = 10
_MOST_DEVIATIONS = 20


def units_problem(transform: ColumnTransform | None, x: Tensor) -> str | None:
    """What to say if most cells of some column of the raw rows `x` lie far from the training rows' mean.

    It goes by medians, so a few wild cells do not count. Only a table whose numbers are standardised can be judged.
    """
    if transform is None or transform.columns is None or transform.deviations is None:
        return None
    far_columns = {}
    for place, mean, deviation in zip(transform.columns.number_places, transform.means, transform.deviations):
        cells = x[:, place].numpy()
        cells = cells[~np.isnan(cells)]
        if len(cells) < _FEWEST_CELLS or deviation == 0:
            continue
        median = float(np.median(cells))
        if abs(median - mean) > _MOST_DEVIATIONS * deviation:
            far_columns[transform.columns.names[place]] = f"{median:.3g}, against {mean:.3g} +/- {deviation:.2g}"
    if not far_columns:
        return None
    first_values = next(iter(far_columns.values()))
    return (
        f"The columns {few(list(far_columns))} lie far from the training data: the first is about {first_values}. "
        "Check their units, and that missing cells are empty."
    )
