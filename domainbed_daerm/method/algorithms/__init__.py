"""The algorithms, a file each. Importing them fills the registry."""

from .control import DAControl
from .coral import DACORAL
from .daerm import DAERM
from .daerm_plus import DAERMPlus
from .damatch import DAMatch
from .erm import ERM
from .mmd import DAMMD
from .registry import register_algorithm

__all__ = ["DACORAL", "DAERM", "DAMMD", "ERM", "DAControl", "DAERMPlus", "DAMatch", "register_algorithm"]
