"""Ways in which users write attention."""

import torch.nn.functional as F
from torch import nn

from support import models


class Attention(nn.Module):
    def __init__(self, how, dropout):
        super().__init__()
        self.how = how
        self.dropout = nn.Dropout(dropout)
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.head_norm = nn.LayerNorm(4) if how == "normed" else nn.Identity()

    def forward(self, x):
        samples, length, _ = x.shape
        heads = {"fixed count": (4, -1), "fixed shape": (4, 4)}.get(self.how, (-1, 4))
        query, key, value = (
            part.view(samples, length, *heads).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)
        )
        scores = self.head_norm(query) @ self.head_norm(key).mT
        mixed = self.dropout(F.softmax(scores, -1)) @ value
        return self.out(mixed.transpose(1, 2).reshape(samples, length, -1))


class Block(nn.Module):
    def __init__(self, how, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.attention = Attention(how, dropout)

    def forward(self, x):
        return x + self.attention(self.norm(x))


class Fused(nn.Module):
    def __init__(self, how: str = "", dropout: float = 0.0):
        super().__init__()
        self.table = nn.Embedding(models.VOCABULARY, 16, padding_idx=9)
        self.output = nn.Linear(16, models.VOCABULARY)
        self.blocks = nn.Sequential(Block(how, dropout), Block(how, dropout))
        self.plan = {
            "columns": ["blocks.*.attention.qkv"],
            "parts": {"blocks.*.attention.qkv": 3},
            "rows": ["blocks.*.attention.out"],
            "vocabulary": ["table", "output"],
        }

    def forward(self, tokens):
        return self.output(self.blocks(self.table(tokens)))
