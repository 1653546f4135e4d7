"""`fit`: read, train and measure. `daerm train` takes the same steps, and keeps a folder that it can resume from."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..core.devices import repeatable_kernels, usual_modes
from ..core.errors import DaermError, explaining_lack_of_memory
from ..core.progress import progress_hidden, say
from ..data import in_memory
from ..data.dataset import Dataset
from ..data.sources import Checking, check
from ..data.splits import without_small_domains
from ..data.summary import summary
from ..model import Model
from ..settings.job import RECOMMENDED, Job, Training
from ..settings.reading import Reading
from ..settings.validation import declarations
from ..storage.files import throwaway_cache
from .loop import Journal, Loop, outcome_in_words
from .preparation import open_for_job, prepare_on, settings_for_data

_ONLY_FOR_FOLDERS = {"data", *declarations(Job).keys() - declarations(Training).keys()}
_LISTS_OF_DOMAINS = ("train_envs", "val_envs", "test_envs")


def fit(
    x: Any,
    y: Any = None,
    domains: Any = None,
    algorithm: str = RECOMMENDED,
    steps: int | None = None,
    hparams: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    subjects: Any = None,
    quiet: bool = False,
    **options: Any,
) -> Model:
    """Train on several domains, and return the model that validation selects.

    It is the model that `daerm train` saves for the same data, options and seeds. No file is left behind, and the
    random states of Python, NumPy and torch stay as they were.

    Parameters
    ----------
    x : array, tensor, DataFrame, str or path
        The inputs, one in each row: vectors, images, or a table with numbers, text and missing cells. Or any DATA of
        `daerm train`, which holds its own labels and domains.
    y : array-like or str, optional
        The label of each row. For a table it may be the name of a column, and is by default the column `label`.
    domains : array-like or str, optional
        The domain of each row, such as its site. For a table it may be the name of a column, and is by default the
        column `domain`.
    algorithm : str
        A registered algorithm, such as "ERM".
    steps : int, optional
        The number of main steps. The default is 5001 for images, and 1001 for vectors and tables, or 401 for those
        with up to 20,000 training rows.
    hparams : mapping, optional
        Any of the settings in docs/settings.md.
    seed : int
        Seeds the weights and the batches.
    subjects : array-like or str, optional
        The subject of each row, such as its patient, or the column that has them. The rows of one subject then stay
        on one side of every split.
    quiet : bool
        Whether to show nothing but warnings.
    **options
        The other flags of `daerm train`, such as `metric="auroc"`, `test_envs=["north"]`, `drop=["id"]`,
        `na_values={"chol": 0}` or `device="cpu"`.

    Returns
    -------
    Model
        On the CPU, as `load` gives it.

    Examples
    --------
    >>> import numpy as np
    >>> from domainbed_daerm import fit
    >>> rng = np.random.default_rng(0)
    >>> site = np.repeat([0, 1, 2], 100)
    >>> y = rng.choice(["ill", "well"], 300)
    >>> x = rng.normal(size=(300, 5)) + 3 * (y == "ill")[:, None] + site[:, None] / 2
    >>> model = fit(x[:200], y[:200], site[:200], steps=50, quiet=True)
    >>> bool((model.predict(x[200:]) == y[200:]).mean() > 0.9)
    True
    """
    given = {"algorithm": algorithm, "steps": steps, "hparams": hparams or {}, "seed": seed, **options}
    with called_from_python(quiet):
        job, dataset, labels = job_and_data(x, y, domains, subjects, given, quiet)
        journal = Journal()
        log = Loop(prepare_on(dataset, job), journal, quiet).run()
        assert journal.best_model is not None
        model = Model(journal.best_model, labels)
    if not quiet:
        say(outcome_in_words(log.best))
    return model


def job_and_data(
    x: Any, y: Any, domains: Any, subjects: Any, given: dict[str, Any], quiet: bool
) -> tuple[Training, Dataset, np.ndarray | None]:
    """The job that `fit`'s arguments describe, its checked data, and the caller's own label for each class."""
    job = _job_of(x, {"label": y, "domain": domains, "subject": subjects}, given)
    if _is_data(x):
        return job, open_for_job(job, quiet=quiet), None
    settings = settings_for_data(job)
    dataset, labels = in_memory.labelled(x, y, domains, settings, Reading.among(dataclasses.asdict(job)), subjects)
    if job.skip_small_domains:
        dataset = without_small_domains(dataset, job.holdout_fraction)
    check(dataset, settings, Checking(show=None if quiet else summary))
    return job, dataset, labels


def _is_data(x: Any) -> bool:
    return isinstance(x, (str, os.PathLike))


def _job_of(x: Any, roles: dict[str, Any], given: dict[str, Any]) -> Training:
    options = _plain(given)
    for name in _ONLY_FOR_FOLDERS:
        if name in options:
            raise DaermError(f"No folder is kept, so there is no option {name!r}. Keep a model with `model.save`.")
    for name in _LISTS_OF_DOMAINS:
        if isinstance(options.get(name), (str, int)):
            options[name] = [options[name]]
    if isinstance(options.get("na_values"), dict):
        by_column = options["na_values"].items()
        options["na_values"] = [f"{name}={value}" for name, values in by_column for value in _as_list(values)]
    for name in ("drop", "na_values"):
        if options.get(name) is not None:
            options[name] = ",".join(map(str, _as_list(options[name])))
    if not _is_data(x):
        return Training.read(options)

    pairs = [options["columns"]] if options.get("columns") else []
    for role, column in roles.items():
        if isinstance(column, str):
            pairs.append(f"{role}={column}")
        elif column is not None:
            raise DaermError(f"{x} holds its own {role}s. Leave them out of the call, or give the name of a column.")
    return Training.read(options | {"data": os.fspath(x), "columns": ",".join(pairs) or None})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    """The value as a config file would have it. A grid search, for one, gives NumPy's numbers."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_plain(item) for item in value]
    if isinstance(value, (os.PathLike, torch.device)):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def called_from_python(quiet: bool) -> Iterator[None]:
    """Train in this block without leaving a file, whatever modes the caller has put torch in."""
    with (
        explaining_lack_of_memory(),
        throwaway_cache(),
        progress_hidden(quiet),
        repeatable_kernels(),
        usual_modes(),
        torch.enable_grad(),
    ):
        yield
