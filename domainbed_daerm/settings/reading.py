"""How DATA is to be read. An added dataset and a run's records keep this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core.errors import DaermError, choices_hint, warn
from .validation import declarations, declare

_LEVELS, _COLUMNS = ("domain", "split", "class", "*"), ("path", "label", "labels", "domain", "split", "is_train")


@dataclass(frozen=True, kw_only=True)
class Reading:
    layout: str | None = declare(None, "Such as domain/split/class.")
    columns: str | None = declare(None, "Such as path=filename,label=y,domain=location.")
    encoding: str | None = None
    skip_small_domains: bool = False
    allow_suspect: bool = False

    def __post_init__(self) -> None:
        levels = self.levels()
        once = levels.count("domain") == levels.count("class") == 1 >= levels.count("split")
        if self.layout and not (once and set(levels) <= set(_LEVELS)):
            raise DaermError(
                f"Cannot use --layout {self.layout!r}. Name the folder levels in order: domain and class once each, "
                "split at most once, and * for one to skip, as in '*/domain/split/class'."
            )
        for role in self.named_columns().keys() - _COLUMNS:
            raise DaermError(
                f"--columns takes pairs like label=y, and {role!r} is no role. {choices_hint(role, _COLUMNS)}"
            )
        try:
            b"a\0\0\0".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise DaermError(f"Unknown --encoding {self.encoding!r}. Use a name like cp1251 or shift_jis.") from None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "Reading":
        return Reading(**{name: options[name] for name in declarations(Reading) if name in options})

    def options(self) -> dict[str, Any]:
        """Those that are not the defaults."""
        return {name: getattr(self, name) for name in declarations(Reading) if getattr(self, name)}

    def levels(self) -> list[str]:
        return (self.layout or "").strip("/").removesuffix("/image").split("/")

    def named_columns(self) -> dict[str, str]:
        """Each role's column. An empty name means that the role has none."""
        pairs = (pair.partition("=") for pair in (self.columns or "").split(",") if pair.strip())
        return {role.strip() if equals else f"{role} ": name.strip() for role, equals, name in pairs}

    def suspect(self, message: str) -> None:
        """For data that would very likely give a number for the wrong task."""
        if not self.allow_suspect:
            raise DaermError(f"{message} If it is meant as it is, pass --allow_suspect.")
        warn(message)


@dataclass(frozen=True, kw_only=True)
class FirstReading(Reading):
    """Of a dataset that was added in version 1 of that format. It reads as then, so its results stay comparable."""

    allow_suspect: bool = True

    def suspect(self, message: str) -> None:
        warn(f"{message} This dataset keeps the reading that it was added with; add it under a new name to mend that.")
