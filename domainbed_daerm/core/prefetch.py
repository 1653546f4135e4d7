"""Loading ahead, in worker processes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from .errors import DaermError

T = TypeVar("T")


def prefetch(load: Callable[[Any], T], keys: Sequence[Any], workers: int) -> Iterator[T]:
    """`load(key)` for each key in order, computed ahead by `workers` processes."""
    if workers == 0 or len(keys) < 2:
        yield from map(load, keys)
        return
    # With a generator of its own, or the loader would draw from the job's random state.
    options: Any = {"num_workers": min(workers, len(keys)), "generator": torch.Generator()}
    for item in torch.utils.data.DataLoader(keys, None, collate_fn=partial(_attempt, load), **options):  # type: ignore
        if isinstance(item, DaermError):
            raise item
        yield item


def _attempt(load: Callable[[Any], Any], key: Any) -> Any:
    try:
        return load(key)
    except DaermError as error:
        return error  # raised in the worker, it would reach the user wrapped in a traceback
