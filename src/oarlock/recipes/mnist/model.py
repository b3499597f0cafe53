"""The perceptron, and its task."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

import oarlock


class Perceptron(nn.Module):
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
        self.plan = {"columns": linears[0::2][: len(rows)], "rows": rows, "chain": ["layers.*"]}

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)


def classify(logits: Tensor, batch: dict[str, Tensor]) -> dict[str, oarlock.Mean]:
    labels = batch["labels"]
    return {
        "loss": oarlock.Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels)),
        "accuracy": oarlock.Mean((logits.argmax(-1) == labels).sum(), len(labels)),
    }
