"""How a setting or option is declared, and the check of a value against that."""

import dataclasses
import difflib
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import msgspec

from ..core.errors import DaermError, choices_hint

_SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_NOUNS = {bool: "true or false", int: "an integer", float: "a number", str: "text", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class Setting:
    """`ge`, `gt`, `le` and `lt` bound it. `draw` takes a NumPy RandomState, and gives a value for the random search.

    Its type is the default's, unless `kind` says otherwise. The `small` pair is for networks trained from scratch.
    """

    default: Any
    meaning: str = ""
    _: KW_ONLY
    kind: Any = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    draw: Callable[[Any], Any] | None = None
    small: Any = ...  # the same
    small_draw: Callable[[Any], Any] | None = None
    scope: str = ""
    source: str = "ours"

    def default_for(self, pretrained: bool) -> Any:
        return self.default if pretrained or self.small is ... else self.small

    def checked(self, name: str, value: Any) -> Any:
        """`value` as a plain Python value, if it is allowed. 1e3 is an integer, and 0 is false."""
        kind, nullable, bounds = self._parts()
        if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
            value = value.item()
        if kind in (int, float):  # the outer limits keep out infinity and NaN
            outer: Any = {"ge": -(2**62) if self.gt is None else None, "le": 2**62 if self.lt is None else None}
            kind = Annotated[kind, msgspec.Meta(**outer | bounds)]
        elif kind is str and self.default != "":
            kind = Annotated[str, msgspec.Meta(min_length=1)]
        try:
            return None if value is None and nullable else msgspec.convert(value, kind, strict=isinstance(value, str))
        except msgspec.ValidationError:
            meaning = f" ({self.meaning})" if self.meaning else ""
            raise DaermError(f"{name} must be {self.in_words()}, not {value!r}.{meaning}") from None

    def in_words(self) -> str:
        kind, nullable, bounds = self._parts()
        noun = _NOUNS.get(typing.get_origin(kind) or kind) or " or ".join(map(str, typing.get_args(kind)))
        limits = " and ".join(f"{_SIGNS[name]} {bound}" for name, bound in bounds.items())
        return f"{noun} {limits}".strip() + (", or null" if nullable else "")

    def _parts(self) -> tuple[Any, bool, dict[str, Any]]:
        kind = self.kind or type(self.default)
        nullable = type(None) in typing.get_args(kind)
        bounds = {name: getattr(self, name) for name in _SIGNS if getattr(self, name) is not None}
        return typing.get_args(kind)[0] if nullable else kind, nullable, bounds


def declare(default: Any, meaning: str = "", **details: Any) -> Any:
    """A dataclass field that is a Setting."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, **details})


def declarations(holder: Any) -> dict[str, Setting]:
    return {f.name: Setting(f.default, kind=f.type, **f.metadata) for f in dataclasses.fields(holder)}


def validated(given: Mapping[str, Any], declared: Mapping[str, Setting], noun: str) -> dict[str, Any]:
    """All of `given`, checked. `noun` is what an unknown name is called."""
    if unknown := [name for name in given if name not in declared]:
        raise DaermError(f"Unknown {noun} {unknown[0]!r}. {choices_hint(unknown[0], declared)}")
    return {name: declared[name].checked(name, value) for name, value in given.items()}


def reject_near_misses(unknown: Iterable[str], names: Collection[str]) -> None:
    """DomainBed ignores unknown keys, so a typo would quietly run the default."""
    for key in unknown:
        plain = str(key).lower().replace("-", "_").strip()
        same_family = plain.startswith("proto") and "proto_steps" in names
        if same_family or difflib.get_close_matches(plain, names, cutoff=0.82):
            raise DaermError(f"Unknown setting {key!r}. {choices_hint(plain, names)}")
