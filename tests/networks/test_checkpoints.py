"""Weights as training scripts save them."""

import pytest
import timm
import torch
from helpers import assert_same_tensors

from domainbed_daerm import DaermError
from domainbed_daerm.networks.choice import make_backbone
from domainbed_daerm.settings.declared import Settings


def weights(seed, prefix="", name="test_vit"):
    torch.manual_seed(seed)
    state = timm.create_model(name, num_classes=0, img_size=32).state_dict()
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.fixture
def loaded(tmp_path):
    def load(checkpoint, place=""):
        torch.save(checkpoint, tmp_path / "w.pth")
        settings = Settings(backbone="test_vit", backbone_weights=f"{tmp_path / 'w.pth'}{place}")
        return make_backbone((3, 32, 32), settings).network.state_dict()

    return load


WRAPPERS = {
    "lightning": lambda: {"epoch": 1, "state_dict": weights(0, "model.") | {"loss.weight": torch.ones(2)}},
    "compiled and parallel": lambda: weights(0, "_orig_mod.module."),
    "dino": lambda: {"teacher": weights(0, "backbone.") | {"head.weight": torch.zeros(4, 64)}},
    "one network under two names": lambda: weights(0, "featurizer.") | weights(0, "network.0."),
    "beside another architecture": lambda: {"student": weights(0), "teacher": weights(1, name="test_vit3")},
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_network_is_found(loaded, kind, caplog):
    assert_same_tensors(loaded(WRAPPERS[kind]()), weights(0))
    assert "keys" not in caplog.text


def test_two_networks_are_both_named_and_either_can_be_chosen(loaded):
    checkpoint = {"student": weights(0, "module.backbone."), "teacher": weights(1, "backbone.")}
    with pytest.raises(DaermError, match=r"'student.module.backbone' and 'teacher.backbone'.*pth#teacher.backbone"):
        loaded(checkpoint)
    assert_same_tensors(loaded(checkpoint, "#student"), weights(0))
    assert_same_tensors(loaded(checkpoint, "#teacher.backbone"), weights(1))
    with pytest.raises(DaermError, match=r"nothing at 'pupil'.*student, teacher"):
        loaded(checkpoint, "#pupil")


def test_the_main_network_is_used_beside_its_average_with_a_warning(loaded):
    with pytest.warns(UserWarning, match="'model' and 'model_ema'"):
        assert_same_tensors(loaded({"model": weights(0), "model_ema": weights(1)}), weights(0))
