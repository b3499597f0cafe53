"""Models, tasks and data whose result depends on the layout."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from support import models


class Flawed(models.Transformer):
    def __init__(self, flaw: str):
        super().__init__()
        self.last_norm = {"batch norm": AcrossTheBatch, "noise": Noise}.get(flaw, nn.LayerNorm)(16)
        self.spare = nn.Linear(2, 2)


class AcrossTheBatch(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(x.mT).mT


class Noise(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


def plain_mean(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


class Forgetful:
    """Its scale changes with each step, and is not saved."""

    def __init__(self):
        self.steps = set()

    def __call__(self, logits, batch, context):
        self.steps.add(context.step)
        return models.token_loss(logits * len(self.steps), batch)


class OwnGenerator(models.Sequences):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def __getitem__(self, index):
        return super().__getitem__(self.generator.randrange(len(self)))
