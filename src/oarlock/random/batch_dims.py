"""Describes where the samples lie in a random draw.

`torch.rand(4, 4)` in a pass of four samples may have a row for each sample, a column for each, or
nothing to do with them. The shape alone cannot tell, so `random.learning` finds out by running the
model at two batch sizes. What it finds is kept in a `BatchDimTable` for each module.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

SAMPLES_LAST = 0
"""The `outer` of a dimension in which the samples change fastest, as in `[length * batch]`."""


class BatchDim(NamedTuple):
    """Where the samples lie in one draw.

    Attributes:
        kind: With `rows`, one dimension grows with the batch. With `loop`, the number of calls
            does, and each call draws for one sample. With `in loop`, the draw is for the sample
            that such a loop has reached, and may be made for only some samples. With `none`, the
            whole batch shares the draw.
        dim: The dimension that grows.
        outer: That dimension is `[outer, samples, inner]`, flattened. `outer` is 1 for
            `[batch * heads]`, 2 after `torch.cat([a, b])`, and `SAMPLES_LAST` if `inner` is 1.
        calls: For a loop, the number of calls for each sample.
    """

    kind: Literal["rows", "loop", "in loop", "none"]
    dim: int = 0
    outer: int = 1
    calls: int = 1


FIRST_DIM = BatchDim("rows")
NO_DIM = BatchDim("none")

Lines = tuple[str, ...]
"""The lines of the user's code that have led to a draw, from the innermost outwards.

They end with `END_OF_LINES`, unless the compiler has seen only the first of them.
"""
END_OF_LINES = ""

DrawKind = tuple[str, int, Lines]
"""The name of the function that draws, the number of dimensions of the draw, and its lines."""

Library = Literal["torch", "random", "numpy"]
"""The owner of a global generator."""

METHOD_PREFIX = "Tensor."
"""Begins the name of a draw that is made by a method of a tensor, such as `bernoulli_`."""

BatchDimTable = dict[DrawKind, tuple[BatchDim, ...]]
"""For each kind of draw in a module, the `BatchDim` of each call in a pass, or one for them all."""


def with_fewer_lines(kind: DrawKind) -> Iterator[DrawKind]:
    """Yields the kind with ever fewer of its outer lines, down to none."""
    name, ndim, lines = kind
    return ((name, ndim, lines[:count]) for count in reversed(range(len(lines))))


def library_of(name: str) -> Library:
    """Returns the library of a function that draws, given a text that begins with its name."""
    if name.startswith("numpy."):
        return "numpy"
    return "random" if name.startswith("random.") else "torch"


def fits(batch_dim: BatchDim, shape: Sequence[int], samples: int) -> bool:
    """Returns whether a draw of this shape can hold the samples where `batch_dim` says."""
    if batch_dim.kind != "rows":
        return True
    return shape[batch_dim.dim] % (samples * max(batch_dim.outer, 1)) == 0


def guess_batch_dim(shape: Sequence[int], samples: int) -> BatchDim:
    """Returns the likeliest place of the samples, for a draw that no trial has seen."""
    return FIRST_DIM if len(shape) > 0 and shape[0] % samples == 0 else NO_DIM
