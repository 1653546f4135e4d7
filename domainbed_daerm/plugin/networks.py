"""Makes `backbone` apply to every algorithm of a job, so that baselines stay comparable."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from ..method.algorithms.registry import reject_typos
from ..networks.backbones import freeze_statistics
from ..networks.choice import as_asked, is_large, is_large_colour, make_backbone
from ..settings.declared import ANY_JOB, DECLARED, Settings, data_settings, names_in
from .fit import NEEDS, imported_package, words

_DOMAINBED_SIZES = ((28, 28), (32, 32), (224, 224))


def job_settings(hparams: Mapping[str, Any]) -> Settings:
    theirs = words(imported_package(), *NEEDS)
    reject_typos(hparams.keys() - theirs, names_in(ANY_JOB))
    return data_settings(hparams)


def without_theirs(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A fork's networks or datasets may have a setting of their own under one of our names, such as `image_size`."""
    theirs = words(imported_package(), "networks", "datasets").intersection(names_in(ANY_JOB))
    return {name: value for name, value in hparams.items() if name not in theirs}


def record_normalisation(shape: Sequence[int], hparams: Any, our_data: bool = False) -> None:
    """Where `normalise_all` has an effect, model.pkl must hold it, or `load` would take it for false."""
    if (hparams.get("backbone") or (our_data and is_large(shape))) and not is_large_colour(shape):
        hparams.setdefault("normalise_all", True)


def extend(module: ModuleType) -> None:
    original = module.Featurizer

    @functools.wraps(original)
    def featurizer(input_shape: Sequence[int], hparams: Mapping[str, Any], *args: Any, **kwargs: Any) -> nn.Module:
        shape, settings = tuple(input_shape), job_settings(without_theirs(hparams))
        if settings.backbone is not None:
            record_normalisation(shape, hparams)
            return _as_resnet(make_backbone(shape, settings), module.ResNet, {"freeze_bn": True, **hparams})
        if drawn := hparams.get("discriminator_only"):
            hparams = {**hparams, **{k: DECLARED[k].default for k, value in drawn.items() if hparams[k] == value}}
        try:
            backbone = original(input_shape, hparams, *args, **kwargs)
        except NotImplementedError:
            if shape[1:] in _DOMAINBED_SIZES or hparams.get("vit"):
                raise
            if not is_large(shape):  # an added dataset of another size
                return make_backbone(shape, settings)
            backbone = module.ResNet(shape, hparams)
        return as_asked(backbone, shape, settings)

    vars(module)["Featurizer"] = featurizer


def _as_resnet(backbone: nn.Module, resnet: Any, hparams: Mapping[str, Any]) -> nn.Module:
    """The same layers as an instance of DomainBed's ResNet, whose constructor would download weights.

    Some of its algorithms (URM) insist on that exact type.
    """
    stock = resnet.__new__(resnet)
    vars(stock).update(vars(backbone))
    stock.hparams, stock.activation = hparams, nn.Identity()
    stock.freeze_bn = functools.partial(freeze_statistics, stock.network)  # its own knows only BatchNorm2d
    return stock
