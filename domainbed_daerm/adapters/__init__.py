"""Fitting a trained network to one site: the `Calibrator`, and the test-time baselines, which importing registers."""

from .baselines import T3A, AdaBN, Tent

__all__ = ["T3A", "AdaBN", "Tent"]
