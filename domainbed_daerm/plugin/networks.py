"""Makes `backbone` apply to every algorithm of a job, so that baselines stay comparable."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from ..networks.backbones import IMAGENET, freeze_statistics, with_backbone_config
from ..networks.choice import (
    as_asked,
    described_network,
    is_large,
    is_large_colour,
    is_normalised,
    make_backbone,
    normalisation_in_words,
)
from ..settings.declared import ANY_JOB, DECLARED, FOR_ANY_ALGORITHM, Settings, data_settings, names_in
from ..variants.registry import reject_typos
from .fit import NEEDS, imported_package, words
from .script import script_args

MLP = ("mlp_width", "mlp_depth", "mlp_dropout")
_DOMAINBED_SIZES = ((28, 28), (32, 32), (224, 224))
_announced_job: object = None  # the arguments of the last job whose network was printed


def extend(module: ModuleType) -> None:
    """Wrap `domainbed.networks.Featurizer`, from which every algorithm gets its backbone."""
    original = module.Featurizer

    @functools.wraps(original)
    def featurizer(input_shape: Sequence[int], hparams: Mapping[str, Any], *args: Any, **kwargs: Any) -> nn.Module:
        shape = tuple(input_shape)
        settings = job_settings(without_theirs(hparams))
        if settings.backbone is not None:
            record_normalisation(shape, hparams)
            settings = job_settings(without_theirs(hparams))  # now with its `backbone_config`
            announce_network(shape, hparams)
            return _as_resnet(make_backbone(shape, settings), module.ResNet, {"freeze_bn": True, **hparams})

        hparams = _without_discriminators_draws(hparams)
        # With a depth of 1, DomainBed's MLP would still have two layers.
        if len(shape) == 1 and (settings.table_network or hparams.get("mlp_depth") == 1):
            sizes = {name: hparams[name] for name in MLP if name in hparams}
            return make_backbone(shape, dataclasses.replace(settings, **sizes))
        try:
            backbone = original(input_shape, hparams, *args, **kwargs)
        except NotImplementedError:
            # DomainBed has networks for three image sizes, and an added dataset may have another.
            if shape[1:] in _DOMAINBED_SIZES or hparams.get("vit"):
                raise
            if not is_large(shape):
                return make_backbone(shape, settings)
            backbone = module.ResNet(shape, hparams)
        return as_asked(backbone, shape, settings)

    vars(module)["Featurizer"] = featurizer


def job_settings(hparams: Mapping[str, Any]) -> Settings:
    """The settings that decide a job's inputs and backbone. A key that looks like a typo of one is refused."""
    checkouts_own_words = words(imported_package(), *NEEDS)
    reject_typos(hparams.keys() - checkouts_own_words, [*names_in(ANY_JOB), *FOR_ANY_ALGORITHM])
    return data_settings(hparams)


def without_theirs(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """`hparams` without the keys, such as `image_size`, that a fork's networks or datasets read as their own."""
    theirs = words(imported_package(), "networks", "datasets").intersection(names_in(ANY_JOB))
    return {name: value for name, value in hparams.items() if name not in theirs}


def record_normalisation(shape: Sequence[int], hparams: Any, our_data: bool = False) -> None:
    """Put into the job's `hparams`, and so into its model.pkl, what `load` must know about the backbone's inputs.

    Those are `backbone_config` and `normalise_all`, where they have an effect. `load` takes a model.pkl without the
    second for one whose small or grey images were not normalised.
    """
    if hparams.get("backbone") and not our_data:
        backbone_config = with_backbone_config(data_settings(without_theirs(hparams))).backbone_config
        if backbone_config:
            hparams["backbone_config"] = backbone_config
    is_ours_to_normalise = hparams.get("backbone") or (our_data and is_large(shape))
    if is_ours_to_normalise and not is_large_colour(shape):  # large colour images are normalised in any case
        hparams.setdefault("normalise_all", True)


def announce_network(shape: Sequence[int], hparams: Mapping[str, Any]) -> None:
    """Print which network the job's inputs get. A job builds several, and this prints once for each job."""
    global _announced_job
    job = script_args()
    if job is None or job is _announced_job:
        return
    _announced_job = job

    settings = job_settings(without_theirs(hparams))
    if settings.backbone is None and is_large(shape):
        print(
            f"Inputs of shape {tuple(shape)} get {_domainbeds_network_in_words(hparams)}; "
            f"they are {normalisation_in_words(IMAGENET) if is_normalised(shape, settings) else 'not normalised'}."
        )
    else:
        depth = hparams.get("mlp_depth", settings.mlp_depth)
        print(described_network(shape, dataclasses.replace(settings, mlp_depth=depth)))


def _domainbeds_network_in_words(hparams: Mapping[str, Any]) -> str:
    if hparams.get("vit"):
        return "DomainBed's DINOv2, pretrained, with the weights from torch.hub"
    if hparams.get("resnet50_augmix"):  # which wins over `resnet18`
        return "DomainBed's ResNet-50, pretrained, with timm's weights resnet50.ram_in1k"
    depth = 18 if hparams.get("resnet18") else 50
    return f"DomainBed's ResNet-{depth}, pretrained, with torchvision's weights"


def _without_discriminators_draws(hparams: Mapping[str, Any]) -> Mapping[str, Any]:
    """DANN and its kin draw the MLP's settings for their discriminator. Their featurizer gets ERM's in their place."""
    drawn = hparams.get("discriminator_only")
    if not drawn:
        return hparams
    restored = dict(hparams)
    for name, value in drawn.items():
        if hparams[name] == value:  # otherwise the user has set it since
            restored[name] = DECLARED[name].default
    return restored


def _as_resnet(backbone: nn.Module, resnet: Any, hparams: Mapping[str, Any]) -> nn.Module:
    """The same layers as an instance of DomainBed's ResNet, whose constructor would download weights.

    Some of its algorithms (URM) insist on that exact type.
    """
    stock = resnet.__new__(resnet)
    vars(stock).update(vars(backbone))
    stock.hparams = hparams
    stock.activation = nn.Identity()
    stock.freeze_bn = functools.partial(freeze_statistics, stock.network)  # its own knows only BatchNorm2d
    return stock
