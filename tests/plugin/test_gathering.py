"""Batches of vectors are gathered at once, and are those that DomainBed's own loaders make."""

import importlib

import pytest
from helpers import assert_same_tensors, flipping_domains, records_of, save_npz

from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.plugin import bridge
from domainbed_daerm.plugin.splits import Gatherer, gatherer_for


@pytest.fixture
def flips(daerm, domainbed, tmp_path):
    """The class of an added dataset of vectors."""
    data = save_npz(tmp_path / "flips.npz", flipping_domains([0, 1, 0], size=100))
    daerm("dataset", "add", "Flips", data, "--checkpoint_freq", 4)
    return importlib.reload(domainbed.datasets).Flips


@pytest.mark.parametrize(
    "algorithm, hparams, flags",
    [
        ("ERM", {}, {}),
        ("ERM", {"class_balanced": True}, {}),
        ("ERM", {"batch_size": 200}, {}),
        ("ERM", {}, {"task": "domain_adaptation", "uda_holdout_fraction": 0.3}),
        ("DAERM", {"proto_steps": 2}, {}),
    ],
)
def test_a_job_is_bit_identical_to_one_that_fetches_each_item(
    flips, stock_train, monkeypatch, algorithm, hparams, flags
):
    monkeypatch.setenv("DAERM_CACHE", "0")  # so that both jobs pretrain
    gathered = []
    original = Gatherer.__call__
    monkeypatch.setattr(Gatherer, "__call__", lambda self, rows: gathered.append(rows) or original(self, rows))
    ours = stock_train("Flips", algorithm, hparams, steps=9, **flags)
    assert gathered

    monkeypatch.setattr(bridge, "gatherer_for", lambda split: None)
    theirs = stock_train("Flips", algorithm, hparams, steps=9, **flags)
    assert records_of(ours) == records_of(theirs)
    assert_same_tensors(*(read_torch_file(run / "model.pkl")["model_dict"] for run in (ours, theirs)))


@pytest.mark.parametrize("change", [lambda x, y: (x + 1, y), lambda x, y: (x, 1 - y), lambda x, y: (x, y, 0)])
def test_a_split_that_changes_one_item_keeps_domainbeds_way(flips, domainbed, change):
    class Changing(domainbed.lib.misc._SplitDataset):
        def __getitem__(self, row):
            item = super().__getitem__(row)
            return change(*item) if row == 2 else item

    domain = flips("unused", [0], {})[1]
    assert gatherer_for(Changing(domain, [7, 3]))
    assert gatherer_for(Changing(domain, [7, 3, 5])) is None


def test_a_job_evaluates_as_often_as_the_added_dataset_says(flips, stock_train):
    records = records_of(stock_train("Flips", "ERM", steps=10))
    assert [record["step"] for record in records] == [0, 4, 8, 9]
