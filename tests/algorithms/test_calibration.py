from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ALGORITHMS, TINY, assert_same_tensors, flipping_domains, prepared, save_npz
from torch import nn
from torch.utils.data import TensorDataset

from domainbed_daerm import ERM, DaermError, DAMatch, load
from domainbed_daerm.data.feed import Support
from domainbed_daerm.data.inputs import TensorInputs
from domainbed_daerm.data.splits import holdout
from domainbed_daerm.evaluation.consistency import HeldOut, consistency


def clusters(shift, size=300):
    y = torch.arange(size) % 3
    return 3 * torch.eye(8)[y] + 0.6 * torch.randn(size, 8) + shift, y


def test_it_mends_a_shift_and_backs_off_where_the_support_tells_little():
    domains = [clusters(0.2 * torch.randn(8)) for _ in range(4)]
    fitted = {}
    for name in ("ERM", "DAMatch"):
        fitted[name] = prepared(ALGORITHMS[name]((8,), 3, 4, TINY | {"weight_average": True}), [x for x, _ in domains])
        for _ in range(100):
            fitted[name].update(domains)

    def gain(x, y, support):
        erm, ours = ((a.eval().adapt(Support([support]))(x).argmax(1) == y).float().mean() for a in fitted.values())
        return ours - erm

    x, y = clusters(1.5 * (torch.eye(8)[0] - torch.eye(8)[1]), 900)
    assert gain(x[300:], y[300:], x[:300]) > 0.03
    x, y = clusters(0.2 * torch.randn(8), 900)
    for rows in (y == 0, y < 2):
        ours, plain = fitted["DAMatch"].adapt(Support([x[rows][:100]])), fitted["DAMatch"].unadapted()
        hits = [(predict(x[rows]).argmax(1) == y[rows]).float().mean() for predict in (ours, plain)]
        assert hits[0] > hits[1] - 0.03
    for support in (x[:1], x[:1].repeat(2, 1), x[:4]):
        ours, plain = fitted["DAMatch"].adapt(Support([support])), fitted["DAMatch"].unadapted()
        assert (ours(x).argmax(1) == plain(x).argmax(1)).float().mean() > 0.99
    assert fitted["DAMatch"].adapt(Support([x + 300])).code.vector.abs().max() < 0.1


def test_a_support_of_any_size_is_sampled_evenly_and_read_once():
    rows = torch.cat(list(Support(iter(torch.arange(50_000.0)[:, None].split(64))).sample(500, like=torch.zeros(()))))
    assert len(rows.unique()) == 500 and rows.mean() == pytest.approx(25_000, rel=0.08) == rows[:250].mean()
    for batches, message in (([], "at least one input"), ([torch.full((2, 8), torch.nan)], "not finite")):
        with pytest.raises(DaermError, match=message):
            DAMatch((8,), 2, 2, TINY).adapt(Support(batches))


IMAGES = [
    TensorDataset(torch.rand(20, 3, 32, 32, generator=torch.Generator().manual_seed(i)) + i / 2, torch.arange(20) % 2)
    for i in range(3)
]
QUICK = {"proto_steps": 1, "proto_batch_size": 2, "batch_size": 4}


def test_calibrating_leaves_training_alone_and_takes_at_most_three_passes():
    batches, weights = [[t[:4] for t in domain.tensors] for domain in IMAGES[:2]], []
    for calibrate in ("none", "both"):
        torch.manual_seed(0)
        algorithm = prepared(DAMatch((3, 32, 32), 2, 2, QUICK | {"calibrate": calibrate}), [x for x, _ in batches])
        for _ in range(2):
            algorithm.train().update(batches)
            algorithm.eval().adapt(Support([IMAGES[2].tensors[0]]))
        weights.append({k: v for k, v in algorithm.state_dict().items() if not k.startswith("calibrator.")})
    assert_same_tensors(*weights)
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, x: seen.append((type(layer), x[0]))):
        predictor = algorithm.adapt(Support([x := IMAGES[2].tensors[0]]))
    assert sum(len(x) for kind, x in seen if kind.__name__ == "WideResNet") == 3 * 20
    torch.testing.assert_close(predictor.folded()(x), predictor(x), atol=1e-4, rtol=1e-4)
    assert not torch.equal(predictor.module.network.featurizer(x), algorithm.average.network.featurizer(x))


@pytest.mark.parametrize("driver, name", [("stock", "DAMatch"), ("own", "DAMatch"), ("own", "ERM")])
def test_records_and_the_saved_model_see_the_same_calibrated_network(
    request, daerm, tmp_path, monkeypatch, driver, name
):
    made, adapt, hparams = [], ERM.adapt, QUICK | {"calibrate": "both"}
    (x, _), (scored, support) = IMAGES[0].tensors, holdout(20, 0.2, 0, 0)

    def noting(self, unlabelled):
        made.append((torch.cat(list(unlabelled)).cpu(), (calibrated := adapt(self, unlabelled)).folded().cpu()))
        return calibrated

    with monkeypatch.context() as patch:
        patch.setattr(ERM, "adapt", noting)
        if driver == "stock":
            run = request.getfixturevalue("stock_train")(IMAGES, name, hparams, steps=1)
        else:
            options = ["--algorithm", name, "--test_envs", "d0", "--steps", 1, "--hparams", hparams]
            daerm("train", save_npz(tmp_path / "d.npz", IMAGES), *options, "--output_dir", run := tmp_path / "run")
    assert torch.equal(made[0][0], x[support]) and {len(inputs) for inputs, _ in made} == {4, 16}
    torch.testing.assert_close(
        load(run).adapt(x[support], "support")(x[scored]), made[0][1](x[scored]), atol=1e-3, rtol=1e-3
    )


def test_the_model_of_domainbeds_own_erm_holds_no_calibration(stock_train):
    run = stock_train(flipping_domains([0, 1, 0]), "ERM", TINY | {"calibrate": "both"})
    assert load(run).trained.calibrator is None


def test_consistency_calibrates_the_backbone_to_each_support(daerm, tmp_path, monkeypatch):
    options = ["--algorithm", "DAMatch", "--test_envs", "d0", "--steps", 1, "--hparams", QUICK]
    daerm("train", save_npz(tmp_path / "d.npz", IMAGES), *options, "--output_dir", tmp_path / "run")
    model, x = load(tmp_path / "run"), IMAGES[0].tensors[0]
    own = 9 * x[:1]  # the second of the pool's two points; the first would calibrate otherwise
    labels = model.adapt(own, "support")(x).argmax(1)
    monkeypatch.setattr(np.random, "default_rng", lambda seed: SimpleNamespace(choice=lambda n, k, replace: [1, 0][:k]))
    table = consistency(model.trained, [HeldOut("d", TensorInputs(torch.cat([-own, own])), [(x, labels)])], 1)
    assert table["accuracy"][0] == 100
