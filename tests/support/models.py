"""Plain models, data and tasks, as a user would write them."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

import oarlock

VOCABULARY = 14
LENGTH = 12
UNSCORED = -100


class Layer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.first_norm = nn.LayerNorm(width)
        self.second_norm = nn.RMSNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.merge = nn.Linear(width, width)
        self.widen = nn.Linear(width, 2 * width)
        self.narrow = nn.Linear(2 * width, width)
        self.drop = nn.Dropout(dropout)
        self.rate = dropout

    def forward(self, x):
        normed = self.first_norm(x)
        heads = [
            projection(normed).unflatten(-1, (-1, 4)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        ]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.drop(self.merge(attended.transpose(1, 2).flatten(2)))
        inner = F.dropout(self.widen(self.second_norm(x)).tanh(), self.rate, self.training)
        return x + self.drop(self.narrow(inner))


class Transformer(nn.Module):
    plan: ClassVar = {
        "columns": [f"layers.*.{name}" for name in ("query", "key", "value", "widen")],
        "rows": ["layers.*.merge", "layers.*.narrow"],
        "chain": ["table", "layers.*", "last_norm", "output"],
    }

    def __init__(self, width: int = 16, depth: int = 2, dropout: float = 0.0, tied: bool = True):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(depth))
        self.last_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.table.weight = self.output.weight

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.output(self.last_norm(x))


class Sequences:
    """Running sums. Sample `i` has `scored[i]` scored tokens, by default a varying number."""

    def __init__(self, size: int = 50, seed: int = 0, scored: list[int] | None = None):
        generator = torch.Generator().manual_seed(seed)
        self.tokens = torch.randint(VOCABULARY, (size, LENGTH), generator=generator)
        counts = torch.randint(1, LENGTH + 1, (size,), generator=generator)
        counts = counts if scored is None else torch.tensor(scored)
        sums = self.tokens.cumsum(1) % VOCABULARY
        self.labels = sums.masked_fill(torch.arange(LENGTH) >= counts[:, None], UNSCORED)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"tokens": self.tokens[index], "labels": self.labels[index]}


def token_loss(logits, batch):
    labels = batch["labels"]
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    count = (labels != UNSCORED).sum()
    hits = (logits.argmax(-1) == labels).sum()
    return {"loss": oarlock.Mean(total, count), "accuracy": oarlock.Mean(hits, count)}


class Points:
    """Pairs for regression. The first coordinate of an input is its index."""

    def __init__(self, size: int = 40, seed: int = 0):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(size, 5, generator=generator)
        self.inputs[:, 0] = torch.arange(size) / 64
        self.targets = self.inputs[:, 1:3].sin()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


class Streamed(IterableDataset):
    def __init__(self, size=20):
        self.points = Points(size)

    def __iter__(self):
        return (self.points[n] for n in range(len(self.points)))


def index_of(inputs):
    return (inputs[:, 0] * 64).round().long()


def perceptron(width: int = 7, dropout: float = 0.0):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 2))


def squared_error(output, batch):
    return F.mse_loss(output, batch[1])


class Branches(nn.Module):
    """Samples 0 to 3 take one branch, 4 to 15 another, and 16 on a third. None takes `idle`."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleDict(
            {n: perceptron() for n in ("early", "middle", "late", "idle")}
        )
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, inputs):
        index = index_of(inputs)
        output = inputs.new_zeros(len(inputs), 2)
        chosen = {"early": index < 4, "middle": (index >= 4) & (index < 16), "late": index >= 16}
        for name, rows in chosen.items():
            if rows.any():
                output[rows] = self.branches[name](inputs[rows])
        return output * self.gain


def transformer_settings(**changes):
    return {
        "model": {"type": Transformer},
        "task": token_loss,
        "data": {"train": {"type": Sequences}, "shuffle": False},
        "batch": {"size": 12},
        "steps": 3,
        "optimizer": {"type": "sgd", "lr": 0.1},
        "precision": "fp64",
        "log": {"every": 1},
        **changes,
    }


def regression_settings(**changes):
    data = {"train": {"type": Points}, "shuffle": False}
    base = {"model": {"type": perceptron}, "task": squared_error, "data": data}
    return transformer_settings(**{**base, "batch": {"size": 8}, **changes})


# Everything that has state, at once.
FULL = transformer_settings(
    steps=8,
    optimizer={"type": "adamw", "lr": 0.01},
    schedule={"type": "warmup_cosine", "warmup": 2},
    clip=1.0,
    log={"every": 2},
    evaluate={"every": 3},
    **{"model.dropout": 0.2, "data.shuffle": True, "data.validation": Sequences(5)},
)
