"""The model and the task of the `mnist` recipe."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

import oarlock


class Perceptron(nn.Module):
    """A multilayer perceptron with ReLU and dropout after each of its `hidden` layers.

    Attributes:
        plan: Tells Oarlock how to split the model. For tensor parallelism, the linear layers pair
            up: the first of a pair is split by `columns` and the second by `rows`, and a last layer
            without a partner stays whole. A pipeline may cut between any two modules of `chain`.
    """

    def __init__(
        self,
        pixels: int = 784,
        classes: int = 10,
        hidden: Sequence[int] = (512, 512),
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        widths = [pixels, *hidden]
        self.layers = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(widths):
            self.layers.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        self.layers.append(nn.Linear(widths[-1], classes))

        linears = [
            f"layers.{n}" for n, layer in enumerate(self.layers) if isinstance(layer, nn.Linear)
        ]
        rows = linears[1::2]
        columns = linears[0::2][: len(rows)]
        self.plan = {"columns": columns, "rows": rows, "chain": ["layers.*"]}

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logits of each image, shaped `[samples, classes]`."""
        return self.layers(images)


def classify(logits: Tensor, batch: dict[str, Tensor]) -> dict[str, oarlock.Mean]:
    """Returns the cross-entropy loss and the accuracy of a batch.

    Each is an `oarlock.Mean` of a total and a count. Oarlock adds up the totals and the counts over
    ranks and micro-batches before it divides, so the result is the same however a batch is split.
    """
    labels = batch["labels"]
    return {
        "loss": oarlock.Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels)),
        "accuracy": oarlock.Mean((logits.argmax(-1) == labels).sum(), len(labels)),
    }
