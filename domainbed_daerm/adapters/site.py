"""All that is known of the site that is being adapted to."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import few, warn
from ..data.feed import Frozen, Support


@dataclass(frozen=True)
class Labelled:
    """Some inputs of a site, as the network takes them, and the number of each one's class on the CPU."""

    batches: list[Tensor]
    labels: Tensor


class SiteInputs(Support):
    """A screened support that also tells what will be classified, and which labels are known.

    Parameters
    ----------
    support : Support
        It must bear being read more than once.
    to_come : iterable of Tensor, or None
        A sample of the inputs that will be classified. It is `support` itself if that stands for them. With None,
        they are unknown, and are expected to have the training mix of classes.
    labelled : Labelled, optional
    """

    def __init__(self, support: Support, to_come: Iterable[Tensor] | None, labelled: Labelled | None = None) -> None:
        self.support = support
        self.position = support.position
        self.to_come = to_come
        self.labelled = labelled

    @classmethod
    def of_sample(cls, support: Support, input_size: float | None, class_mix: str | None) -> "SiteInputs":
        """For a random sample of the inputs that will be scored, which is what a training job adapts to.

        Parameters
        ----------
        support : Support
        input_size : float or None
            The root mean square of the training inputs.
        class_mix : str or None
            The setting of this name.
        """
        # A training domain's support stays whole, since the network learnt from all of it.
        if support.position is None:
            support = Screened(support, input_size)
            if support.junk:
                warn(
                    f"Of one domain's inputs to adapt to, {len(support.junk)} look like junk, such as a code for a "
                    "missing value or a blank picture, and were left out. `daerm predict` names them."
                )
        return cls(support, None if class_mix == "training" else support)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.support)

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """See `Support.through`."""
        return self.support.through(network)


# Keeping junk and copies out of a support.
#
# Every input of a support affects the predictions for its whole site. One cell of -999 can move a prototype further
# than any real domain does, and thirty copies of seven rows look like far more evidence than they are.

# An input is junk if it lies this many typical distances from the support's median.
_WILD_DISTANCES = 8
# A picture is blank if its contrast is below this share of the typical one.
_BLANK_CONTRAST = 0.02
# Neighbouring pixels of white noise differ by 1.13 deviations on average, and those of photographs by far less.
_NOISE_ROUGHNESS = 0.8
_THUMBNAIL_SIDE = 4
_LEAST_INPUTS = 4  # among fewer, there is no telling which is the odd one
_TOLERATED_COPIES = 0.1  # a smaller share changes too little to matter


class Screened(Support):
    """A support without its junk, and with each repeated input once.

    Parameters
    ----------
    source : Support
        It must bear being read more than once.
    input_size : float or None
        The root mean square of the training inputs, if it is known.
    limit : int, optional
        Of the inputs that are left, only this many are kept.

    Attributes
    ----------
    junk : list of int
        The numbers of the inputs that were left out as junk, counted as the user gave them.
    copies : int
        How many were left out as repeats.
    count : int
        How many are left.
    """

    def __init__(self, source: Support, input_size: float | None, limit: int | None = None) -> None:
        self.source = source
        self.position = source.position
        summaries = torch.cat(list(source.through(_summarised))).cpu().double().numpy()
        values = summaries[:, 2:]

        is_junk = _is_wild(values, input_size) | _is_no_picture(summaries[:, 0], summaries[:, 1])
        is_copy = _is_copy(values) & ~is_junk
        kept_rows = np.flatnonzero(~is_junk & ~is_copy)[:limit]
        self._is_kept = np.isin(np.arange(len(values)), kept_rows)

        numbers = source.original_rows() or range(len(values))
        self.junk = sorted(numbers[row] for row in np.flatnonzero(is_junk).tolist())
        self.copies = int(is_copy.sum())
        self.count = len(kept_rows)

    def __iter__(self) -> Iterator[Tensor]:
        start = 0
        for batch in self.source:
            is_kept = self._is_kept[start : start + len(batch)]
            start += len(batch)
            if is_kept.all():
                yield batch
            elif is_kept.any():
                yield batch[np.flatnonzero(is_kept).tolist()]

    def sample(self, limit: int, like: Tensor) -> Support:
        """See `Support.sample`."""
        return self if self.count <= limit else super().sample(limit, like)

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """See `Support.through`."""
        return self.source.through(network) if self._is_kept.all() else network(self)


def junk_warning(support: Screened, names: Sequence[str] | None) -> str | None:
    """A warning that names the inputs which were left out as junk: by `names`, or else by their numbers."""
    if not support.junk:
        return None
    named = few([names[row] for row in support.junk], 10) if names else f"rows {few(support.junk, 10)}, counted from 0"
    return (
        f"Some inputs were left out of adapting, since they look like junk: {named}. Check them for a code such as "
        "-999, other units or a blank picture. Their own predictions mean little."
    )


def _summarised(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """A row for each input: a picture's contrast, roughness and thumbnail, or two NaNs and a vector's own values."""
    for batch in batches:
        x = batch.detach().float()
        is_picture = x.dim() == 4 and min(x.shape[2:]) > _THUMBNAIL_SIDE
        if not is_picture:
            yield F.pad(x.reshape(len(x), -1), (2, 0), value=math.nan)
            continue
        contrast = x.std((2, 3)).mean(1)
        roughness = (x[..., 1:] - x[..., :-1]).abs().mean((1, 2, 3)) / contrast.clamp(min=1e-12)
        thumbnail = F.adaptive_avg_pool2d(x, _THUMBNAIL_SIDE).flatten(1)
        yield torch.cat([contrast[:, None], roughness[:, None], thumbnail], 1)


def _is_wild(values: np.ndarray, input_size: float | None) -> np.ndarray:
    """Distances are taken from the support's own median, so a site that is far away as a whole loses nothing."""
    if len(values) < _LEAST_INPUTS:
        return np.zeros(len(values), dtype=bool)
    distances = np.linalg.norm(values - np.median(values, axis=0), axis=1)
    # Most of a support may be one tight class, and the other classes must not count as junk beside it.
    if input_size is None:
        typical = np.quantile(distances, 0.95, method="lower")
    else:
        typical = max(np.median(distances), input_size * math.sqrt(values.shape[1]))
    return (distances > _WILD_DISTANCES * typical) & (typical > 0)


def _is_no_picture(contrast: np.ndarray, roughness: np.ndarray) -> np.ndarray:
    """Blank pictures and noise, unless most of the support is like that. For vectors, nothing compares as true."""
    is_blank = contrast < _BLANK_CONTRAST * np.median(contrast)
    is_noise = roughness > max(_NOISE_ROUGHNESS, 2 * np.median(roughness))
    return (is_blank | is_noise) & (len(contrast) >= _LEAST_INPUTS)


def _is_copy(values: np.ndarray) -> np.ndarray:
    """Every repeat of an earlier row, if repeats are many and cannot be chance.

    Rows of a few categories repeat by chance, and how often they do is part of the site. Rows of measurements do not.
    A column counts as a measurement if nearly all distinct rows differ in it.
    """
    distinct, first_rows = np.unique(values, axis=0, return_index=True)
    is_repeat = ~np.isin(np.arange(len(values)), first_rows)
    if is_repeat.mean() <= _TOLERATED_COPIES:
        return np.zeros_like(is_repeat)
    values_by_column = 1 + (np.diff(np.sort(distinct, axis=0), axis=0) != 0).sum(0)
    measurements = (values_by_column >= 0.8 * len(distinct)).sum()
    return is_repeat & (measurements >= 2)
