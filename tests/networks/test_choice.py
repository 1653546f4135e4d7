"""Both drivers give an input the same network, defaults and normalisation."""

import importlib

import numpy as np
import pytest
import timm
import torch
from helpers import flipping_domains, image_tree, records_of
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from domainbed_daerm import load
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.networks.backbones import without_weights
from domainbed_daerm.networks.choice import make_backbone
from domainbed_daerm.settings.declared import Settings

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
QUICK = {"proto_steps": 0, "batch_size": 2, "eval_train_points": 1}


@pytest.fixture
def backbone(tmp_path):
    torch.save(timm.create_model("resnet10t").state_dict(), tmp_path / "w.pth")
    return {"backbone": "resnet10t", "backbone_weights": str(tmp_path / "w.pth")}


@pytest.fixture
def both(domainbed, daerm, stock_train, tmp_path, monkeypatch):
    """Trains in each driver on an added folder of images, and returns the two runs and one of the images."""

    def run(side, name, hparams):
        monkeypatch.setenv("DAERM_WORKERS", "0")
        rows = image_tree(tmp_path / "data", side=side)
        daerm("dataset", "add", "Sites", tmp_path / "data")
        monkeypatch.setattr(domainbed.datasets, "DATASETS", [])
        importlib.import_module("domainbed_daerm.plugin.datasets").extend(domainbed.datasets)
        options = ["--steps", 1, "--hparams", QUICK | hparams, "--workers", 0, "--output_dir", tmp_path / "loop"]
        printed = daerm("train", "Sites", "--algorithm", name, "--test_envs", 0, *options)
        return [tmp_path / "loop", stock_train("Sites", name, QUICK | hparams, steps=1)], rows[0][0], printed

    return run


@pytest.mark.parametrize("name", ["ERM", "DAERM"])
def test_a_backbone_on_small_images_gets_pretrained_defaults_and_normalised_inputs(both, backbone, name):
    runs, image, _ = both(32, name, backbone | {"image_size": 32})
    for run in runs:
        hparams = records_of(run)[0]["hparams"]
        assert hparams["lr"] == 5e-5 and hparams.get("proto_lr", 1e-6) == 1e-6
        torch.testing.assert_close(load(run).preprocess([image])[0], normalize(to_tensor(Image.open(image)), *IMAGENET))


def test_a_small_image_size_says_that_it_drops_the_pretrained_network(both):
    with pytest.warns(UserWarning, match="trained from scratch"):
        runs, _, printed = both(80, "DAERM", {"image_size": 32})
    assert "trained from scratch" in printed and "`backbone`" in printed
    assert [(h["lr"], h["proto_lr"]) for h in (records_of(run)[0]["hparams"] for run in runs)] == [(1e-3, 1e-3)] * 2


def test_a_users_own_small_dataset_gets_our_small_defaults_and_erms_rate(stock_train):
    run = stock_train(
        flipping_domains([0, 1, 0]), "DAERM", {"proto_steps": 1000, "proto_batch_size": 2, "mlp_width": 4}
    )
    hparams = records_of(run)[0]["hparams"]
    assert (hparams["proto_lr"], hparams["bottleneck_dim"]) == (1e-3, 512)
    assert (hparams["proto_steps"], hparams["lr"]) == (1000, 5e-5)  # what was given, and what DomainBed's ERM gets


@without_weights()
def test_freeze_bn_reaches_one_dimensional_norms(domainbed):
    given = {"backbone": "levit_128s", "freeze_bn": True}
    for network in (
        make_backbone((3, 224, 224), Settings.read(given)),
        domainbed.networks.Featurizer((3, 224, 224), given),
    ):
        network.train()
        norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm1d)]
        assert norms and not any(layer.training for layer in norms)


@without_weights()
def test_arms_colour_channels_are_renormalised_beside_its_context(domainbed):
    hparams = domainbed.hparams_registry.default_hparams("ARM", "PACS") | {"backbone": "vit_tiny_patch16_224"}
    arm, seen, x = domainbed.algorithms.ARM((3, 96, 96), 2, 2, hparams), [], torch.rand(2, 3, 96, 96)
    arm.featurizer.network.patch_embed.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    arm.predict(normalize(x, *IMAGENET))
    torch.testing.assert_close(seen[0][:, :3], 2 * x - 1)


@pytest.mark.parametrize("name", ["DANN", "CDANN", "ADRMX"])
@pytest.mark.parametrize("given", [{}, {"mlp_width": 24}])
def test_adversarial_methods_get_erms_featurizer_and_their_own_discriminator(stock_train, name, given):
    def shapes(state, part):
        return [tuple(tensor.shape) for key, tensor in state.items() if key.startswith(part) and key.endswith("weight")]

    draw = int(name != "ADRMX")  # DomainBed cannot write ADRMX's draws as JSON; its default depth is 9
    run = stock_train("RotatedDigits", name, given | {"batch_size": 4}, hparams_seed=draw, steps=1)
    saved, width = read_torch_file(run / "model.pkl"), given.get("mlp_width", 256)
    featurizer = shapes(saved["model_dict"], ("featurizer.", "featurizer_label."))
    assert featurizer == [(width, 196), (width, width), (width, width)]
    assert len(shapes(saved["model_dict"], "discriminator.")) == saved["model_hparams"]["mlp_depth"] > 3


def test_domainbeds_mnist_is_normalised_for_a_backbone_alone(domainbed, monkeypatch):
    digits = type("Digits", (), {"data": torch.full((3, 28, 28), 255, dtype=torch.uint8), "targets": torch.arange(3)})
    monkeypatch.setattr(domainbed.datasets, "MNIST", lambda *_, **__: digits)
    plain, pretrained = (domainbed.datasets.RotatedMNIST(".", [0], h)[0][0][0] for h in ({}, {"backbone": "resnet18"}))
    assert plain.max() == 1 and pretrained.max() == pytest.approx((1 - np.mean(IMAGENET[0])) / np.mean(IMAGENET[1]))
