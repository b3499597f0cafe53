"""The forms in which a task returns its loss and its metrics."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """A sum and the number of things summed. They are divided once, over the global batch.

    For a loss per token, return `Mean(summed_loss, tokens)`. Every token then has the same weight,
    however the batch is cut into micro-batches.
    """

    total: Tensor | float
    count: Tensor | float


@dataclass(frozen=True)
class PlainMean(Mean):
    """A scalar that the task has returned as it is, which is taken for a mean over the samples."""

    value: Tensor | float


@dataclass(frozen=True)
class LossTerm(Mean):
    """One named term of a loss that is the sum of several means, each with its own count."""

    name: str


@dataclass(frozen=True)
class Sum:
    """A metric that adds up. With `rate`, training records also give `<name>_per_second`."""

    total: Tensor | float
    rate: bool = False
