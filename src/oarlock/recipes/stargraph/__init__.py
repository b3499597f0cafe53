"""Finding a path in a star graph, which next-token models fail to learn."""

from oarlock.recipes.stargraph.data import star_graphs
from oarlock.recipes.stargraph.notation import Notation
from oarlock.recipes.stargraph.task import FindThePath

__all__ = ["FindThePath", "Notation", "star_graphs"]
