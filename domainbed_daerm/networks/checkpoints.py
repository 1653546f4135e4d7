"""Finds a network's weights in a file, however the training script wrapped them.

Scripts nest a state dict under keys such as `state_dict` or `teacher`, and wrappers put prefixes such as `module.`
before its names. Both are read as one dotted path, such as `teacher.backbone`, which is the network's *place* in the
file. `FILE#PLACE` chooses one network of several.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..core.errors import DaermError, warn
from ..core.unpickling import read_torch_file

State = dict[str, Tensor]


def file_and_place(weights: str) -> tuple[Path, str]:
    """The two parts of a `backbone_weights` setting. The place is empty if none is chosen."""
    whole = Path(weights).expanduser()
    if "#" not in whole.name or whole.is_file():
        return whole, ""
    name, _, place = whole.name.rpartition("#")
    return whole.with_name(name), place


class Checkpoint:
    """The tensors of the file that a `backbone_weights` setting names. No code from the file is run."""

    def __init__(self, weights: str) -> None:
        self.path, self.chosen_place = file_and_place(weights)
        self.tensors = _flattened(_read(self.path))
        if not self.tensors:
            raise DaermError(f"backbone_weights: {self.path} holds no state dict. Save one with model.state_dict().")
        if self.chosen_place and not self.at(self.chosen_place):
            entries = sorted({name.split(".")[0] for name in self.tensors})
            raise DaermError(
                f"backbone_weights: {self.path} has nothing at {self.chosen_place!r}. "
                f"Its entries start with {', '.join(entries[:10])}."
            )

    def at(self, place: str) -> State:
        """The tensors under `place`, by the rest of their names."""
        prefix = f"{place}." if place else ""
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def usual_place(self) -> str:
        """The chosen place, or else the one that is a checkpoint's main network by convention."""
        place = self.chosen_place
        if not place:
            place = next((key for key in ("state_dict", "model") if self.at(key)), "")
        if all(name.startswith("module.") for name in self.at(place)):  # DataParallel's prefix
            place = f"{place}.module" if place else "module"
        return place

    def places(self, least_tensors: int) -> list[str]:
        """Every place, within any chosen one, that has at least this many tensors under it."""
        counts: Counter[str] = Counter()
        for name in self.tensors:
            if self.chosen_place and not name.startswith(f"{self.chosen_place}."):
                continue
            parts = name.split(".")
            first_depth = len(self.chosen_place.split(".")) if self.chosen_place else 0
            counts.update(".".join(parts[:depth]) for depth in range(first_depth, len(parts)))
        return [place for place, count in counts.items() if count >= least_tensors]

    def only_fitting_place(self, fits: Callable[[State], bool], least_tensors: int) -> str | None:
        """The place of the one network that `fits`, or None if none does. Two that differ are refused."""
        fitting: list[str] = []
        for place in self.places(least_tensors):
            state = self.at(place)
            is_copy = any(_are_equal(state, self.at(earlier)) for earlier in fitting)
            if not is_copy and fits(state):
                fitting.append(place)
        if len(fitting) > 1:
            raise DaermError(self._choice_between(fitting))
        return fitting[0] if fitting else None

    def warn_of_alternatives(self, used_place: str) -> None:
        """Say so if the file holds other values for the same layers too, such as a moving average of them."""
        used = self.at(used_place)
        alternatives = [
            place
            for place in self.places(len(used))
            if self.at(place).keys() == used.keys() and not _are_equal(self.at(place), used)
        ]
        if alternatives:
            warn(f"{self._choice_between([used_place, *alternatives])} Until then, {used_place!r} is used.")

    def _choice_between(self, places: list[str]) -> str:
        names = " and ".join(repr(place) for place in places)
        return (
            f"{self.path} holds {len(places)} networks that fit the backbone: {names}. "
            f"Choose one after a #, as in backbone_weights '{self.path}#{places[-1]}'."
        )


def _read(path: Path) -> object:
    if not path.is_file():
        raise DaermError(f"backbone_weights: there is no file {path}. Give the path of a weights file.")
    if path.suffix != ".safetensors":
        return read_torch_file(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise DaermError(f"backbone_weights: {path} is damaged ({error}). Download it again.") from error


def _flattened(content: object, prefix: str = "") -> State:
    """The tensors of nested dicts, by their dotted paths. The `_orig_mod` that torch.compile inserts is left out."""
    tensors = {}
    if isinstance(content, Mapping):
        for key, value in content.items():
            name = f"{prefix}{key}".replace("_orig_mod.", "")
            if isinstance(value, Tensor):
                tensors[name] = value
            else:
                tensors.update(_flattened(value, f"{name}."))
    return tensors


def _are_equal(first: State, second: State) -> bool:
    if first.keys() != second.keys():
        return False
    return all(first[name].dtype == second[name].dtype and torch.equal(first[name], second[name]) for name in first)
