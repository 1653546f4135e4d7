"""How DATA is to be read. An added dataset and a run's records keep this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core.errors import DaermError, choices_hint, warn
from .validation import declarations, declare

LEVELS = ("domain", "split", "class", "*")
_COLUMN_ROLES = ("path", "label", "labels", "domain", "split", "is_train")


def levels_of(layout: str) -> list[str]:
    """The role of each folder level in a layout such as `domain/split/class`, which may end in `/image`."""
    return layout.strip("/").removesuffix("/image").split("/")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that say how to read DATA.

    Parameters
    ----------
    layout
        The role of each folder level. By default it is worked out.
    columns
        Pairs of a role and the column or array that plays it.
    encoding
        That of a manifest or list that is not Unicode.
    skip_small_domains
        Leave out the domains that have too few inputs to split.
    allow_suspect
        Warn, and go on, where the data would very likely give a number for the wrong task.
    assume_domain_class
        Read a folder as domain/class, and only warn if it looks like another layout.
    ignore_split_column
        Pass over a `split` column or array.
    keep_number_spellings
        Take `1` and `1.0` for two names.
    bands_come_first
        Never take a last axis of more than four entries for the channels.

    The last four have no flag. They let an added dataset keep the reading that its results were made with.
    """

    layout: str | None = declare(None, "Such as domain/split/class.")
    columns: str | None = declare(None, "Such as path=filename,label=y,domain=location.")
    encoding: str | None = None
    skip_small_domains: bool = False
    allow_suspect: bool = False
    assume_domain_class: bool = False
    ignore_split_column: bool = False
    keep_number_spellings: bool = False
    bands_come_first: bool = False

    def __post_init__(self) -> None:
        self._check_layout()
        self.named_columns()  # which refuses an unknown role
        self._check_encoding()

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "Reading":
        """The reading that a command's flags or a record's `args` ask for. Their other keys are passed over."""
        return Reading(**{name: options[name] for name in declarations(Reading) if name in options})

    def options(self) -> dict[str, Any]:
        """The options that differ from the defaults."""
        return {name: getattr(self, name) for name in declarations(Reading) if getattr(self, name)}

    def levels(self) -> list[str]:
        """The role of each folder level of `layout`."""
        return levels_of(self.layout or "")

    def named_columns(self) -> dict[str, str]:
        """The column that `columns` names for each role. An empty name means that the role has none."""
        named = {}
        for pair in _items(self.columns):
            role, equals, name = pair.partition("=")
            role = role.strip()
            if not equals or role not in _COLUMN_ROLES:
                hint = choices_hint(role, _COLUMN_ROLES)
                raise DaermError(f"--columns takes pairs of a role and a column, like label=y, not {pair!r}. {hint}")
            named[role] = name.strip()
        return named

    def suspect(self, message: str) -> None:
        """Stop on data that would very likely give a number for the wrong task, or only warn if that is allowed."""
        if not self.allow_suspect:
            raise DaermError(f"{message} If it is meant as it is, pass --allow_suspect.")
        warn(message)

    def _check_layout(self) -> None:
        if not self.layout:
            return
        levels = self.levels()
        has_each_once = levels.count("domain") == 1 and levels.count("class") == 1 and levels.count("split") <= 1
        if not has_each_once or not set(levels) <= set(LEVELS):
            raise DaermError(
                f"Cannot use --layout {self.layout!r}. Name the folder levels in order: domain and class once each, "
                "split at most once, and * for one to skip, as in '*/domain/split/class'."
            )

    def _check_encoding(self) -> None:
        try:
            # Unlike codecs.lookup, decoding also refuses the codecs that do not give text, such as base64.
            b"a\0\0\0".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise DaermError(f"Unknown --encoding {self.encoding!r}. Use a name like cp1251 or shift_jis.") from None


def warn_of_kept_reading(message: str) -> None:
    """Say that an added dataset is read in a way that looks wrong, because its results were made that way."""
    warn(f"{message} This dataset keeps the reading that it was added with; add it under a new name to mend that.")


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]
