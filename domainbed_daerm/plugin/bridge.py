"""Tells our algorithms which data is which.

DomainBed gives `update()` unnamed minibatches and `predict()` no domain. So the bridge notes where each split came
from, which split each loader reads, and which loader `misc.accuracy` is scoring. It infers nothing from order or
indices: a minibatch belongs to the loader that produced those very values.

It keeps its notes on DomainBed's own objects, in attributes that begin with `_daerm_`.
"""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithm.steps import Minibatches
from ..core.errors import DaermError, warn
from ..core.processes import WORKERS_VARIABLE
from ..core.seeding import seeded
from ..data.inputs import BATCH
from ..data.splits import cut_between_subjects
from ..settings.declared import DECLARED
from ..variants.daerm import DAERM
from .fit import misfit
from .loaders import Batches, stored_domain
from .script import given_hparams, in_stock_script, stop_if_folder_was_deleted
from .splits import AdaptsToEnvironments, Environment, gatherer_for, unsplit

Call = Callable[[], Any]  # calls DomainBed's own function
Arguments = dict[str, Any]  # its arguments by name, which may be changed before that call

_training_loaders: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # in order of creation
_misfits: list[str] = []


def extend(module: ModuleType) -> None:
    """Start watching `domainbed.lib.misc` or `domainbed.lib.fast_data_loader`."""
    if module.__name__.endswith("misc"):
        _wrap(module, "split_dataset", ["dataset", "n"], _on_split)
        _wrap(module, "accuracy", ["network", "loader", "weights"], _on_accuracy)
        return
    endless = getattr(module, "InfiniteDataLoader", None)
    _wrap(endless, "__init__", ["self", "dataset", "weights", "batch_size", "num_workers"], _on_new_training_loader)
    _wrap(endless, "__iter__", ["self"], _on_training_iteration)
    finite = getattr(module, "FastDataLoader", None)
    _wrap(finite, "__init__", ["self", "dataset", "num_workers"], _on_new_loader)
    _wrap(finite, "__iter__", ["self"], _on_iteration)


def check_fit() -> None:
    """Stop now if one of our jobs could not run to its end on this checkout."""
    if _misfits:
        raise misfit("; ".join(_misfits))
    with suppress(KeyError, OSError):  # its source may not be at hand
        source = inspect.getsource(sys.modules["domainbed.lib.misc"].accuracy)
        if "batch_weights.cuda()" in source and not torch.cuda.is_available():
            raise DaermError(
                "This early DomainBed evaluates only on a GPU, whatever the algorithm, and there is none. "
                "Use a later checkout (commit b93c22a is tested), or a GPU."
            )


def training_environments(minibatches: Minibatches) -> list[Environment]:
    """The environment of each minibatch, or none if a caller by hand did not take them from DomainBed's loaders."""
    unmatched = list(_training_loaders.values())
    environments = []
    for x, _ in minibatches:
        loader = next((loader for loader in unmatched if _are_equal(loader._daerm_last, x)), None)
        environment = environment_of(loader)
        if loader is None or environment is None or loader._daerm_split is not environment.in_split:
            if in_stock_script():
                raise misfit("its minibatches do not come from InfiniteDataLoaders over split_dataset's `in` splits")
            return []
        unmatched.remove(loader)
        environments.append(environment)
    return environments


def environment_of(loader: Any) -> Environment | None:
    """The environment whose split this loader reads, if that is known."""
    split = getattr(loader, "_daerm_split", None)
    return getattr(split, "_daerm_environment", None)


def _are_equal(last_batch: Any, x: Tensor) -> bool:
    if not isinstance(last_batch, Tensor) or last_batch.shape != x.shape:
        return False
    return torch.equal(last_batch.to(x).nan_to_num(), x.nan_to_num())


def _wrap(owner: Any, name: str, needed: list[str], wrapper: Callable[[Call, Arguments], Any]) -> None:
    """Route `owner.name` through `wrapper`, if it is a function with the `needed` parameters."""
    original = getattr(owner, name, None)
    if not inspect.isfunction(original) or not set(needed) <= inspect.signature(original).parameters.keys():
        # This is raised later, and only for our algorithms. The checkout's own must go on working.
        _misfits.append(f"{getattr(owner, '__name__', 'a loader class')} has no {name}({', '.join(needed)})")
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    setattr(owner, name, wrapped)


def _on_split(call: Call, arguments: Arguments) -> Any:
    whole = arguments["dataset"]
    parts = call()
    subjects = getattr(whole, "daerm_subjects", None)
    if subjects is not None:
        out_split, in_split = parts
        rows = np.array(out_split.keys + in_split.keys)
        in_split.keys, out_split.keys = (part.tolist() for part in cut_between_subjects(rows, subjects, len(out_split)))
    # A test domain's `in` split is divided again, and its parts stay in the same environment.
    environment = getattr(whole, "_daerm_environment", None) or Environment(whole, parts[0], parts[1])
    for part in parts:
        if hasattr(part, "__dict__"):
            part._daerm_environment = environment
    return parts


def _on_new_loader(call: Call, arguments: Arguments) -> None:
    loader = arguments["self"]
    split = arguments["dataset"]
    workers = _capped(arguments["num_workers"])
    arguments["num_workers"] = workers
    loader._daerm_split = split
    loader._daerm_batches = None
    loader._daerm_gatherer = None

    domain = stored_domain(split)
    if domain:
        is_endless = "weights" in arguments
        loader._daerm_batches = Batches(domain, arguments["batch_size"], workers, arguments.get("weights"), is_endless)
        arguments["num_workers"] = 0  # DomainBed's own loader is never read
    elif given_hparams().get("fast") and not hasattr(unsplit(split)[0], "tensors"):
        warn("`fast` does not know how this dataset reads its images, so it keeps its own loader.")
    else:
        loader._daerm_gatherer = gatherer_for(split)
        if loader._daerm_gatherer:
            arguments["dataset"] = range(len(split))
    call()

    environment = environment_of(loader)
    if environment:
        environment.workers = workers


def _capped(workers: int) -> int:
    cap = os.environ.get(WORKERS_VARIABLE)
    if not cap:
        return workers
    if not cap.isdecimal():
        raise DaermError(f"{WORKERS_VARIABLE} must be a number of processes, not {cap!r}.")
    return min(workers, int(cap))


def _on_iteration(call: Call, arguments: Arguments) -> Iterator[Any]:
    loader = arguments["self"]
    if loader._daerm_gatherer:
        return map(loader._daerm_gatherer, call())
    return iter(loader._daerm_batches or call())


def _on_new_training_loader(call: Call, arguments: Arguments) -> None:
    size = len(arguments["dataset"])
    if arguments["weights"] is None and 0 < size < arguments["batch_size"]:
        # DomainBed would wait for ever for a full batch. Its weighted sampler, with even weights, fills one.
        arguments["weights"] = [1.0] * size
    _on_new_loader(call, arguments)
    loader = arguments["self"]
    loader._daerm_last = None
    _training_loaders[id(loader)] = loader
    environment = environment_of(loader)
    if environment and environment.in_split is loader._daerm_split:
        environment.trained_on = True


def _on_training_iteration(call: Call, arguments: Arguments) -> Iterator[Any]:
    for batch in _on_iteration(call, arguments):
        arguments["self"]._daerm_last = batch[0] if isinstance(batch, (list, tuple)) else None
        yield batch


def _on_accuracy(call: Call, arguments: Arguments) -> Any:
    algorithm = arguments["network"]
    loader = arguments["loader"]
    environment = environment_of(loader)
    given_points = getattr(algorithm, "hparams", {}).get("eval_train_points")
    points = DECLARED["eval_train_points"].checked("eval_train_points", given_points)
    if points and environment and environment.trained_on and loader._daerm_split is environment.in_split:
        arguments["loader"] = _first_rows(environment, points)
    with _adapted(algorithm, environment):
        accuracy = call()
    stop_if_folder_was_deleted()
    return accuracy


def _adapted(algorithm: Any, environment: Environment | None) -> AbstractContextManager[None]:
    if isinstance(algorithm, AdaptsToEnvironments):
        return algorithm.adapted_to(environment)
    if isinstance(algorithm, DAERM) and in_stock_script():
        raise misfit("it does not take its algorithm from algorithms.get_algorithm_class")
    return nullcontext()


def _first_rows(environment: Environment, limit: int) -> Iterable[Any]:
    """Batches from the `in` split itself. Stopping a FastDataLoader early would shift all its later passes."""
    count = min(limit, len(environment.in_split))
    domain = stored_domain(environment.in_split)
    if domain:
        return Batches(domain.take(np.arange(count)), BATCH, environment.workers, None, False)
    return _batches_of(torch.utils.data.Subset(environment.in_split, range(count)), environment.workers)


def _batches_of(sample: torch.utils.data.Dataset, workers: int) -> Iterator[Any]:
    with seeded(0):
        yield from torch.utils.data.DataLoader(sample, BATCH, num_workers=workers)
