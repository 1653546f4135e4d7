"""Loading ahead, in worker processes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch.utils.data import DataLoader

from .errors import DaermError

Key = TypeVar("Key")
T = TypeVar("T")


def prefetch(load: Callable[[Key], T], keys: Sequence[Key], workers: int) -> Iterator[T]:
    """`load(key)` for each key in order, computed ahead by `workers` processes."""
    if workers == 0 or len(keys) < 2:
        yield from map(load, keys)
        return
    loader: DataLoader = DataLoader(
        keys,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(_result_or_error, load),  # type: ignore[arg-type]
        num_workers=min(workers, len(keys)),
        generator=torch.Generator(),  # without one of its own, the loader draws from the job's random state
    )
    for result in loader:
        if isinstance(result, DaermError):
            raise result
        yield result


def _result_or_error(load: Callable[[Key], T], key: Key) -> T | DaermError:
    """An error that was raised in a worker would reach the user wrapped in a traceback, so it is returned instead."""
    try:
        return load(key)
    except DaermError as error:
        return error
