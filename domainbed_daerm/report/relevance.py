"""Which of a run's settings had any effect on it.

One --hparams goes to every algorithm of a sweep, and DomainBed draws settings for networks that a job does not
build. The records list them all. A setting counts as used unless we know that it was not.
"""

from collections.abc import Mapping
from typing import Any

from ..algorithm.registry import all_settings, registered
from ..settings.declared import ADAPTIVE, DECLARED, LOOP, names_in
from ..storage.models import ADAPTED_KEY, SUPPORT_KEY, TRANSFORM_KEY
from .runs import Run

CONTROL = "DAControl"

_ADVERSARIAL = "lambda d_steps_per_g_step grad_penalty beta1 lr_g lr_d weight_decay_g weight_decay_d"
_IRM = "irm_lambda irm_penalty_anneal_iters"
_BOTTLENECK = "ib_lambda ib_penalty_anneal_iters"
_CAD = "lmbda temperature is_normalized is_project is_flipped"
# The settings that each of DomainBed's algorithms has for itself. A test holds this to DomainBed's registry.
STOCK_SETTINGS = {
    "ADRMX": "cnt_lambda dclf_lambda disc_lambda rmxd_lambda d_steps_per_g_step beta1",
    "ANDMask": "tau",
    "ARM": "",
    "CAD": _CAD,
    "CDANN": _ADVERSARIAL,
    "CORAL": "mmd_gamma",
    "CausIRL_CORAL": "mmd_gamma",
    "CausIRL_MMD": "mmd_gamma",
    "CondCAD": _CAD,
    "DANN": _ADVERSARIAL,
    "EQRM": "eqrm_quantile eqrm_burnin_iters eqrm_lr",
    "ERM": "",
    "ERMPlusPlus": "linear_lr",
    "Fish": "meta_lr",
    "Fishr": "lambda penalty_anneal_iters ema",
    "GroupDRO": "groupdro_eta",
    "IB_ERM": _BOTTLENECK,
    "IB_IRM": f"{_IRM} {_BOTTLENECK}",
    "IGA": "penalty",
    "IRM": _IRM,
    "MLDG": "mldg_beta n_meta_test",
    "MMD": "mmd_gamma",
    "MTL": "mtl_ema",
    "Mixup": "mixup_alpha",
    "RDM": "rdm_lambda rdm_penalty_anneal_iters variance_weight rdm_lr",
    "RSC": "rsc_f_drop_factor rsc_b_drop_factor",
    "SANDMask": "tau k",
    "SD": "sd_reg",
    "SagNet": "sag_w_adv",
    "SelfReg": "",
    "TRM": "cos_lambda iters groupdro_eta",
    "Transfer": "t_lambda delta d_steps_per_g weight_decay_d gda beta1 lr_d",
    "URM": "urm urm_adv_lambda urm_discriminator_label_smoothing urm_discriminator_optimizer "
    "urm_discriminator_hidden_layers urm_generator_output urm_discriminator_lr",
    "VREx": "vrex_lambda vrex_penalty_anneal_iters",
}
_ALL_STOCK_SETTINGS = frozenset(" ".join(STOCK_SETTINGS.values()).split())
_OF_VECTORS = {"standardize", "screen_columns"}
_WITH_MLP_DISCRIMINATOR = ("DANN", "CDANN", "ADRMX")

# Of the adaptive algorithms' settings, these also act on the baselines of `daerm train`.
_NEED_NO_PROTOTYPE = {"weight_average", "average_power", "calibrate", "virtual_domains", "bf16", "torch_compile"}
_NEED_NO_PROTOTYPE |= {"proto_points", "class_mix", "matched_domains", "rehearsal_steps"}  # details of `calibrate`
_OF_PRETRAINING = {"proto_domains", "proto_batch_size", "proto_support_frac", "proto_lr", "proto_weight_decay"}
_OF_PRETRAINING |= {"proto_mixup", "proto_blends"}
_OF_VIT = {"vit_dropout", "vit_attn_tune", "dinov2"}
_CHOOSE_RESNET = {"resnet18", "resnet50_augmix"}
_OF_RESNET = {"resnet_dropout", "freeze_bn"}
_OF_MLP = {"mlp_width", "mlp_depth", "mlp_dropout"}
_SMALL_DATASETS = ("RotatedDigits", "RotatedMNIST", "ColoredMNIST", "Debug28")


def used_among(hparams: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """Those of `hparams` that had an effect on the run."""
    ignored = _ignored_by_algorithm(run) | _ignored_by_network(run) | _switched_off(run.hparams)
    return {name: value for name, value in hparams.items() if name not in ignored}


def added_by_plugin(run: Run) -> list[str]:
    """The settings of ours that took effect on one of DomainBed's own algorithms."""
    if not run.hparams.get(ADAPTED_KEY):
        return []
    names = []
    if run.hparams["calibrate"] != "none":
        names += ["calibrate", "class_mix", "proto_points", "rehearsal_steps"]
    if run.hparams["weight_average"]:
        names += ["weight_average", "average_power"]
    return names


def _ignored_by_algorithm(run: Run) -> set[str]:
    kind = registered().get(run.algorithm)
    is_adaptive = kind is not None and kind.name != kind.baseline
    if not is_adaptive and run.algorithm not in STOCK_SETTINGS:
        return set()  # somebody's own algorithm may read any of them
    if kind is not None and not kind.__module__.startswith("domainbed_daerm."):
        # So may a user's subclass, but for the settings that other registered classes declare for themselves.
        return all_settings().keys() - kind.declared().keys()

    stock_name = kind.baseline if kind is not None else run.algorithm
    of_other_algorithms = _ALL_STOCK_SETTINGS | (all_settings().keys() - DECLARED.keys())
    ignored = set(of_other_algorithms).difference(STOCK_SETTINGS.get(stock_name, "").split())
    if run.algorithm == CONTROL:
        ignored |= {"proto_steps", "proto_source"} | _OF_PRETRAINING
    if is_adaptive:
        return ignored
    if run.is_from_domainbed:
        ignored.update(names_in(ADAPTIVE), names_in(LOOP))
        ignored.difference_update(added_by_plugin(run))
        if run.hparams.get("fast"):
            ignored.remove("bf16")
    else:
        ignored.update(set(names_in(ADAPTIVE)) - _NEED_NO_PROTOTYPE)
        if run.hparams.get("calibrate", "none") == "none":
            ignored.add("proto_points")
    return ignored


def _ignored_by_network(run: Run) -> set[str]:
    of_unused_mlp = set() if run.algorithm in _WITH_MLP_DISCRIMINATOR else _OF_MLP
    if run.hparams.get("backbone"):
        return {"vit"} | _OF_VECTORS | _OF_VIT | _CHOOSE_RESNET | of_unused_mlp
    if _is_trained_from_scratch(run):
        of_vectors = _OF_VECTORS if _has_small_images(run) else set()
        return {"vit"} | _OF_VIT | _CHOOSE_RESNET | _OF_RESNET | of_vectors
    if run.hparams.get("vit"):
        return _OF_VECTORS | _CHOOSE_RESNET | _OF_RESNET
    return _OF_VECTORS | _OF_VIT


def _has_small_images(run: Run) -> bool:
    """For a run that is trained from scratch. The records tell only for the built-in datasets."""
    if run.args["dataset"] == "RotatedDigits":
        return bool(run.hparams.get("digits_as_images"))
    return run.args["dataset"] in _SMALL_DATASETS


def _is_trained_from_scratch(run: Run) -> bool:
    """For a run that names no backbone."""
    if not run.is_from_domainbed:
        return bool(run.records)  # `daerm train` records the name of every pretrained network
    if run.args["dataset"] in _SMALL_DATASETS or "discriminator_only" in run.hparams:
        return True
    # The plugin adds the MLP's settings to the registry for an added dataset of vectors or small images.
    added = _OF_MLP.intersection(run.hparams) - run.given.keys()
    return bool(added) and run.algorithm not in _WITH_MLP_DISCRIMINATOR


def _switched_off(hparams: Mapping[str, Any]) -> set[str]:
    """The details of a step that another setting has turned off."""
    ignored = {"discriminator_only", ADAPTED_KEY, SUPPORT_KEY, TRANSFORM_KEY}  # the plugin's own notes
    if hparams.get("proto_steps") == 0 and hparams.get("proto_source") != "mean":
        ignored |= _OF_PRETRAINING
    if hparams.get("weight_average") is False:
        ignored.add("average_power")
    if hparams.get("calibrate") == "none":
        ignored |= {"class_mix", "matched_domains"}
    if hparams.get("calibrate", "auto") != "auto":
        ignored.add("rehearsal_steps")
    if hparams.get("optimizer") == "adam":
        ignored.add("momentum")
    return ignored
