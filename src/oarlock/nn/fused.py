"""How a layer takes part in `compile` without being a block."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Fused(nn.Module):
    """A layer whose inner functions are worth compiling on their own."""

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """Called once, when the run compiles."""
