"""Every setting, declared once. Registry entries, validation, the search and the docs' table follow from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ..core.errors import DaermError
from .validation import declarations, declare

# Who owns a setting. Only ADAPTIVE ones are added to DomainBed's registry, and only for our algorithms.
DOMAINBED, ADAPTIVE, ANY_JOB, LOOP = "domainbed", "adaptive", "any job", "daerm train"
_shared, _adaptive = partial(declare, scope=DOMAINBED, source="DomainBed"), partial(declare, scope=ADAPTIVE)
_any_job, _loop = partial(declare, scope=ANY_JOB), partial(declare, scope=LOOP)


def _searched(default: Any, meaning: str, draw: Any, small_draw: Any = None, **details: Any) -> Any:
    """The draws are DomainBed's, which a test holds them to."""
    return _shared(default, meaning, draw=draw, small_draw=small_draw, source="A", **details)


def _power(base: int, low: float, high: float, kind: type = float) -> Any:
    return lambda rng: kind(base ** rng.uniform(low, high))


@dataclass(frozen=True)
class Settings:
    """A job's validated settings. The plain defaults are those for a pretrained backbone."""

    lr: float = _searched(5e-5, "Main learning rate.", _power(10, -5, -3.5), _power(10, -4.5, -2.5), small=1e-3, gt=0)
    batch_size: int = _searched(
        32, "Inputs per domain in a main step.", _power(2, 3, 5.5, int), _power(2, 3, 9, int), small=64, ge=1
    )
    weight_decay: float = _searched(0.0, "Weight decay of the main phase.", _power(10, -6, -2), lambda _: 0.0, ge=0)
    resnet_dropout: float = _searched(0.0, "Dropout on a backbone.", lambda rng: rng.choice([0, 0.1, 0.5]), ge=0, lt=1)
    mmd_gamma: float = _searched(1.0, "Weight of the MMD or CORAL penalty.", _power(10, -1, 1), ge=0)
    class_balanced: bool = _shared(False, "Draw every class equally often.")
    data_augmentation: bool = _shared(True, "Augment large training images.")
    freeze_bn: bool = _shared(True, "Keep a pretrained backbone's batch-norm statistics.", source="A")
    nonlinear_classifier: bool = _shared(False, "Three layers in place of the last.")
    mlp_width: int = _shared(256, "Width of the network for vectors.", ge=1)
    mlp_depth: int = _shared(3, "Its number of layers.", ge=2)
    mlp_dropout: float = _shared(0.0, "Its dropout.", ge=0, lt=1)

    proto_steps: int = _adaptive(1000, "Pretraining steps.", small=300, ge=0, source="A")
    proto_domains: int = _adaptive(4, "Domains per pretraining step, or all if fewer.", ge=2, source="A")
    proto_batch_size: int = _adaptive(32, "Inputs per domain in a pretraining step.", ge=2, source="A")
    proto_support_frac: float = _adaptive(0.5, "Share of those that builds the prototype.", gt=0, lt=1, source="A")
    proto_lr: float = _adaptive(1e-6, "Pretraining learning rate.", small=1e-3, gt=0, source="A")
    proto_weight_decay: float = _adaptive(1e-5, "Pretraining weight decay.", ge=0, source="A")
    proto_dim: int | None = _adaptive(1024, "Prototype size; null: backbone width / 4.", small=None, ge=1, source="P")
    proto_points: int = _adaptive(200, "Most inputs averaged into a prototype.", small=500, ge=1, source="P")
    proto_augmented: bool = _adaptive(False, "Let DomainBed's own datasets augment those inputs.")
    proto_mixup: bool = _adaptive(True, "Add blends of two domains to each pretraining step.", source="P")
    proto_blends: float = _adaptive(1.0, "How many, for each real domain.", small=0.5, gt=0, le=1, source="P")
    proto_source: Literal["prototype", "softmax", "mean", "random", "none"] = _adaptive(
        "prototype", "The rows of the paper's Table 3.", source="P"
    )
    feature_dim: int | None = _adaptive(1024, "Linear layer on the features; null: none.", small=None, ge=1, source="P")
    bottleneck_dim: int = _adaptive(1024, "Width of the layer that joins the two.", small=512, ge=1, source="P")
    proto_standardize: bool | None = _adaptive(None, "Centre and scale prototypes; null: if `proto_scale` is set.")
    proto_scale: float | None = _adaptive(None, "Their spread after that; null: 1; 0 is a control.", small=2.0, ge=0)
    proto_sketch: float = _adaptive(0.0, "Weight of a fixed projection of the inputs beside Φ.", ge=0)
    proto_on_inputs: bool = _adaptive(False, "With no pretrained backbone, Φ projects the inputs themselves.")
    proto_gain: bool = _adaptive(False, "The prototype also scales the bottleneck.")
    proto_redraw: int = _adaptive(0, "Rebuild prototypes from this many points each step; 0: never.", ge=0)
    centred_scale: float | None = _adaptive(None, "Centre and scale the features; null: neither.", gt=0)
    virtual_domains: float = _adaptive(0.0, "Chance that a main step blends two domains.", ge=0, le=1)
    weight_average: bool = _adaptive(False, "Predict with a running mean of weights.")
    average_power: int = _adaptive(3, "In it, step t counts as t to this power; 0: all alike.", ge=0)
    calibrate: Literal["none", "moments", "classes", "both"] = _adaptive("none", "Fit the network to each domain.")
    bf16: bool | None = _adaptive(None, "Run the networks in bfloat16; null: with `fast`, if the GPU has it.")
    torch_compile: bool = _adaptive(False, "Train through torch.compile.")

    fast: bool = _any_job(False, "Decode images once, augment on the device, and run the backbone well.")
    backbone: str | None = _any_job(None, "A timm model, in place of the usual network.")
    backbone_weights: str | None = _any_job(None, "A local file with that model's weights.")
    image_size: int | None = _any_job(None, "Side to which your images are resized; null: by size.", ge=8, le=1024)
    normalise_all: bool = _any_job(True, "Normalise all images for a pretrained network; false: only large RGB ones.")
    digits_as_images: bool = _any_job(False, "RotatedDigits as 28x28 images, not vectors.")
    eval_train_points: int | None = _any_job(None, "Score only this many of a training `in` split; null: all.", ge=1)

    optimizer: Literal["adam", "sgd"] = _loop("adam", "Optimiser of both phases.", source="A")
    momentum: float = _loop(0.9, "SGD's momentum.", ge=0, lt=1)
    lr_schedule: Literal["constant", "cosine", "step"] = _loop("constant", "`step` divides by 10 after each third.")
    warmup_frac: float = _loop(0.0, "Share of a phase spent warming up.", ge=0, lt=1)
    domains_per_step: int | None = _loop(None, "Domains drawn per main step; null: all.", ge=1)

    @property
    def spread(self) -> float | None:
        """That of the standardised prototypes, or None if they are joined as they are."""
        if self.proto_standardize is None:
            return self.proto_scale
        return (1.0 if self.proto_scale is None else self.proto_scale) if self.proto_standardize else None

    @classmethod
    def read(cls, hparams: Mapping[str, Any]) -> "Settings":
        """Those of `hparams` that are declared here, validated."""
        settings = cls(**{name: DECLARED[name].checked(name, v) for name, v in hparams.items() if name in DECLARED})
        if settings.backbone_weights is not None and settings.backbone is None:
            raise DaermError("backbone_weights is set but backbone is not. Name the timm model that they belong to.")
        if settings.fast and settings.torch_compile:
            raise DaermError("fast and torch_compile are two ways to run the backbone. Choose one.")
        return settings


DECLARED = declarations(Settings)


def names_in(scope: str) -> list[str]:
    return [name for name, setting in DECLARED.items() if setting.scope == scope]


def data_settings(hparams: Mapping[str, Any]) -> Settings:
    """Just what decides the inputs and the backbone. The rest may mean something else to another algorithm."""
    # Checkouts from before `freeze_bn` always froze, as our default does.
    names = [*names_in(ANY_JOB), "resnet_dropout", "freeze_bn", "data_augmentation"]
    names += ["bf16"] if hparams.get("fast") else []
    return Settings.read({name: hparams[name] for name in names if name in hparams})
