"""Our variant of DA-ERM. docs/method.md gives the reason for each change."""

from .daerm import DAERM
from .registry import register_algorithm


@register_algorithm
class DAERMPlus(DAERM):
    """DA-ERM with a prototype that carries over to unseen domains. Each change is a setting that DAERM takes too."""

    defaults = {
        "proto_steps": 0,  # Φ is a fixed projection, so similar domains get similar prototypes
        "proto_on_inputs": True,
        "proto_dim": 128,
        "proto_scale": 2.5,
        "proto_gain": True,  # a domain can change how a feature is read
        "centred_scale": 3.0,  # or that gain turns a young network's constant features into noise
        "proto_redraw": 8,  # small supports work, and differences that are only noise are ignored
        "weight_average": True,
        # Stated, so that its results do not move with DAERM's defaults.
        **{"proto_standardize": True, "proto_points": 500, "proto_blends": 0.5, "feature_dim": None, "proto_sketch": 0},
    }
    small_defaults = {"virtual_domains": 0.5}  # fills the space between the training prototypes
