"""`fast` in whole jobs of both drivers."""

import itertools

import numpy as np
import pytest
import timm
import torch
import torchvision.transforms.functional as TF
from helpers import assert_same_tensors, image_tree, records_of
from safetensors.torch import save_file
from torchvision import transforms

from domainbed_daerm import load
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.data.splits import holdout
from domainbed_daerm.plugin.loaders import Batches, stored_domain
from domainbed_daerm.storage.files import cache_folder


@pytest.fixture
def pacs(tmp_path, monkeypatch):
    """Settings for a tiny backbone, with a PACS of grey noise in `tmp_path`."""
    image_tree(tmp_path / "PACS", "abcd", side=40)
    monkeypatch.setenv("DAERM_WORKERS", "0")
    weights = tmp_path / "w.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    return {"backbone": "test_resnet", "backbone_weights": str(weights), "batch_size": 2, "freeze_bn": True}


def test_the_loaders_give_domainbeds_images_labels_and_weights(domainbed, pacs, tmp_path):
    from domainbed.lib import fast_data_loader, misc

    dataset = domainbed.datasets.PACS(str(tmp_path), [0], {"data_augmentation": True, "fast": True})
    test, training = (misc.split_dataset(dataset[env], 3)[1] for env in (0, 1))
    x, y = (torch.cat(column).cpu() for column in zip(*fast_data_loader.FastDataLoader(test, 4, 8)))
    theirs = torch.stack([image for image, _ in test])
    nearest = torch.cdist(x.flatten(1), theirs.flatten(1)).argmin(1)
    torch.testing.assert_close(x, theirs[nearest])
    assert sorted(nearest.tolist()) == list(range(7)) and y.tolist() == [test[i][1] for i in nearest]

    only = torch.eye(7)[2].double()
    loader = fast_data_loader.InfiniteDataLoader(training, only, 3, 8)
    x, y = next(iter(loader))
    assert y.tolist() == [training[2][1]] * 3 and not torch.equal(x[0], x[1]) and loader._daerm_batches


@pytest.mark.parametrize("endless", [False, True])
def test_batches_that_are_made_in_groups_are_those_made_singly(domainbed, pacs, tmp_path, endless):
    domain = stored_domain(domainbed.datasets.PACS(str(tmp_path), [0], {"data_augmentation": True, "fast": True})[1])
    found = []
    for per_group in (1, 2):
        torch.manual_seed(0)
        batches = Batches(domain, 4, 0, None, endless)
        batches._batches_per_group = per_group
        found.append(list(itertools.islice(batches, 5)))
    assert [len(x) for x, _ in found[1]] == ([4] * 5 if endless else [4, 4, 2])
    torch.testing.assert_close(*found)


def test_a_transform_that_we_do_not_know_keeps_its_loader(domainbed, stock_train, pacs, tmp_path, monkeypatch):
    class Upended(domainbed.datasets.PACS):
        def __init__(self, *args):
            super().__init__(*args)
            self.datasets[2].transform = transforms.Compose([TF.vflip, self.datasets[0].transform])

    monkeypatch.setattr(domainbed.datasets, "Upended", Upended, raising=False)
    with pytest.warns(UserWarning, match="keeps its own loader"):
        run = stock_train("Upended", "DAERM", pacs | {"fast": True, "proto_steps": 0}, data_dir=tmp_path, steps=1)
    encoder, folder = load(run).trained.encoder, Upended(str(tmp_path), [0], {"data_augmentation": True})[2]
    x = torch.stack([folder[row][0] for row in holdout(10, 0.2, 0, 2)[0]])
    torch.testing.assert_close(encoder.prototypes[1], next(encoder.embed([x])).mean(0), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["ERM", "DACORAL"])
def test_a_stock_job_is_recorded_repeatable_and_saves_the_usual_model(stock_train, pacs, tmp_path, name):
    hparams = pacs | {"proto_steps": 1, "proto_batch_size": 2, "eval_train_points": 2}
    plain, *runs = (stock_train("PACS", name, hparams | {"fast": on}, data_dir=tmp_path, steps=1) for on in (0, 1, 1))
    assert records_of(runs[0]) == records_of(runs[1]) and records_of(runs[0])[0]["hparams"]["fast"]
    assert len(list(cache_folder().glob("*.images"))) == 1
    usual, saved = (read_torch_file(run / "model.pkl")["model_dict"] for run in (plain, runs[0]))
    forms = ({k: (v.shape, v.stride(), v.dtype) for k, v in s.items() if k != "_extra_state"} for s in (usual, saved))
    assert next(forms) == next(forms)
    assert "forward" not in vars(load(runs[0]).adapt(tmp_path / "PACS/b").network.featurizer.network)


def test_daerm_train_without_augmentation_ends_where_it_would_without_fast(daerm, pacs, tmp_path):
    hparams = pacs | {"data_augmentation": False, "image_size": 72, "optimizer": "sgd", "lr": 0.01, "bf16": False}
    for on in (False, True):
        options = ["--algorithm", "CORAL", "--steps", 4, "--hparams", hparams | {"fast": on}]
        daerm("train", tmp_path / "PACS", *options, "--output_dir", tmp_path / str(on))
    losses = [[record["loss"] for record in records_of(tmp_path / str(on))] for on in (False, True)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    weights = (load(tmp_path / str(on)).trained.network.state_dict() for on in (False, True))
    assert_same_tensors(*weights, rtol=1e-3, atol=1e-5)
    (tmp_path / "PACS/a/dark/0.png").write_bytes(b"broken")
    assert "0.png" in daerm("train", tmp_path / "PACS", *options, "--output_dir", tmp_path / "broken", code=2)
