"""Makes `backbone` apply to every algorithm of a job, so that baselines stay comparable."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from ..method.networks import make_backbone
from ..method.settings import ANY_JOB, Settings, names_in, reject_near_misses

_DOMAINBED_SIZES = ((28, 28), (32, 32), (224, 224))


def job_settings(hparams: Mapping[str, Any]) -> Settings:
    """The settings that concern any algorithm. The rest of `hparams` is that algorithm's own business."""
    shared = names_in(ANY_JOB)
    reject_near_misses(hparams, shared)
    # Checkouts from before `freeze_bn` always froze, as our default does.
    names = (*shared, "resnet_dropout", "freeze_bn", "data_augmentation")
    return Settings.read({name: hparams[name] for name in names if name in hparams})


def extend(module: ModuleType) -> None:
    original = module.Featurizer

    @functools.wraps(original)
    def featurizer(input_shape: Sequence[int], hparams: Mapping[str, Any], *args: Any, **kwargs: Any) -> nn.Module:
        shape, settings = tuple(input_shape), job_settings(hparams)
        if settings.backbone is not None:
            return _as_resnet(make_backbone(shape, settings), module.ResNet, {"freeze_bn": True, **hparams})
        try:
            return original(input_shape, hparams, *args, **kwargs)
        except NotImplementedError:
            if shape[1:] in _DOMAINBED_SIZES:
                raise
            return make_backbone(shape, settings)  # an added dataset of another size

    vars(module)["Featurizer"] = featurizer


def _as_resnet(backbone: nn.Module, resnet: Any, hparams: Mapping[str, Any]) -> nn.Module:
    """The same layers as an instance of DomainBed's ResNet, whose constructor would download weights.

    Some of its algorithms (URM) insist on that exact type.
    """
    stock = resnet.__new__(resnet)
    vars(stock).update(vars(backbone))
    stock.hparams, stock.activation = hparams, nn.Identity()
    return stock
