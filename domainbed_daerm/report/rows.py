"""The rows of a table: which settings had an effect on a run, and so set its row apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..settings.declared import ADAPTIVE, ANY_JOB, DECLARED, LOOP, names_in
from ..storage.models import ADAPTED_KEY, SUPPORT_KEY, TRANSFORM_KEY
from ..variants.registry import all_settings, registered
from .runs import SHORT_DIGEST, Run

# Which of a run's settings had any effect on it.
#
# One --hparams goes to every algorithm of a sweep, and DomainBed draws settings for networks that a job does not
# build. The records list them all. A setting counts as used unless we know that it was not.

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


# Runs of one algorithm with different fixed settings are different rows, labelled by those settings.

INCIDENTAL = {"eval_train_points", "torch_compile"}  # no tabulated number follows from these
# The weights' path need not tell: they are compared by digest where that is possible.
NOT_COMPARED = INCIDENTAL | {"backbone_weights"}
_NEVER_SEARCHED = ("freeze_bn", "data_augmentation", "class_balanced", "resnet18", "resnet50_augmix", "vit", "dinov2")
_WORDS = {"calibrate=auto": "calibrated", "weight_average=true": "averaged"}
Variant = dict[str, str]  # the settings that were fixed and had an effect, each as it is shown


class Rows:
    """The rows of one dataset's tables.

    Parameters
    ----------
    runs
        All runs on that dataset.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        weights = _names_of_weights(runs)
        edited = _edited_algorithms(runs)
        self._variant_of = {run: _variant(run, weights[run], run.algorithm in edited) for run in runs}
        self._add_changed_defaults()
        # One run stands for each row.
        self._rows = list({self._key(run): run for run in sorted(runs, key=lambda run: bool(run.records))}.values())
        self._labels = {self._key(run): self._label(run) for run in self._rows}

    def label(self, run: Run) -> str:
        """The run's row, such as "DAMatch (calibrate=none)"."""
        return self._labels[self._key(run)]

    def baseline(self, run: Run) -> str | None:
        """The row of its algorithm's baseline, or just that one's name if it was not run."""
        kind = registered().get(run.algorithm)
        name = run.baseline or (kind.baseline if kind else None)
        if name is None or name == run.algorithm:
            return None
        return self._nearest(name, run) or name

    def control(self, run: Run) -> str | None:
        """The row that has the run's network and training, and lacks its prototype, if there is one."""
        is_paired = run.algorithm == "DAERM" and run.hparams.get("proto_source") != "none"
        return self._nearest(CONTROL, run) if is_paired else None

    def _add_changed_defaults(self) -> None:
        """Runs that were given the same settings may still differ in a default, as when they are of two releases."""
        given_alike = defaultdict(list)
        for run in self._variant_of:
            given_alike[self._key(run)].append(run)
        for (algorithm, _), runs in given_alike.items():
            settings = {run: recorded_settings(run) for run in runs if run.records}
            changed = differing_names(settings.values()) & _never_drawn(algorithm)
            for run, values in settings.items():
                self._variant_of[run].update({name: _shown(values[name]) for name in changed & values.keys()})

    def _key(self, run: Run) -> tuple[str, frozenset[tuple[str, str]]]:
        return run.algorithm, frozenset(self._variant_of[run].items())

    def _nearest(self, algorithm: str, run: Run) -> str | None:
        """The row of that algorithm whose settings differ least from the run's, and of those the plainest."""
        own = self._variant_of[run]

        def distance(other: Run) -> tuple[int, int, str]:
            variant = self._variant_of[other]
            return len(variant.items() ^ own.items()), len(variant), str(variant)

        nearest = min((other for other in self._rows if other.algorithm == algorithm), key=distance, default=None)
        return None if nearest is None else self.label(nearest)

    def _label(self, run: Run) -> str:
        """It shows each setting that another row takes too but was not given alike, and any that the plugin added."""
        variant = self._variant_of[run]
        telling = set(added_by_plugin(run)).intersection(variant)
        for other in self._rows:
            if other.is_peer:  # it takes no settings
                continue
            shared = used_among(variant, other) if other.algorithm != run.algorithm else variant
            telling.update(name for name in shared if self._variant_of[other].get(name) != variant[name])
        settings = {f"{name}={variant[name]}" for name in telling}
        parts = [word for setting, word in _WORDS.items() if setting in settings] + sorted(settings - _WORDS.keys())
        return f"{run.algorithm} ({', '.join(parts)})" if parts else run.algorithm


def name_in(label: str) -> str:
    """The algorithm in a row's label."""
    return label.partition(" (")[0]


def weights_path(run: Run) -> str | None:
    """The file from which the run read its backbone's weights, if it was given one."""
    path = run.hparams.get("backbone_weights")
    return run.whole_path(path) if path else None


def recorded_settings(run: Run) -> dict[str, Any]:
    """All settings that had an effect on a run that has records."""
    # DomainBed's records have these two only if they were given.
    unstated = {name: DECLARED[name].default for name in ("backbone", "image_size")}
    return unstated | used_among(run.hparams, run)


def differing_names(tables: Iterable[Mapping[str, Any]]) -> set[str]:
    """The settings that have several values in these tables. A table that lacks a name does not differ in it."""
    values = defaultdict(set)
    for table in tables:
        for name, value in table.items():
            values[name].add(_shown(value))
    return {name for name in values if len(values[name]) > 1} - NOT_COMPARED


def _never_drawn(algorithm: str) -> set[str]:
    names = {*names_in(ANY_JOB), *_NEVER_SEARCHED}
    kind = registered().get(algorithm)
    if kind is not None:
        names |= {name for name, setting in kind.declared().items() if setting.draw is None}
    return names


def _edited_algorithms(runs: Sequence[Run]) -> set[str]:
    """Those whose code has changed between two of the runs."""
    versions = Counter(name for name, _ in {(run.algorithm, run.code_digest) for run in runs if run.code_digest})
    return {name for name, count in versions.items() if count > 1}


def _variant(run: Run, weights: str | None, is_edited: bool) -> Variant:
    fixed = used_among(run.given, run)
    if is_edited and run.code_digest:
        fixed["code"] = run.code_digest[:SHORT_DIGEST]
    fixed.pop("backbone_weights", None)
    if weights is not None:
        fixed["backbone_weights"] = weights
    for flag in ("steps", "epochs"):
        if run.args.get(flag):
            fixed[flag] = run.args[flag]
    return {name: _shown(value) for name, value in fixed.items() if name not in INCIDENTAL}


def _shown(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # so that 1.0 and 1 are one variant
    return json.dumps(value)


def _names_of_weights(runs: Sequence[Run]) -> dict[Run, str | None]:
    """A name for each run's weights, which is equal just where the weights are, as far as is known.

    It is their path. Copies with one digest share the first one's, and a file that was overwritten between two
    runs gets each run's digest after it.
    """
    first_paths: dict[str, str | None] = {}
    for run in runs:
        if run.weights_digest is not None:
            first_paths.setdefault(run.weights_digest, weights_path(run))

    def source_of(run: Run) -> tuple[str, str | None]:
        path = first_paths[run.weights_digest] if run.weights_digest else weights_path(run)
        network = [run.hparams.get(name) for name in ("backbone", "resnet18", "resnet50_augmix", "vit")]
        return "" if path else repr(network), path

    digests = defaultdict(set)
    for run in runs:
        if run.weights_digest is not None:
            digests[source_of(run)].add(run.weights_digest)

    names = {}
    for run in runs:
        source = source_of(run)
        name = source[1]
        if run.weights_digest is not None and len(digests[source]) > 1:
            name = f"{name or 'published'}@{run.weights_digest[:SHORT_DIGEST]}"
        names[run] = name
    return names
