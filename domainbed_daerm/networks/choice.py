"""Which network an input gets, and whether it is pretrained. The defaults and the normalisation follow from that."""

from collections.abc import Callable, Sequence

from torch import nn

from ..core.errors import DaermError, warn
from ..settings.declared import Settings
from .backbones import TimmBackbone
from .fast.forward import accelerate
from .small import Perceptron, SmallConvNet, WideResNet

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
        return TimmBackbone(shape, settings, is_normalised(shape, settings))
    if len(shape) == 1:
        return Perceptron(shape[0], settings.mlp_width, settings.mlp_depth, settings.mlp_dropout)
    if len(shape) != 3 or is_large(shape):
        raise DaermError(f"No built-in network takes inputs of shape {shape}. Set `backbone` to a timm model.")
    if shape[1:] == (32, 32):
        return WideResNet(shape[0])
    return SmallConvNet(shape[0])


def width_of(backbone: nn.Module) -> int:
    """The number of features that `backbone` gives. Ours state it in `n_outputs`, as DomainBed's do."""
    return int(backbone.n_outputs)  # type: ignore[arg-type]
