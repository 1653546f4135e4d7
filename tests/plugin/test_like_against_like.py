"""A gain in the stock sweep is that of the idea which the two algorithms differ in."""

import json
import sys

import pandas as pd
import pytest
import torch
from helpers import TINY, assert_same_tensors, flipping_domains, records_of, save_npz, shifted_sites
from torch.utils.data import TensorDataset

from domainbed_daerm import ERM, DaermError, fit, register_algorithm

X, Y, SITES = shifted_sites(4, offset=1.0, size=150, classes=2)
SHIFTED = [TensorDataset(torch.from_numpy(X[site == SITES]), torch.from_numpy(Y[site == SITES])) for site in range(4)]
CALIBRATED = TINY | {"calibrate": "auto", "rehearsal_steps": 20}


def scores_of(run):
    return [{key: value for key, value in record.items() if key.startswith("env")} for record in records_of(run)]


@pytest.mark.parametrize("hparams", [TINY, CALIBRATED | {"weight_average": True}], ids=["plain", "calibrated"])
def test_a_subclass_that_adds_nothing_scores_as_domainbeds_erm(stock_train, hparams):
    register_algorithm(type("Empty", (ERM,), {}))
    ours, theirs = (stock_train(SHIFTED, name, hparams, steps=30, test_envs=3) for name in ("Empty", "ERM"))
    assert scores_of(ours) == scores_of(theirs)
    for run in (ours, theirs):
        assert records_of(run)[0]["hparams"].get("support_sizes") == ([30] if "calibrate" in hparams else None)


def test_a_short_job_of_damatch_is_the_start_of_a_long_one(stock_train):
    short, long = (
        stock_train(SHIFTED, "DAMatch", CALIBRATED, steps=n, checkpoint_freq=10, test_envs=3) for n in (11, 61)
    )
    assert scores_of(short) == scores_of(long)[:2]


def test_the_control_is_daerm_with_a_prototype_that_has_no_effect():
    def trained(algorithm, **hparams):
        return fit(X, Y, SITES, algorithm, 10, TINY | hparams, quiet=True, device="cpu")

    control = trained("DAControl")
    assert_same_tensors(
        control.trained.network.state_dict(), trained("DAERM", proto_scale=0).trained.network.state_dict()
    )
    assert control.adapt(X).prototype is None


def test_the_number_of_points_does_not_reseed_the_embedding():
    first, second = (
        fit(X, Y, SITES, "DAERM", 1, TINY | {"proto_points": points}, quiet=True).trained.encoder
        for points in (100, 101)
    )
    assert_same_tensors(first.embedding.state_dict(), second.embedding.state_dict())


MODULE = """
from domainbed_daerm import ERM, register_algorithm

def weight():  # {comment}
    return {weight}

@register_algorithm
class Mine(ERM):
    def extra_losses(self, outputs):
        return dict(size=(weight(), outputs.logits.square().mean()))
"""


def test_a_sweep_stops_when_an_algorithms_code_has_changed(stock_train, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train(job, **source):
        (tmp_path / "mine.py").write_text(MODULE.format(**source))
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        __import__("mine")
        folder = tmp_path / "sweep" / (job * 32)
        stock_train(SHIFTED, "Mine", TINY, steps=1, output_dir=folder)
        return json.loads((folder / "provenance.json").read_text())["algorithm"]

    first = train("a", weight=0.1, comment="small")
    assert first["baseline"] == "ERM" and first == train("b", weight=0.1, comment="no edit of the code")
    with pytest.raises(DaermError, match="The code of Mine has changed"):
        train("c", weight=0.25, comment="small")


def test_consistency_takes_a_sweep(daerm, tmp_path):
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0], size=60))
    flags = ["--algorithms", "DAERM", "--peers", "--n_trials", 1, "--steps", 2, "--command_launcher", "local"]
    daerm("compare", data, *flags, "--hparams", TINY, "--output_dir", tmp_path / "c")
    printed = daerm("consistency", tmp_path / "c", "--repeats", 2)
    table = pd.read_csv(tmp_path / "c/consistency.csv")
    assert set(table.algorithm) == {"DAERM"} and (tmp_path / "c/consistency.png").exists()
    for domain, rows in table.groupby("domain"):
        assert rows.points.tolist() == [0, 1, 2, 5, 10, 12]
        assert rows.spread.isna().tolist() == [True, False, False, False, False, True]
        selected = max(records_of(tmp_path / f"c/DAERM-trial0-without-{domain}"), key=lambda record: record["val_acc"])
        assert rows.accuracy.iloc[-1] == pytest.approx(100 * selected["test_acc"], abs=1e-3)
        assert selected["support_sizes"] == [12]
    assert printed.count(" none ") == 3
