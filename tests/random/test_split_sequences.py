"""A draw is split over the ranks along the dimension that holds its tokens, if it has one."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.traces import assert_same, traced
from torch import nn

import oarlock

# Each of two ranks has as many tokens as there are features, so no shape gives the tokens away.
LENGTH = 8
WIDTH = 4


def ordinary_draws(x):
    samples, length, _ = x.shape
    x = x * (torch.rand(samples, length) < 0.7)[..., None]
    x = x + torch.randn(samples, WIDTH, WIDTH).mean(1, keepdim=True)
    x = x + torch.randn(length, 1) + torch.randn_like(x)
    x = F.dropout(x.transpose(1, 2), 0.2).transpose(1, 2)
    x = F.dropout(x.transpose(0, 1).flatten(0, 1), 0.2).view(length, samples, -1).transpose(0, 1)
    x = F.dropout(x.flatten(0, 1), 0.2).view(samples, length, -1)
    return F.dropout1d(F.dropout(x, 0.2), 0.2)


def counts_for_tokens(x):
    return x + torch.poisson(torch.ones_like(x))


class Layer(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw
        self.up = nn.Linear(WIDTH, 8)
        self.down = nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.draw(x)).tanh(), 0.2))


class Tagger(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.embed = nn.Embedding(7, WIDTH)
        self.layers = nn.Sequential(Layer(draw), Layer(draw))
        self.attend = oarlock.nn.Attention()
        self.output = nn.Linear(WIDTH, 7)

    def forward(self, tokens):
        x = self.embed(tokens.masked_fill(torch.rand(tokens.shape) < 0.3, 0))
        x = self.layers(x)[:, None]
        return self.output(self.attend(x, x, x)[:, 0])


def task(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten())


def settings_of(draw):
    sequences = torch.randint(7, (8, LENGTH), generator=torch.Generator().manual_seed(0))
    return {
        "model": functools.partial(Tagger, draw),
        "task": task,
        "data": {"train": [{"tokens": row, "labels": row.roll(1)} for row in sequences]},
        "batch": {"size": 4},
        "steps": 2,
        "precision": "fp64",
        "optimizer": {"type": "sgd", "lr": 0.1},
        "plan": {
            "blocks": ["layers.*"],
            "columns": ["layers.*.up"],
            "rows": ["layers.*.down"],
            "sequence_fields": ["tokens", "labels"],
        },
    }


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "mesh.context=2 recompute=true"),
        pytest.param(2, "mesh.tensor=2 plan.sequence_parallel=true", marks=pytest.mark.long),
        pytest.param(
            4, "mesh.context=2 mesh.tensor=2 plan.sequence_parallel=true", marks=pytest.mark.long
        ),
    ],
)
def test_draws_with_and_without_tokens(ranks, layout):
    settings = settings_of(ordinary_draws)
    assert_same(traced(settings, *layout.split(), ranks=ranks), traced(settings), 1e-10)


@pytest.mark.long
def test_a_draw_by_a_generator_for_each_token_is_made_on_the_whole_sequence():
    settings = settings_of(counts_for_tokens)
    assert_same(traced(settings, "mesh.context=2", ranks=2), traced(settings), 1e-10)
