"""Ordinary code whose result would depend on the layout, unless the engine took care of it.

Every dimension has the size 4, as the batch and its halves do, so that no shape gives away which
dimension is the batch.
"""

import functools
import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn_like
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import oarlock
from support.traces import assert_same, traced

SIZE = 4


class Samples:
    """Sequences of four vectors, with a target and a varying number of labels for each."""

    def __init__(self, size=40, unlabelled=(5,), uniform=0):
        generator = torch.Generator().manual_seed(size)
        self.inputs, self.targets = torch.randn(2, size, SIZE, SIZE, generator=generator).double()
        self.labels = torch.randint(SIZE, (size, SIZE), generator=generator)
        lengths = torch.randint(1, SIZE + 1, (size, 1), generator=generator)
        lengths[list(unlabelled)] = 0
        lengths[:uniform] = SIZE
        self.labels[torch.arange(SIZE) >= lengths] = -100

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index], self.labels[index]


class Part(nn.Module):
    """Applies `function(self, x)`, with the modules and buffers that `members()` makes."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.linear = nn.Linear(SIZE, SIZE)
        for key, member in PARTS[name].members().items():
            if isinstance(member, torch.Tensor):
                self.register_buffer(key, member)
            else:
                setattr(self, key, member)

    def forward(self, x):
        return PARTS[self.name].function(self, self.linear(x))


class Net(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.parts = nn.ModuleList(Part(name) for name in names)
        self.head = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        for part in self.parts:
            x = part(x).tanh()
        return self.head(x)


def chain():
    """Returns a model that a pipeline can cut."""
    return nn.Sequential(nn.Linear(SIZE, SIZE), nn.Tanh(), nn.Linear(SIZE, SIZE))


def noisy_net():
    """Returns a model that draws in evaluation too, in ways that no guess would get right."""
    return Net("length first", "shared noise", "loop")


def same_weights(*names):
    """Returns a model whose weights do not depend on the run's seed."""
    torch.manual_seed(0)
    return Net(*names)


class Recipe(NamedTuple):
    function: object
    members: object = dict


def _layer(make):
    return Recipe(lambda self, x: self.layer(x), lambda: {"layer": make()})


def _length_first(make):
    def function(self, x):
        output = self.layer(x.transpose(0, 1))
        return (output[0] if isinstance(output, tuple) else output).transpose(0, 1)

    return Recipe(function, lambda: {"layer": make()})


def _drop_path(x):
    return x * x.new_empty(len(x), 1, 1).bernoulli_(0.6) / 0.6


def _packed(self, x):
    lengths = (x[:, :, 0].detach().cpu() > 0).sum(1).clamp(min=1)
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(self.layer(packed)[0], batch_first=True, total_length=SIZE)[0]


def _spans(self, x):
    """Masks as SpecAugment does, with one draw for the batch and then two loops over it."""
    count = 1 + int(np.random.rand() < 0.5)
    mask = np.ones((len(x), SIZE, SIZE))
    for row in mask:
        row[np.random.choice(SIZE, count, replace=False)] = 0
    for row in mask:
        row[:, np.random.choice(SIZE, count, replace=False)] *= 0.5
    return x * torch.from_numpy(mask).to(x)


def _centre(self, x):
    output = x - self.centre
    if self.training:
        self.centre = 0.5 * self.centre + 0.5 * x.detach().mean((0, 1))
    return output


def _count(self, x):
    output = x * (1 + self.seen / 50)
    if self.training:
        self.seen += (x > 0).sum()
        self.peak.copy_(torch.maximum(self.peak, x.detach().amax()))
    return output


def _warm_up(self, x):
    if self.training:
        self.calls.data += 1
    return x * self.calls / 3


def _lookup(self, x):
    return x + self.layer((x.detach() > 0).sum(-1))


def _gradient(self, x):
    return x + torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0] if self.training else x


RANDOM_PARTS = {
    "dropout": Recipe(lambda self, x: F.dropout(x, 0.3, self.training)),
    "length first": Recipe(lambda self, x: F.dropout(x.transpose(0, 1), 0.3).transpose(0, 1)),
    "after cat": Recipe(lambda self, x: sum(F.dropout(torch.cat([x, x]), 0.3).chunk(2))),
    "folded": Recipe(lambda self, x: F.dropout(x.flatten(0, 1), 0.3).view_as(x)),
    "folded length first": Recipe(
        lambda self, x: (
            F.dropout(x.transpose(0, 1).flatten(0, 1), 0.3).view(SIZE, -1, SIZE).transpose(0, 1)
        )
    ),
    "cat then folded": Recipe(
        lambda self, x: F.dropout(torch.cat([x, -x]).flatten(0, 1), 0.3).view(2, *x.shape).sum(0)
    ),
    "dropped weight": Recipe(lambda self, x: x @ F.dropout(self.linear.weight, 0.3)),
    "channels": _layer(lambda: nn.Dropout1d(0.3)),
    "alpha": _layer(lambda: nn.AlphaDropout(0.3)),
    "rrelu": _layer(nn.RReLU),
    "attention": Recipe(lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)),
    "encoder": _layer(lambda: nn.TransformerEncoderLayer(SIZE, 2, 8, batch_first=True)),
    "encoder, length first": _length_first(lambda: nn.TransformerEncoderLayer(SIZE, 2, 8)),
    "attention weights": Recipe(
        lambda self, x: self.layer(x, x, x)[0],
        lambda: {"layer": nn.MultiheadAttention(SIZE, 2, 0.3, batch_first=True)},
    ),
    "lstm": _length_first(lambda: nn.LSTM(SIZE, SIZE, 3, dropout=0.3)),
    "packed gru": Recipe(_packed, lambda: {"layer": nn.GRU(SIZE, SIZE, 2, dropout=0.3)}),
    "noise": Recipe(lambda self, x: x + randn_like(x) + torch.rand(len(x), 1, 1).to(x)),
    "shared noise": Recipe(lambda self, x: x + torch.randn(SIZE, SIZE, device=x.device)),
    "drop path": Recipe(lambda self, x: x + _drop_path(x.sin())),
    "drop path after cat": Recipe(
        lambda self, x: sum(_drop_path(self.linear(torch.cat([x, x.cos()]))).chunk(2))
    ),
    "layer drop": Recipe(lambda self, x: x if torch.rand([]) < 0.5 else F.dropout(x.sin(), 0.3)),
    "python": Recipe(lambda self, x: x * random.uniform(0.5, 1.5)),
    "numpy": Recipe(lambda self, x: x + torch.from_numpy(np.random.normal(0, 1, x.shape)).to(x)),
    "spans": Recipe(_spans),
    "loop": Recipe(lambda self, x: torch.stack([row[torch.randperm(SIZE)] for row in x])),
    "multinomial": Recipe(
        lambda self, x: x + torch.multinomial(x.flatten(0, 1).softmax(1), 1).view(-1, SIZE, 1)
    ),
    "integers": Recipe(lambda self, x: x * torch.randint(1, 4, (len(x), 1, 1), device=x.device)),
    "gumbel": Recipe(lambda self, x: F.gumbel_softmax(x)),
    "beta": Recipe(lambda self, x: torch.distributions.Beta(x.exp(), 2.0).rsample()),
}

FIXED_PARTS = {
    "plain": Recipe(lambda self, x: x),
    "spectral norm": _layer(lambda: spectral_norm(nn.Linear(SIZE, SIZE))),
    "old spectral norm": _layer(lambda: nn.utils.spectral_norm(nn.Linear(SIZE, SIZE))),
    "moving centre": Recipe(_centre, lambda: {"centre": torch.zeros(SIZE)}),
    "counts": Recipe(_count, lambda: {"seen": torch.tensor(0), "peak": torch.tensor(-np.inf)}),
    "warm-up": Recipe(_warm_up, lambda: {"calls": torch.ones(())}),
    "instance norm": _layer(lambda: nn.InstanceNorm1d(SIZE, track_running_stats=True)),
    "max norm": Recipe(_lookup, lambda: {"layer": nn.Embedding(SIZE + 1, SIZE, max_norm=1.0)}),
    "gradient": Recipe(_gradient),
}


def _own_generator(self, x):
    return x + torch.randn(x.shape, generator=self.generator).to(x)


def _calls(self, x):
    self.calls += 1
    return x * self.calls


def _queue(self, x):
    self.queue = torch.cat([x.detach()[:, 0], self.queue])[:16]
    return x


def _decayed_counts(self, x):
    self.usage.mul_(0.9).add_(0.1 * (x > 0).sum((0, 1)))
    return x


def _clipped_gradient(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def _dropout_of_some(self, x):
    output = x.clone()
    output[x[..., 0] > 0] = F.dropout(x[x[..., 0] > 0], 0.5)
    return output


FAULTY_PARTS = {
    "centred": Recipe(lambda self, x: x - 0.3 * x.mean(0)),
    "neighbours": Recipe(lambda self, x: x + 0.5 * x.roll(1, 0)),
    "shuffled": Recipe(lambda self, x: x + 0.5 * x[torch.randperm(len(x))]),
    "scaled by size": Recipe(lambda self, x: x / len(x)),
    "own generator": Recipe(_own_generator, lambda: {"generator": torch.Generator()}),
    "unkeyed": Recipe(lambda self, x: x + torch.ops.aten.rand_like(x)),
    "calls": Recipe(_calls, lambda: {"calls": 0}),
    "queue": Recipe(_queue, lambda: {"queue": torch.zeros(16, SIZE)}),
    "decayed counts": Recipe(_decayed_counts, lambda: {"usage": torch.zeros(SIZE)}),
    "clipped gradient": Recipe(_clipped_gradient),
    "dropout of some": Recipe(_dropout_of_some),
}

PARTS = RANDOM_PARTS | FIXED_PARTS | FAULTY_PARTS


def squared_error(output, batch):
    return F.mse_loss(output, batch[1])


def cross_entropy(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch[2].flatten())


def class_weights(output, batch):
    weight = torch.tensor([0.1, 1.0, 2.0, 7.0]).to(output)
    criterion = nn.CrossEntropyLoss(weight, label_smoothing=0.1)
    return 2 * criterion(output.transpose(1, 2), batch[2])


def two_terms(output, batch):
    loss = cross_entropy(output, batch)
    loss += 0.5 * squared_error(output, batch)
    return {"loss": loss, "entropy": cross_entropy(output, batch).item()}


def masked_mean(output, batch):
    mask = batch[2] >= 0
    errors = (output - batch[1]).square().sum(-1)
    is_right = output.argmax(-1) == batch[2]
    return {
        "loss": (errors * mask).sum() / mask.sum().clamp(min=1),
        "accuracy": is_right[mask].double().mean(),
    }


def optional_term(output, batch):
    loss = squared_error(output, batch)
    is_chosen = batch[2] == 0
    if is_chosen.any():
        loss = loss + output[is_chosen].abs().mean()
    return loss


def two_branches(output, batch):
    mask = batch[2] >= 0
    if mask.all():
        return output.square().sum(-1).mean()
    return output.square().sum(-1)[mask].mean()


def mean_of_each_sample(output, batch):
    labels = batch[2].clone()
    labels[:, 0] = 0
    return sum(map(F.cross_entropy, output, labels)) / len(output)


def sum_for_each_sample(output, batch):
    return cross_entropy(output, batch).nan_to_num() * (batch[2] >= 0).sum() / len(output)


def contrastive(output, batch):
    scores = output.flatten(1) @ batch[1].flatten(1).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def summed(output, batch):
    return 0.1 * F.mse_loss(output, batch[1], reduction="sum")


def root_and_worst(output, batch):
    return {"loss": squared_error(output, batch).sqrt(), "worst": output.abs().max()}


def derived_metrics(output, batch):
    loss = cross_entropy(output, batch)
    error = squared_error(output, batch)
    return {
        "loss": loss,
        "perplexity": loss.detach().clamp(max=20).exp(),
        "in python": math.exp(loss.item()),
        "psnr": 10 * torch.log10(1 / error),
        "rmse": (error + loss) ** 0.5,
    }


def declared_mean(output, batch):
    losses = F.cross_entropy(output.flatten(0, 1), batch[2].flatten(), reduction="sum")
    return oarlock.Mean(losses, (batch[2] >= 0).sum())


def noisy_target(output, batch):
    weights = torch.rand(len(output), 1, 1, device=output.device)
    return (weights * (output - torch.randn_like(output)).square()).mean()


class MovingTarget(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(SIZE))

    def forward(self, output, batch):
        loss = F.mse_loss(output, batch[1] - self.centre)
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * output.detach().mean((0, 1))
        return loss


FIXED_TASKS = [
    *(squared_error, cross_entropy, class_weights, two_terms, masked_mean, optional_term),
    *(two_branches, mean_of_each_sample, sum_for_each_sample, contrastive, summed),
    *(root_and_worst, derived_metrics, declared_mean, MovingTarget),
]
TASKS = [*FIXED_TASKS, noisy_target]


def settings_of(parts, task=squared_error, size=8, steps=3, data=Samples, **changes):
    return {
        "model": functools.partial(Net, *parts),
        "task": task,
        "data": {"train": data, "validation": Samples(11), "shuffle": False},
        "batch": {"size": size},
        "steps": steps,
        "optimizer": {"type": "sgd", "lr": 0.1},
        "precision": "fp64",
        "log": {"every": 2},
        **changes,
    }


def metrics_of(trace):
    """Returns the records of a run, without what measures time or memory."""
    unsteady = ("split", "seconds/", "peak_", "_per_second")
    return [
        {key: value for key, value in record.items() if not any(text in key for text in unsteady)}
        for record in trace.records
    ]


def run(parts, *overrides, ranks=1, **changes):
    return traced(settings_of(parts, **changes), *overrides, ranks=ranks)


def assert_equal_runs(found, expected, tolerance=1e-10):
    """Compares every gradient, and every metric of training and validation."""
    assert_same(found, expected, tolerance)
    for record, reference in zip(metrics_of(found), metrics_of(expected), strict=True):
        assert record == pytest.approx(reference, rel=tolerance, abs=tolerance, nan_ok=True)
