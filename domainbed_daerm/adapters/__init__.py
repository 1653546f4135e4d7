"""The steps that fit a trained network to one domain, a file each. Importing them fills their registry."""

from .classes import ClassStep
from .moments import MomentStep

__all__ = ["ClassStep", "MomentStep"]
