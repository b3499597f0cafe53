"""Models that a plan cannot simply follow."""

import torch
from torch import nn

import oarlock.nn
from acceptance.plain_models import VOCABULARY, Encoder


class Checked(Encoder):
    """It reads a value, which the engine's trials have to supply."""

    def __init__(self, width: int, depth: int):
        super().__init__(width, depth)
        self.plan = {}

    def forward(self, tokens):
        assert tokens.max().item() < VOCABULARY
        return super().forward(tokens)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 256)
        self.head = nn.Linear(256, VOCABULARY)


class Routed(Bare):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(256, 4)
        self.experts = nn.ModuleList(nn.Linear(256, 256) for _ in range(4))
        nn.init.trunc_normal_(self.embed.weight, std=0.02, a=-0.04, b=0.04)

    def forward(self, tokens):
        x = self.embed(tokens)
        chosen = self.router(x).argmax(-1)
        mixed = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            mixed[chosen == number] = self.experts[number](x[chosen == number])
        assert not mixed.isnan().any() and mixed.abs().max().item() < 1e9
        return self.head(mixed)


class Broken(Bare):
    def forward(self, tokens):
        return self.head(self.embed(tokens)[..., :200])


class Endless(Bare):
    def forward(self, tokens):
        x = self.embed(tokens)
        while x.abs().max() > 1e-3:
            x = x / 2
        return self.head(x)


class Unfilled(Encoder):
    def __init__(self, width: int, depth: int):
        super().__init__(width, depth)
        self.gain = nn.Parameter(torch.ones(width))


class Looked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = oarlock.nn.Table(2_000_000_000, 64)
        self.head = nn.Linear(64, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.table(tokens * 1_999_999))
