"""Fitting a trained network to one site: the `Calibrator`, and the test-time baselines, which importing registers."""

from .adabn import AdaBN
from .t3a import T3A
from .tent import Tent

__all__ = ["T3A", "AdaBN", "Tent"]
