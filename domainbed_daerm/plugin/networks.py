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


def extend(module: ModuleType) -> None:
    """Wrap `domainbed.networks.Featurizer`, from which every algorithm gets its backbone."""
    original = module.Featurizer

    @functools.wraps(original)
    def featurizer(input_shape: Sequence[int], hparams: Mapping[str, Any], *args: Any, **kwargs: Any) -> nn.Module:
        shape = tuple(input_shape)
        settings = job_settings(without_theirs(hparams))
        if settings.backbone is not None:
            record_normalisation(shape, hparams)
            return _as_resnet(make_backbone(shape, settings), module.ResNet, {"freeze_bn": True, **hparams})

        hparams = _without_discriminators_draws(hparams)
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
    reject_typos(hparams.keys() - checkouts_own_words, names_in(ANY_JOB))
    return data_settings(hparams)


def without_theirs(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """`hparams` without the keys, such as `image_size`, that a fork's networks or datasets read as their own."""
    theirs = words(imported_package(), "networks", "datasets").intersection(names_in(ANY_JOB))
    return {name: value for name, value in hparams.items() if name not in theirs}


def record_normalisation(shape: Sequence[int], hparams: Any, our_data: bool = False) -> None:
    """Put `normalise_all` into the job's `hparams` where it has an effect, so that model.pkl holds it.

    `load` takes a model.pkl without it for one whose small or grey images were not normalised.
    """
    is_ours_to_normalise = hparams.get("backbone") or (our_data and is_large(shape))
    if is_ours_to_normalise and not is_large_colour(shape):  # large colour images are normalised in any case
        hparams.setdefault("normalise_all", True)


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
