"""The Belief State Transformer (Hu et al., arXiv 2410.23506), and its baselines."""

from oarlock.recipes.bst.model import network
from oarlock.recipes.bst.task import FillTheGap

__all__ = ["FillTheGap", "network"]
