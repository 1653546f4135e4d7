"""Our entries in DomainBed's hyperparameter registry."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ..algorithm.base import Algorithm
from ..networks.choice import is_pretrained
from ..settings.declared import ADAPTIVE, DECLARED, data_settings, names_in
from ..storage import catalog
from ..variants.registry import registered
from .fit import misfit
from .networks import MLP, without_theirs
from .script import given_hparams

Entries = dict[str, tuple[Any, Any]]  # each setting's default and its random draw
Lookup = Callable[[str, str], Entries]  # DomainBed's own entries, for an algorithm and a dataset

# DomainBed picks its defaults and its search by the dataset's name. These names stand in for ours.
_LIKE_SMALL = "RotatedMNIST"
_LIKE_PRETRAINED = "a dataset for a pretrained network"


def extend(module: ModuleType) -> None:
    """Wrap `_hparams`, which both `default_hparams` and `random_hparams` call."""
    original = module._hparams

    @functools.wraps(original)
    def hparams(algorithm: str, dataset: str, *args: Any, **kwargs: Any) -> Entries:
        def stock(name: str, like: str) -> Entries:
            # Copies, since early checkouts pass a RandomState in place of a seed.
            return original(name, like, *copy.deepcopy(args), **copy.deepcopy(kwargs))

        kind = _our_class(algorithm)
        like = _dataset_to_ask_for(dataset, kind, stock)
        if kind is None:
            entries = stock(algorithm, like)
        else:
            seed_source = [*args, *kwargs.values()][0]
            entries = _our_entries(kind, algorithm, like, stock, _seed_in(seed_source))

        added: Entries = {}
        if dataset == "RotatedDigits":
            added["digits_as_images"] = (False, False)
        if like == _LIKE_SMALL:
            added.update({name: (DECLARED[name].default, DECLARED[name].default) for name in MLP})
            if kind is None:
                entries.update(_discriminator_entry(entries))
        return added | entries

    vars(module)["_hparams"] = hparams


def fit_defaults_to_network(kind: type[Algorithm], input_shape: Sequence[int], hparams: Any) -> None:
    """Correct `hparams` in place. The registry takes a user's own dataset class for one of large images."""
    pretrained = kind.is_pretrained_on(input_shape, hparams)
    right = kind.default_hparams(pretrained)
    wrong = kind.default_hparams(not pretrained)
    not_given = {*names_in(ADAPTIVE), *kind.stated_defaults(False)} - given_hparams().keys()
    for name in sorted(not_given):
        if name in hparams and hparams[name] == wrong[name] != right[name]:
            hparams[name] = right[name]
            print(f"For this network, {name} is {right[name]}.")


def _our_class(name: str) -> type[Algorithm] | None:
    """The class of this name, unless it is one that DomainBed has itself."""
    kind = getattr(sys.modules.get("domainbed.algorithms"), name, None) or registered().get(name)
    if isinstance(kind, type) and issubclass(kind, Algorithm) and kind.name != kind.baseline:
        return kind
    return None


def _dataset_to_ask_for(dataset: str, kind: type[Algorithm] | None, stock: Lookup) -> str:
    """The name under which DomainBed has the defaults that suit the job's network."""
    stated = kind.stated_defaults(True) if kind else {}
    settings = data_settings({**stated, **without_theirs(given_hparams())})
    shape = _shape_of(dataset, settings.image_size)
    if shape is not None:
        return _LIKE_PRETRAINED if is_pretrained(shape, settings.backbone) else _LIKE_SMALL
    if settings.backbone and _is_for_small(stock("ERM", dataset)):
        return _LIKE_PRETRAINED
    return dataset


def _shape_of(dataset: str, image_size: int | None) -> tuple[int, ...] | None:
    """A shape that is near enough to choose a network, if the dataset is one of ours."""
    entry = catalog.entries().get(dataset)
    if entry is None:
        return (1, 28, 28) if dataset == "RotatedDigits" else None
    if image_size and not entry.source.lower().endswith(".npz"):  # arrays keep their size
        return 3, image_size, image_size
    return (3, 28, 28) if entry.small else (3, 224, 224)


def _is_for_small(entries: Entries) -> bool:
    if "lr" not in entries:
        raise misfit("its registry has no `lr`")
    default_lr, _ = entries["lr"]
    return default_lr == DECLARED["lr"].small


def _our_entries(kind: type[Algorithm], name: str, like: str, stock: Lookup, seed: int) -> Entries:
    """The baseline's entries, so that the two get equal draws, with the class's own defaults on top."""
    generic = stock("", like)
    baseline = stock(kind.baseline, like)
    for ancestor in reversed(kind.__mro__):
        if "baseline" in vars(ancestor):
            inherited = stock(vars(ancestor)["baseline"], like)
            baseline.update({setting: entry for setting, entry in inherited.items() if setting not in generic})

    pretrained = not _is_for_small(baseline)
    defaults = kind.default_hparams(pretrained)
    drawn = kind.drawn_hparams(pretrained, seed)
    entries = {setting: (defaults[setting], defaults[setting]) for setting in names_in(ADAPTIVE)} | baseline
    for setting, default in kind.stated_defaults(pretrained).items():
        has_usual_range = kind.declared()[setting] is DECLARED.get(setting)
        if has_usual_range and setting in drawn and setting in baseline:
            entries[setting] = default, baseline[setting][1]
        else:
            entries[setting] = default, drawn.get(setting, default)

    # Whatever the checkout itself says for this algorithm's name wins.
    entries.update({setting: entry for setting, entry in stock(name, like).items() if entry != generic.get(setting)})
    return entries


def _discriminator_entry(entries: Entries) -> Entries:
    """DANN and its kin draw the `mlp_` settings for their discriminators. Their featurizer is to stay ERM's."""
    given = given_hparams()
    own = {name: entries[name] for name in MLP if name in entries and name not in given}
    if not own:
        return {}
    defaults = {name: default for name, (default, _) in own.items()}
    draws = {name: draw for name, (_, draw) in own.items()}
    return {"discriminator_only": (defaults, draws)}


def _seed_in(source: Any) -> int:
    """`source` is a seed, or in early checkouts a RandomState."""
    return copy.deepcopy(source).randint(2**31) if hasattr(source, "randint") else source
