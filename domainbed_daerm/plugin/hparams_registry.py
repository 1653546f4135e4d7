"""Our entries in DomainBed's hyperparameter registry."""

import copy
import functools
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from ..method.algorithms.erm import ERM
from ..method.algorithms.registry import registered
from ..networks.choice import is_pretrained
from ..settings.declared import ADAPTIVE, DECLARED, data_settings, names_in
from ..storage import catalog
from .bridge import given_hparams
from .fit import misfit
from .networks import without_theirs

Entries = dict[str, tuple[Any, Any]]  # each setting's default and draw
MLP = ("mlp_width", "mlp_depth", "mlp_dropout")
# DomainBed picks its defaults and its search by the dataset's name.
_STAND_IN = {False: "RotatedMNIST", True: "a dataset for a pretrained network"}


def extend(module: ModuleType) -> None:
    original = module._hparams

    @functools.wraps(original)
    def hparams(algorithm: str, dataset: str, *args: Any, **kwargs: Any) -> Entries:
        def stock(name: str, like: str) -> Entries:
            # A copy, since early checkouts pass a RandomState in place of a seed.
            return original(name, like, *copy.deepcopy(args), **copy.deepcopy(kwargs))

        kind, given = _our_class(algorithm), given_hparams()
        wanted = data_settings({**(kind.stated_defaults(True) if kind else {}), **without_theirs(given)})
        shape, like = _shape_of(dataset, wanted.image_size), dataset
        if shape is not None:
            like = _STAND_IN[is_pretrained(shape, wanted.backbone)]
        elif wanted.backbone and _is_for_small(stock("ERM", dataset)):
            like = _STAND_IN[True]
        entries = stock(algorithm, like)
        if kind is not None:
            # The baseline's entries make the draws equal, one for one. Any that the checkout has for this name win.
            generic = stock("", like)
            own = {name: entry for name, entry in entries.items() if entry != generic.get(name)}
            parents = [parent.baseline for parent in reversed(kind.__mro__) if "baseline" in vars(parent)]
            baseline = {
                name: entry for parent in parents for name, entry in stock(parent, like).items() if name not in generic
            }
            entries = (
                _with_ours(kind, stock(kind.baseline, like) | baseline, _seed_in([*args, *kwargs.values()][0])) | own
            )
        extras = {"digits_as_images": False} if dataset == "RotatedDigits" else {}
        if like == _STAND_IN[False]:
            extras |= {name: DECLARED[name].default for name in MLP}
            if kind is None and (
                drawn := {name: entries[name] for name in MLP if name in entries and name not in given}
            ):
                # DANN and its kin draw these for their discriminators. Their featurizer is to stay ERM's.
                entries["discriminator_only"] = tuple({k: v[i] for k, v in drawn.items()} for i in (0, 1))  # type: ignore
        return {name: (value, value) for name, value in extras.items()} | entries

    vars(module)["_hparams"] = hparams


def fit_defaults_to_network(kind: type[ERM], input_shape: Sequence[int], hparams: Any) -> None:
    """The registry knows a dataset by its name alone, and takes a user's own class for one of large images."""
    pretrained = kind.is_pretrained_on(input_shape, hparams)
    right, wrong = kind.default_hparams(pretrained), kind.default_hparams(not pretrained)
    for name in sorted({*names_in(ADAPTIVE), *kind.stated_defaults(False)} - given_hparams().keys()):
        if name in hparams and hparams[name] == wrong[name] != right[name]:
            hparams[name] = right[name]
            print(f"For this network, {name} is {right[name]}.")


def _seed_in(source: Any) -> int:
    return copy.deepcopy(source).randint(2**31) if hasattr(source, "randint") else source


def _our_class(name: str) -> Any:
    kind = getattr(sys.modules.get("domainbed.algorithms"), name, None) or registered().get(name)
    return kind if isinstance(kind, type) and issubclass(kind, ERM) and kind.name != kind.baseline else None


def _shape_of(dataset: str, image_size: int | None) -> tuple[int, ...] | None:
    """Near enough to choose a network, if the dataset is one of ours."""
    if (entry := catalog.entries().get(dataset)) is None:
        return (1, 28, 28) if dataset == "RotatedDigits" else None
    side = (not entry.source.lower().endswith(".npz") and image_size) or (28 if entry.small else 224)
    return 3, side, side


def _is_for_small(entries: Mapping[str, Any]) -> bool:
    if "lr" not in entries:
        raise misfit("its registry has no `lr`")
    return entries["lr"][0] == DECLARED["lr"].small


def _with_ours(kind: type[ERM], baseline: Entries, seed: int) -> Entries:
    pretrained = not _is_for_small(baseline)
    defaults, drawn = kind.default_hparams(pretrained), kind.drawn_hparams(pretrained, seed)
    entries = {name: (defaults[name], defaults[name]) for name in names_in(ADAPTIVE)} | baseline
    for name, value in kind.stated_defaults(pretrained).items():
        stays_searched = name in drawn and name in baseline and kind.declared()[name] is DECLARED.get(name)
        entries[name] = value, baseline[name][1] if stays_searched else drawn.get(name, value)
    return entries
