"""The base class by which a layer takes part in the `compile` setting without being a block."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Fused(nn.Module):
    """A layer whose inner functions are worth compiling on their own.

    A run with `compile: true` compiles the model's blocks. A layer outside the blocks, such as the
    output layer, can subclass this to have some of its functions compiled too.
    """

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """Passes the layer's inner functions to `compile`, and keeps the results for `forward`.

        A run that compiles calls this once.
        """
