"""The steps that fit a trained network to one domain, a file each. Importing them fills their registry."""

from .adabn import AdaBN
from .classes import ClassStep, SafeClassStep
from .moments import MomentStep
from .offset import OffsetStep
from .t3a import T3A
from .tent import Tent

__all__ = ["T3A", "AdaBN", "ClassStep", "MomentStep", "OffsetStep", "SafeClassStep", "Tent"]
