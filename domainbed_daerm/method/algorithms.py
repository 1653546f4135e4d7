"""The adaptive algorithms of Dubey et al., "Adaptive Methods for Real-World Domain Generalization" (2021)."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .baselines import CORAL, ERM, MMD, Minibatches
from .classifier import Classifier, ConditionedClassifier
from .embedding import DomainEncoder
from .errors import DaermError
from .penalties import coral_penalty, mmd_penalty
from .planning import Plan
from .pretraining import Pretraining
from .sampling import Inputs, TensorInputs

Tensors = dict[str, Tensor]
# Given a key and a way to compute its tensors, returns them.
Cache = Callable[[str, Callable[[], Tensors]], Tensors]
_DOMAINS_TO_CENTRE = 4


class Observer:
    """Lets a driver save and resume phase 1."""

    def before_pretraining(self, pretraining: Pretraining) -> None: ...

    def after_pretraining_step(self, pretraining: Pretraining) -> None: ...


class DAERM(ERM):
    """DA-ERM: a classifier that also sees a prototype of its input's domain.

    A driver calls `pretrain` once, and gives `logits` each domain's code. With only `update` and
    `predict`, the first `proto_steps` updates pretrain, and a batch's own mean serves as its prototype.
    """

    name = "DAERM"

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._by_hand: Pretraining | None = None
        self._recent: list[list[Tensor]] = [[] for _ in range(num_domains)]
        self._warned = False

    def _make_network(self) -> Classifier:
        needed = min(_DOMAINS_TO_CENTRE, self.num_domains)
        if self.settings.centred_scale and (self.settings.domains_per_step or needed) < needed:
            raise DaermError(
                f"With fewer than {needed} domains per step, training would centre the features on another mean than "
                "prediction does. Raise domains_per_step, or set centred_scale to null."
            )
        self.encoder = DomainEncoder(self.make_backbone, self.input_shape, self.num_domains, self.settings)
        backbone = self.make_backbone(self.settings)
        return ConditionedClassifier(backbone, self.num_classes, self.settings, self.encoder.size)

    def pretrain(
        self,
        sources: Sequence[Inputs],
        workers: int = 0,
        cache: Cache | None = None,
        observer: Observer | None = None,
        digests: list[str] | None = None,
    ) -> None:
        """Phase 1, on the training domains' inputs. It neither reads nor moves the job's random state."""
        self.status.digests = digests or [source.digest() for source in sources]
        key = self.encoder.key(self.status.digests)

        def compute() -> Tensors:
            return self._phase_one(sources, int(key[:15], 16), workers, observer or Observer())

        result = compute() if cache is None else cache(self.encoder.cache_key(key), compute)
        prefix = "embedding."
        self.encoder.embedding.load_state_dict(
            {k.removeprefix(prefix): v for k, v in result.items() if k.startswith(prefix)}
        )
        self.encoder.embedding.cpu()
        summary = {name: value.item() for name, value in result.items() if name.startswith("proto_")}
        self._finish([result[f"points.{position}"] for position in range(len(sources))], summary)

    def held_out_code(self, source: Inputs, workers: int = 0) -> Tensor:
        """The code of a domain that was not trained on, from unlabelled inputs."""
        return self.encoder.code(self.encoder.embed_domains([source], self.ranks, workers)[0].double().mean(0))

    def training_code(self, position: int) -> Tensor:
        """The code of the training domain at `position` among the training domains."""
        return self.encoder.code(self.encoder.prototypes[position])

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        if not self.status.pretrained:
            logged = self._pretrain_by_hand(minibatches)
            if logged:
                return logged
        return super().update(minibatches)

    def predict(self, x: Tensor) -> Tensor:
        self._warn_by_hand()
        return self.logits(x, self.encoder.code(self.encoder.prototype([x]).mean))

    def _codes(self, plan: Plan) -> Tensor:
        codes = self.encoder.training_codes(plan.domains, plan.redraw)
        if (plan.weights == 1).all():
            return codes
        return torch.lerp(
            codes[torch.from_numpy(plan.partners)], codes, torch.from_numpy(plan.weights).to(codes)[:, None]
        )

    def _phase_one(self, sources: Sequence[Inputs], seed: int, workers: int, observer: Observer) -> Tensors:
        self.encoder.reinitialise(seed)
        summary: dict[str, float] = {}
        if self._has_phase_one():
            with self.encoder.on_device(), self.encoder.learning() as embedding:
                pretraining = Pretraining.start(embedding, self.settings, seed, self.ranks)
                observer.before_pretraining(pretraining)
                pretraining.run(sources, workers, observer.after_pretraining_step)
                summary = pretraining.summary()
                del pretraining  # frees the optimiser's moments
                embedding.zero_grad(set_to_none=True)
        embedded = self.encoder.embed_domains(sources, self.ranks, workers)
        return {
            **{f"embedding.{name}": tensor for name, tensor in self.encoder.embedding.state_dict().items()},
            **{f"points.{position}": points for position, points in enumerate(embedded)},
            **{name: torch.tensor(value, dtype=torch.float64) for name, value in summary.items()},
        }

    def _has_phase_one(self) -> bool:
        return self.num_domains > 1 and self.settings.proto_steps > 0  # one domain has none to be told from

    def _finish(self, embedded: Sequence[Tensor], summary: dict[str, float]) -> None:
        self.encoder.remember(embedded)
        self.status.pretrained, self.status.pretraining = True, summary

    def _pretrain_by_hand(self, minibatches: Minibatches) -> dict[str, float]:
        """Spend this update on phase 1. Returns nothing if there is no phase 1 to spend it on."""
        self._check_count(minibatches)
        self._warn_by_hand()
        inputs = [x for x, _ in minibatches]
        remaining, logged = 0, {}
        if self._has_phase_one():
            with self.encoder.learning() as embedding:
                embedding.to(inputs[0].device)
                run = self._by_hand or Pretraining.start(embedding, self.settings, self.status.seed, self.ranks)
                self._by_hand = run
                run.step_on(inputs)
            remaining, logged = self.settings.proto_steps - len(run.history), run.summary()
        for recent, x in zip(self._recent, inputs):
            if remaining * len(x) < self.settings.proto_points:
                recent.append(x.detach().cpu())
        if remaining == 0:
            sources = [TensorInputs(torch.cat(recent)) for recent in self._recent]
            self._by_hand, self._recent = None, []
            self.encoder.embedding.zero_grad(set_to_none=True)
            self._finish(self.encoder.embed_domains(sources, self.ranks, 0), logged)
        return {"loss": logged["proto_loss"], **logged} if logged else {}

    def _warn_by_hand(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} is being called by hand, with no view of the splits. Unless it is pretrained, the first "
                f"{self.settings.proto_steps} updates pretrain the prototype network, and predict() uses each batch's "
                "own prototype, so give it one domain at a time. Results differ from those of the full protocol.",
                stacklevel=3,
            )


class DAMMD(DAERM):
    """DA-ERM plus `mmd_gamma` times the MMD penalty, taken after the bottleneck."""

    name, penalty = "DAMMD", mmd_penalty


class DACORAL(DAERM):
    """DA-ERM plus `mmd_gamma` times the CORAL penalty, taken after the bottleneck."""

    name, penalty = "DACORAL", coral_penalty


class DAERMPlus(DAERM):
    """DA-ERM with defaults that carry over to unseen domains; they are the `plus` values in `Settings`."""

    name = "DAERMPlus"


ADAPTIVE_ALGORITHMS = {kind.name: kind for kind in (DAERM, DAMMD, DACORAL, DAERMPlus)}
ALGORITHMS: dict[str, type[ERM]] = {"ERM": ERM, "MMD": MMD, "CORAL": CORAL, **ADAPTIVE_ALGORITHMS}
