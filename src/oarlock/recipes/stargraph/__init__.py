"""The `stargraph` recipe: a path-finding task that next-token models fail to learn.

In the star graph G(k, l), k arms leave one source node, and each arm is a path of l nodes, counting
the source. The nodes have random labels. A sample lists the edges in random order, names the source
and a goal at the end of one arm, and then gives the path between them:

    7,2|4,9|4,7|9,1/4,2=4,7,2

Only the first step of the path is hard, because it takes looking ahead to the goal. Each later node
can be read off the edge that leaves the node before it. A next-token model learns that shortcut and
guesses the first step, so its accuracy stays at 1/k. The Belief State Transformer of the `bst`
recipe also has to predict the path from its end, and learns to choose the right arm.

`graphs.py` generates graphs, `notation.py` parses and tokenizes lines like the one above,
`files.py` prepares files of such lines, `data.py` has the datasets, and `task.py` measures how many
paths are right.
"""

from oarlock.recipes.stargraph.data import star_graphs
from oarlock.recipes.stargraph.notation import Notation
from oarlock.recipes.stargraph.task import FindThePath

__all__ = ["FindThePath", "Notation", "star_graphs"]
