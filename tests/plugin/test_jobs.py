"""Jobs of DomainBed's own train script."""

import copy
import shutil

import pytest
import torch
from helpers import ADAPTIVE, TINY, assert_same_tensors, flipping_domains, image_tree, records_of
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from domainbed_daerm import ERM, DaermError, load
from domainbed_daerm.algorithm import steps
from domainbed_daerm.algorithm.predicting import Predictor
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.plugin import bridge
from domainbed_daerm.storage.files import cache_folder
from domainbed_daerm.variants.erm import WeightAverage

NAMES = ADAPTIVE


def state_of(folder):
    return read_torch_file(folder / "model.pkl")["model_dict"]


@pytest.mark.parametrize("test_envs", [[0], [3], [5], [1, 4]])
@pytest.mark.parametrize("name", ["DAERM", "DAERMPlus"])
def test_every_domain_gets_its_own_prototype(stock_train, name, test_envs):
    run = stock_train(
        flipping_domains([0, 1, 0, 1, 0, 1], size=500), name, TINY, test_envs=test_envs, steps=150, checkpoint_freq=999
    )
    assert min(value for key, value in records_of(run)[-1].items() if key.endswith("_acc")) > 0.9


def test_that_data_defeats_erm(stock_train):
    run = stock_train(flipping_domains([0, 1, 0, 1, 0, 1], size=500), "ERM", TINY, steps=150, checkpoint_freq=999)
    assert records_of(run)[-1]["env0_in_acc"] < 0.8


@pytest.mark.parametrize("name", NAMES)
def test_nothing_of_a_test_domain_reaches_training(stock_train, monkeypatch, name):
    monkeypatch.setenv("DAERM_CACHE", "0")
    domains = flipping_domains([0, 1, 0, 1])
    other = [*domains[:1], TensorDataset(9 * torch.rand(77, 8), torch.zeros(77).long()), *domains[2:]]
    runs = [
        stock_train(d, name, TINY | {"mlp_dropout": 0.2}, test_envs=[1], steps=12, checkpoint_freq=3)
        for d in (domains, other)
    ]
    assert_same_tensors(*map(state_of, runs))
    kept = [
        [{k: v for k, v in r.items() if not k.startswith(("env1", "epoch"))} for r in records_of(run)] for run in runs
    ]
    for record in (*kept[0], *kept[1]):
        record["hparams"].pop("support_sizes", None)
    assert kept[0] == kept[1] and len(kept[0]) == 5


def test_prototypes_come_from_the_right_splits(stock_train, domainbed, monkeypatch):
    domains, given = flipping_domains([0, 1, 0]), []
    call = Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda self, x: given.append(self.code.vector.cpu()) or call(self, x))
    encoder = load(stock_train(domains, hparams=TINY, test_envs=[1], steps=1, trial_seed=2)).trained.encoder
    used = torch.stack(given).unique_consecutive(dim=0)
    misc = domainbed.lib.misc
    for env, domain in enumerate(domains):
        out_split, in_split = misc.split_dataset(domain, 40, misc.seed_hash(2, env))
        x = domain.tensors[0][(out_split if env == 1 else in_split).keys]
        for prototype in (used[env], used[3 + env]):
            torch.testing.assert_close(
                prototype, encoder.standardiser(next(encoder.embed([x])).mean(0)), atol=1e-3, rtol=0
            )


def test_an_evaluation_adapts_once_to_each_domain_though_it_scores_two_splits(stock_train, monkeypatch):
    steps_at_adapting = []
    adapt = ERM.adapt

    def noted(self, unlabelled):
        steps_at_adapting.append(self.status.steps)
        return adapt(self, unlabelled)

    monkeypatch.setattr(ERM, "adapt", noted)
    stock_train(flipping_domains([0, 1, 0]), "DAMatch", TINY, steps=3, checkpoint_freq=2)
    assert steps_at_adapting == [1, 1, 1, 3, 3, 3]


def test_a_step_waits_for_its_loss_only_when_all_its_work_is_under_way(stock_train, monkeypatch):
    """Whatever the host does after the wait leaves a GPU idle."""
    events = []
    read_back = steps.read_back
    monkeypatch.setattr(steps, "read_back", lambda *arguments: events.append("wait") or read_back(*arguments))
    monkeypatch.setattr(WeightAverage, "update", lambda *_: events.append("average"))
    stock_train(flipping_domains([0, 1, 0]), "DAMatch", TINY, steps=2)
    assert events == ["average", "wait"] * 2


def test_a_hit_a_miss_and_no_cache_give_the_same_records(stock_train, monkeypatch):
    domains, runs = flipping_domains([0, 1, 0]), []
    for cache in "110":
        monkeypatch.setenv("DAERM_CACHE", cache)
        runs.append(stock_train(domains, "DACORAL", TINY | {"mlp_dropout": 0.2}, steps=4, seed=3))
    assert ["Using the cached" in (run / "err.txt").read_text() for run in runs] == [False, True, False]
    assert records_of(runs[0]) == records_of(runs[1]) == records_of(runs[2])
    assert [r["step"] for r in records_of(runs[0])] == [0, 3] and "proto_acc" in records_of(runs[0])[0]
    assert (
        records_of(stock_train(domains, "DACORAL", TINY, steps=4, seed=4))[-1]["loss"]
        != records_of(runs[0])[-1]["loss"]
    )


def test_what_shares_a_pretraining_and_what_does_not(stock_train):
    def entries_after(domains, name="DAERM", hparams=TINY, **flags):
        stock_train(domains, name, hparams, steps=1, **flags)
        return len(list(cache_folder().glob("*.safetensors")))

    domains = flipping_domains([0, 1, 0])
    assert [
        entries_after(domains, name, hparams_seed=draw, seed=draw)
        for draw, name in enumerate(["DAERM", "DAMMD", "DACORAL"])
    ] == [1, 1, 1]
    assert entries_after(domains, trial_seed=1) == 2
    assert entries_after(domains, test_envs=[1]) == 3
    assert entries_after(domains, hparams=TINY | {"proto_lr": 0.002}) == 4
    assert entries_after(domains, hparams=TINY | {"mlp_depth": 4}) == 5
    assert entries_after(flipping_domains([0, 1, 0], seed=1)) == 6


def test_image_folders_are_cached_by_content_and_must_share_their_classes(stock_train, tmp_path):
    rows = image_tree(tmp_path / "data", side=28)
    augment = transforms.Compose([transforms.ColorJitter(0.3), transforms.ToTensor()])

    def job():
        domains = [ImageFolder(tmp_path / "data" / name, augment) for name in "abc"]
        return stock_train(domains, hparams={"proto_steps": 1, "proto_batch_size": 4, "batch_size": 2}, steps=2)

    miss, hit = job(), job()
    assert records_of(miss) == records_of(hit) and "Using the cached" in (hit / "err.txt").read_text()
    assert load(hit).classes == ["dark", "light"]
    for path, _, _ in rows[-5:]:
        path.write_bytes(rows[0][0].read_bytes())
    assert "Using the cached" not in (job() / "err.txt").read_text()
    (tmp_path / "data/c/dark").rename(tmp_path / "data/c/night")
    with pytest.raises(DaermError, match="different class folders"):
        job()


@pytest.mark.parametrize("name", ["DAERM", "DAERMPlus"])
def test_model_pkl_reloads_the_usual_way(stock_train, domainbed, name):
    domains = flipping_domains([0, 1, 0, 1])
    run = stock_train(domains, name, TINY, test_envs=[1], steps=20, hparams_seed=2)
    saved, misc = read_torch_file(run / "model.pkl"), domainbed.lib.misc
    kind = domainbed.algorithms.get_algorithm_class(name)
    algorithm = kind(*(saved[f"model_{key}"] for key in ("input_shape", "num_classes", "num_domains", "hparams")))
    algorithm.load_state_dict(saved["model_dict"])
    assert isinstance(algorithm, domainbed.algorithms.Algorithm)
    for env, domain in enumerate(domains):
        _, in_split = misc.split_dataset(domain, 40, misc.seed_hash(0, env))
        loader = domainbed.lib.fast_data_loader.FastDataLoader(in_split, 64, 0)
        assert misc.accuracy(algorithm, loader, None, "cpu") == records_of(run)[-1][f"env{env}_in_acc"]
    before = copy.deepcopy(algorithm.encoder.state_dict())
    assert "proto_loss" not in algorithm.update([d.tensors for d in domains[:3]])
    assert_same_tensors(before, algorithm.encoder.state_dict())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "hparams, flags",
    [
        ({}, {"test_envs": [0, 2]}),
        ({"batch_size": 500}, {}),
        ({"class_balanced": True}, {}),
        ({}, {"task": "domain_adaptation", "uda_holdout_fraction": 0.5}),
    ],
    ids=["one training domain", "split smaller than the batch", "class balanced", "domain adaptation"],
)
def test_unusual_jobs_learn(stock_train, name, hparams, flags):
    run = stock_train(flipping_domains([0, 0, 0]), name, TINY | {"mmd_gamma": 0.01} | hparams, steps=30, **flags)
    assert records_of(run)[-1]["env1_out_acc"] > 0.9


def test_scoring_a_sample_touches_only_the_training_in_splits(stock_train):
    record = records_of(stock_train(flipping_domains([0, 1, 0], size=205), "ERM", TINY | {"eval_train_points": 3}))[-1]
    sizes = {"env1_in_acc": 3, "env2_in_acc": 3, "env0_in_acc": 164, "env1_out_acc": 41}
    assert all(record[key] * size == pytest.approx(round(record[key] * size)) for key, size in sizes.items())
    assert record["env0_in_acc"] * 3 % 1 != 0 and record["hparams"]["eval_train_points"] == 3


@pytest.mark.parametrize(
    "name, hparams, message",
    [
        ("DAERM", {"proto_stps": 3}, "Did you mean 'proto_steps'"),
        ("ERM", {"backbonne": "resnet18"}, "Did you mean 'backbone'"),
        ("DAMMD", {"proto_support_frac": 1.5}, "must be a number > 0 and < 1"),
        ("DAERM", {"lr": 1e15}, "The loss is (nan|inf)"),
        ("DAERM", {"optimizer": "sgd"}, "only in `daerm train`"),
    ],
)
def test_bad_jobs_stop_with_the_cause(stock_train, tmp_path, name, hparams, message):
    with pytest.raises(DaermError, match=message):
        stock_train(flipping_domains([0, 1, 0]), name, TINY | hparams, steps=20)
    assert not list(tmp_path.glob("*/done"))


@pytest.mark.parametrize("changed", ["split_dataset", "accuracy", "signature"])
def test_a_checkout_that_turns_out_not_to_fit_stops_only_our_jobs(stock_train, domainbed, monkeypatch, changed):
    misc = domainbed.lib.misc
    if changed == "signature":
        monkeypatch.setattr(bridge, "_misfits", [])
        bridge.extend(type("misc", (), {"split_dataset": lambda data, fraction: None}))
    else:  # as in a fork that splits or scores in its own way
        monkeypatch.setattr(misc, changed, getattr(misc, changed).__wrapped__)
    stock_train(flipping_domains([0, 1, 0]), "ERM", TINY)
    with pytest.raises(DaermError, match="does not fit"):
        stock_train(flipping_domains([0, 1, 0]), "DAERM", TINY)


@pytest.mark.parametrize("name", ["ERM", "DACORAL", "DAERMPlus"])
def test_backbone_applies_to_every_algorithm_without_a_download(stock_train, tmp_path, name):
    import timm

    weights = timm.create_model("resnet10t").state_dict()
    torch.save(weights, tmp_path / "w.pth")
    domains = [TensorDataset(torch.randn(5, 3, 224, 224), torch.arange(5) % 2) for _ in range(3)]
    hparams = {"backbone": "resnet10t", "backbone_weights": str(tmp_path / "w.pth"), "freeze_bn": True, "batch_size": 2}
    run = stock_train(domains, name, hparams | {"proto_steps": 1, "proto_batch_size": 2}, steps=1)
    (tmp_path / "w.pth").unlink()
    trained = load(run).trained.network.featurizer.network.state_dict()
    assert_same_tensors({k: v for k, v in weights.items() if not k.startswith("fc")}, trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_small_images_predict_alike_in_domainbed_and_after_load(stock_train, domainbed, shape):
    domains = [TensorDataset(torch.rand(10, *shape) + i / 9, torch.arange(10) % 2) for i in range(3)]
    run = stock_train(domains, hparams={"proto_steps": 1, "proto_batch_size": 4, "batch_size": 4}, steps=2)
    saved, x = read_torch_file(run / "model.pkl"), domains[1].tensors[0]
    algorithm = domainbed.algorithms.DAERM(shape, 2, 2, saved["model_hparams"])
    algorithm.load_state_dict(saved["model_dict"])
    with pytest.warns(UserWarning, match="by hand"):
        torch.testing.assert_close(load(run).adapt(x)(x), algorithm.eval().predict(x), atol=1e-4, rtol=1e-4)


def test_a_job_whose_folder_is_deleted_and_made_again_does_not_end_as_done(
    stock_train, domainbed, tmp_path, monkeypatch
):
    update, steps = domainbed.algorithms.ERM.update, iter(range(99))

    def delete_and_launch(*arguments):
        if next(steps) == 3:
            shutil.rmtree(tmp_path / "run0")
            (tmp_path / "run0").mkdir()
        return update(*arguments)

    monkeypatch.setattr(domainbed.algorithms.ERM, "update", delete_and_launch)
    with pytest.raises(DaermError, match="deleted while it ran"):
        stock_train(flipping_domains([0, 1, 0]), "ERM", TINY, steps=9, checkpoint_freq=2)
    assert not list((tmp_path / "run0").iterdir())
