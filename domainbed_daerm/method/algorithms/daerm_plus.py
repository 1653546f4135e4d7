"""Our first variant of DA-ERM. docs/method.md gives the reason for each change."""

from .daerm import DAERM
from .registry import register_algorithm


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
