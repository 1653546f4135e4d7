"""Every setting, declared once. Registry entries, validation and the docs' table follow from this."""

import difflib
import math
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from .errors import DaermError, choices_hint

# Each adaptive algorithm, and the one of DomainBed's whose hyperparameter draws it shares.
BASELINE_OF = {"DAERM": "ERM", "DAMMD": "MMD", "DACORAL": "CORAL", "DAERMPlus": "ERM"}
ALGORITHM_NAMES = ("ERM", "MMD", "CORAL", *BASELINE_OF)

# Who owns a setting. Only ADAPTIVE ones are added to DomainBed's registry, and only for our algorithms.
DOMAINBED, ADAPTIVE, ANY_JOB, LOOP = "domainbed", "adaptive", "any job", "daerm train"

# DomainBed's own keys that look like typos of ours.
_LOOKALIKES = frozenset({"weight_decay_d", "weight_decay_g", "vit_dropout"})


def _setting(default: Any, scope: str, source: str, meaning: str, **more: Any) -> Any:
    """`more` may hold other defaults (`small`, `plus`, `small_plus`), bounds (`low`, `above`, ...) or `choices`."""
    return field(default=default, metadata={"scope": scope, "source": source, "meaning": meaning, **more})


@dataclass(frozen=True)
class Settings:
    """A job's validated settings. The plain defaults are those for a pretrained backbone."""

    lr: float = _setting(5e-5, DOMAINBED, "A", "Learning rate of the main phase.", small=1e-3, above=0)
    batch_size: int = _setting(32, DOMAINBED, "A", "Inputs per domain in a main step.", small=64, low=1)
    weight_decay: float = _setting(0.0, DOMAINBED, "A", "Weight decay of the main phase.", low=0)
    resnet_dropout: float = _setting(0.0, DOMAINBED, "A", "Dropout on a pretrained backbone.", low=0, below=1)
    mmd_gamma: float = _setting(1.0, DOMAINBED, "A", "Weight of the MMD or CORAL penalty.", low=0)
    class_balanced: bool = _setting(False, DOMAINBED, "DomainBed", "Draw every class equally often.")
    data_augmentation: bool = _setting(True, DOMAINBED, "DomainBed", "Augment large training images.")
    freeze_bn: bool = _setting(True, DOMAINBED, "A", "Keep a pretrained backbone's batch-norm statistics.")
    nonlinear_classifier: bool = _setting(False, DOMAINBED, "DomainBed", "Three layers in place of the last.")
    mlp_width: int = _setting(256, DOMAINBED, "DomainBed", "Width of the network for vectors.", low=1)
    mlp_depth: int = _setting(3, DOMAINBED, "DomainBed", "Its number of layers.", low=2)
    mlp_dropout: float = _setting(0.0, DOMAINBED, "DomainBed", "Its dropout.", low=0, below=1)

    proto_steps: int = _setting(1000, ADAPTIVE, "A; small: ours", "Pretraining steps.", small=300, plus=0, low=0)
    proto_domains: int = _setting(4, ADAPTIVE, "A", "Domains per pretraining step, or all if fewer.", low=2)
    proto_batch_size: int = _setting(32, ADAPTIVE, "A", "Inputs per domain in a pretraining step.", low=2)
    proto_support_frac: float = _setting(
        0.5, ADAPTIVE, "A", "Share of those that builds the prototype.", above=0, below=1
    )
    proto_lr: float = _setting(1e-6, ADAPTIVE, "A; small: ours", "Pretraining learning rate.", small=1e-3, above=0)
    proto_weight_decay: float = _setting(1e-5, ADAPTIVE, "A", "Pretraining weight decay.", low=0)
    proto_dim: int | None = _setting(None, ADAPTIVE, "F", "Prototype size; null: backbone width / 4.", plus=128, low=1)
    proto_points: int = _setting(500, ADAPTIVE, "F", "Most inputs averaged into a prototype.", low=1)
    proto_mixup: bool = _setting(True, ADAPTIVE, "F", "Add blends of two domains to each pretraining step.")
    proto_standardize: bool = _setting(True, ADAPTIVE, "ours", "Centre and scale by the training prototypes.")
    bottleneck_dim: int = _setting(1024, ADAPTIVE, "F; small: ours", "Bottleneck width.", small=512, low=1)

    proto_scale: float = _setting(
        1.0, ADAPTIVE, "ours", "Spread after standardising; 0 is a control.", small=2.0, plus=2.5, low=0
    )
    proto_on_inputs: bool = _setting(
        False, ADAPTIVE, "ours", "With no pretrained backbone, Φ projects the inputs themselves.", plus=True
    )
    proto_gain: bool = _setting(False, ADAPTIVE, "ours", "The prototype also scales the bottleneck.", plus=True)
    proto_redraw: int = _setting(
        0, ADAPTIVE, "ours", "Rebuild prototypes from this many points each step; 0: never.", plus=8, low=0
    )
    centred_scale: float | None = _setting(
        None, ADAPTIVE, "ours", "Centre the features, then multiply them by this; null: neither.", plus=3.0, above=0
    )
    virtual_domains: float = _setting(
        0.0, ADAPTIVE, "ours", "Chance that a main step blends a domain with another.", small_plus=0.5, low=0, high=1
    )
    weight_average: bool = _setting(False, ADAPTIVE, "ours", "Predict with a running mean of weights.", plus=True)
    bf16: bool = _setting(False, ADAPTIVE, "ours", "Run the networks in bfloat16. Changes the arithmetic.")
    torch_compile: bool = _setting(False, ADAPTIVE, "ours", "Train through torch.compile.")

    backbone: str | None = _setting(None, ANY_JOB, "ours", "A timm model, in place of the usual network.")
    backbone_weights: str | None = _setting(None, ANY_JOB, "ours", "A local file with that model's weights.")
    image_size: int | None = _setting(
        None, ANY_JOB, "ours", "Side to which your own images are resized; null: by their size.", low=8, high=1024
    )
    digits_as_images: bool = _setting(False, ANY_JOB, "ours", "RotatedDigits as 28x28 images, not vectors.")
    eval_train_points: int | None = _setting(
        None, ANY_JOB, "ours", "Score only this many of a training domain's `in` split; null: all.", low=1
    )

    optimizer: str = _setting("adam", LOOP, "A", "Optimiser of both phases.", choices=("adam", "sgd"))
    momentum: float = _setting(0.9, LOOP, "ours", "SGD's momentum.", low=0, below=1)
    lr_schedule: str = _setting(
        "constant", LOOP, "ours", "`step` divides by 10 after each third.", choices=("constant", "cosine", "step")
    )
    warmup_frac: float = _setting(0.0, LOOP, "ours", "Share of a phase spent warming up.", low=0, below=1)
    domains_per_step: int | None = _setting(None, LOOP, "ours", "Domains drawn per main step; null: all.", low=1)

    @classmethod
    def read(cls, hparams: Mapping[str, Any], algorithm: str = "ERM", small: bool = False) -> "Settings":
        """Validate `hparams` and fill in defaults. Keys that are not ours pass, unless they look like typos."""
        reject_near_misses(hparams, DECLARED)
        given = {name: checked(name, value) for name, value in hparams.items() if name in DECLARED}
        settings = cls(**{**defaults(algorithm, small), **given})
        if settings.backbone_weights is not None and settings.backbone is None:
            raise DaermError("backbone_weights is set but backbone is not. Name the timm model that they belong to.")
        return settings


DECLARED = {declared.name: declared for declared in fields(Settings)}


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether inputs of this shape get a network that is trained from scratch."""
    return len(shape) == 1 or max(shape[1:]) <= 64


def names_in(scope: str) -> list[str]:
    return [name for name, declared in DECLARED.items() if declared.metadata["scope"] == scope]


def defaults(algorithm: str, small: bool) -> dict[str, Any]:
    chosen = {name: declared.default for name, declared in DECLARED.items()}
    plus = algorithm == "DAERMPlus"
    for variant, applies in (("small", small), ("plus", plus), ("small_plus", small and plus)):
        chosen |= {name: d.metadata[variant] for name, d in DECLARED.items() if applies and variant in d.metadata}
    return chosen


def reject_near_misses(keys: Iterable[str], ours: Iterable[str]) -> None:
    """DomainBed ignores unknown keys, so a typo would quietly run the default."""
    names = list(ours)
    for key in set(keys) - DECLARED.keys() - _LOOKALIKES:
        plain = str(key).lower().replace("-", "_").strip()
        same_family = plain.startswith("proto") and "proto_steps" in names
        if same_family or difflib.get_close_matches(plain, names, cutoff=0.82):
            raise DaermError(f"Unknown setting {key!r}. {choices_hint(plain, names)}")


def checked(name: str, value: Any) -> Any:
    """`value` as a plain Python value, if the setting allows it."""
    kind, *nullable = typing.get_args(DECLARED[name].type) or (DECLARED[name].type,)
    limits = DECLARED[name].metadata
    if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
        value = value.item()
    if value is None and nullable:
        return None
    if kind is bool:
        fits = isinstance(value, int) and value in (0, 1)
    elif kind is str:
        fits = isinstance(value, str) and value != "" and value in limits.get("choices", [value])
    else:
        fits = _is_number(value) and (kind is float or value == int(value)) and _within(value, limits)
    if not fits:
        raise DaermError(f"{name} must be {allowed(name)}, not {value!r}. ({limits['meaning']})")
    return kind(value)


def allowed(name: str) -> str:
    """The values that a setting takes, in words."""
    kind, *nullable = typing.get_args(DECLARED[name].type) or (DECLARED[name].type,)
    limits = DECLARED[name].metadata
    if "choices" in limits:
        return " or ".join(limits["choices"])
    signs = {"low": ">=", "above": ">", "high": "<=", "below": "<"}
    bounds = " and ".join(f"{sign} {limits[key]}" for key, sign in signs.items() if key in limits)
    noun = {bool: "true or false", int: "an integer", float: "a number", str: "text"}[kind]
    return f"{noun} {bounds}".strip() + (", or null" if nullable else "")


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 2**62  # NaN fails too


def _within(value: float, limits: Mapping[str, Any]) -> bool:
    closed = limits.get("low", -math.inf) <= value <= limits.get("high", math.inf)
    return closed and limits.get("above", -math.inf) < value < limits.get("below", math.inf)
