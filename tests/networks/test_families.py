"""A backbone is its publisher's network, whatever its family and wherever it is built."""

import inspect
import json
import re
import warnings

import pytest
import timm
import torch
from safetensors.torch import save_file

from domainbed_daerm import DaermError
from domainbed_daerm.data.identity import weights_digest
from domainbed_daerm.data.preprocessing import Preprocessing
from domainbed_daerm.networks.backbones import IMAGENET, expected_statistics, with_backbone_config, without_weights
from domainbed_daerm.networks.choice import make_backbone
from domainbed_daerm.settings.declared import Settings

SHAPE = (3, 32, 32)
VIT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
STAGES = {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}
CVT = {"embed_dim": [8, 8, 8], "num_heads": [1, 1, 1], "depth": [1, 2, 3]}
TIMM = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.3, 0.4, 0.6], "std": [0.2, 0.1, 0.4]}}


def pooled(model, x):
    return model(x).pooler_output.flatten(1)


def input_of_classifier(model, x):
    seen = []
    head = model.timm_model.get_classifier() if hasattr(model, "timm_model") else model.classifier
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(x)
    return seen[0].flatten(1)


# A class, its config, the options of its constructor, and its own way from pixels to features.
FAMILIES = {
    "ViTModel": (VIT, {}, pooled),
    "ViTModel without a pooler": (VIT, {"add_pooling_layer": False}, lambda m, x: m(x).last_hidden_state[:, 0]),
    "DeiTForImageClassification": (VIT, {}, input_of_classifier),
    "BeitForImageClassification": (VIT, {}, input_of_classifier),
    "Dinov2Model": (VIT, {}, pooled),
    "Dinov2WithRegistersModel": (VIT, {}, pooled),
    "DINOv3ViTModel": (VIT, {}, pooled),
    "DINOv3ConvNextModel": (STAGES, {}, pooled),
    "CLIPVisionModel": (VIT, {}, pooled),
    "SiglipModel": ({"vision_config": VIT, "text_config": TEXT}, {}, lambda m, x: pooled(m.vision_model, x)),
    "SwinForImageClassification": (SWIN, {}, input_of_classifier),
    "ConvNextV2ForImageClassification": (STAGES, {}, input_of_classifier),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8}, {}, input_of_classifier),
    "MobileNetV2ForImageClassification": ({"depth_multiplier": 0.25}, {}, input_of_classifier),
    "CvtModel": (CVT, {}, lambda m, x: m(x).cls_token_value[:, 0]),
    "TimmWrapperModel": (TIMM, {}, pooled),
    "TimmWrapperForImageClassification": (TIMM, {}, input_of_classifier),
}


def publish(family, folder):
    library = pytest.importorskip("transformers")
    arguments, options, _ = FAMILIES[family]
    model_class = getattr(library, family.split()[0])
    model = model_class(model_class.config_class(**json.loads(json.dumps(arguments))), **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # so that they pass a signal on
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
    if "Siglip" not in family:
        model(torch.randn(16, *SHAPE))
    model.save_pretrained(folder)
    if arguments is not TIMM:
        library.ViTImageProcessor(image_mean=[0.3, 0.4, 0.6], image_std=[0.2, 0.1, 0.4]).save_pretrained(folder)
    return model.eval()


def rebuilt(backbone, settings, shape=SHAPE):
    """As a stored model's is."""
    with without_weights():
        again = make_backbone(shape, settings)
    again.load_state_dict(backbone.state_dict())
    return again.eval()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_features_of_each_family_are_its_own(family, tmp_path):
    model = publish(family, tmp_path)
    pixels = torch.rand(3, *SHAPE)
    mean, std = (torch.tensor(values)[:, None, None] for values in ([0.3, 0.4, 0.6], [0.2, 0.1, 0.4]))
    expected = FAMILIES[family][2](model, (pixels - mean) / std)
    assert expected.std(0).max() > 1e-4  # they depend on the picture

    settings = with_backbone_config(Settings.read({"backbone": f"transformers:{tmp_path}"}))
    backbone = make_backbone(SHAPE, settings).eval()
    x = Preprocessing(SHAPE, normalised=True).finish(pixels)
    torch.testing.assert_close(backbone(x), expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(rebuilt(backbone, settings)(x), backbone(x), atol=1e-4, rtol=1e-4)


def test_a_revision_is_asked_for_and_its_shards_give_the_digest(tmp_path, monkeypatch):
    """The hub's cache is laid out by hand, so that nothing is downloaded."""
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--lab--net"
    (repository / "refs").mkdir(parents=True)
    models = {}
    for branch, commit in {"main": "a" * 40, "first": "b" * 40}.items():
        (repository / "refs" / branch).write_text(commit)
        folder = repository / "snapshots" / commit
        models[branch] = publish("ViTModel", folder)
    (folder / "model.safetensors").unlink()
    models["first"].save_pretrained(folder, max_shard_size="8kB")

    digests = set()
    for name, branch in {"lab/net": "main", "lab/net@first": "first", f"lab/net@{'b' * 40}": "first"}.items():
        settings = Settings.read({"backbone": f"transformers:{name}"})
        found = make_backbone(SHAPE, settings).network.encoder.embeddings.cls_token
        assert torch.equal(found, models[branch].embeddings.cls_token)
        digests.add(weights_digest(settings))
    assert len(digests) == 2 and None not in digests
    with pytest.raises(DaermError, match="lab/net@gone"):
        weights_digest(Settings.read({"backbone": "transformers:lab/net@gone"}))


def test_an_older_name_of_timms_has_the_statistics_of_the_model_that_it_builds(monkeypatch):
    """timm's builder is cut short, and gives the configuration that it would have built the model with."""

    class Resolved(Exception):
        pass

    resolve = timm.models._builder.resolve_pretrained_cfg

    def stop_at_the_configuration(*args, **kwargs):
        raise Resolved(resolve(*args, **kwargs))

    monkeypatch.setattr(timm.models._builder, "resolve_pretrained_cfg", stop_at_the_configuration)
    others = 0
    for name, present in timm.models.get_deprecated_models().items():
        if present not in timm.list_models(include_tags=True):
            continue  # timm cannot build it either
        with warnings.catch_warnings(), pytest.raises(Resolved) as resolved:
            warnings.simplefilter("ignore")
            timm.create_model(name)
        config = resolved.value.args[0]
        statistics = (tuple(config.mean), tuple(config.std))
        assert expected_statistics(Settings.read({"backbone": name})) == statistics, name
        others += statistics != IMAGENET
    assert others > 30


def test_a_model_that_was_stored_with_an_older_name_keeps_the_statistics_that_it_was_trained_with():
    with without_weights():
        assert expected_statistics(Settings.read({"backbone": "xception"})) == IMAGENET


def test_a_stored_fbnet_has_the_batch_norms_of_the_pretrained_one(tmp_path):
    save_file(timm.create_model("fbnetc_100").state_dict(), tmp_path / "w.safetensors")
    settings = Settings.read({"backbone": "fbnetc_100", "backbone_weights": str(tmp_path / "w.safetensors")})
    backbone = make_backbone(SHAPE, settings).eval()
    assert rebuilt(backbone, settings).network.bn1.eps == backbone.network.bn1.eps == 1e-3


def test_timm_builds_no_other_model_differently_when_it_is_pretrained():
    sources = {name: inspect.getsource(timm.models.model_entrypoint(name)) for name in timm.list_models()}
    assert [name for name, source in sources.items() if re.search(r"if (not )?pretrained\b", source)] == ["fbnetc_100"]
