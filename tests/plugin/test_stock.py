"""`calibrate` and `weight_average` in DomainBed's own algorithms."""

import re

import pytest
import torch
from helpers import assert_same_tensors, records_of, shifted_sites
from torch import nn
from torch.utils.data import TensorDataset

from domainbed_daerm import Adapter, DaermError, load, register_adapter
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.data.splits import holdout

SMALL = {"mlp_width": 16, "mlp_depth": 3, "mlp_dropout": 0.2, "batch_size": 8, "lr": 0.01}
BOTH = {"calibrate": "both", "weight_average": True}
# One of each way in which an algorithm holds its layers, predicts or draws random numbers.
KINDS = ["ERM", "ERMPlusPlus", "Fish", "GroupDRO", "DANN", "MTL", "SagNet", "SelfReg", "EQRM", "ADRMX"]


def domains(shift=0.0, size=50):
    """Two clusters along x[0], which in the last domain lie `shift` further on."""
    generator = torch.Generator().manual_seed(0)
    made = []
    for offset in (0, 0, shift):
        y = torch.arange(size) % 2
        x = 0.3 * torch.randn(size, 4, generator=generator)
        x[:, 0] += 2 * y - 1 + offset
        made.append(TensorDataset(x, y))
    return made


def weights_of(run, file="model.pkl"):
    return read_torch_file(run / file)["model_dict"]


def training_log(run):
    return [{name: record[name] for name in record if "loss" in name} for record in records_of(run)]


@pytest.fixture
def train(stock_train):
    def run(algorithm, hparams, data=None, **flags):
        return stock_train(data or domains(), algorithm, SMALL | hparams, test_envs=[2], **flags)

    return run


@pytest.mark.parametrize("algorithm", KINDS)
def test_training_is_bit_identical(train, algorithm):
    # MTL's `predict` draws from the job's generator, and with two views it would run twice.
    calibrate = {"calibrate": "classes" if algorithm == "MTL" else "both"}
    plain, calibrated, both = (train(algorithm, on, checkpoint_freq=1) for on in ({}, calibrate, BOTH | calibrate))
    assert training_log(plain) == training_log(calibrated) == training_log(both) and training_log(plain)[-1]
    assert_same_tensors(weights_of(calibrated), weights_of(plain))
    assert weights_of(both).keys() == weights_of(plain).keys()


def test_without_the_settings_a_job_gets_domainbeds_class_and_records(train, domainbed):
    plain = records_of(train("ERM", {}))[-1]
    switched_off = records_of(train("ERM", {"calibrate": "none", "weight_average": False}))[-1]
    assert switched_off.pop("hparams").keys() - plain.pop("hparams").keys() == {"calibrate", "weight_average"}
    assert plain | {"args": None} == switched_off | {"args": None}
    assert domainbed.algorithms.get_algorithm_class("ERM") is domainbed.algorithms.ERM


def test_the_average_is_the_mean_of_the_steps_weights_and_is_scored_and_saved(train):
    plain = train("ERM", {}, steps=4, checkpoint_freq=1, extra=["--save_model_every_checkpoint"])
    steps = [weights_of(plain, f"model_step{step}.pkl") for step in range(4)]
    mean = {name: torch.stack([weights[name] for weights in steps]).mean(0) for name in steps[0]}
    averaged = train("ERM", {"weight_average": True, "average_power": 0}, steps=4, checkpoint_freq=1)
    assert_same_tensors(weights_of(averaged), mean, atol=1e-6, rtol=1e-5)

    x, y = domains()[2][holdout(50, 0.2, 0, 2)[0]]
    accuracy = (load(averaged).unadapted()(x).argmax(1) == y).double().mean()
    assert accuracy == records_of(averaged)[-1]["env2_in_acc"] != records_of(plain)[-1]["env2_in_acc"]


def test_the_support_of_a_test_domain_is_its_out_split(train):
    supports = []

    @register_adapter
    class Watching(Adapter):
        name = "watching"

        def fit(self, network, support, reference):
            supports.append(torch.cat(list(support)).cpu())
            return network

    train("IRM", {"calibrate": "watching"}, steps=1)
    for env, (support, domain) in enumerate(zip(supports, domains(), strict=True)):
        inside, outside = holdout(50, 0.2, 0, env)
        assert sorted(support.tolist()) == sorted(domain.tensors[0][outside if env == 2 else inside].tolist())


def test_auto_rehearses_alike_for_domainbeds_erm_and_leaves_its_training_alone(train):
    x, y, sites = map(torch.from_numpy, shifted_sites(5, offset=3.0, classes=2))
    data = [TensorDataset(x[sites == site], y[sites == site]) for site in range(5)]
    auto = {"calibrate": "auto", "rehearsal_steps": 40}
    plain, fitted = (train("ERM", on | {"batch_size": 32}, data, steps=80) for on in ({}, auto))
    assert "calibrate auto fitted its weights" in (fitted / "out.txt").read_text()
    assert_same_tensors(weights_of(fitted), weights_of(plain))
    assert records_of(fitted)[-1]["env2_in_acc"] > records_of(plain)[-1]["env2_in_acc"]


def test_the_table_network_reaches_domainbeds_algorithms_if_it_is_asked_for(train):
    run = train("GroupDRO", {"table_network": True})
    assert weights_of(run)["featurizer.input.weight"].shape == (16, 4 * 9)


@pytest.mark.parametrize("calibrate", ["adabn", "tent"])
def test_batch_norms_are_refilled_though_erm_plus_plus_calls_eval(stock_train, calibrate):
    y = torch.arange(40) % 2
    pictures = [TensorDataset(0.3 * torch.randn(40, 3, 32, 32) + 2 * y.view(-1, 1, 1, 1) + 5, y) for _ in range(2)]
    hparams = {"calibrate": calibrate, "batch_size": 8, "linear_lr": 0.01, "lr": 0.01, "linear_steps": 0}
    run = stock_train(pictures, "ERMPlusPlus", hparams, test_envs=[1], steps=8)
    assert records_of(run)[-1]["env1_in_acc"] > 0.9


def test_a_calibrated_row_gains_and_is_labelled_and_load_says_what_it_lacks(train, daerm, tmp_path):
    shifted = domains(shift=0.9, size=300)
    plain = train("ERM", {}, shifted, steps=30)
    calibrated = train("ERM", {"calibrate": "both", "proto_steps": 5, "weight_average": False}, shifted, steps=30)
    assert records_of(calibrated)[-1]["env2_in_acc"] > records_of(plain)[-1]["env2_in_acc"] + 0.05

    assert re.search(r"^ERM \(calibrate=both\)  ", daerm("report", calibrated), re.M)
    printed = daerm("report", plain, calibrated, "--baseline", "ERM", "--configs", tmp_path / "won")
    assert re.search(r"Given +ERM \(calibrate=both\) +ERM +\d", printed) and "Why results are marked" not in printed
    assert sum('"calibrate": "both"' in file.read_text() for file in (tmp_path / "won").iterdir()) == 1
    with pytest.warns(UserWarning, match="this model is not calibrated"):
        load(calibrated)


def test_an_algorithm_that_cannot_take_a_step_stops_and_says_so(train, domainbed):
    class Softened(domainbed.algorithms.ERM):
        def predict(self, x):
            return self.network(x).softmax(1)

    class Functional(domainbed.algorithms.ERM):
        def predict(self, x):
            return self.featurizer(x) @ self.classifier.weight.T

    vars(domainbed.algorithms).update(Softened=Softened, Functional=Functional)
    with pytest.raises(DaermError, match=r"cannot be applied to Softened.*torch.nn.Linear"):
        train("Softened", {"calibrate": "classes"})
    with pytest.raises(DaermError, match="`weight_average` cannot be applied to Functional"):
        train("Functional", {"weight_average": True})
    with pytest.raises(DaermError, match=r"cannot be applied to IRM.*batch norms"):
        train("IRM", {"calibrate": "adabn"})
    with pytest.raises(DaermError, match="Did you mean 'classes'"):
        train("IRM", {"calibrate": "clases"})
    with pytest.raises(DaermError, match="Did you mean 'calibrate'"):
        train("IRM", {"calibrat": "classes"})


@pytest.mark.parametrize("algorithm", ["ARM", "ADRMX"])
def test_batch_norms_that_are_being_trained_keep_their_statistics(train, domainbed, monkeypatch, algorithm):
    def featurizer(shape, hparams):
        layers = nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        layers.n_outputs = 16
        return layers

    monkeypatch.setattr(domainbed.networks, "Featurizer", featurizer)
    images = [TensorDataset(torch.randn(20, 1, 4, 4) + env, torch.arange(20) % 2) for env in range(3)]
    plain, adapted = (train(algorithm, on, images, checkpoint_freq=1) for on in ({}, {"calibrate": "moments+tent"}))
    assert_same_tensors(weights_of(adapted), weights_of(plain))
