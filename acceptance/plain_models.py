"""Models as users write them, with no layer of Oarlock's, for `oarlock plan` to be tried on."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

import oarlock

VOCABULARY = 1000
UNSCORED = -100


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm = nn.LayerNorm(width)
        self.second_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(4 * width, width)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        normed = self.first_norm(x)
        heads = [
            projection(normed).unflatten(-1, (-1, 32)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        ]
        x = x + self.merge(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.drop(self.narrow(F.gelu(self.widen(self.second_norm(x)))))


class Encoder(nn.Module):
    plan: ClassVar = {
        "columns": [f"layers.*.{name}" for name in ("query", "key", "value", "widen")],
        "rows": ["layers.*.merge", "layers.*.narrow"],
        "chain": ["embed", "layers.*", "norm", "head"],
    }

    def __init__(self, width: int = 192, depth: int = 4):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens))))


class Masked:
    def __init__(self, length: int = 48):
        self.length = length

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        tokens = torch.randint(VOCABULARY, (self.length,))
        is_hidden = torch.arange(self.length) % 3 == index % 3
        return {"tokens": tokens * ~is_hidden, "labels": tokens.masked_fill(~is_hidden, UNSCORED)}


def fill_in(logits, batch):
    """It selects by a mask and reads a number, as such code does."""
    scored = batch["labels"] != UNSCORED
    total = F.cross_entropy(logits[scored], batch["labels"][scored], reduction="sum")
    return oarlock.Mean(total, scored.sum().item())


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        change = self.second(self.norm(self.first(x)).relu_())
        change += x
        return change.relu_()


def convolutions(channels: int = 48, depth: int = 6):
    blocks = [Residual(channels) for _ in range(depth)]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)
    return nn.Sequential(nn.Conv2d(3, channels, 3, padding=1), nn.MaxPool2d(2), *blocks, *ending)


class Images:
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return torch.randn(3, 32, 32), index % 10


def classify(logits, batch):
    return F.cross_entropy(logits, batch[1])
