"""The adaptive algorithms. docs/method.md gives the reason for each of their defaults."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..algorithm.predicting import Classifier, DomainCode, NetworkParts, Predictor
from ..algorithm.steps import Minibatches
from ..data.feed import Support
from ..paper import daerm as paper
from .ablations import VARIANTS, BlankEncoder, Variant
from .by_hand import ByHand
from .encoder import DomainEncoder
from .erm import ERM
from .network import SteadiedNetwork
from .registry import register_algorithm

_REACH = 1.5  # a prototype fades once it is this many times as long as the longest training prototype
_ENOUGH_POINTS = 8  # and when it comes from fewer inputs than this


@register_algorithm
class DAERM(ERM, paper.DAERM):
    """DA-ERM: empirical risk minimisation on inputs that are joined with their domain's prototype.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    References
    ----------
    Dubey, Ramanathan, Pentland and Mahajan. Adaptive Methods for Real-World Domain Generalization. CVPR 2021.

    Examples
    --------
    Called by hand, the first `proto_steps` updates are those of Algorithm 1.

    >>> import torch
    >>> from domainbed_daerm import DAERM
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> algorithm = DAERM((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 1})
    >>> sorted(algorithm.update(minibatches))
    ['loss', 'proto_acc', 'proto_loss']
    >>> sorted(algorithm.update(minibatches))
    ['loss']
    >>> algorithm.predict(torch.randn(50, 4) + 1).shape
    torch.Size([50, 2])
    """

    # The paper does not cover networks that are trained from scratch. These turn on our additions for them.
    small_defaults = {
        "centred_scale": 3.0,
        "proto_sketch": 0.6,
        "virtual_domains": 0.75,
        "proto_redraw": 8,
        "weight_average": True,
    }
    # With the table network, blended steps cost it several points on data with many classes.
    vector_defaults = {"bottleneck_dim": 256, "virtual_domains": 0.0}

    def make_network(self) -> Classifier:
        """Build Φ and the classifier, each on a backbone of its own."""
        variant = self.variant()
        self.settings = variant.applied_to(self.settings)
        self.encoder = variant.encoder(self.make_backbone, self.task, self.settings)
        self.by_hand = ByHand(self.name, self.settings)

        backbone_settings = self.settings
        if self.settings.table_network and variant.network is None:
            # The bottleneck counts as one of its layers, so that ERM has as many.
            backbone_settings = dataclasses.replace(self.settings, mlp_depth=max(self.settings.mlp_depth - 1, 1))
        backbone = self.make_backbone(backbone_settings)
        parts = NetworkParts(backbone, self.make_head, self.settings, self.num_domains, self.encoder.width)
        network_class = variant.network or SteadiedNetwork
        return network_class(parts)

    def variant(self) -> Variant:
        """The parts that an ablation replaces. By default there are none."""
        return VARIANTS[self.settings.proto_source]

    # For a caller who has no driver

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """See `ERM.update`. Without a driver, the first `proto_steps` calls pretrain Φ."""
        if not self.status.pretrained:
            self.check_count(minibatches)
            logged = self.by_hand.pretraining_step(self.encoder, minibatches, self.status)
            if logged:
                return logged
        return super().update(minibatches)

    def adapted_to_batch(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """See `ERM.adapted_to_batch`."""
        self.by_hand.warn_once()
        return super().adapted_to_batch(x)


@register_algorithm
class DAMMD(DAERM, paper.DAMMD):
    """DA-MMD: DA-ERM plus `mmd_gamma` times the MMD penalty, on the hidden layer after the concatenation.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DAMMD
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> sorted(DAMMD((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 0}).update(minibatches))
    ['loss', 'penalty']
    """


@register_algorithm
class DACORAL(DAERM, paper.DACORAL):
    """DA-CORAL: DA-ERM plus `mmd_gamma` times the CORAL penalty, on the hidden layer after the concatenation.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DACORAL
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> sorted(DACORAL((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 0}).update(minibatches))
    ['loss', 'penalty']
    """


@register_algorithm
class DAControl(DAERM):
    """DAERM's network, training and random draws, with no prototype. DAERM's gain over this is the prototype's.

    With the same seed, it starts from DAERM's weights and gets DAERM's batches. It has no first phase.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DAControl
    >>> algorithm = DAControl((4,), num_classes=2, num_domains=2, hparams={})
    >>> x = torch.randn(50, 4)
    >>> torch.allclose(algorithm.eval().predict(x)[:1], algorithm.predict(x[:1]), atol=1e-6)
    True
    """

    defaults = {"proto_steps": 0}

    # Called by hand, it has no first phase to make up for.
    update = ERM.update
    adapted_to_batch = ERM.adapted_to_batch

    def variant(self) -> Variant:
        """Whatever `proto_source` says, since one --hparams goes to every algorithm of a sweep."""
        return Variant(BlankEncoder)

    @property
    def reads_support(self) -> bool:
        """See `ERM.reads_support`."""
        return self.calibrator is not None or self.overrides("condition")


@register_algorithm
class DAERMPlus(DAERM):
    """DA-ERM with a prototype that carries over to unseen domains. Each change is a setting that DAERM takes too.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    Its Φ is never trained, so the first update is already a main step.

    >>> import torch
    >>> from domainbed_daerm import DAERMPlus
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> sorted(DAERMPlus((4,), num_classes=2, num_domains=2, hparams={}).update(minibatches))
    ['loss']
    """

    defaults = {
        # Φ is a fixed projection, so similar domains get similar prototypes.
        "proto_steps": 0,
        "proto_on_inputs": True,
        "proto_dim": 128,
        "proto_scale": 2.5,
        "proto_gain": True,
        "centred_scale": 3.0,
        "proto_redraw": 8,
        "weight_average": True,
        # These are stated so that its results do not move with DAERM's defaults.
        "proto_standardize": True,
        "proto_points": 500,
        "proto_blends": 0.5,
        "feature_dim": None,
        "proto_sketch": 0,
    }
    small_defaults = {"virtual_domains": 0.5}


@register_algorithm
class DAMatch(DAERM):
    """DA-ERM with averaged weights and a prototype that scales the hidden layer, calibrated to each domain.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DAMatch
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> algorithm = DAMatch((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 0})
    >>> _ = algorithm.update(minibatches)
    >>> algorithm.predict(torch.randn(50, 4) + 1).shape
    torch.Size([50, 2])
    """

    defaults = {
        "calibrate": "auto",
        "weight_average": True,
        "average_power": 1,
        "proto_steps": 0,
        "proto_dim": 128,
        "proto_points": 500,
        "proto_redraw": 8,
        "proto_gain": True,
        "proto_scale": 2.5,
        "centred_scale": 3.0,
        "feature_dim": None,
    }
    # With no pretrained features to project, Φ is trained, and the sketch of the inputs counts for more.
    small_defaults = {
        "proto_steps": 300,
        "proto_dim": None,
        "proto_sketch": 1.5,
        "virtual_domains": 0.75,
        "matched_domains": 0.5,
    }
    # On straightened columns, a fixed projection of the inputs does as well as a trained Φ, and costs nothing.
    vector_defaults = {
        "proto_steps": 0,
        "proto_on_inputs": True,
        "proto_dim": 64,
        "proto_sketch": 0.0,
        "proto_scale": 1.0,
        "proto_redraw": 16,
        "centred_scale": None,
        "virtual_domains": 0.5,
    }

    def condition(self, unlabelled: Support) -> Predictor:
        """As in DA-ERM, but a prototype that cannot be trusted fades towards the centre of the training ones."""
        code = self.encoder.for_domain(unlabelled)
        if isinstance(self.encoder, DomainEncoder):
            code = dataclasses.replace(code, vector=_faded(code, self.encoder))
        return self.predictor(code)


def _faded(code: DomainCode, encoder: DomainEncoder) -> Tensor:
    """The prototype times min(1, reach / its length)² times min(1, its inputs / 8)."""
    assert code.vector is not None
    longest = encoder.standardiser(encoder.prototypes).norm(dim=1).max()
    # Redraws have shown the network prototypes of this length, even if the training domains are all alike.
    typical = (encoder.settings.spread or 0) * encoder.width**0.5
    reach = _REACH * longest.clamp(min=typical)
    kept = torch.nan_to_num(reach / code.vector.norm(), nan=1).clamp(max=1).square()
    if code.prototype is not None:
        kept = kept * min(code.prototype.count / _ENOUGH_POINTS, 1)
    return kept * code.vector
