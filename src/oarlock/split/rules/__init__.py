"""The rules by which PyTorch's operations run on the ranks' parts of their operands.

Importing this package registers them with `split.dispatch`.
"""

from oarlock.split.rules import (  # noqa: F401
    attention,
    indexing,
    losses,
    pointwise,
    products,
    reductions,
    shapes,
)
