"""Runs of one algorithm with different fixed settings are different rows, labelled by those settings."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..method.algorithms.registry import registered

INCIDENTAL = {"eval_train_points", "backbone_weights", "torch_compile"}  # no tabulated number follows from these
Fixed = dict[str, str]


def labelled(runs: Sequence[dict[str, Any]]) -> list[tuple[str, str | None]]:
    """From each run's `args`: its row's label, and that of the baseline's row with which it is to be compared."""
    variants: dict[tuple[str, str], list[Fixed]] = defaultdict(list)
    for args in runs:
        if (fixed := _fixed(args)) not in (known := variants[args["dataset"], args["algorithm"]]):
            known.append(fixed)

    def telling(dataset: str, name: str) -> list[str]:
        tables = variants.get((dataset, name), [])
        return sorted(key for key in set().union(*tables) if len({table.get(key) for table in tables}) > 1)

    def label(dataset: str, name: str, fixed: Fixed) -> str:
        shown = ", ".join(f"{key}={fixed[key]}" for key in telling(dataset, name) if key in fixed)
        return f"{name} ({shown})" if shown else name

    def nearest(dataset: str, name: str, fixed: Fixed) -> str:
        """The variant that differs least, and of those the plainest."""
        tables = variants.get((dataset, name)) or [fixed]
        return label(dataset, name, min(tables, key=lambda t: (len(t.items() ^ fixed.items()), len(t), str(t))))

    baselines = {name: kind.baseline for name, kind in registered().items() if name != kind.baseline}
    labels = []
    for args in runs:
        dataset, name, fixed = args["dataset"], args["algorithm"], _fixed(args)
        labels.append(
            (label(dataset, name, fixed), nearest(dataset, baselines[name], fixed) if name in baselines else None)
        )
    return labels


def name_in(label: str) -> str:
    return label.partition(" (")[0]


def given_in(args: dict[str, Any]) -> dict[str, Any]:
    """The run's --hparams."""
    try:
        return dict(json.loads(args.get("hparams") or "{}"))
    except (ValueError, TypeError):
        return {}


def _fixed(args: dict[str, Any]) -> Fixed:
    given = given_in(args) | {name: args[name] for name in ("steps", "epochs") if args.get(name)}
    plain = {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in given.items()}
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in plain.items() if key not in INCIDENTAL}
