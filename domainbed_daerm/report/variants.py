"""Runs of one algorithm with different fixed settings are different rows, labelled by those settings."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..algorithm.registry import registered
from ..settings.declared import ANY_JOB, DECLARED, names_in
from .datasets import SHORT_DIGEST
from .relevance import CONTROL, added_by_plugin, used_among
from .runs import Run

INCIDENTAL = {"eval_train_points", "torch_compile"}  # no tabulated number follows from these
# The weights' path need not tell: they are compared by digest where that is possible.
NOT_COMPARED = INCIDENTAL | {"backbone_weights"}
_NEVER_SEARCHED = ("freeze_bn", "data_augmentation", "class_balanced", "resnet18", "resnet50_augmix", "vit", "dinov2")
_WORDS = {"calibrate=auto": "calibrated", "weight_average=true": "averaged"}
Variant = dict[str, str]  # the settings that were fixed and had an effect, each as it is shown


class Rows:
    """The rows of one dataset's tables.

    Parameters
    ----------
    runs
        All runs on that dataset.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        weights = _names_of_weights(runs)
        edited = _edited_algorithms(runs)
        self._variant_of = {run: _variant(run, weights[run], run.algorithm in edited) for run in runs}
        self._add_changed_defaults()
        # One run stands for each row.
        self._rows = list({self._key(run): run for run in sorted(runs, key=lambda run: bool(run.records))}.values())
        self._labels = {self._key(run): self._label(run) for run in self._rows}

    def label(self, run: Run) -> str:
        """The run's row, such as "DAMatch (calibrate=none)"."""
        return self._labels[self._key(run)]

    def baseline(self, run: Run) -> str | None:
        """The row of its algorithm's baseline, or just that one's name if it was not run."""
        kind = registered().get(run.algorithm)
        name = run.baseline or (kind.baseline if kind else None)
        if name is None or name == run.algorithm:
            return None
        return self._nearest(name, run) or name

    def control(self, run: Run) -> str | None:
        """The row that has the run's network and training, and lacks its prototype, if there is one."""
        is_paired = run.algorithm == "DAERM" and run.hparams.get("proto_source") != "none"
        return self._nearest(CONTROL, run) if is_paired else None

    def _add_changed_defaults(self) -> None:
        """Runs that were given the same settings may still differ in a default, as when they are of two releases."""
        given_alike = defaultdict(list)
        for run in self._variant_of:
            given_alike[self._key(run)].append(run)
        for (algorithm, _), runs in given_alike.items():
            settings = {run: recorded_settings(run) for run in runs if run.records}
            changed = differing_names(settings.values()) & _never_drawn(algorithm)
            for run, values in settings.items():
                self._variant_of[run].update({name: _shown(values[name]) for name in changed & values.keys()})

    def _key(self, run: Run) -> tuple[str, frozenset[tuple[str, str]]]:
        return run.algorithm, frozenset(self._variant_of[run].items())

    def _nearest(self, algorithm: str, run: Run) -> str | None:
        """The row of that algorithm whose settings differ least from the run's, and of those the plainest."""
        own = self._variant_of[run]

        def distance(other: Run) -> tuple[int, int, str]:
            variant = self._variant_of[other]
            return len(variant.items() ^ own.items()), len(variant), str(variant)

        nearest = min((other for other in self._rows if other.algorithm == algorithm), key=distance, default=None)
        return None if nearest is None else self.label(nearest)

    def _label(self, run: Run) -> str:
        """It shows each setting that another row takes too but was not given alike, and any that the plugin added."""
        variant = self._variant_of[run]
        telling = set(added_by_plugin(run)).intersection(variant)
        for other in self._rows:
            if other.is_peer:  # it takes no settings
                continue
            shared = used_among(variant, other) if other.algorithm != run.algorithm else variant
            telling.update(name for name in shared if self._variant_of[other].get(name) != variant[name])
        settings = {f"{name}={variant[name]}" for name in telling}
        parts = [word for setting, word in _WORDS.items() if setting in settings] + sorted(settings - _WORDS.keys())
        return f"{run.algorithm} ({', '.join(parts)})" if parts else run.algorithm


def name_in(label: str) -> str:
    """The algorithm in a row's label."""
    return label.partition(" (")[0]


def weights_path(run: Run) -> str | None:
    """The file from which the run read its backbone's weights, if it was given one."""
    path = run.hparams.get("backbone_weights")
    return run.whole_path(path) if path else None


def recorded_settings(run: Run) -> dict[str, Any]:
    """All settings that had an effect on a run that has records."""
    # DomainBed's records have these two only if they were given.
    unstated = {name: DECLARED[name].default for name in ("backbone", "image_size")}
    return unstated | used_among(run.hparams, run)


def differing_names(tables: Iterable[Mapping[str, Any]]) -> set[str]:
    """The settings that have several values in these tables. A table that lacks a name does not differ in it."""
    values = defaultdict(set)
    for table in tables:
        for name, value in table.items():
            values[name].add(_shown(value))
    return {name for name in values if len(values[name]) > 1} - NOT_COMPARED


def _never_drawn(algorithm: str) -> set[str]:
    names = {*names_in(ANY_JOB), *_NEVER_SEARCHED}
    kind = registered().get(algorithm)
    if kind is not None:
        names |= {name for name, setting in kind.declared().items() if setting.draw is None}
    return names


def _edited_algorithms(runs: Sequence[Run]) -> set[str]:
    """Those whose code has changed between two of the runs."""
    versions = Counter(name for name, _ in {(run.algorithm, run.code_digest) for run in runs if run.code_digest})
    return {name for name, count in versions.items() if count > 1}


def _variant(run: Run, weights: str | None, is_edited: bool) -> Variant:
    fixed = used_among(run.given, run)
    if is_edited and run.code_digest:
        fixed["code"] = run.code_digest[:SHORT_DIGEST]
    fixed.pop("backbone_weights", None)
    if weights is not None:
        fixed["backbone_weights"] = weights
    for flag in ("steps", "epochs"):
        if run.args.get(flag):
            fixed[flag] = run.args[flag]
    return {name: _shown(value) for name, value in fixed.items() if name not in INCIDENTAL}


def _shown(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # so that 1.0 and 1 are one variant
    return json.dumps(value)


def _names_of_weights(runs: Sequence[Run]) -> dict[Run, str | None]:
    """A name for each run's weights, which is equal just where the weights are, as far as is known.

    It is their path. Copies with one digest share the first one's, and a file that was overwritten between two
    runs gets each run's digest after it.
    """
    first_paths: dict[str, str | None] = {}
    for run in runs:
        if run.weights_digest is not None:
            first_paths.setdefault(run.weights_digest, weights_path(run))

    def source_of(run: Run) -> tuple[str, str | None]:
        path = first_paths[run.weights_digest] if run.weights_digest else weights_path(run)
        network = [run.hparams.get(name) for name in ("backbone", "resnet18", "resnet50_augmix", "vit")]
        return "" if path else repr(network), path

    digests = defaultdict(set)
    for run in runs:
        if run.weights_digest is not None:
            digests[source_of(run)].add(run.weights_digest)

    names = {}
    for run in runs:
        source = source_of(run)
        name = source[1]
        if run.weights_digest is not None and len(digests[source]) > 1:
            name = f"{name or 'published'}@{run.weights_digest[:SHORT_DIGEST]}"
        names[run] = name
    return names
