"""Which calls of a network are recorded, and which recording serves a call."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import DaermError, warn
from .replay import Recording, Run
from .snapshot import Snapshot, is_hooked

# A kind of call is recorded once it makes more than PATIENCE of a network's last _WINDOW calls. Rarer kinds would not
# repay a capture: the short last batch of a split, or the calls of a network that is made anew in each step.
PATIENCE = 16
_WINDOW = 128
_MOST_RECORDINGS = 16  # of one network


class Kind(NamedTuple):
    """What two calls must share for one recording to serve both."""

    shape: torch.Size
    dtype: torch.dtype
    needs_gradient: tuple[bool, ...]  # by parameter
    is_training: tuple[bool, ...]  # by layer


class Recorder:
    """The recordings of one network."""

    def __init__(self) -> None:
        self._is_stopped = False
        self._hooked_calls = 0
        self._snapshot: Snapshot | None = None
        self._recordings: dict[Kind, list[Recording]] = {}  # several of a kind, if its forwards overlap
        self._failed: set[Kind] = set()
        self._recent: deque[Kind] = deque(maxlen=_WINDOW)

    @property
    def count(self) -> int:
        """How many recordings it holds."""
        return sum(map(len, self._recordings.values()))

    def clear(self) -> None:
        """Drop the recordings, and start counting calls again."""
        self._snapshot = None
        self._recordings.clear()
        self._failed.clear()
        self._recent.clear()

    def stop(self) -> None:
        """Drop the recordings, and make no more."""
        self.clear()
        self._is_stopped = True

    def recording_for(self, network: nn.Module, run: Run, x: Tensor, tolerance: float) -> Recording | None:
        """A recording that can replay `run(x)` now, or None if this call is to run eagerly.

        A new recording is kept if its first replay is within the relative `tolerance` of an eager pass.
        """
        if self._is_stopped:
            return None
        if self._snapshot is None or not self._snapshot.matches(network):
            self.clear()
            self._snapshot = Snapshot(network)
        snapshot = self._snapshot
        if any(map(is_hooked, snapshot.layers)):
            self._note_hooked_call()
            return None
        self._hooked_calls = 0

        kind = _kind_of(network, snapshot, x)
        self._recent.append(kind)
        recordings = self._recordings.get(kind, [])
        if any(recording.needed_recomputing for recording in recordings):
            self.stop()  # this algorithm would pay for every pass twice
            return None
        for recording in recordings:
            if recording.is_free:
                return recording

        is_frequent = self._recent.count(kind) > PATIENCE
        if not is_frequent or kind in self._failed or self.count >= _MOST_RECORDINGS:
            return None
        parameters = [parameter for parameter, needs in zip(snapshot.parameters, kind.needs_gradient) if needs]
        try:
            recording = Recording(network, run, x, parameters, tolerance)
        except DaermError:
            raise
        except Exception as error:  # a network may raise anything in a capture
            self._note_failure(kind, error)
            return None
        self._recordings.setdefault(kind, []).append(recording)
        return recording

    def _note_failure(self, kind: Kind, error: Exception) -> None:
        # Other kinds keep their graphs: what fails in training, such as dropout, may well work in evaluation.
        self._failed.add(kind)
        phase = "training" if any(kind.needs_gradient) else "evaluation"
        warn(f"`fast` goes on without CUDA graphs for this network's {phase}: {str(error)[:300]}")

    def _note_hooked_call(self) -> None:
        self._hooked_calls += 1
        if self._hooked_calls == _WINDOW:  # a hook that is soon removed costs little
            warn(
                "`fast` goes on without CUDA graphs for this network, since its layers have hooks or share batch-norm "
                "statistics between processes. Under torchrun, set freeze_bn to true to get graphs."
            )


def _kind_of(network: nn.Module, snapshot: Snapshot, x: Tensor) -> Kind:
    parameters = snapshot.parameters if torch.is_grad_enabled() else []
    return Kind(
        shape=x.shape,
        dtype=x.dtype,
        needs_gradient=tuple([parameter.requires_grad for parameter in parameters]),
        is_training=tuple([layer.training for layer in (network, *snapshot.layers)]),
    )
