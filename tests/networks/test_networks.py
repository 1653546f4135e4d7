import argparse
import os
import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from domainbed_daerm import DaermError
from domainbed_daerm.core import unpickling
from domainbed_daerm.networks.backbones import without_weights
from domainbed_daerm.networks.choice import make_backbone
from domainbed_daerm.settings.declared import Settings


@pytest.mark.parametrize("shape", [(7,), (2, 28, 28), (3, 32, 32)])
def test_small_networks_equal_domainbeds(domainbed, shape):
    theirs = domainbed.networks.Featurizer(shape, {"mlp_width": 256, "mlp_depth": 4, "mlp_dropout": 0})
    ours, x = make_backbone(shape, Settings(mlp_depth=4)), torch.randn(3, *shape)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pth"])
def test_local_weights_give_torchvisions_features_with_frozen_statistics(tmp_path, name):
    reference = torchvision.models.resnet18().eval()
    (save_file if name.endswith("tensors") else torch.save)(reference.state_dict(), tmp_path / name)
    ours = make_backbone((3, 96, 96), Settings(backbone="resnet18", backbone_weights=str(tmp_path / name))).train()
    reference.fc, x = torch.nn.Identity(), torch.randn(2, 3, 96, 96)
    torch.testing.assert_close(ours(x), reference(x))


@pytest.mark.parametrize(
    "saved, asked", [("resnet10t", "resnet18"), ("resnet18", "resnet34"), ("resnet34", "resnet18")]
)
def test_another_models_weights_are_refused(tmp_path, saved, asked):
    save_file(timm.create_model(saved).state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(DaermError, match="weights"):
        make_backbone((3, 96, 96), Settings(backbone=asked, backbone_weights=str(tmp_path / "w.safetensors")))


@pytest.mark.parametrize("name", ["resnet_18", "resnet18.no_such_tag"])
def test_an_unknown_backbone_is_named(name):
    with pytest.raises(DaermError, match="not a timm model"):
        make_backbone((3, 224, 224), Settings(backbone=name))


@without_weights()
def test_inputs_are_renormalised_for_weights_that_expect_it():
    ours = make_backbone((3, 96, 96), Settings(backbone="vit_tiny_patch16_224")).eval()
    plain = timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=96).eval()
    plain.load_state_dict(ours.network.state_dict())
    x = torch.rand(1, 3, 96, 96)
    as_given = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(x)
    torch.testing.assert_close(ours(as_given), plain(2 * x - 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("modern", [True, False])
def test_pickles_give_numbers_but_never_run_code(tmp_path, monkeypatch, modern):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if not modern:
        monkeypatch.setattr(unpickling, "_has_named_allow_list", lambda: False)
    torch.save({"dropout": np.float64(0.1), "n": np.int64(2), "w": torch.ones(1)}, tmp_path / "good.pkl")
    assert unpickling.read_torch_file(tmp_path / "good.pkl") == {"dropout": 0.1, "n": 2, "w": torch.ones(1)}
    torch.save({"x": Trap()}, tmp_path / "zipped.pkl")
    (tmp_path / "bare.pkl").write_bytes(pickle.dumps(Trap(), protocol=2))
    for name in ("zipped.pkl", "bare.pkl"):
        with pytest.raises(DaermError, match="never loaded"):
            unpickling.read_torch_file(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("modern", [True, False])
def test_a_training_scripts_checkpoint_gives_its_weights(tmp_path, monkeypatch, modern):
    monkeypatch.setattr(unpickling, "_has_named_allow_list", lambda: modern)
    state = timm.create_model("resnet10t").state_dict()
    torch.save({"epoch": 3, "state_dict": state, "args": argparse.Namespace(lr=0.1)}, tmp_path / "best.pth.tar")
    ours = make_backbone((3, 32, 32), Settings(backbone="resnet10t", backbone_weights=str(tmp_path / "best.pth.tar")))
    assert torch.equal(ours.network.layer4[0].conv1.weight, state["layer4.0.conv1.weight"])


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_dinov2s_own_weights_load(tmp_path, name):
    state = timm.create_model(name).state_dict() | {"mask_token": torch.zeros(1, 384)}
    if "reg_token" in state:  # its publisher's name for them, and a position for the class token
        state |= {"register_tokens": state.pop("reg_token"), "pos_embed": torch.rand(1, 1370, 384)}
    torch.save(state, tmp_path / "w.pth")
    ours = make_backbone((3, 28, 28), Settings(backbone=name, backbone_weights=str(tmp_path / "w.pth")))
    assert torch.equal(ours.network.blocks[5].attn.qkv.weight, state["blocks.5.attn.qkv.weight"])
