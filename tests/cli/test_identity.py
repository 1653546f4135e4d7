"""No command gives a number for other data, weights or settings than it seems to."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import TINY, flipping_domains, image_tree, records_of, save_npz
from PIL import Image
from torch.utils.data import DataLoader

from domainbed_daerm import ERM, DaermError, load, register_algorithm
from domainbed_daerm.data.feed import Support
from domainbed_daerm.training.runs import RunFolder

QUICK = ["--steps", 2, "--hparams", TINY]
BACKBONE = {"backbone": "test_vit", "backbone_weights": "last.pth", "image_size": 16, "batch_size": 2}
COMPARE = ["--n_trials", 1, "--groups", 2, "--command_launcher", "local", "--peers", "--output_dir", "c"]
OUTPUTS = {"evaluate": ["--output", "e.csv"], "predict": ["--output", "p.csv"], "export": ["--output", "s.pt2"]}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_weights(path, seed, prefix=""):
    torch.manual_seed(seed)
    state = timm.create_model("test_vit", num_classes=0, img_size=16).state_dict()
    torch.save({prefix + name: tensor for name, tensor in state.items()}, path)


def make_features(daerm, output, weights, data="images", backbone="test_vit", size=16):
    flags = ["--backbone", backbone, "--backbone_weights", weights, "--image_size", size]
    daerm("features", data, *flags, "--output", output)


def use(daerm, command, data, *flags, code=0):
    source = ["--support", data] if command == "export" else [data]
    return daerm(command, "run", *source, *OUTPUTS[command], "--overwrite", *flags, code=code)


def as_of_version_2(path):
    """Rewrite a file of features without what that version lacked."""
    arrays = dict(np.load(path))
    header = json.loads(str(arrays["daerm"])) | {"version": 2}
    for name in ("backbone_config", "weights_digest", "is_for_images"):
        del header["preprocessing"][name]
    np.savez(path, **arrays | {"daerm": json.dumps(header)})


@pytest.fixture
def pictures():
    save_weights("last.pth", seed=0)
    return image_tree(Path("images"), domains=("a", "b"))


@pytest.fixture
def features_model(daerm, pictures):
    make_features(daerm, "f.npz", "last.pth")
    daerm("train", "f.npz", *QUICK, "--output_dir", "run")


def test_overwritten_weights_stop_a_model_of_features_wherever_it_needs_them(daerm, features_model):
    before = load("run").preprocess("images/a")
    save_weights("last.pth", seed=1)
    for command in OUTPUTS:
        assert "last.pth no longer holds the weights" in use(daerm, command, "images/a", code=2)
    use(daerm, "predict", "f.npz")

    save_weights("last.pth", seed=0, prefix="module.")  # the same tensors in another wrapper
    assert torch.equal(load("run").preprocess("images/a"), before)


def test_features_that_were_made_in_another_way_are_refused_by_every_command(daerm, features_model):
    save_weights("later.pth", seed=1)
    torch.save(timm.create_model("test_vit2", num_classes=0, img_size=16).state_dict(), "other.pth")
    make_features(daerm, "weights.npz", "later.pth")
    make_features(daerm, "backbone.npz", "other.pth", backbone="test_vit2")
    make_features(daerm, "size.npz", "last.pth", size=32)
    for command in OUTPUTS:
        assert "later.pth (digest" in use(daerm, command, "weights.npz", code=2)
        assert "features of test_vit2" in use(daerm, command, "backbone.npz", code=2)
        assert "images of shape (3, 32, 32)" in use(daerm, command, "size.npz", code=2)
    assert "other weights" in use(daerm, "predict", "f.npz", "--support", "weights.npz", code=2)

    shutil.copy("last.pth", "copy.pth")
    make_features(daerm, "copy.npz", "copy.pth")
    assert "weights" not in use(daerm, "predict", "copy.npz")


def test_features_of_an_earlier_release_work_and_say_what_cannot_be_checked(daerm, pictures):
    shutil.copy("last.pth", "copy.pth")
    make_features(daerm, "f.npz", "last.pth")
    make_features(daerm, "copy.npz", "copy.pth")
    as_of_version_2("f.npz")
    daerm("train", "f.npz", *QUICK, "--output_dir", "run")
    assert "digest" not in use(daerm, "predict", "f.npz")
    from_features = pd.read_csv("p.csv")["probability"]
    assert "check that the two files held the same weights" in use(daerm, "predict", "copy.npz")
    assert "took no digest of" in use(daerm, "predict", "images", "--layout", "domain")
    np.testing.assert_allclose(pd.read_csv("p.csv")["probability"], from_features, atol=2e-4)


def test_features_of_float_arrays_are_checked_too_and_never_stand_for_image_files(daerm, pictures):
    x = np.random.default_rng(0).random((20, 3, 16, 16))
    np.savez("floats.npz", x=x, y=np.arange(20) % 2, domain=np.arange(20) // 10)
    save_weights("later.pth", seed=1)
    make_features(daerm, "f.npz", "last.pth", data="floats.npz")
    make_features(daerm, "later.npz", "later.pth", data="floats.npz")
    daerm("train", "f.npz", *QUICK, "--output_dir", "run")
    assert "other weights" in use(daerm, "predict", "later.npz", code=2)
    assert "trained on arrays" in use(daerm, "predict", "images/a", code=2)


def test_a_run_resumes_only_with_its_weights(daerm, pictures, monkeypatch):
    command = ["train", "images", "--algorithm", "ERM", "--steps", 1, "--hparams", BACKBONE, "--output_dir", "run"]
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", lambda *_: None)
        daerm(*command)
    save_weights("last.pth", seed=1)
    assert "differs in the weights in last.pth" in daerm(*command, code=2)
    save_weights("last.pth", seed=0)
    assert "Resuming" in daerm(*command)


def save_with_splits(path, spoil_test_rows):
    arrays = dict(np.load(save_npz(path, flipping_domains([0, 0]))))
    split = np.resize(["train", "train", "val", "test"], len(arrays["y"]))
    if spoil_test_rows:
        arrays["y"] = np.where(split == "test", 1 - arrays["y"], arrays["y"])
    np.savez(path, **arrays, split=split)


def test_compare_notices_corrected_test_rows_and_follows_moved_data(daerm):
    flags = ["--algorithms", "ERM", "--steps", 20, "--hparams", TINY, *COMPARE]
    save_with_splits("d.npz", spoil_test_rows=True)
    daerm("compare", "d.npz", *flags)
    assert records_of(Path("c/ERM-trial0-without-d0"))[-1]["test_acc"] < 0.1
    Path("moved").mkdir()
    shutil.move("d.npz", "moved")
    assert "of which 2 are finished" in daerm("compare", "moved/d.npz", *flags)

    save_with_splits("d.npz", spoil_test_rows=False)
    assert "differ in the data" in daerm("compare", "d.npz", *flags, code=2)
    daerm("compare", "d.npz", *flags, "--overwrite")
    assert records_of(Path("c/ERM-trial0-without-d0"))[-1]["test_acc"] > 0.9


def test_compare_notices_that_a_classs_defaults_have_changed(daerm):
    @register_algorithm
    class Mine(ERM):
        defaults = {"weight_decay": 0.1}

    command = ["compare", save_npz("d.npz", flipping_domains([0, 0])), "--algorithms", "Mine", *QUICK, *COMPARE]
    daerm(*command)
    Mine.defaults = {"weight_decay": 0.2}
    assert "Mine's weight_decay (then 0.1, now 0.2)" in daerm(*command, code=2)


def test_compare_notices_other_weights_even_for_an_algorithm_that_is_added_later(daerm, pictures):
    command = ["compare", "images", "--steps", 1, "--hparams", BACKBONE, *COMPARE]
    daerm(*command, "--algorithms", "ERM")
    save_weights("last.pth", seed=1)
    assert "differ in the weights in last.pth" in daerm(*command, "--algorithms", "CORAL", code=2)


def train_pair(daerm, erm_data, other_data, hparams, between=lambda: None):
    flags = ["--steps", 1, "--hparams", hparams, "--test_envs", 1]
    daerm("train", erm_data, "--algorithm", "ERM", *flags, "--output_dir", "s/erm")
    between()
    daerm("train", other_data, "--algorithm", "DAERM", *flags, "--output_dir", "s/daerm")
    return daerm("report", "s")


def test_report_takes_two_files_of_one_name_for_two_datasets(daerm):
    for seed, folder in enumerate(["weak", "strong"]):
        Path(folder).mkdir()
        save_npz(f"{folder}/features.npz", flipping_domains([0, 0], seed=seed))
    printed = train_pair(daerm, "weak/features.npz", "strong/features.npz", TINY)
    assert "features (weak)" in printed and "features (strong)" in printed and "Gain" not in printed


def test_report_marks_a_gain_across_a_checkpoint_that_was_overwritten(daerm, pictures):
    printed = train_pair(daerm, "images", "images", BACKBONE, between=lambda: save_weights("last.pth", seed=1))
    assert "differ in backbone_weights" in printed


def test_consistency_takes_only_the_runs_data(daerm):
    save_npz("d.npz", flipping_domains([0, 1, 0], size=20))
    daerm("train", "d.npz", *QUICK, "--test_envs", 2, "--output_dir", "run")
    shutil.move("d.npz", "moved.npz")
    save_npz("d.npz", flipping_domains([0, 1, 0], size=20, seed=1))
    assert "not the data of this run" in daerm("consistency", "run", code=2)
    daerm("consistency", "run", "--data", "moved.npz", "--repeats", 1)


def test_a_sweep_stops_when_its_dataset_changes_between_two_jobs(daerm, stock_train, domainbed, monkeypatch):
    from domainbed_daerm.plugin import datasets

    daerm("dataset", "add", "Changing", save_npz("d.npz", flipping_domains([0, 1, 0], size=40)))
    monkeypatch.setattr(domainbed.datasets, "DATASETS", list(domainbed.datasets.DATASETS))
    datasets.extend(domainbed.datasets)
    first = stock_train("Changing", "ERM", TINY, steps=1)
    first.rename(first.with_name("a" * 32))  # as a sweep names its jobs

    save_npz("d.npz", flipping_domains([0, 1, 0], size=40, seed=1))
    with pytest.raises(DaermError, match="Changing has changed since this sweep's job aaa"):
        stock_train("Changing", "ERM", TINY, steps=1, output_dir=first.with_name("b" * 32))


def test_every_picture_of_a_loaders_batches_is_used(features_model, pictures):
    model = load("run")
    paths = [str(path) for path, _, _ in pictures]
    rows = [(str(path), label) for path, label, _ in pictures]
    images = [Image.open(path) for path in paths]
    expected = model.adapt(paths).prototype
    sources = [
        DataLoader(paths, 8),
        DataLoader(paths, 2),
        DataLoader(rows, 2),
        DataLoader([(path, 0) for path in paths], 19),
        DataLoader(rows, 8, collate_fn=list),
        DataLoader(images, 8, collate_fn=list),
        DataLoader(model.preprocess(paths), 8, collate_fn=list),
        rows,
        pictures,
    ]
    for source in sources:
        prototype = model.adapt(source).prototype
        assert prototype.count == 20
        torch.testing.assert_close(prototype.mean, expected.mean, atol=1e-4, rtol=1e-4)


def test_an_uncalibrated_model_adapts_to_at_most_proto_points(daerm):
    data = save_npz("d.npz", flipping_domains([0, 1]))
    daerm("train", data, "--steps", 1, "--hparams", TINY | {"proto_points": 30}, "--output_dir", "run")
    assert load("run").adapt(torch.randn(200, 8)).prototype.count == 30
    assert "adapted to 30 inputs of each site" in use(daerm, "evaluate", data)


def test_a_sample_of_a_sample_keeps_to_the_smaller_limit():
    like = torch.zeros(())
    sample = Support([torch.arange(100.0)[:, None]]).sample(50, like)
    assert len(torch.cat(list(sample.sample(10, like))).unique()) == 10
    assert len(torch.cat(list(sample.sample(80, like))).unique()) == 50
