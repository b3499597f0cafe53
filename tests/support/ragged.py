"""A small language model on sequences of varying length, with a collate function that pads."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from support.traces import reference_loop

VOCABULARY = 523
WIDTH = 8
BATCH = 16
STEPS = 3


def sequences(count=BATCH * STEPS):
    """Returns samples whose first third is not scored."""
    generator = torch.Generator().manual_seed(0)
    lengths = (3 + 37 * torch.rand(count, generator=generator) ** 2).long().tolist()
    rows = [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]
    return [
        {"tokens": row, "labels": row.masked_fill(torch.arange(len(row)) < len(row) // 3, -100)}
        for row in rows
    ]


def pad(samples):
    return {
        name: pad_sequence([sample[name] for sample in samples], True, value)
        for name, value in (("tokens", 0), ("labels", -100))
    }


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(dropout)
        )

    def forward(self, x):
        parts = self.qkv(F.layer_norm(x, (WIDTH,))).split(WIDTH, 2)
        heads = [part.unflatten(2, (2, -1)).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(F.layer_norm(x, (WIDTH,)))


class Model(nn.Module):
    def __init__(self, dropout=0.0, depth=2):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def embed(self, tokens):
        return self.table(tokens)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def next_token(logits, batch):
    shifted = logits[:, :-1].contiguous().view(-1, VOCABULARY)
    return F.cross_entropy(shifted, batch["labels"][:, 1:].flatten())


def settings(model=Model, task=next_token, data=None, collate=pad, **arguments):
    return {
        "model": functools.partial(model, **arguments),
        "task": task,
        "data": {"train": data or sequences, "collate": collate, "shuffle": False},
        "batch": {"size": BATCH},
        "steps": STEPS,
        "precision": "fp64",
        "optimizer": {"type": "sgd", "lr": 0.1},
        "clip": None,
    }


def plain(model=Model, task=next_token, collate=pad, dtype=torch.float64, steps=STEPS):
    """Returns the trace of a plain loop on whole batches."""
    data = sequences()[: steps * BATCH]
    batches = (collate(data[first : first + BATCH]) for first in range(0, len(data), BATCH))
    return reference_loop(
        model, batches, lambda made, batch: task(made(batch["tokens"]), batch), dtype=dtype
    )
