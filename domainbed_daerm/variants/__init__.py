"""The algorithms that users run: the paper's classes, with our changes as subclasses. Importing them registers them.

With a pretrained backbone and the default settings, `DAERM`, `DAMMD` and `DACORAL` turn every change off.
"""

from .daerm import DACORAL, DAERM, DAMMD, DAControl, DAERMPlus, DAMatch
from .erm import ERM
from .registry import register_algorithm

__all__ = ["DACORAL", "DAERM", "DAMMD", "ERM", "DAControl", "DAERMPlus", "DAMatch", "register_algorithm"]
