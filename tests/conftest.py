import contextlib
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import CHECKOUT, records_of
from hypothesis import HealthCheck, settings

from domainbed_daerm import register
from domainbed_daerm.adapters import base as adapter_registry
from domainbed_daerm.cli import main
from domainbed_daerm.variants import registry

# The tests use a GPU if there is one, and compare its results with the CPU's, which TF32 would blur.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("DAERM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DAERM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))  # so a test may register its own
    monkeypatch.setattr(adapter_registry, "_registered", dict(adapter_registry._registered))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Once an earlier test has imported DomainBed, it hears of every algorithm that is registered.
    imported = sys.modules.get("domainbed.algorithms")
    with restoring_algorithms(imported, monkeypatch) if imported else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def restoring_algorithms(module, monkeypatch):
    """Takes the algorithms that a test registers out of DomainBed's `module` again."""
    names = set(vars(module))
    monkeypatch.setattr(module, "ALGORITHMS", list(module.ALGORITHMS))
    yield
    for name in set(vars(module)) - names:
        delattr(module, name)


@pytest.fixture
def domainbed(monkeypatch):
    """The real DomainBed, with the plugin registered."""
    if not (CHECKOUT / "domainbed" / "algorithms.py").is_file():
        pytest.skip("no DomainBed checkout; clone it to ~/DomainBed, or set DOMAINBED_DIR")
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    register()
    module = importlib.import_module("domainbed")
    with restoring_algorithms(module.algorithms, monkeypatch):
        yield module


@pytest.fixture
def stock_train(domainbed, tmp_path, monkeypatch):
    """Runs DomainBed's own train script in this process, which saves its start-up. Returns the run's folder.

    `data` is a dataset's name, or a list of torch datasets, one per domain.
    """
    count = iter(range(1000))

    def run(data, algorithm="DAERM", hparams=None, extra=(), **flags):
        if not isinstance(data, str):
            monkeypatch.setattr(domainbed.datasets, "Given", _dataset_class(domainbed, data), raising=False)
        folder = flags.pop("output_dir", tmp_path / f"run{next(count)}")
        argv = ["train", "--algorithm", algorithm, "--dataset", data if isinstance(data, str) else "Given", *extra]
        for name, value in {"steps": 3, "output_dir": folder, "hparams": json.dumps(hparams or {}), **flags}.items():
            argv += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        with monkeypatch.context() as patch:
            for name, value in (("argv", argv), ("stdout", sys.stdout), ("stderr", sys.stderr)):
                patch.setattr(sys, name, value)
            runpy.run_module("domainbed.scripts.train", run_name="__main__", alter_sys=True)
        assert (folder / "done").exists() and records_of(folder)
        return folder

    return run


def _dataset_class(domainbed, domains):
    class Given(domainbed.datasets.MultipleDomainDataset):
        N_WORKERS, ENVIRONMENTS = 0, tuple(map(str, range(len(domains))))

        def __init__(self, root, test_envs, hparams):
            self.datasets, self.input_shape, self.num_classes = domains, tuple(domains[0][0][0].shape), 2

    return Given


@pytest.fixture
def daerm(capsys):
    """Runs a command in this process, checks its exit code, and returns what it printed."""

    def run(*words, code=0):
        capsys.readouterr()
        result = main([json.dumps(word) if isinstance(word, dict) else str(word) for word in words])
        printed = "".join(capsys.readouterr())
        assert result == code, printed
        return printed

    return run
