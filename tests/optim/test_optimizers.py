"""Optimizers, parameter groups and schedules."""

import math

import pytest
import torch
import yaml
from support import models
from support.models import regression_settings, transformer_settings
from support.traces import assert_same, plain_loop, traced
from torch.optim import lr_scheduler

import oarlock
from oarlock import Schedule


def reference(optimizer, steps=3):
    return plain_loop(
        models.perceptron, models.Points(), models.squared_error, 8, steps, optimizer=optimizer
    )


@pytest.mark.parametrize(("ranks", "shard"), [(1, 1), (3, 3)])
@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [
        ("adamw", torch.optim.AdamW, {}),
        ("adam", torch.optim.Adam, {"lr": 0.01, "betas": [0.8, 0.9], "amsgrad": True}),
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("adagrad", torch.optim.Adagrad, {"lr_decay": 0.1}),
        ("torch.optim:RMSprop", torch.optim.RMSprop, {"momentum": 0.5}),
    ],
)
def test_optimizers_are_pytorchs(name, kind, arguments, ranks, shard):
    expected = reference(lambda model: kind(model.parameters(), **arguments))
    settings = regression_settings(optimizer={"type": name, **arguments})
    assert_same(traced(settings, f"mesh.shard={shard}", ranks=ranks), expected, tolerance=1e-10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_groups_and_freezing(ranks):
    def by_hand(model):
        model.layers[0].requires_grad_(False)
        rest = {n: p for n, p in model.named_parameters() if p.requires_grad}
        table = [rest.pop("table.weight")]
        groups = [
            {"params": [p for p in rest.values() if p.ndim > 1]},
            {"params": table, "lr": 0.5},
            {"params": [p for p in rest.values() if p.ndim == 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.1, weight_decay=0.2)
        curves = [lambda n: 1 - n / 3, lambda n: 1, lambda n: 1 - n / 3]
        return optimizer, lr_scheduler.LambdaLR(optimizer, curves)

    expected = plain_loop(
        models.Transformer, models.Sequences(), models.token_loss, optimizer=by_hand
    )
    groups = [
        {"name": "table", "match": "output", "lr": 0.5, "schedule": "constant"},
        {"ndim": 1, "weight_decay": 0},
    ]
    settings = transformer_settings(
        parameter_groups=groups, freeze="layers.0", schedule=[{"end": 0}]
    )
    found = traced(settings, "optimizer.weight_decay=0.2", f"mesh.shard={ranks}", ranks=ranks)
    assert_same(found, expected)
    assert found.records[-1]["lr/table"] == 0.5


@pytest.mark.parametrize(("ranks", "micro"), [(1, 8), (1, 3), (2, 4), (4, 1)])
def test_the_rate_of_a_step_is_the_same_on_every_layout(ranks, micro):
    settings = regression_settings(steps=6, schedule={"type": "warmup_cosine", "warmup": 2})
    found = traced(settings, f"batch.micro={micro}", ranks=ranks)
    falling = [0.05 * (1 + math.cos(math.pi * n / 4)) for n in range(4)]
    assert [record["lr"] for record in found.records] == pytest.approx([0, 0.05, *falling])


def values(schedule, steps):
    return list(map(schedule.over(steps), range(1, steps + 1)))


def test_curves():
    progress = [n / 4 for n in range(4)]
    start = Schedule(start=2)
    cosine = [0.5 + 1.5 * (1 + math.cos(math.pi * p)) / 2 for p in progress]
    assert values(start.linear(0.5), 4) == pytest.approx([2 - 1.5 * p for p in progress])
    assert values(start.cosine(0.5), 4) == pytest.approx(cosine)
    assert values(start.polynomial(0.5, 3), 4) == pytest.approx([2 - 1.5 * p**3 for p in progress])
    assert values(start.exponential(0.5), 4) == pytest.approx([2 * 0.25**p for p in progress])


def test_phases_follow_one_another_and_the_last_value_holds():
    schedule = Schedule(start=0).linear(1, steps=2).hold(until=0.5).linear(0.5, steps=2)
    assert values(schedule, 8) == [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.5]
    assert values(Schedule.warmup_stable_decay(2, decay=0.25), 8) == [0, 0.5, 1, 1, 1, 1, 1, 0.5]
    assert values(Schedule.step_drops([2, 3], 0.5), 5) == [1, 1, 0.5, 0.25, 0.25]
    assert values(Schedule.step_drops([0.5], 0.5), 4) == [1, 1, 0.5, 0.5]


def test_a_built_schedule_is_written_as_settings(tmp_path):
    schedule = Schedule(start=0).linear(1, steps=2).cosine(0.1)
    expected = traced(regression_settings(steps=5, schedule=schedule), out="run")
    written = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["schedule"]
    assert traced(regression_settings(steps=5, schedule=written)).rates == expected.rates


@pytest.mark.parametrize(
    ("block", "make"),
    [
        (
            {"type": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.3},
            lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=8),
        ),
        (
            lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
            lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
        ),
    ],
)
def test_pytorchs_schedulers(block, make):
    def by_hand(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return optimizer, make(optimizer)

    found = traced(regression_settings(steps=8, schedule=block), "optimizer.momentum=0.9")
    assert_same(found, reference(by_hand, steps=8))


def test_a_plateau_scheduler_follows_the_validation_loss():
    plateau = {
        "type": lr_scheduler.ReduceLROnPlateau,
        "patience": 0,
        "factor": 0.5,
        "threshold": 0.9,
    }
    settings = regression_settings(steps=7, schedule=plateau, evaluate={"every": 2})
    found = traced(settings | {"data.validation": models.Points(4)})
    assert found.rates == [0.1, 0.1, 0.1, 0.1, 0.05, 0.05, 0.025]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schedule": [{"end": 0, "steps": 4}]}, "ends at step 4, but the run has 3"),
        ({"schedule": [{"steps": 2}, {"until": 0.3}]}, "before it starts"),
        ({"schedule": [{"end": 0}, {"steps": 1}]}, "takes the rest of the run"),
        ({"schedule": [{"end": 0, "curve": "exponential"}]}, "cannot start or end at 0"),
        ({"schedule": [{"curve": "cosin"}]}, "Did you mean 'cosine'"),
        ({"schedule": lr_scheduler.ReduceLROnPlateau}, "needs data.validation"),
        ({"optimizer": {"type": "adamw", "lr": -1}}, "optimizer: .*Invalid learning rate: -1"),
        ({"optimizer": {"type": "adamw", "lr": "fast"}}, "optimizer.*fast"),
        ({"optimizer": "torch.optim:LBFGS"}, "needs a closure"),
        ({"parameter_groups": [{"ndim": 1, "weight_deacy": 0}]}, "Did you mean 'weight_decay'"),
        ({"parameter_groups": [{"ndim": 1, "lr": -1}]}, "parameter_groups.0: .*Invalid learning"),
        ({"parameter_groups": [{"match": "9"}]}, "'9' matches nothing"),
    ],
)
def test_mistakes_are_refused(change, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(regression_settings(**change))


def test_an_optimizer_that_cannot_work_on_shards_is_named():
    with pytest.raises(oarlock.OarlockError, match="Adafactor cannot update parameters that are"):
        traced(regression_settings(optimizer="torch.optim:Adafactor"), "mesh.shard=2", ranks=2)
