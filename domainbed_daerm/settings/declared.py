"""Every setting, declared once. Registry entries, validation, the search and the docs' table follow from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ..core.errors import DaermError
from .validation import Draw, declarations, declare

# A setting's scope says who reads it.
DOMAINBED = "domainbed"  # DomainBed has it too, with the same meaning
ADAPTIVE = "adaptive"  # our algorithms; only these settings are added to DomainBed's registry
ANY_JOB = "any job"  # the datasets and networks, whatever the algorithm
LOOP = "daerm train"  # the built-in loop alone

# A setting's source says where its default comes from: "P" is the paper, and "A" is its appendix.
_shared = partial(declare, scope=DOMAINBED, source="DomainBed")
_searched = partial(declare, scope=DOMAINBED, source="A")  # its draws are DomainBed's, which a test holds them to
_adaptive = partial(declare, scope=ADAPTIVE)
_any_job = partial(declare, scope=ANY_JOB)
_loop = partial(declare, scope=LOOP)


def _log_uniform(base: int, low: float, high: float, kind: type = float) -> Draw:
    """Draws base ** u, where u is uniform between `low` and `high`."""
    return lambda rng: kind(base ** rng.uniform(low, high))


@dataclass(frozen=True)
class Settings:
    """A job's validated settings.

    A field's first value is its default for a pretrained backbone, and `small` is that for a network that is
    trained from scratch.
    """

    # Settings that DomainBed's random search draws.
    lr: float = _searched(
        5e-5,
        "The learning rate of the main phase.",
        gt=0,
        draw=_log_uniform(10, -5, -3.5),
        small=1e-3,
        small_draw=_log_uniform(10, -4.5, -2.5),
    )
    batch_size: int = _searched(
        32,
        "The number of inputs from each domain in a main step.",
        ge=1,
        draw=_log_uniform(2, 3, 5.5, int),
        small=64,
        small_draw=_log_uniform(2, 3, 9, int),
    )
    weight_decay: float = _searched(
        0.0,
        "The weight decay of the main phase.",
        ge=0,
        draw=_log_uniform(10, -6, -2),
        small_draw=lambda rng: 0.0,
    )
    resnet_dropout: float = _searched(
        0.0,
        "The dropout on a pretrained backbone's features.",
        ge=0,
        lt=1,
        draw=lambda rng: rng.choice([0, 0.1, 0.5]),
    )
    mmd_gamma: float = _searched(1.0, "The weight of the MMD or CORAL penalty.", ge=0, draw=_log_uniform(10, -1, 1))

    # DomainBed's other settings.
    class_balanced: bool = _shared(False, "Draw every class equally often.")
    data_augmentation: bool = _shared(True, "Augment large training images.")
    freeze_bn: bool = _shared(True, "Keep a pretrained backbone's batch-norm statistics.", source="A")
    nonlinear_classifier: bool = _shared(False, "Use three layers in place of the last linear one.")
    mlp_width: int = _shared(256, "The width of the network for vectors.", ge=1)
    mlp_depth: int = _shared(3, "The number of layers of the network for vectors. With 1, ERM is a linear probe.", ge=1)
    mlp_dropout: float = _shared(0.0, "The dropout of the network for vectors.", ge=0, lt=1)

    # The prototypes, and how they are pretrained (Algorithm 1).
    proto_steps: int = _adaptive(1000, "The number of pretraining steps.", small=300, ge=0, source="A")
    proto_domains: int = _adaptive(4, "The most domains in a pretraining step.", ge=2, source="A")
    proto_batch_size: int = _adaptive(
        32, "The number of inputs from each domain in a pretraining step.", ge=2, source="A"
    )
    proto_support_frac: float = _adaptive(
        0.5, "The share of a pretraining step's inputs that builds the prototypes.", gt=0, lt=1, source="A"
    )
    proto_lr: float = _adaptive(1e-6, "The learning rate of pretraining.", small=1e-3, gt=0, source="A")
    proto_weight_decay: float = _adaptive(1e-5, "The weight decay of pretraining.", ge=0, source="A")
    proto_dim: int | None = _adaptive(
        1024,
        "The length of a prototype. With null, it is a quarter of the backbone's width.",
        small=None,
        ge=1,
        source="P",
    )
    proto_points: int = _adaptive(200, "The most inputs of a domain that are adapted to.", small=500, ge=1, source="P")
    proto_mixup: bool = _adaptive(True, "Add blends of two domains to each pretraining step.", source="P")
    proto_blends: float = _adaptive(
        1.0, "The ratio of blended domains to real ones in a pretraining step.", small=0.5, gt=0, le=1, source="P"
    )
    proto_source: Literal["prototype", "softmax", "mean", "random", "none"] = _adaptive(
        "prototype", "How a domain is embedded. The values are the rows of the paper's Table 3.", source="P"
    )

    # The network that takes an input and a prototype (Algorithm 2).
    feature_dim: int | None = _adaptive(
        1024, "The width of a linear layer after the backbone. With null, there is none.", small=None, ge=1, source="P"
    )
    bottleneck_dim: int = _adaptive(
        1024, "The width of the layer that joins the features and the prototype.", small=512, ge=1, source="P"
    )

    # Our changes to the paper's method.
    proto_standardize: bool | None = _adaptive(
        None, "Centre and scale the prototypes. With null, that is done if `proto_scale` is set."
    )
    proto_scale: float | None = _adaptive(
        None,
        "Multiply standardised prototypes by this. Null counts as 1. With 0, prototypes have no effect.",
        small=2.0,
        ge=0,
    )
    proto_sketch: float = _adaptive(
        0.0, "Append a fixed projection of the inputs to the embedding Φ, with this weight.", ge=0
    )
    proto_on_inputs: bool = _adaptive(
        False, "If no backbone is pretrained, let the embedding Φ project the inputs themselves."
    )
    proto_gain: bool = _adaptive(False, "Let the prototype scale the bottleneck, as well as shift it.")
    proto_redraw: int = _adaptive(
        0, "Rebuild each prototype from this many inputs in every main step. With 0, they stay fixed.", ge=0
    )
    centred_scale: float | None = _adaptive(
        None, "Centre the features and multiply them by this. With null, neither is done.", gt=0
    )
    virtual_domains: float = _adaptive(0.0, "The chance that a main step blends two domains.", ge=0, le=1)
    matched_domains: float = _adaptive(
        0.0,
        "The chance that a step matches a domain's columns. Above 0, the others get no prototype.",
        ge=0,
        le=1,
    )
    weight_average: bool = _adaptive(False, "Predict with a running mean of the weights.")
    average_power: int = _adaptive(3, "In the mean of the weights, step t counts as t to this power.", ge=0)
    calibrate: str = _adaptive(
        "none", "How to fit the network to a domain: none, auto, both (for moments+classes), or names joined by +."
    )
    rehearsal_steps: int = _adaptive(
        200, "The steps of each of the three trainings for `calibrate: auto`. With 0, the shared weights stay.", ge=0
    )
    class_mix: Literal["support", "training"] | None = _adaptive(
        None, "Whose class mix the inputs to classify have. With null, their own if they are known, or else training's."
    )

    # How our algorithms are run.
    bf16: bool | None = _adaptive(
        None, "Run the networks in bfloat16. With null, `fast` does that on a GPU or processor that has it."
    )
    torch_compile: bool = _adaptive(False, "Train through torch.compile.")

    # The inputs and the backbone, for every algorithm of a job.
    fast: bool = _any_job(
        False, "Decode images once, augment them on the device, and run the backbone in fewer kernels."
    )
    backbone: str | None = _any_job(None, "A timm or transformers model, in place of the usual network.")
    backbone_weights: str | None = _any_job(None, "A local file with the weights of `backbone`.")
    backbone_config: dict | None = _any_job(  # noqa: RUF009
        None, "The publisher's description of `backbone`, as a JSON object. With null, it is looked up."
    )
    image_size: int | None = _any_job(
        None, "The side to which image files are resized. With null, it follows from their size.", ge=8, le=1024
    )
    normalise_all: bool = _any_job(
        True, "Normalise all images for a pretrained network. With false, only large colour images are."
    )
    standardize: bool | None = _any_job(
        None, "Give each column of vectors mean 0 and deviation 1. With null, that depends on network and data."
    )
    screen_columns: bool = _any_job(
        True, "Count a table's wild cells, codes and columns in another unit as missing, and name them."
    )
    table_network: bool = _any_job(False, "Give vectors our network for tables, in place of DomainBed's MLP.")
    digits_as_images: bool = _any_job(False, "Give RotatedDigits as 28x28 images, and not as vectors.")
    eval_train_points: int | None = _any_job(
        None, "Score only this many inputs of a training domain's `in` split. With null, all are scored.", ge=1
    )

    # The built-in loop.
    optimizer: Literal["adam", "sgd"] = _loop("adam", "The optimiser of both phases.")
    weight_shrinkage: float = _loop(0.0, "The decoupled weight decay of the main phase, as in AdamW.", ge=0)
    label_smoothing: float = _loop(0.0, "The share of each label that is spread over all classes.", ge=0, lt=1)
    momentum: float = _loop(0.9, "The momentum of SGD.", ge=0, lt=1)
    lr_schedule: Literal["constant", "cosine", "step"] = _loop(
        "constant", "How the learning rate falls. `step` divides it by 10 after each third of a phase."
    )
    warmup_frac: float = _loop(0.0, "The share of a phase in which the learning rate warms up.", ge=0, lt=1)
    domains_per_step: int | None = _loop(
        None, "The number of domains that a main step draws. With null, it takes them all.", ge=1
    )

    @property
    def spread(self) -> float | None:
        """The spread to which prototypes are standardised, or None if they are joined to the features as they are."""
        if self.proto_standardize is None:
            return self.proto_scale
        if not self.proto_standardize:
            return None
        return 1.0 if self.proto_scale is None else self.proto_scale

    @classmethod
    def read(cls, hparams: Mapping[str, Any]) -> "Settings":
        """Validate the keys of `hparams` that are declared here. Other keys are ignored."""
        values = {name: DECLARED[name].checked(name, value) for name, value in hparams.items() if name in DECLARED}
        settings = cls(**values)
        if settings.backbone_weights is not None and settings.backbone is None:
            raise DaermError("backbone_weights is set but backbone is not. Name the timm model that they belong to.")
        if settings.fast and settings.torch_compile:
            raise DaermError("fast and torch_compile are two ways to run the backbone. Choose one.")
        return settings


DECLARED = declarations(Settings)
# The adaptive settings that need no prototype, and that the plugin also gives to DomainBed's own algorithms.
FOR_ANY_ALGORITHM = ("calibrate", "rehearsal_steps", "class_mix", "proto_points", "weight_average", "average_power")


def names_in(scope: str) -> list[str]:
    """The names of the settings that have this scope, in the order of their declaration."""
    return [name for name, setting in DECLARED.items() if setting.scope == scope]


def data_settings(hparams: Mapping[str, Any]) -> Settings:
    """Read only the settings that decide the inputs and the backbone. The rest keep their defaults.

    The other keys of `hparams` may belong to an algorithm that is not ours, and mean something else there.
    """
    # DomainBed checkouts from before `freeze_bn` lack that key. They always froze, as our default does.
    names = [*names_in(ANY_JOB), "resnet_dropout", "freeze_bn", "data_augmentation"]
    if hparams.get("fast"):
        names.append("bf16")
    return Settings.read({name: hparams[name] for name in names if name in hparams})
