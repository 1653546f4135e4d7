"""Backbones as their publishers ship them, and the linear probe."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import image_tree
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize, to_tensor

from domainbed_daerm import load
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.data.preprocessing import Preprocessing
from domainbed_daerm.networks.choice import make_backbone
from domainbed_daerm.settings.declared import Settings

MEAN, STD = [0.3, 0.4, 0.6], [0.2, 0.1, 0.4]
QUICK = {"proto_steps": 1, "proto_batch_size": 2, "proto_dim": 4, "bottleneck_dim": 8, "batch_size": 2}
SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


@pytest.fixture
def images(tmp_path):
    return [row[0] for row in image_tree(tmp_path / "data", side=32)]


def pixels_of(paths):
    return torch.stack([to_tensor(Image.open(path)) for path in paths])


def publish(kind, folder):
    """Saves a tiny model. Returns the settings that name it, and the publisher's function from pixels to features."""
    folder.mkdir()
    if kind in ("beside", "local-dir"):
        arguments = {"depth": 1} if kind == "local-dir" else {}
        model = timm.create_model("test_vit", num_classes=0, img_size=32, **arguments).eval()
        save_file(model.state_dict(), folder / "model.safetensors")
        config = {"architecture": "test_vit", "model_args": arguments, "pretrained_cfg": {"mean": MEAN, "std": STD}}
        (folder / "config.json").write_text(json.dumps(config))
        named = {"backbone": "test_vit", "backbone_weights": str(folder / "model.safetensors")}
        if kind == "local-dir":
            named = {"backbone": f"local-dir:{folder}"}
        return named, lambda pixels: model(normalize(pixels, MEAN, STD))

    library = pytest.importorskip("transformers")
    if kind == "clip":
        text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        model = library.CLIPModel(library.CLIPConfig(text_config=text, vision_config=SMALL_VIT)).eval()
    else:
        model = library.ViTForImageClassification(library.ViTConfig(**SMALL_VIT, num_labels=3)).eval()
    model.save_pretrained(folder)
    library.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(folder)

    def features(pixels):
        x = normalize(pixels, MEAN, STD)
        return model.vision_model(x).pooler_output if kind == "clip" else model.vit(x).last_hidden_state[:, 0]

    return {"backbone": f"transformers:{folder}"}, features


@pytest.mark.parametrize("kind", ["beside", "local-dir", "vit", "clip"])
def test_features_are_the_publishers_and_the_statistics_are_printed(daerm, images, tmp_path, kind):
    named, reference = publish(kind, tmp_path / "published")
    flags = [word for name, value in named.items() for word in (f"--{name}", value)]
    printed = daerm("features", tmp_path / "data", *flags, "--image_size", 32, "--output", tmp_path / "f.npz")
    assert printed.count("mean (0.3, 0.4, 0.6) and std (0.2, 0.1, 0.4)") == 1
    expected = reference(pixels_of(images)).detach()
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "f.npz")["x"]), expected, atol=1e-4, rtol=1e-4)

    options = ["--algorithm", "ERM", "--test_envs", 0, "--steps", 1, "--output_dir", tmp_path / "run"]
    daerm("train", tmp_path / "f.npz", *options)
    if kind == "beside":
        (tmp_path / "published/config.json").unlink()
    torch.testing.assert_close(load(tmp_path / "run").preprocess(images), expected, atol=1e-4, rtol=1e-4)


def backbone_output(run, images):
    """What the stored model's backbone gives. Its learning rate was too small to move it."""
    model = load(run)
    x = model.preprocess(images)
    adapted = model.adapt(x)
    backbone = next(layer for layer in adapted.modules() if hasattr(layer, "frozen_statistics"))
    return backbone(x)


@pytest.mark.parametrize("kind, fast", [("beside", False), ("local-dir", False), ("vit", True)])
def test_a_model_opens_and_exports_without_the_publishers_folder(daerm, images, tmp_path, kind, fast):
    named, reference = publish(kind, tmp_path / "published")
    hparams = QUICK | named | {"image_size": 32, "lr": 1e-12, "fast": fast}
    options = ["--test_envs", 0, "--steps", 1, "--workers", 0, "--output_dir", tmp_path / "run"]
    daerm("train", tmp_path / "data", "--hparams", hparams, *options)
    shutil.rmtree(tmp_path / "published")
    found = backbone_output(tmp_path / "run", images)
    torch.testing.assert_close(found, reference(pixels_of(images)), atol=1e-4, rtol=1e-4)
    if kind == "vit":
        daerm("export", tmp_path / "run", "--support", tmp_path / "data/a", "--output", tmp_path / "site.pt2")


def test_a_cached_pretraining_is_not_used_with_other_statistics(daerm, images, tmp_path):
    named, _ = publish("beside", tmp_path / "published")
    options = ["--test_envs", 0, "--steps", 1, "--workers", 0, "--hparams", QUICK | named | {"image_size": 32}]
    daerm("train", tmp_path / "data", *options, "--output_dir", tmp_path / "first")
    (tmp_path / "published/config.json").unlink()
    assert "Using the cached" not in daerm("train", tmp_path / "data", *options, "--output_dir", tmp_path / "second")


@pytest.mark.parametrize("kind, algorithm", [("beside", "ERM"), ("vit", "DAERM")])
def test_a_domainbed_job_names_its_network_once_and_keeps_its_config(stock_train, images, tmp_path, kind, algorithm):
    named, reference = publish(kind, tmp_path / "published")
    x = Preprocessing((3, 32, 32), normalised=True).finish(pixels_of(images))
    domains = [torch.utils.data.TensorDataset(part, torch.arange(10) % 2) for part in x.split(10)]
    run = stock_train(domains, algorithm, QUICK | named | {"lr": 1e-12}, steps=1)
    assert (run / "out.txt").read_text().count("pretrained, with") == 1
    shutil.rmtree(tmp_path / "published")
    torch.testing.assert_close(backbone_output(run, images), reference(pixels_of(images)), atol=1e-4, rtol=1e-4)


def test_mlp_depth_1_leaves_vectors_as_they_are():
    x = torch.randn(3, 7)
    assert torch.equal(make_backbone((7,), Settings.read({"mlp_depth": 1}))(x), x)


@pytest.mark.parametrize("algorithm", ["ERM", "CORAL"])
def test_mlp_depth_1_is_a_linear_probe_for_domainbeds_algorithms(stock_train, algorithm):
    run = stock_train("RotatedDigits", algorithm, {"mlp_depth": 1}, steps=1)
    state = read_torch_file(run / "model.pkl")["model_dict"]
    assert {tuple(tensor.shape) for tensor in state.values()} == {(10, 196), (10,)}
    assert "a linear probe" in (run / "out.txt").read_text()
    x = torch.randn(4, 196)
    torch.testing.assert_close(load(run).adapt(x)(x), x @ state["classifier.weight"].T + state["classifier.bias"])


@pytest.mark.parametrize("has_bf16", [False, True])
def test_fast_features_take_bfloat16_where_it_is_quicker_and_predicting_does_the_same(
    daerm, images, tmp_path, monkeypatch, has_bf16
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16, raising=False)
    named, reference = publish("local-dir", tmp_path / "published")
    flags = ["--backbone", named["backbone"], "--image_size", 32, "--device", "cpu", "--output", tmp_path / "f.npz"]
    assert ("Computing in bfloat16" in daerm("features", tmp_path / "data", "--fast", *flags)) == has_bf16
    found = torch.from_numpy(np.load(tmp_path / "f.npz")["x"])
    exact = reference(pixels_of(images)).detach()
    assert torch.cosine_similarity(found, exact).min() > 0.999
    assert torch.allclose(found, exact, atol=1e-4) != has_bf16

    daerm("train", tmp_path / "f.npz", "--algorithm", "ERM", "--steps", 1, "--output_dir", tmp_path / "run")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not has_bf16)  # on another machine
    torch.testing.assert_close(load(tmp_path / "run").preprocess(images[:10]), found[:10], atol=1e-4, rtol=1e-4)
