"""How a job's training unfolds, as far as that decides when its score can be trusted."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

# The settings at whose step one of DomainBed's algorithms turns on a penalty or unfreezes its backbone.
_CHANGES = {
    "IRM": ("irm_penalty_anneal_iters",),
    "VREx": ("vrex_penalty_anneal_iters",),
    "RDM": ("rdm_penalty_anneal_iters",),
    "Fishr": ("penalty_anneal_iters",),
    "IB_ERM": ("ib_penalty_anneal_iters",),
    "IB_IRM": ("irm_penalty_anneal_iters", "ib_penalty_anneal_iters"),
    "TRM": ("iters",),
    "EQRM": ("eqrm_burnin_iters",),
    "ERMPlusPlus": ("linear_steps",),
}
_CHANGE_SUFFIXES = ("anneal_iters", "burnin_iters")
# The step from which an algorithm is scored by its averaged weights. DomainBed has no setting for it.
_AVERAGES_FROM = {"ERMPlusPlus": 600}


@dataclass(frozen=True)
class Schedule:
    """A job's training.

    Attributes
    ----------
    steps, checkpoint_freq
        As in DomainBed, which evaluates at step 0, at each multiple of `checkpoint_freq`, and at the last step.
    change_step
        The last step at which the algorithm changes its objective or starts to average, or 0 if none is in `steps`.
    lag
        The evaluated weights of step t are like those that training reached at step t / `lag`.
    """

    steps: int
    checkpoint_freq: int
    change_step: int = 0
    lag: float = 1.0


def schedule_of(
    algorithm: str, hparams: Mapping[str, Any], given: Collection[str], steps: int, checkpoint_freq: int
) -> Schedule:
    """The schedule of a job.

    Parameters
    ----------
    hparams
        All of its settings.
    given
        The names in its --hparams. Those reach every algorithm of a sweep, so they do not show what this one uses.
    """
    names = {name for name in hparams if name.endswith(_CHANGE_SUFFIXES) and name not in given}
    names.update(_CHANGES.get(algorithm, ()))
    changes = [hparams.get(name) for name in names]
    changes.append(_AVERAGES_FROM.get(algorithm))
    change_step = max((step for step in changes if isinstance(step, int | float) and step < steps), default=0)

    lag = 1.0
    power = hparams.get("average_power")
    if hparams.get("weight_average") and isinstance(power, int) and power >= 0:
        lag = (power + 2) / (power + 1)  # with weights of s ** power, the mean of the steps s up to t is t / lag
    return Schedule(steps, checkpoint_freq, int(change_step), lag)
