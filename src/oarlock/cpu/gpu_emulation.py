"""A flag which says that the CPU is standing in for a GPU, as it does for `oarlock plan`.

The planner follows a step on CPU tensors that have no values, to learn how much memory it takes.
Code that would allocate differently on a GPU reads `is_on`, and then allocates as it would there.
Such code may compute wrong values while the flag is set, so a real run never sets it.
"""

import contextlib
from collections.abc import Iterator

is_on = False


@contextlib.contextmanager
def emulate_gpu() -> Iterator[None]:
    """Sets `is_on` for the length of a `with` block."""
    global is_on
    was_on = is_on
    is_on = True
    try:
        yield
    finally:
        is_on = was_on
