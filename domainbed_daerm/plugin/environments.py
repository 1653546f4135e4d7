"""What the bridge has learnt of DomainBed's data, and what an algorithm must offer to be told of it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False)
class Environment:
    """One domain, as `misc.split_dataset` first divided it. The three parts are torch datasets."""

    whole: Any
    out_split: Any
    in_split: Any
    workers: int = 0  # as many as DomainBed's loaders have
    trained_on: bool = False


class AdaptsToEnvironments(ABC):
    """An algorithm whose `predict` must know which domain its inputs come from."""

    @abstractmethod
    def adapted_to(self, environment: Environment | None) -> AbstractContextManager[None]:
        """Within this block, `predict` gets inputs of `environment`, or of an unknown one if that is None."""


def unsplit(split: Any) -> tuple[Any, np.ndarray]:
    """The dataset under any number of DomainBed's splits, and the row there of each item of `split`."""
    rows = np.arange(len(split))
    while hasattr(split, "underlying_dataset") and hasattr(split, "keys"):
        rows = np.array(split.keys, dtype=np.int64)[rows]
        split = split.underlying_dataset
    return split, rows
