"""The table of paired gains, and what each gain includes."""

from collections.abc import Mapping

import pandas as pd

from ..algorithm.registry import registered
from ..variants.daerm import DACORAL, DAERM, DAMMD, DAControl
from .records import env_count
from .relevance import used_among
from .results import in_metric
from .runs import Run
from .selection import metric_in
from .statistics import Gain, differences
from .tables import Score, Table

_ONE_TRIAL = "A gain that rests on one trial has no interval, and cannot be told from noise."
_OTHER_SEEDS = (
    "DomainBed seeds a job by its algorithm's name, so a pair shares its splits and draws, and not its seeds."
)
# What a setting adds, unless it is off.
_ADDED_BY = {
    "weight_average": "averaging",
    "calibrate": "calibration",
    "centred_scale": "centring",
    "virtual_domains": "blended domains",
}


def gain_table(selected: pd.DataFrame, method: str, controls: Mapping[tuple[str, str], str] | None = None) -> Table:
    """Each row's paired gain over its baseline, and over its control if it has one, with a 95% interval.

    Parameters
    ----------
    selected, method
        What `select` gave, and the title of the method that selected.
    controls
        Those of a Sweep.
    """
    keys = list(zip(selected["dataset"], selected["algorithm"]))
    run_of_row = dict(zip(keys, selected["run"]))
    with_controls = selected.assign(baseline=[(controls or {}).get(key) for key in keys])
    pairs = pd.concat([differences(selected), differences(with_controls)]) if controls else differences(selected)

    rows = []
    caveat = ""
    for (dataset, algorithm, baseline), paired in pairs.groupby(["dataset", "algorithm", "baseline"]):
        gain = Gain.of(paired)
        marked = bool(paired["marked"].any())
        bounds: list[Score | None] = [None, None]
        if gain.trials > 1:
            bounds = [Score(gain.mean - gain.margin, None, marked), Score(gain.mean + gain.margin, None, marked)]
        else:
            caveat = _ONE_TRIAL
        included = _included(run_of_row[dataset, algorithm], run_of_row[dataset, baseline])
        rows.append(
            [dataset, algorithm, baseline, Score(gain.mean, None, marked), *bounds, _basis(gain, paired), included]
        )
    header = ["Dataset", "Algorithm", "Baseline", "Gain", "95% from", "95% to", "Paired over", "The gain includes"]
    legend = (
        f"The difference in {metric_in(selected).words} on held-out domains, in points, with its paired 95% t interval."
    )
    note = _OTHER_SEEDS if any(run.is_from_domainbed for run in pairs["run"]) else ""
    title = f"Gain over the baseline{in_metric(selected)}, by {method}"
    return Table(title, header, rows, legend=legend, caveat=caveat, note=note, kind="gains")


def has_prototypes(run: Run) -> bool:
    """Whether the run's network takes the prototype of a domain."""
    return "the prototype" in _parts(run)


def sees_test_inputs(run: Run) -> bool:
    """Whether the run's algorithm adapts to unlabelled inputs."""
    return has_prototypes(run) or "calibration" in _parts(run)


def _basis(gain: Gain, paired: pd.DataFrame) -> str:
    covered = paired["env"].nunique()
    domains = env_count(paired["record"].iloc[0])
    return gain.basis if covered == domains else f"{gain.basis}, {covered} of {domains} domains"


def _included(run: Run, baseline: Run) -> str:
    """What the run's algorithm has, and its baseline lacks."""
    theirs = _parts(baseline)
    return ", ".join(part for part in _parts(run) if part not in theirs) or "other settings"


def _parts(run: Run) -> list[str]:
    if run.is_peer:
        return ["another model"]
    kind = registered().get(run.algorithm)
    parts = []
    if kind is not None and issubclass(kind, DAERM) and run.hparams.get("proto_source") != "none":
        parts += ["a larger head"] if issubclass(kind, DAControl) else ["the prototype", "a larger head"]
    if kind is not None and kind.baseline in (DAMMD.baseline, DACORAL.baseline):
        parts.append(f"the {kind.baseline} penalty")
    if kind is None or not kind.__module__.startswith("domainbed_daerm."):
        parts.append(f"the code of {run.algorithm}")
    used = used_among(run.hparams, run)
    return parts + [part for name, part in _ADDED_BY.items() if used.get(name) not in (None, False, "none")]
