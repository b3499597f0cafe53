"""What a task returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """A sum and the number of things summed. They are divided once, over the global batch."""

    total: Tensor | float
    count: Tensor | float


@dataclass(frozen=True)
class LossTerm(Mean):
    """One of the means whose sum is the loss."""

    name: str


@dataclass(frozen=True)
class Sum:
    """A metric that adds up. With `rate`, training records also give `<name>_per_second`."""

    total: Tensor | float
    rate: bool = False
