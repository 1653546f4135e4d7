"""What a backbone's publisher says about it, and the files in which that comes."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..core.errors import DaermError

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
    lacks_pooler: bool = False  # its class in transformers has a pooler, for which no weights were published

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


def downloaded(repository: str, *file_names: str) -> Path:
    """The first of these files that a repository of the Hugging Face hub has. Its name may end in @REVISION."""
    from huggingface_hub import hf_hub_download

    name, _, revision = repository.partition("@")
    causes = []
    for file_name in file_names:
        try:
            return Path(hf_hub_download(name, file_name, revision=revision or None))
        except Exception as error:  # the hub's client has many of its own
            causes.append(cause_of(error))
    raise DaermError(
        f"Cannot download {file_names[0]} of the backbone {repository} ({causes[0]}). Check the name. "
        "Without internet, download the repository elsewhere, and name its folder as docs/settings.md shows."
    )


def cause_of(error: Exception) -> str:
    """A library's error, cut short enough for one of our messages."""
    return f"{type(error).__name__}: {str(error)[:300]}"
