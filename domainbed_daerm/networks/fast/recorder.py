"""Which calls of a network are recorded, and which recording serves a call."""

from collections import deque
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from ...core.errors import DaermError, warn
from .folding import is_hooked
from .replay import Recording, Run, drop_graphs_if_one_is_dead

# A kind of call is recorded once it makes more than PATIENCE of a network's last _WINDOW calls. Rarer kinds would not
# repay a capture: the short last batch of a split, or the calls of a network that is made anew in each step.
PATIENCE = 16
_WINDOW = 128
_MOST_RECORDINGS = 16  # of one network


class Recorder:
    """The `recordings` of one network, each with its kind of call. With `is_stopped`, it makes no more."""

    def __init__(self) -> None:
        self.recordings: list[tuple[Hashable, Recording]] = []  # several of a kind, if its forwards overlap
        self.is_stopped = False
        self._layout: object = None
        self._failed: set[Hashable] = set()
        self._recent: deque[Hashable] = deque(maxlen=_WINDOW)

    def clear(self) -> None:
        """Drop the recordings, and start counting calls again."""
        self.recordings.clear()
        self._recent.clear()
        drop_graphs_if_one_is_dead()

    def recording_for(self, network: nn.Module, run: Run, x: Tensor, tolerance: float) -> Recording | None:
        """A recording that can replay `run(x)` now, or None if this call is to run eagerly. See `Recording`."""
        layers = list(network.modules())
        if self.is_stopped or any(map(is_hooked, layers[1:])):
            return None
        # A replay runs no Python, and reads the weights from fixed addresses.
        members = [member for layer in layers for member in (*layer._parameters.values(), *layer._buffers.values())]
        tensors = [member for member in members if member is not None]
        layout = (layers[1:], [(id(tensor), tensor.data_ptr(), tensor.stride()) for tensor in tensors])
        drop_graphs_if_one_is_dead()
        # An algorithm that needs recomputing would pay for every pass twice.
        self.is_stopped = any(recording.needed_recomputing and recording.replays for _, recording in self.recordings)
        if self.is_stopped or layout != self._layout or not all(recording.replays for _, recording in self.recordings):
            self.clear()
            self._layout = layout

        needs_gradient = tuple(tensor.requires_grad for tensor in tensors) if torch.is_grad_enabled() else ()
        kind = (x.shape, x.dtype, needs_gradient, tuple(layer.training for layer in layers))
        self._recent.append(kind)
        for recorded_kind, recording in self.recordings:
            if recorded_kind == kind and recording.is_free:
                return recording
        is_wanted = self._recent.count(kind) > PATIENCE and kind not in self._failed and not self.is_stopped
        if not is_wanted or len(self.recordings) >= _MOST_RECORDINGS:
            return None
        try:
            self.recordings.append((kind, Recording(network, run, x, tolerance)))
        except DaermError:
            raise
        except Exception as error:  # a network may raise anything
            # Other kinds still get graphs: what fails in training, such as dropout, may well work in evaluation.
            self._failed.add(kind)
            phase = "training" if any(needs_gradient) else "evaluation"
            warn(f"`fast` goes on without CUDA graphs for this network's {phase}: {str(error)[:300]}")
            return None
        return self.recordings[-1][1]
