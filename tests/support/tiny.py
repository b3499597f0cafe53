"""A run that takes a few milliseconds, for tests of what happens around the training."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import oarlock

X = torch.randn(10_000, 2, generator=torch.Generator().manual_seed(0), device="cpu")
Y = X.prod(1, keepdim=True)


def line():
    return nn.Linear(2, 1)


def points():
    return TensorDataset(X, Y)


def loss(output, batch):
    return F.mse_loss(output, batch[1])


def run(*overrides, data=points, steps=2, model=line, task=loss, out="run", **settings):
    settings = {"batch": {"size": 8}, "runtime": {"device": "cpu"}, **settings}
    return oarlock.train(
        None,
        *overrides,
        model=model,
        task=task,
        data={"train": data},
        steps=steps,
        out=out,
        **settings,
    )
