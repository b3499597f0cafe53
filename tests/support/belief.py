"""The Belief State Transformer's loss by its definition, one document and one pair at a time."""

import itertools

import torch
import torch.nn.functional as F

from oarlock.recipes.bst import network

END = 0
VOCABULARY = 7
SIZES = {"width": 8, "depth": 1, "heads": 2, "hidden": 8, "head_hidden": 6, "init_std": 0.3}


def small(length=8, **changes):
    return network(VOCABULARY, length=length, **{"end_of_text": END, **SIZES, **changes})


def seeded(**changes):
    torch.manual_seed(0)
    return small(**changes).double()


def batch_of(rows, length=8):
    """Rows may be short. Their padding looks like text, so that any use of it shows."""
    tokens = torch.tensor([[*row, *[3] * length][:length] for row in rows])
    labels = torch.tensor([[*row[1:], *[-100] * length][:length] for row in rows])
    return {"tokens": tokens, "labels": labels}


def documents(row):
    """The first and last place of each, with the end-of-texts that bound it."""
    ends = [place for place, token in enumerate(row) if token == END]
    return itertools.pairwise(sorted({0, *ends, len(row) - 1}))


def pairs(row, context_length=0, min_gap=1, max_gap=None):
    for first, last in documents(row):
        for i, j in itertools.combinations(range(max(first, context_length), last + 1), 2):
            if min_gap <= j - i <= (max_gap or len(row)):
                yield first, i, j, last


def logits(model, prefix, suffix):
    """For the next token and the previous, from encoders that are shown nothing else."""
    f = model.prefixes(model.embed(torch.tensor([prefix])))[0, -1]
    b = model.suffixes(model.embed(torch.tensor([suffix[::-1]])))[0, -1]
    head = model.head
    z = torch.cat([f, b])
    gate, up = (torch.cat([head.from_prefix.weight, head.from_suffix.weight], 1) @ z).chunk(2)
    y = z + head.down.weight @ (F.silu(gate) * up)
    y = y * (y.square().mean() + 1e-5).rsqrt() * head.norm.weight
    return y.view(2, -1) @ head.vocabulary.weight.T


def pair_losses(model, rows, kept=lambda sample, i, j: True):
    shape = model.shape
    for sample, row in enumerate(rows):
        for first, i, j, last in pairs(row, shape.context_length, shape.min_gap, model.max_gap):
            if kept(sample, i, j):
                targets = [row[i + 1], row[j - 1]] if j - i > 1 else [END, END]
                both = logits(model, row[first : i + 1], row[j : last + 1])
                yield F.cross_entropy(both, torch.tensor(targets))
