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
_LARGEST = 2**62  # bounds every number, which keeps out infinity and NaN

Draw = Callable[[Any], Any]  # takes a NumPy RandomState, and gives a value


@dataclass(frozen=True)
class Setting:
    """The declaration of one key of `--hparams`. An algorithm lists its own in `own_settings`.

    Parameters
    ----------
    default
        The value when none is given. Its type is the setting's, unless `kind` says otherwise.
    meaning : str, optional
        A sentence that messages about a bad value repeat.
    kind : type, optional
        The type, where the default does not show it, such as `int | None` or `Literal["adam", "sgd"]`.
    ge, gt, le, lt : float, optional
        Bounds: a value must be >=, >, <= or < this.
    draw : callable, optional
        Takes a NumPy `RandomState`, and gives a value for DomainBed's random search. Without it, every draw of
        the search has the default.
    small, small_draw : optional
        Take the place of `default` and `draw` for a small network, which is trained from scratch.
    scope, source : str, optional
        The package's own settings use these to say who reads them, and where their default comes from.

    Examples
    --------
    >>> from domainbed_daerm import DaermError, Setting
    >>> weight = Setting(0.1, "Weight of the entropy penalty.", ge=0, draw=lambda rng: 10 ** rng.uniform(-2, 0))
    >>> weight.checked("entropy_weight", 1)
    1.0
    >>> try:
    ...     weight.checked("entropy_weight", -1)
    ... except DaermError as error:
    ...     print(error)
    entropy_weight must be a number >= 0, not -1. (Weight of the entropy penalty.)
    """

    default: Any
    meaning: str = ""
    _: KW_ONLY
    kind: Any = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    draw: Draw | None = None
    small: Any = ...  # None is a possible value, so the ellipsis stands for "the same as `default`"
    small_draw: Draw | None = None
    scope: str = ""
    source: str = "ours"

    def default_for(self, pretrained: bool) -> Any:
        """The default for a pretrained network, or for one that is trained from scratch.

        Examples
        --------
        >>> from domainbed_daerm import Setting
        >>> Setting(5e-5, small=1e-3).default_for(pretrained=False)
        0.001
        """
        if pretrained or self.small is ...:
            return self.default
        return self.small

    def checked(self, name: str, value: Any) -> Any:
        """`value` as a plain Python value of the setting's type. Otherwise a DaermError says what `name` takes.

        A number is converted where nothing is lost, so 1e3 is an integer and 0 is false. Text is never converted.

        Examples
        --------
        >>> from domainbed_daerm import Setting
        >>> Setting(100, ge=1).checked("steps", 1e3)
        1000
        """
        is_numpy_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0
        if is_numpy_scalar:
            value = value.item()
        if value is None and self._is_nullable():
            return None
        try:
            return msgspec.convert(value, self._constrained_type(), strict=isinstance(value, str))
        except msgspec.ValidationError:
            message = f"{name} must be {self.in_words()}, not {value!r}."
            if self.meaning:
                message += f" ({self.meaning})"
            raise DaermError(message) from None

    def in_words(self) -> str:
        """The allowed values, as messages and the docs give them.

        Examples
        --------
        >>> from domainbed_daerm import Setting
        >>> Setting(None, kind=int | None, ge=1).in_words()
        'an integer >= 1, or null'
        """
        kind = self._type()
        words = _NOUNS.get(typing.get_origin(kind) or kind)
        if words is None:  # a Literal
            words = " or ".join(str(choice) for choice in typing.get_args(kind))
        limits = [f"{_SIGNS[name]} {bound}" for name, bound in self._bounds().items()]
        if limits:
            words += " " + " and ".join(limits)
        if self._is_nullable():
            words += ", or null"
        return words

    def _is_nullable(self) -> bool:
        return type(None) in typing.get_args(self.kind)

    def _type(self) -> Any:
        """The type of a value that is not None."""
        if self._is_nullable():
            return typing.get_args(self.kind)[0]
        return self.kind or type(self.default)

    def _bounds(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SIGNS if getattr(self, name) is not None}

    def _constrained_type(self) -> Any:
        """The type with its bounds, as msgspec takes it."""
        kind = self._type()
        if kind in (int, float):
            bounds = self._bounds()
            if "gt" not in bounds:
                bounds.setdefault("ge", -_LARGEST)
            if "lt" not in bounds:
                bounds.setdefault("le", _LARGEST)
            return Annotated[kind, msgspec.Meta(**bounds)]
        if kind is str and self.default != "":
            return Annotated[str, msgspec.Meta(min_length=1)]
        return kind


def declare(default: Any, meaning: str = "", **details: Any) -> Any:
    """A dataclass field that carries the arguments of a `Setting`, for `declarations` to find."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, **details})


def declarations(holder: Any) -> dict[str, Setting]:
    """A `Setting` for each field of the dataclass `holder`, with the field's annotation as its type."""
    fields = dataclasses.fields(holder)
    return {field.name: Setting(field.default, kind=field.type, **field.metadata) for field in fields}


def validated(given: Mapping[str, Any], declared: Mapping[str, Setting], noun: str) -> dict[str, Any]:
    """Check that each name in `given` is declared, and that its value is allowed.

    Parameters
    ----------
    given
        Values by name.
    declared
        The valid names, with their declarations.
    noun
        What the message calls an unknown name, such as "setting" or "option".

    Returns
    -------
    The same values, each converted to its declared type.
    """
    for name in given:
        if name not in declared:
            raise DaermError(f"Unknown {noun} {name!r}. {choices_hint(name, declared)}")
    return {name: declared[name].checked(name, value) for name, value in given.items()}


def reject_near_misses(unknown: Iterable[str], names: Collection[str]) -> None:
    """Refuse any `unknown` key that looks like a typo of one of `names`, and let the others pass.

    DomainBed ignores keys that it does not know, so a typo would quietly run the default.
    """
    has_prototype_settings = "proto_steps" in names
    for key in unknown:
        spelling = str(key).lower().replace("-", "_").strip()
        is_close = bool(difflib.get_close_matches(spelling, names, cutoff=0.82))
        is_meant_for_prototypes = has_prototype_settings and spelling.startswith("proto")
        if is_close or is_meant_for_prototypes:
            raise DaermError(f"Unknown setting {key!r}. {choices_hint(spelling, names)}")
