"""How DATA is to be read. An added dataset and a run's records keep this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import DaermError, choices_hint, few, option, warn
from .validation import declarations, declare

SPLITS = ("train", "val", "test")
LEVELS = ("domain", "split", "class", "*")
_COLUMN_ROLES = ("path", "label", "labels", "domain", "subject", "split", "is_train")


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
    drop
        The columns of a table that are no features, with commas between them.
    na_values
        What else stands for a missing cell in a table's features, with commas between. `COLUMN=VALUE` is for one.
    encoding
        That of a manifest, list or table that is not Unicode.
    splits
        Pairs of a code in the split column or level, and the split that it stands for.
    root
        The folder from which the relative paths of a manifest or list start. By default it is the file's own.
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
    keep_letter_cases
        Take `North` and `north` for two names.
    bands_come_first
        Never take a last axis of more than four entries for the channels.
    keep_scale
        Standardise vectors only if the setting `standardize` is true.

    The last six have no flag. They let an added dataset keep the reading that its results were made with.
    """

    layout: str | None = declare(None, "Such as domain/split/class.")
    columns: str | None = declare(None, "Such as path=filename,label=y,domain=location.")
    drop: str | None = declare(None, "Such as id,date.")
    na_values: str | None = declare(None, "Such as -999,unknown,chol=0.")
    encoding: str | None = None
    splits: str | None = declare(None, "Such as 0=train,1=val,2=test.")
    root: str | None = declare(None, "The folder from which the paths of a manifest or list start.")
    skip_small_domains: bool = False
    allow_suspect: bool = False
    assume_domain_class: bool = False
    ignore_split_column: bool = False
    keep_number_spellings: bool = False
    keep_letter_cases: bool = False
    bands_come_first: bool = False
    keep_scale: bool = False

    def __post_init__(self) -> None:
        self._check_layout()
        self.named_columns()  # which refuses an unknown role
        self.split_codes()  # which refuses an unknown split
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
                raise DaermError(
                    f"{option('columns')} takes pairs of a role and a column, like label=y, not {pair!r}. {hint}"
                )
            named[role] = name.strip()
        return named

    def dropped(self) -> list[str]:
        """The names in `drop`, as they are written there."""
        return _items(self.drop)

    def dropped_among(self, names: Sequence[str], table: str) -> set[str]:
        """Those of the column `names` of `table` that `drop` asks to leave out. Case counts only where it must."""
        if self.drop is not None and self.drop in names:  # Its name may hold a comma.
            return {self.drop}
        dropped = set()
        for item in self.dropped():
            matches = [item] if item in names else [name for name in names if name.casefold() == item.casefold()]
            if not matches:
                raise DaermError(
                    f"{option('drop')} names {item!r}, which is no column of {table}. It has {few(names, 30)}."
                )
            dropped.update(matches)
        return dropped

    def split_codes(self) -> dict[str, str]:
        """The name in SPLITS that `splits` gives to each code."""
        split_of: dict[str, str] = {}
        for pair in _items(self.splits):
            code, equals, split = pair.rpartition("=")
            code = code.strip()
            split = split.strip().lower()
            if not equals or split not in SPLITS:
                raise DaermError(
                    f"{option('splits')} takes pairs of a code and one of train, val and test, "
                    f"like 0=train,1=val,2=test, "
                    f"not {pair!r}."
                )
            if split_of.setdefault(code, split) != split:
                raise DaermError(f"{option('splits')} gives {code!r} to both {split_of[code]} and {split}. Choose one.")
        return split_of

    def start_of_paths(self, file: Path) -> Path:
        """The folder from which the relative paths in the manifest or list `file` start."""
        if not self.root:
            return file.parent
        root = Path(self.root).expanduser()
        if not root.is_dir():
            raise DaermError(
                f"{option('root', self.root)} is not a folder. Give the one from which the paths in {file} start."
            )
        return root

    def suspect(self, message: str) -> None:
        """Stop on data that would very likely give a number for the wrong task, or only warn if that is allowed."""
        if not self.allow_suspect:
            raise DaermError(f"{message} If it is meant as it is, pass {option('allow_suspect', True)}.")
        warn(message)

    def _check_layout(self) -> None:
        if not self.layout:
            return
        levels = self.levels()
        has_each_once = levels.count("domain") == 1 and levels.count("class") == 1 and levels.count("split") <= 1
        if not has_each_once or not set(levels) <= set(LEVELS):
            raise DaermError(
                f"Cannot use {option('layout', self.layout)}. Name the folder levels in order: "
                f"domain and class once each, "
                "split at most once, and * for one to skip, as in '*/domain/split/class'."
            )

    def _check_encoding(self) -> None:
        try:
            # Unlike codecs.lookup, decoding also refuses the codecs that do not give text, such as base64.
            b"a\0\0\0".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise DaermError(
                f"Unknown {option('encoding', self.encoding)}. Use a name like cp1251 or shift_jis."
            ) from None


def na_values_of(given: str | None, names: Sequence[str]) -> dict[str, list[str]]:
    """What the option `na_values` takes for missing in each of the columns with these `names`, if it takes anything."""
    by_column: dict[str, list[str]] = {}
    for item in _items(given):
        column, equals, value = (part.strip() for part in item.rpartition("="))
        if equals and column not in names:
            raise DaermError(f"{option('na_values')} names {column!r}, which is no feature. {few(names, 30)} are.")
        for name in [column] if equals else names:
            by_column.setdefault(name, []).append(value)
    return by_column


def warn_of_kept_reading(message: str) -> None:
    """Say that an added dataset is read in a way that looks wrong, because its results were made that way."""
    warn(f"{message} This dataset keeps the reading that it was added with; add it under a new name to mend that.")


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]
