"""Runs of one algorithm with different fixed settings are different rows, labelled by those settings."""

import json
from collections import defaultdict
from collections.abc import Sequence

from ..method.algorithms.registry import registered
from .datasets import SHORT_DIGEST
from .relevance import added_by_plugin, used_among
from .runs import Run

INCIDENTAL = {"eval_train_points", "torch_compile"}  # no tabulated number follows from these
Variant = dict[str, str]  # the settings that were fixed by hand and had an effect, each as it is shown


class Rows:
    """The rows of one dataset's tables.

    Parameters
    ----------
    runs
        All runs on that dataset.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        weights = _names_of_weights(runs)
        self._variant_of = {run: _variant(run, weights[run]) for run in runs}
        self._variants: dict[str, list[Variant]] = defaultdict(list)  # by algorithm
        self._additions: dict[str, set[str]] = defaultdict(set)  # by algorithm
        for run, variant in self._variant_of.items():
            self._additions[run.algorithm].update(added_by_plugin(run))
            if variant not in self._variants[run.algorithm]:
                self._variants[run.algorithm].append(variant)

    def label(self, run: Run) -> str:
        """The run's row, such as "DAMatch (calibrate=none)"."""
        return self._label(run.algorithm, self._variant_of[run])

    def baseline(self, run: Run) -> str | None:
        """The row of its algorithm's baseline whose settings differ least, and of those the plainest."""
        kind = registered().get(run.algorithm)
        if kind is None or kind.name == kind.baseline:
            return None
        own = self._variant_of[run]

        def distance(variant: Variant) -> tuple[int, int, str]:
            return len(variant.items() ^ own.items()), len(variant), str(variant)

        nearest = min(self._variants[kind.baseline], key=distance, default=own)
        return self._label(kind.baseline, nearest)

    def _label(self, algorithm: str, variant: Variant) -> str:
        """It shows the settings in which the algorithm's variants differ, and any that the plugin added to it."""
        others = self._variants[algorithm]
        differing = {name for name in variant if any(other.get(name) != variant[name] for other in others)}
        telling = sorted(differing | self._additions[algorithm].intersection(variant))
        if not telling:
            return algorithm
        settings = ", ".join(f"{name}={variant[name]}" for name in telling)
        return f"{algorithm} ({settings})"


def name_in(label: str) -> str:
    """The algorithm in a row's label."""
    return label.partition(" (")[0]


def weights_path(run: Run) -> str | None:
    """The file from which the run read its backbone's weights, if it was given one."""
    path = run.hparams.get("backbone_weights")
    return run.whole_path(path) if path else None


def _variant(run: Run, weights: str | None) -> Variant:
    fixed = used_among(run.given, run)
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
