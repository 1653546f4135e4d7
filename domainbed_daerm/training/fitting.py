"""`fit`: what `daerm train` does, for a caller in Python and without a folder."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..core.devices import choose_device, repeatable_kernels
from ..core.errors import DaermError, explaining_lack_of_memory
from ..core.progress import progress_hidden, say
from ..core.ranks import ALONE
from ..data import in_memory
from ..data.checks.summary import summary
from ..data.sources import Checking, check
from ..data.splits import without_small_domains
from ..model import Model
from ..settings.job import RECOMMENDED, Job
from ..settings.reading import Reading
from ..storage.home import throwaway_cache
from .journal import Journal
from .loop import Loop
from .outcome import outcome_in_words
from .preparation import Prepared, prepare, prepare_on, settings_for_data

_ONLY_FOR_FOLDERS = ("data", "output_dir", "overwrite", "save_every", "skip_model_save")
_NOWHERE = "(in memory)"  # stands for a path that a job must state, and that is never used
_LISTS_OF_DOMAINS = ("train_envs", "val_envs", "test_envs")
_FLAG = re.compile(r"(?<![\w-])--([a-z_]+)")


def fit(
    x: Any,
    y: Any = None,
    domains: Any = None,
    algorithm: str = RECOMMENDED,
    steps: int | None = None,
    hparams: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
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
    quiet : bool
        Whether to show nothing but warnings.
    **options
        The other flags of `daerm train`, such as `metric="auroc"`, `test_envs=["north"]`, `drop=["id"]` or
        `device="cpu"`.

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
    with _flags_explained(), explaining_lack_of_memory():
        job = _job_of(x, y, domains, given)
        with throwaway_cache(), progress_hidden(quiet), repeatable_kernels(), torch.enable_grad():
            if _is_data(x):
                prepared = prepare(job, ALONE, None, quiet)
                labels = None
            else:
                prepared, labels = _prepared_in_memory(x, y, domains, job, quiet)
            journal = Journal()
            log = Loop(prepared, choose_device(job.device), journal, quiet=quiet, shows_records=False).run()
            assert journal.best_model is not None
            model = Model(journal.best_model, labels)
    if not quiet:
        say(_with_keywords(outcome_in_words(log.best)))
    return model


def _is_data(x: Any) -> bool:
    return isinstance(x, (str, os.PathLike))


def _job_of(x: Any, y: Any, domains: Any, given: dict[str, Any]) -> Job:
    options = _plain(given)
    for name in _ONLY_FOR_FOLDERS:
        if name in options:
            raise DaermError(f"fit keeps no folder, so it has no option {name!r}. Keep the model with `model.save`.")
    for name in _LISTS_OF_DOMAINS:
        if isinstance(options.get(name), (str, int)):
            options[name] = [options[name]]
    if isinstance(options.get("drop"), list):
        options["drop"] = ",".join(map(str, options["drop"]))
    if not _is_data(x):
        return Job.read(options | {"data": _NOWHERE, "output_dir": _NOWHERE})

    pairs = [options["columns"]] if options.get("columns") else []
    for role, column in (("label", y), ("domain", domains)):
        if isinstance(column, str):
            pairs.append(f"{role}={column}")
        elif column is not None:
            raise DaermError(f"{x} holds its own {role}s. Leave them out of the call, or give the name of a column.")
    return Job.read(options | {"data": os.fspath(x), "output_dir": _NOWHERE, "columns": ",".join(pairs) or None})


def _plain(value: Any) -> Any:
    """The value as a config file would have it. A grid search, for one, gives NumPy's numbers."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_plain(item) for item in value]
    if isinstance(value, (os.PathLike, torch.device)):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _prepared_in_memory(x: Any, y: Any, domains: Any, job: Job, quiet: bool) -> tuple[Prepared, np.ndarray | None]:
    settings = settings_for_data(job)
    dataset, labels = in_memory.labelled(x, y, domains, settings, Reading.among(dataclasses.asdict(job)))
    if job.skip_small_domains:
        dataset = without_small_domains(dataset, job.holdout_fraction)
    check(dataset, settings, Checking(show=None if quiet else summary))
    return prepare_on(dataset, job), labels


@contextmanager
def _flags_explained() -> Iterator[None]:
    """The checks speak of the flags of `daerm train`, which are keywords here."""
    try:
        yield
    except DaermError as error:
        flags = dict.fromkeys(_FLAG.findall(str(error)))
        if flags:
            keywords = " and ".join(f"{flag}=..." for flag in flags)
            error.args = (f"{error} (In Python, give fit {keywords})",)
        raise


def _with_keywords(text: str) -> str:
    return re.sub(r"--metric (\w+)", r'metric="\1"', text)
