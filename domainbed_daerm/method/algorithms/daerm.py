"""Algorithm 2 of Dubey et al., "Adaptive Methods for Real-World Domain Generalization" (CVPR 2021)."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import DaermError
from ...core.seeding import seeded
from ...data.feeding.feed import Feed
from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...networks.classifiers import Classifier, ConditionedClassifier
from ...storage.keeper import Keeper, Result
from ..ablations import BaselinePretraining, SoftmaxPretraining
from ..encoder import DomainEncoder
from ..predictor import Predictor
from ..pretraining import Pretraining
from ..prototypes import Prototype
from .base import Minibatches
from .by_hand import ByHand
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class DAERM(ERM):
    """DA-ERM: ERM on (x, μ), where the prototype μ is the mean of a frozen embedding Φ over x's domain."""

    # The paper does not cover networks trained from scratch. docs/method.md has the failure that each of these mends.
    small_defaults = {"centred_scale": 3.0, "proto_sketch": 0.6, "virtual_domains": 0.75, "proto_redraw": 8}
    small_defaults |= {"weight_average": True}

    @property
    def is_plain(self) -> bool:
        return self.settings.proto_source == "none"

    def make_network(self) -> Classifier:
        self.by_hand, self.prepares_on_labels = ByHand(), self.settings.proto_source == "mean"
        if self.is_plain:
            self.settings = dataclasses.replace(self.settings, weight_average=False, virtual_domains=0.0)
            return super().make_network()
        if self.settings.proto_source == "softmax" and self.settings.proto_steps == 0:
            raise DaermError("proto_source softmax is a way to train Φ, and proto_steps is 0. Raise that.")
        self.encoder = DomainEncoder(self.make_backbone, self.input_shape, self.num_domains, self.settings)
        backbone = self.make_backbone(self.settings)
        return ConditionedClassifier(backbone, self.num_classes, self.settings, self.encoder.width, self.num_domains)

    def prepare(self, feed: Feed, keeper: Keeper) -> None:
        """Learn Φ, and fix the training domains' prototypes. It neither reads nor moves the job's random state."""
        if not self.is_plain:
            self.status.digests = feed.digests()
            if self.overrides("prepare", "start_pretraining", "_phase_one", "make_network", "make_backbone"):
                keeper.label = None  # its Φ may be another than the one that DAERM caches under the same key
            run = functools.partial(self._phase_one, feed, keeper)
            points, self.status.pretraining = keeper.phase_one(self.encoder, self.status.digests, run)
            self.encoder.set_prototypes(points)
        if self.settings.proto_source == "random":
            self.encoder.stand_in.fill_(self.status.seed % self.num_domains)
        super().prepare(feed, keeper)

    def prototypes_for(self, batch: Batch) -> Tensor | None:
        """Each group's prototype, blended as its inputs are."""
        if self.is_plain:
            return None
        own = self.encoder.for_step(batch.domains, batch.redraw)
        return torch.lerp(own[batch.partners], own, batch.weights.to(own.dtype)[:, None]) if batch.is_blended else own

    def unadapted(self) -> Predictor:
        usual = None if self.is_plain else self.encoder.standardise(self.encoder.prototypes.mean(0))
        return dataclasses.replace(super().unadapted(), standardised=usual)

    def condition(self, unlabelled: Support) -> Predictor:
        if self.is_plain:
            return super().condition(unlabelled)
        plain, encoder, position = super().unadapted(), self.encoder, unlabelled.position
        if position is not None or self.settings.proto_source == "random":
            known = encoder.prototypes[encoder.stand_in if position is None else position]
            return dataclasses.replace(plain, standardised=encoder.standardise(known))
        new = Prototype.of(unlabelled.through(encoder.embed))
        is_far = new.is_far_from(encoder.prototypes)
        return dataclasses.replace(plain, standardised=encoder.standardise(new.mean), prototype=new, is_far=is_far)

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        return (not self.status.pretrained and self.by_hand.pretrain(self, minibatches)) or super().update(minibatches)

    def predict(self, x: Tensor) -> Tensor:
        if self.scoring is None:
            self.by_hand.warn(self)
        return super().predict(x)

    def start_pretraining(self, seed: int) -> Pretraining | None:
        """None if there is nothing to learn. One domain has no other to be told from."""
        settings, encoder, source = self.settings, self.encoder, self.settings.proto_source
        if source != "mean" and (self.num_domains == 1 or settings.proto_steps == 0):
            return None
        kind, network, steps = Pretraining, encoder.embedding, settings.proto_steps
        if source in ("mean", "softmax"):
            kind, outputs = (
                (BaselinePretraining, self.num_classes) if source == "mean" else (SoftmaxPretraining, self.num_domains)
            )
            steps = (self.total_steps or steps) if source == "mean" else steps
            with seeded(seed + 1):
                network = nn.Sequential(network, nn.Linear(encoder.size, outputs))
        return kind(network.to(encoder.centre.device), settings, seed, steps, self.ranks)

    def _phase_one(self, feed: Feed, keeper: Keeper, seed: int) -> Result:
        self.encoder.embedding.load_state_dict(self.encoder.build(seed)[0].state_dict())
        logged = {}
        with self.encoder.learning() as embedding:
            if pretraining := self.start_pretraining(seed):
                keeper.before_pretraining(pretraining)
                pretraining.run(feed, keeper.after_pretraining_step)
                logged, pretraining = pretraining.summary(), None  # frees the optimiser's moments
                embedding.zero_grad(set_to_none=True)
        return self.encoder.embed_domains(feed), logged
