"""The first phase for a caller who has only `update` and `predict`, and so cannot show the algorithm the splits."""

import functools

import torch
from torch import Tensor

from ..algorithm.encoder import Encoder
from ..algorithm.first_phase import FirstPhase
from ..algorithm.steps import Minibatches
from ..core.errors import DaermError, warn
from ..data.feed import Feed
from ..data.inputs import TensorInputs
from ..paper.daerm import draw_episode
from ..settings.declared import Settings
from ..storage.models import Status
from .encoder import DomainEncoder


class ByHand:
    """Spends the first `proto_steps` calls of `update` on Algorithm 1, and takes the prototypes from the last ones."""

    def __init__(self, algorithm_name: str, settings: Settings) -> None:
        self.algorithm_name = algorithm_name
        self.settings = settings
        self.pretraining: FirstPhase | None = None
        self.latest_inputs: dict[int, list[Tensor]] = {}  # by the position of their domain
        self.has_warned = False

    def pretraining_step(self, encoder: Encoder, minibatches: Minibatches, status: Status) -> dict[str, float]:
        """The values to log for this step, or nothing if Φ needs no training. `status` notes when the phase ends."""
        if not isinstance(encoder, DomainEncoder) or self.settings.proto_source != "prototype":
            raise DaermError("proto_source needs the splits. Use DomainBed's train script or `daerm train`.")
        self.warn_once()
        inputs = [x.detach().cpu() for x, _ in minibatches]
        logged = {}
        steps_left = 0
        with encoder.learning():
            if self.pretraining is None:
                self.pretraining = encoder.start_pretraining(status.seed)
            if self.pretraining is not None:
                encoder.embedding.to(encoder.device)  # a prediction in between has sent it back to the CPU
                logged = self._step(self.pretraining, inputs, encoder.device)
                steps_left = self.settings.proto_steps - len(self.pretraining.history)

        for position, x in enumerate(inputs):
            if steps_left * len(x) < self.settings.proto_points:
                self.latest_inputs.setdefault(position, []).append(x)
        if steps_left == 0:
            self._fix_prototypes(encoder)
            status.pretrained = True
            status.pretraining = logged
        return {"loss": logged["proto_loss"], **logged} if logged else {}

    def warn_once(self) -> None:
        """Say how the results differ from those of the drivers."""
        if self.has_warned:
            return
        self.has_warned = True
        warn(
            f"{self.algorithm_name} is being called by hand, with no view of the splits. Unless it is pretrained, the "
            f"first {self.settings.proto_steps} updates pretrain the prototype network, and predict() uses "
            "each batch's own prototype, so give it one domain at a time. Results differ from the full protocol's."
        )

    def _step(self, pretraining: FirstPhase, inputs: list[Tensor], device: torch.device) -> dict[str, float]:
        sizes = [len(x) for x in inputs]
        per_domain = max(min(*sizes, self.settings.proto_batch_size), 2)
        draw = functools.partial(draw_episode, sizes, per_domain, self.settings, pretraining.seed)
        feed = Feed([TensorInputs(x) for x in inputs], device)
        (episode,) = feed.steps(draw, [len(pretraining.history)])
        pretraining.step(episode)
        return pretraining.summary()

    def _fix_prototypes(self, encoder: DomainEncoder) -> None:
        sources = [TensorInputs(torch.cat(batches)) for _, batches in sorted(self.latest_inputs.items())]
        self.latest_inputs = {}
        self.pretraining = None  # frees the optimiser's moments
        encoder.embedding.zero_grad(set_to_none=True)
        encoder.set_prototypes(encoder.embed_domains(Feed(sources, encoder.device)))
