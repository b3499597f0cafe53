"""A model, a dataset and a task, which are all that Oarlock needs. `run.yaml` names them."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """A residual feed-forward block."""

    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x)), 0.02, self.training))


class Net(nn.Module):
    """The model. Oarlock passes `forward` the fields of the batch that it names."""

    def __init__(self, width=32, depth=2):
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.head = nn.Linear(width, 1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, point):
        return self.head(self.blocks(self.embed(point)))


class Ripples:
    """The dataset: points in a plane, each with the height of a ripple there."""

    def __init__(self, size):
        self.points = torch.randn(size, 2)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return {"point": point, "height": (3 * point.norm(dim=0, keepdim=True)).cos()}


def fit(output, batch):
    """The task: returns the loss, given the model's output and the batch."""
    return F.mse_loss(output, batch["height"])
