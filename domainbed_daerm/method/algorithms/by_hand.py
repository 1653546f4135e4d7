"""Phase 1 for a caller with only `update` and `predict`, who cannot show the algorithm the splits."""

import functools
from typing import TYPE_CHECKING

import torch

from ...core.errors import DaermError, warn
from ...data.feeding.feed import Feed
from ...data.inputs import TensorInputs
from ..pretraining import Pretraining, draw_episode
from .base import Minibatches

if TYPE_CHECKING:
    from .daerm import DAERM


class ByHand:
    def __init__(self) -> None:
        self.pretraining: Pretraining | None = None
        self.recent: dict[int, list[torch.Tensor]] = {}  # each domain's last inputs, which make its prototype
        self.warned = False

    def pretrain(self, algorithm: "DAERM", minibatches: Minibatches) -> dict[str, float]:
        """Spend this update on phase 1. Returns nothing if there is no phase 1 to spend it on."""
        algorithm.check_count(minibatches)
        if algorithm.settings.proto_source != "prototype":
            raise DaermError("proto_source needs the splits. Use DomainBed's train script or `daerm train`.")
        self.warn(algorithm)
        encoder, settings, device = algorithm.encoder, algorithm.settings, algorithm.encoder.centre.device
        inputs, remaining, logged = [x.detach().cpu() for x, _ in minibatches], 0, {}
        with encoder.learning() as embedding:
            self.pretraining = run = self.pretraining or algorithm.start_pretraining(algorithm.status.seed)
            if run is not None:
                embedding.to(device)  # a prediction in between has sent it back
                sizes = [len(x) for x in inputs]
                per_domain = max(min(*sizes, settings.proto_batch_size), 2)
                draw = functools.partial(draw_episode, sizes, per_domain, settings, run.seed)
                run.step(*Feed([TensorInputs(x) for x in inputs], device).steps(draw, [len(run.history)]))
                logged = run.summary()
                remaining = settings.proto_steps - len(run.history)
        for position, x in enumerate(inputs):
            if remaining * len(x) < settings.proto_points:
                self.recent.setdefault(position, []).append(x)
        if remaining == 0:
            sources = [TensorInputs(torch.cat(self.recent.pop(position))) for position in range(len(inputs))]
            self.pretraining = None
            embedding.zero_grad(set_to_none=True)
            encoder.set_prototypes(encoder.embed_domains(Feed(sources, device)))
            algorithm.status.pretrained, algorithm.status.pretraining = True, logged
        return {"loss": logged["proto_loss"], **logged} if logged else {}

    def warn(self, algorithm: "DAERM") -> None:
        if not self.warned:
            self.warned = True
            warn(
                f"{algorithm.name} is being called by hand, with no view of the splits. Unless it is pretrained, the "
                f"first {algorithm.settings.proto_steps} updates pretrain the prototype network, and predict() uses "
                "each batch's own prototype, so give it one domain at a time. Results differ from the full protocol's."
            )
