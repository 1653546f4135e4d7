"""Tells our algorithms which data is which.

DomainBed gives `update()` unnamed minibatches and `predict()` no domain. So the bridge notes where each
split came from, which split each loader reads, and which loader `misc.accuracy` is scoring. It infers
nothing from order or indices: a minibatch belongs to the loader that produced those very values.
"""

import errno
import functools
import inspect
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import DaermError, warn
from ..core.processes import WORKERS_VARIABLE
from ..core.seeding import seeded
from ..settings.declared import DECLARED
from .fit import misfit
from .loaders import Batches, stored_domain


@dataclass(eq=False)
class Environment:
    """One domain, as `split_dataset` first divided it."""

    whole: Any
    out_split: Any
    in_split: Any
    workers: int = 0
    trained_on: bool = False


_training_loaders: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # in order of creation
_misfits: list[str] = []


def check_fit() -> None:
    if _misfits:
        raise misfit("; ".join(_misfits))
    with suppress(KeyError, OSError):  # its source may not be at hand
        source = inspect.getsource(sys.modules["domainbed.lib.misc"].accuracy)
        if "batch_weights.cuda()" in source and not torch.cuda.is_available():  # else it fails after pretraining
            raise DaermError(
                "This early DomainBed evaluates only on a GPU, whatever the algorithm, and there is none. "
                "Use a later checkout (commit b93c22a is tested), or a GPU."
            )


def in_stock_script() -> bool:
    """Whether this is one of DomainBed's own jobs, whose numbers end up in tables."""
    main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    folder, script = os.path.split(os.path.abspath(main))
    return script.startswith("train") and folder.endswith(os.path.join("domainbed", "scripts"))


def script_args() -> Any:
    return getattr(sys.modules["__main__"], "args", None) if in_stock_script() else None


def given_hparams() -> dict[str, Any]:
    """The job's --hparams. DomainBed lays them over its registry's values, which are then not told apart."""
    text = getattr(script_args(), "hparams", None)
    return json.loads(text) if text and isinstance(text, str) else {}


def training_environments(minibatches: Sequence[tuple[Tensor, Tensor]]) -> list[Environment]:
    """The environment of each minibatch, or none if a caller by hand did not take them from such loaders."""
    unmatched, found = list(_training_loaders.values()), []
    for x, _ in minibatches:
        loader = next((loader for loader in unmatched if _same(loader._daerm_last, x)), None)
        environment = environment_of(loader)
        if loader is None or environment is None or loader._daerm_split is not environment.in_split:
            if in_stock_script():
                raise misfit("its minibatches do not come from InfiniteDataLoaders over split_dataset's `in` splits")
            return []
        unmatched.remove(loader)
        found.append(environment)
    return found


def environment_of(loader: Any) -> Environment | None:
    return getattr(getattr(loader, "_daerm_split", None), "_daerm_environment", None)


def _same(last: Any, x: Tensor) -> bool:
    return isinstance(last, Tensor) and last.shape == x.shape and torch.equal(last.to(x).nan_to_num(), x.nan_to_num())


def extend(module: ModuleType) -> None:
    if module.__name__.endswith("misc"):
        _wrap(module, "split_dataset", ["dataset", "n"], _split_dataset)
        _wrap(module, "accuracy", ["network", "loader", "weights"], _accuracy)
        return
    endless, finite = getattr(module, "InfiniteDataLoader", None), getattr(module, "FastDataLoader", None)
    _wrap(endless, "__init__", ["self", "dataset", "weights", "batch_size", "num_workers"], _training_loader)
    _wrap(endless, "__iter__", ["self"], _note_batches)
    _wrap(finite, "__init__", ["self", "dataset", "num_workers"], _loader)
    _wrap(finite, "__iter__", ["self"], _iterate)


def _wrap(owner: Any, name: str, needed: list[str], wrapper: Callable[..., Any]) -> None:
    """Route `owner.name` through `wrapper(call, arguments)`, which may change the arguments before the call."""
    original = getattr(owner, name, None)
    signature = inspect.signature(original) if inspect.isfunction(original) else None
    if original is None or signature is None or not set(needed) <= signature.parameters.keys():
        # Raised later, and only for our algorithms: the checkout's own must go on working.
        _misfits.append(f"{getattr(owner, '__name__', 'a loader class')} has no {name}({', '.join(needed)})")
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    setattr(owner, name, wrapped)


def _split_dataset(call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    whole, parts = arguments["dataset"], call()
    # A test domain's `in` split is divided again; its parts stay in the same environment.
    environment = getattr(whole, "_daerm_environment", None) or Environment(whole, *parts[:2])
    for part in parts:
        if hasattr(part, "__dict__"):
            part._daerm_environment = environment
    return parts


def _loader(call: Callable[[], Any], arguments: dict[str, Any]) -> None:
    if cap := os.environ.get(WORKERS_VARIABLE):
        if not cap.isdecimal():
            raise DaermError(f"{WORKERS_VARIABLE} must be a number of processes, not {cap!r}.")
        arguments["num_workers"] = min(arguments["num_workers"], int(cap))
    loader, split, workers = arguments["self"], arguments["dataset"], arguments["num_workers"]
    loader._daerm_split, loader._daerm_batches = split, None
    if domain := stored_domain(split):
        is_endless, arguments["num_workers"] = "weights" in arguments, 0  # its own loader is never read
        loader._daerm_batches = Batches(domain, arguments["batch_size"], workers, arguments.get("weights"), is_endless)
    elif given_hparams().get("fast") and not hasattr(getattr(split, "underlying_dataset", None), "tensors"):
        warn("`fast` does not know how this dataset reads its images, so it keeps its own loader.")
    call()
    if environment := environment_of(loader):
        environment.workers = workers


def _iterate(call: Callable[[], Any], arguments: dict[str, Any]) -> Iterator[Any]:
    return iter(arguments["self"]._daerm_batches or call())


def _training_loader(call: Callable[[], Any], arguments: dict[str, Any]) -> None:
    size = len(arguments["dataset"])
    if arguments["weights"] is None and 0 < size < arguments["batch_size"]:
        # DomainBed would wait for ever for a full batch. Its weighted sampler, with even weights, fills one.
        arguments["weights"] = [1.0] * size
    _loader(call, arguments)
    loader = arguments["self"]
    loader._daerm_last = None
    _training_loaders[id(loader)] = loader
    environment = environment_of(loader)
    if environment and environment.in_split is loader._daerm_split:
        environment.trained_on = True


def _note_batches(call: Callable[[], Any], arguments: dict[str, Any]) -> Iterator[Any]:
    for batch in _iterate(call, arguments):
        arguments["self"]._daerm_last = batch[0] if isinstance(batch, (list, tuple)) else None
        yield batch


def _accuracy(call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    algorithm, loader = arguments["network"], arguments["loader"]
    environment = environment_of(loader)
    name = "eval_train_points"
    points = DECLARED[name].checked(name, getattr(algorithm, "hparams", {}).get(name))
    if points and environment and environment.trained_on and loader._daerm_split is environment.in_split:
        # Read from the split: stopping a FastDataLoader early would shift all its later passes.
        sample = torch.utils.data.Subset(environment.in_split, range(min(points, len(environment.in_split))))
        arguments["loader"] = _batches(sample, environment.workers)
        if domain := stored_domain(environment.in_split):
            arguments["loader"] = Batches(domain.take(np.arange(len(sample))), 64, environment.workers, None, False)
    scoring = getattr(algorithm, "daerm_scoring", None)
    if scoring is None and hasattr(algorithm, "by_hand") and in_stock_script():
        raise misfit("it does not take its algorithm from algorithms.get_algorithm_class")
    if scoring is None:
        accuracy = call()
    else:
        with scoring(environment):
            accuracy = call()
    if in_stock_script() and all(map(_is_deleted, (sys.stdout, sys.stderr))):
        raise DaermError(
            "This job's folder was deleted while it ran, as `sweep delete_incomplete` does to a live sweep. It stops, "
            "since it would end as done with part of its records. Launch the sweep again."
        )
    return accuracy


def _is_deleted(stream: Any) -> bool:
    """Whether the log to which DomainBed copies this stream is gone. It holds that open from the start."""
    try:
        return hasattr(stream, "file") and os.fstat(stream.file.fileno()).st_nlink == 0
    except OSError as error:
        return error.errno in (errno.ESTALE, errno.ENOENT)  # deleted from another node


def _batches(sample: Any, workers: int) -> Iterator[Any]:
    with seeded(0):
        yield from torch.utils.data.DataLoader(sample, 64, num_workers=workers)
