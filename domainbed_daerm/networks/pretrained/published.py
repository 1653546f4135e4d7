"""What a backbone's publisher says about it, beyond its weights."""

from typing import Annotated, Any

import msgspec

from ...core.errors import DaermError

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean, and its standard deviation
IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Published(msgspec.Struct, omit_defaults=True):
    """All that is needed to build a backbone again without its publisher's files.

    The setting `backbone_config` holds it as a table, and so records, models and features files keep it.
    """

    mean: Annotated[tuple[float, ...], msgspec.Meta(min_length=1)]
    std: Annotated[tuple[Annotated[float, msgspec.Meta(gt=0)], ...], msgspec.Meta(min_length=1)]
    architecture: str | None = None  # timm's name for it, or the name of its class in transformers
    arguments: dict[str, Any] = {}  # what that is built with
    input_size: tuple[int, int, int] | None = None  # the (channels, height, width) that timm's weights were made for

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std):
            raise ValueError("`mean` and `std` differ in length")

    @property
    def statistics(self) -> Statistics:
        """The mean and standard deviation with which its inputs were normalised in pretraining."""
        return self.mean, self.std

    @classmethod
    def from_table(cls, table: dict[str, Any], origin: str = "backbone_config") -> "Published":
        """Validate `table`. A message about a bad one names its `origin`."""
        try:
            return msgspec.convert(table, cls)
        except msgspec.ValidationError as error:
            raise DaermError(f"{origin} does not describe a backbone: {error}. Mend it, or remove it.") from error

    def as_table(self) -> dict[str, Any]:
        """The value of `backbone_config`. It has only JSON's types."""
        return msgspec.json.decode(msgspec.json.encode(self))
