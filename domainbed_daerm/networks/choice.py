"""Which network an input gets, and whether it is pretrained. The defaults and the normalisation follow from that."""

from collections.abc import Callable, Sequence

from torch import nn

from ..core.errors import DaermError, warn
from ..settings.declared import Settings
from .backbones import TimmBackbone
from .fast.forward import accelerate
from .small import Perceptron, SmallConvNet, WideResNet

DEFAULT_BACKBONE = "resnet18.a1_in1k"  # in DomainBed, its own ResNet takes this place
_SMALL_SIDE = 64


def is_large(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and max(shape[1:]) > _SMALL_SIDE


def is_pretrained(shape: Sequence[int], backbone: str | None) -> bool:
    return backbone is not None or is_large(shape)


def is_normalised(shape: Sequence[int], settings: Settings) -> bool:
    """Whether images reach the network normalised by ImageNet's statistics, and not as 0 to 1."""
    return is_large_colour(shape) or (settings.normalise_all and is_pretrained(shape, settings.backbone))


def is_large_colour(shape: Sequence[int]) -> bool:
    return is_large(shape) and shape[0] == 3


def shape_for_files(settings: Settings, usual_side: Callable[[], float]) -> tuple[int, int, int]:
    """The shape to which image files are resized. `usual_side` measures them, and is called only if it matters."""
    side = settings.image_size
    if side is None:
        own = 224 if settings.backbone else usual_side()
        side = 28 if own <= 28 else 32 if own <= _SMALL_SIDE else 224
    elif not is_pretrained((3, side, side), settings.backbone) and usual_side() > _SMALL_SIDE:
        warn(
            f"With image_size {side}, these images get a small network that is trained from scratch, and not a "
            f"pretrained one. To keep that, set `backbone`, such as {DEFAULT_BACKBONE!r}."
        )
    return 3, side, side


def make_backbone(shape: tuple[int, ...], settings: Settings) -> nn.Module:
    """The network for inputs of `shape`."""
    return as_asked(_plain_backbone(shape, settings), shape, settings)


def as_asked(backbone: nn.Module, shape: Sequence[int], settings: Settings) -> nn.Module:
    return accelerate(backbone, settings.bf16) if settings.fast and len(shape) == 3 else backbone


def _plain_backbone(shape: tuple[int, ...], settings: Settings) -> nn.Module:
    if settings.backbone is not None:
        return TimmBackbone(shape, settings, is_normalised(shape, settings))
    if len(shape) == 1:
        return Perceptron(shape[0], settings.mlp_width, settings.mlp_depth, settings.mlp_dropout)
    if len(shape) != 3 or is_large(shape):
        raise DaermError(f"No built-in network takes inputs of shape {shape}. Set `backbone` to a timm model.")
    return WideResNet(shape[0]) if shape[1:] == (32, 32) else SmallConvNet(shape[0])


def width_of(backbone: nn.Module) -> int:
    return int(backbone.n_outputs)  # type: ignore[arg-type]
