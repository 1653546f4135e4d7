"""Forks keep the name `domainbed`. These are copies of the checkout, with the changes that real ones have."""

import shutil
import subprocess
import sys

import pytest
from helpers import CHECKOUT

from domainbed_daerm.plugin.fit import why_unfit

EDITS = {
    "accuracy does not take": ("lib/misc.py", "accuracy(network, loader, weights,", "accuracy(network, loader,"),
    "has no split_dataset": ("lib/misc.py", "def split_dataset", "def divide"),
    "has no DATASETS": ("datasets.py", "DATASETS", "NAMES"),
    "has no Featurizer": ("networks.py", "def Featurizer", "def Network"),
    "has no domainbed.command_launchers": ("command_launchers.py", None, None),
    "`backbone` setting of their own": ("networks.py", "hparams['resnet18']", "hparams['backbone'] == 'resnet18'"),
}
PROBE = """
from domainbed import algorithms, datasets, hparams_registry, networks
from domainbed.lib import misc
print(type(networks.Featurizer((1, 28, 28), {'backbone': 'BiT-M', 'img_size': 3, 'image_size': [3, 3]})).__name__)
print('DAERM' in algorithms.ALGORITHMS, 'RotatedDigits' in datasets.DATASETS, hasattr(misc.accuracy, '__wrapped__'))
algorithms.get_algorithm_class('ERM')
algorithms.get_algorithm_class('DAERM')
"""


@pytest.fixture
def fork(domainbed, tmp_path):
    def make(file, old, new):
        package = shutil.copytree(CHECKOUT / "domainbed", tmp_path / "domainbed", ignore=shutil.ignore_patterns("misc"))
        text = (package / file).read_text()
        assert old is None or old in text
        (package / file).unlink() if old is None else (package / file).write_text(text.replace(old, new))
        return package

    return make


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("reason", EDITS)
def test_a_misfit_is_seen_from_the_source(fork, reason):
    assert why_unfit(CHECKOUT / "domainbed") is None and reason in why_unfit(fork(*EDITS[reason]))


def test_a_misfit_is_left_as_it_is_and_says_why_ours_are_missing(fork, tmp_path):
    fork(*EDITS["`backbone` setting of their own"])
    result = python(PROBE, tmp_path)
    assert result.stdout.split() == ["MNIST_CNN", "False", "False", "False"]
    assert "does not fit domainbed-daerm: its networks have a `backbone`" in result.stderr.splitlines()[-1]


def test_a_fork_that_fits_keeps_its_own_settings(fork, tmp_path):
    fork("networks.py", "hparams['resnet18']", "hparams['img_size'] and hparams['image_size']")
    result = python(PROBE.replace("'backbone': 'BiT-M', ", ""), tmp_path)
    assert result.returncode == 0 and result.stdout.split() == ["MNIST_CNN", "True", "True", "True"]
