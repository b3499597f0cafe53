"""A run's state moves between the CPU, a GPU and offloading, in any direction."""

import pytest
import torch
from support import models
from support.marks import long
from support.traces import assert_same, joined, traced
from torch import nn

import oarlock

CPU = ("runtime.device=cpu",)
GPU = ()
OFFLOAD = ("sharding.offload=true",)
EVERY_MOVE = [CPU, GPU, OFFLOAD, CPU, OFFLOAD, GPU, CPU]


class Scaled(nn.Module):
    """It has matrices, vectors and a scalar."""

    def __init__(self):
        super().__init__()
        self.net = models.perceptron()
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, inputs):
        return self.net(inputs) * self.gain


class Normalised(torch.optim.Optimizer):
    """As optimizers of other libraries do, it keeps scalars that it updates from the gradients."""

    def __init__(self, params, lr: float = 0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                squares = weight.grad.square().sum()
                own = self.state[weight].setdefault("squares", torch.zeros_like(squares))
                own += squares
                group.setdefault("squares", torch.zeros_like(squares)).add_(squares)
                weight -= group["lr"] * weight.grad / (own + group["squares"]).sqrt()


class Lookup(Scaled):
    def __init__(self):
        super().__init__()
        self.table = oarlock.nn.Table(64, 5)

    def forward(self, inputs):
        return super().forward(self.table(models.index_of(inputs)))


def moved_about(settings, places):
    """Takes one step in each place, and returns the trace with the last place's records."""
    parts = [
        traced(settings, *place, out="run", last_step=step) for step, place in enumerate(places, 1)
    ]
    return joined(*parts), parts[-1].records


def _name(optimizer):
    kind = optimizer["type"]
    return "-".join([getattr(kind, "__name__", kind), *optimizer.keys() & {"foreach"}])


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "muon", "lr": 0.02},
        {"type": Normalised},
        long({"type": "adamw"}),
        long({"type": "adamw", "foreach": True}),
        long({"type": "sgd", "lr": 0.1, "momentum": 0.9}),
        long({"type": "adagrad"}),
        *(
            long({"type": f"torch.optim:{name}"})
            for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop")
        ),
    ],
    ids=_name,
)
def test_a_run_that_moves_at_every_step_takes_a_plain_runs_steps(optimizer):
    # Offloaded weights are DTensors, whose sums a plain scalar cannot take.
    places = [CPU, GPU, CPU] if optimizer["type"] is Normalised else EVERY_MOVE
    settings = models.regression_settings(model=Scaled, optimizer=optimizer, steps=len(places))
    assert_same(moved_about(settings, places)[0], traced(settings, *CPU), 1e-7)


@pytest.mark.parametrize("kind", ["adam", long("adagrad"), long("rowwise_adagrad")])
def test_tables_and_the_average_move_too(kind):
    settings = models.regression_settings(
        model=Lookup,
        steps=len(EVERY_MOVE),
        tables=[{"optimizer": kind, "lr": 0.1}],
        ema={"decay": 0.5},
        **{"data.validation": models.Points(8)},
    )
    found, records = moved_about(settings, EVERY_MOVE)
    expected = traced(settings, *CPU)
    assert_same(found, expected, 1e-10)
    assert records[-1]["weights"] == "ema"
    assert records[-1]["loss"] == pytest.approx(expected.records[-1]["loss"], abs=1e-10)


@pytest.mark.long
def test_the_loss_scale_goes_on_growing():
    settings = models.regression_settings(
        steps=len(EVERY_MOVE), precision="fp16", loss_scale={"initial": 4, "growth_every": 2}
    )
    _, records = moved_about(settings, EVERY_MOVE)
    assert [record["loss_scale"] for record in records] == [4, 8, 8, 16, 16, 32, 32]


@pytest.mark.parametrize(("first", "then"), [(CPU, GPU), long(GPU, OFFLOAD), long(OFFLOAD, GPU)])
def test_init_from_brings_the_optimizers_state_to_another_device(first, then):
    settings = models.regression_settings(model=Lookup, optimizer={"type": "muon"}, steps=1)
    traced(settings, *first, out="first")
    start = "init_from.path=first", "init_from.optimizer=true"
    assert_same(traced(settings, *start, *then), traced(settings, *start, *CPU), 1e-10)
