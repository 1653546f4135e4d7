"""Which network an input gets, and whether it is pretrained. The defaults and the normalisation follow from that."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import nn

from ..core.errors import DaermError, warn
from ..settings.declared import Settings
from .backbones import expected_statistics, pretrained_backbone
from .fast import accelerate
from .published import Statistics
from .small import Perceptron, SmallConvNet, TableNetwork, Unchanged, WideResNet

DEFAULT_BACKBONE = "resnet18.a1_in1k"  # in DomainBed, its own ResNet takes this place
_SMALL_SIDE = 64  # images up to this size get a small network that is trained from scratch
_PRETRAINED_SIDE = 224


def is_large(shape: Sequence[int]) -> bool:
    """Whether inputs of this shape are images that are too large for the small networks."""
    return len(shape) > 1 and max(shape[1:]) > _SMALL_SIDE


def is_large_colour(shape: Sequence[int]) -> bool:
    """Whether they are large images with three channels, as those of PACS are."""
    return is_large(shape) and shape[0] == 3


def is_pretrained(shape: Sequence[int], backbone: str | None) -> bool:
    """Whether the network starts from pretrained weights: the user named a `backbone`, or the images are large."""
    return backbone is not None or is_large(shape)


def is_normalised(shape: Sequence[int], settings: Settings) -> bool:
    """Whether images reach the network normalised by ImageNet's statistics, and not as 0 to 1."""
    if is_large_colour(shape):
        return True
    return settings.normalise_all and is_pretrained(shape, settings.backbone)


def shape_for_files(settings: Settings, usual_side: Callable[[], float]) -> tuple[int, int, int]:
    """The (channels, height, width) to which image files are resized.

    Parameters
    ----------
    settings
        `image_size` decides if it is set, and otherwise `backbone` or the files' own size does.
    usual_side
        Measures the files' own size. That takes time, so it is called only if it matters.
    """
    side = settings.image_size
    if side is None:
        side = _PRETRAINED_SIDE if settings.backbone else _nearest_standard_side(usual_side())
    elif not is_pretrained((3, side, side), settings.backbone) and usual_side() > _SMALL_SIDE:
        warn(
            f"With image_size {side}, these images get a small network that is trained from scratch, and not a "
            f"pretrained one. To keep that, set `backbone`, such as {DEFAULT_BACKBONE!r}."
        )
    return 3, side, side


def _nearest_standard_side(side: float) -> int:
    """One of the three sizes for which DomainBed has a network."""
    if side <= 28:
        return 28
    if side <= _SMALL_SIDE:
        return 32
    return _PRETRAINED_SIDE


def make_backbone(shape: tuple[int, ...], settings: Settings) -> nn.Module:
    """The network from inputs of `shape` to features. `width_of` gives their number."""
    return as_asked(_plain_backbone(shape, settings), shape, settings)


def as_asked(backbone: nn.Module, shape: Sequence[int], settings: Settings) -> nn.Module:
    """`backbone`, accelerated if the settings ask for `fast` and the inputs are images."""
    if settings.fast and len(shape) == 3:
        return accelerate(backbone, settings.bf16)
    return backbone


def _plain_backbone(shape: tuple[int, ...], settings: Settings) -> nn.Module:
    if settings.backbone is not None:
        return pretrained_backbone(shape, settings, is_normalised(shape, settings))
    if len(shape) == 1 and settings.mlp_depth == 1:
        return Unchanged(shape[0])
    if len(shape) == 1:
        kind = TableNetwork if settings.table_network else Perceptron
        return kind(shape[0], settings.mlp_width, settings.mlp_depth, settings.mlp_dropout)
    if len(shape) != 3 or is_large(shape):
        raise DaermError(f"No built-in network takes inputs of shape {shape}. Set `backbone` to a timm model.")
    if shape[1:] == (32, 32):
        return WideResNet(shape[0])
    return SmallConvNet(shape[0])


def described_network(shape: Sequence[int], settings: Settings) -> str:
    """One sentence that says which network inputs of `shape` get, and whether it is pretrained.

    For a pretrained one it also gives the source of the weights, and the statistics that normalise its inputs.
    Large images with no `backbone` are described as `daerm train` treats them.
    """
    shape = tuple(shape)
    if not is_pretrained(shape, settings.backbone):
        return f"Inputs of shape {shape} get {_small_network_in_words(shape, settings)}, trained from scratch."

    if settings.backbone is None:
        settings = dataclasses.replace(settings, backbone=DEFAULT_BACKBONE)
    weights = f"the weights in {settings.backbone_weights}" if settings.backbone_weights else "its published weights"
    scaling = "not normalised"
    if is_normalised(shape, settings):
        scaling = normalisation_in_words(expected_statistics(settings))
    return f"Inputs of shape {shape} get {settings.backbone}, pretrained, with {weights}; they are {scaling}."


def normalisation_in_words(statistics: Statistics) -> str:
    """Such as "normalised by mean (0.5, 0.5, 0.5) and std (0.5, 0.5, 0.5)"."""
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in statistics)
    return f"normalised by mean ({mean}) and std ({std})"


def _small_network_in_words(shape: tuple[int, ...], settings: Settings) -> str:
    if len(shape) == 1 and settings.mlp_depth == 1:
        return "no hidden layers (a linear probe)"
    if len(shape) == 1:
        return "the table network" if settings.table_network else "an MLP"
    return "a WideResNet-16-2" if shape[1:] == (32, 32) else "a network of four convolutions"


def width_of(backbone: nn.Module) -> int:
    """The number of features that `backbone` gives. Ours state it in `n_outputs`, as DomainBed's do."""
    return int(backbone.n_outputs)  # type: ignore[arg-type]
