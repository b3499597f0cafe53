"""Draws are keyed on the sample, not on the layout."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import models
from support.models import regression_settings, transformer_settings
from support.traces import assert_same, traced
from torch import nn

import oarlock
from oarlock.random import stateless

DROPPING = transformer_settings(**{"model.dropout": 0.3, "data.shuffle": True, "steps": 5})


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=5"),
        (1, "recompute=true"),
        (1, "recompute=true plan.blocks=[]"),
        (3, "batch.micro=1"),
        (4, "mesh.shard=2 recompute=true"),
    ],
)
def test_dropout_is_the_same_on_every_layout(ranks, layout):
    expected = traced(DROPPING)
    assert expected.losses[0] != traced(DROPPING, "model.dropout=0").losses[0]
    assert_same(traced(DROPPING, *layout.split(), ranks=ranks), expected)


def blocks_with_a_shared_part():
    shared = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, n), shared) for n in (5, 5, 2)))


def test_dropout_within_a_module_that_blocks_share():
    settings = regression_settings(model=blocks_with_a_shared_part, plan={"blocks": ["*"]})
    assert_same(traced(settings, "recompute=true"), traced(settings))


class Masks(nn.Module):
    """Shows what three dropouts do to ones, of which the second and third are one module."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.drop = nn.Dropout(0.25)

    def forward(self, ones):
        ones = ones * self.weight
        return torch.stack(
            [F.dropout(ones, 0.25, self.training), self.drop(ones), self.drop(ones)], 1
        )


def masks_of(width=4000, **changes):
    seen = []

    def task(output, batch):
        seen.append(output.detach())
        return output.mean()

    data = {"train": [torch.ones(3, width)] * 4}
    settings = {"model": Masks, "task": task, "data": data, "batch": {"size": 4}, "optimizer.lr": 0}
    traced(transformer_settings(**settings | changes))
    return torch.stack(seen).cpu()


def test_masks_have_the_right_rate_and_are_independent():
    masks = masks_of()
    assert masks.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert (masks == 0).double().mean() == pytest.approx(0.25, abs=0.003)
    # Over steps, samples, calls and rows.
    correlations = torch.corrcoef(masks.flatten(0, 3)).fill_diagonal_(0)
    assert correlations.abs().max() < 5 / 4000**0.5
    assert not torch.equal(masks_of(seed=1), masks)


def test_padding_does_not_move_a_mask():
    assert torch.equal(masks_of(width=50)[..., :20], masks_of(width=20))


def test_draws_have_their_distributions():
    keys = torch.arange(200, dtype=torch.int32)
    uniform = stateless.uniform(keys, (500,), torch.float64).flatten().sort().values
    assert (uniform - torch.linspace(0, 1, len(uniform))).abs().max() < 1.63 / len(uniform) ** 0.5
    normal = stateless.normal(keys, (500,), torch.float64)
    moments = [normal.pow(power).mean().item() for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, 3], abs=0.08)
    counts = stateless.integers(keys, (500,), 7).flatten().bincount()
    assert counts.tolist() == pytest.approx([100_000 / 7] * 7, rel=0.03)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.perceptron()

    def forward(self, inputs, context):
        return self.inner(inputs + context.randn(5))


def noisy_targets(output, batch, context):
    noise = context.rand(2) + context.randint(3, 2) + context.step / context.steps
    return {
        "loss": F.mse_loss(output, batch[1] + noise),
        "draw": context.rand().mean(),
        "position": context.positions.double().mean(),
        "is_training": float(context.mode == "train"),
    }


def test_context_draws_are_the_same_on_every_layout_and_at_every_evaluation():
    settings = regression_settings(model=Noisy, task=noisy_targets, evaluate={"every": 1})
    settings["data.validation"] = models.Points(5)
    expected = traced(settings)
    found = traced(settings, "batch.micro=2", "recompute=true", ranks=3)
    assert_same(found, expected)
    training = found.records[0::2]
    validation = found.records[1::2]
    assert [(r["position"], r["is_training"]) for r in training] == [(3.5, 1), (11.5, 1), (19.5, 1)]
    assert len({record["draw"] for record in training}) == 3
    assert {(r["position"], r["is_training"]) for r in validation} == {(2, 0)}
    assert [r["draw"] for r in validation] == pytest.approx([expected.records[1]["draw"]] * 3)
    assert "global random generator" not in found.log


class Augmented(models.Points):
    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return inputs + torch.rand(5) + random.random() + np.random.rand(), targets


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, "data.workers=2"), (3, "batch.micro=2 data.workers=1")]
)
def test_augmentation_repeats_for_a_position(ranks, layout):
    settings = regression_settings(**{"data.train": Augmented(8), "optimizer.lr": 0})
    expected = traced(settings)
    assert len(set(expected.losses)) == 3
    assert_same(traced(settings, *layout.split(), ranks=ranks), expected)


def drawing_task(output, batch):
    return F.mse_loss(output, torch.randn_like(output))


def test_unkeyed_draws_repeat_on_one_layout():
    settings = regression_settings(task=drawing_task, layout_independent=False)
    assert_same(traced(settings, "batch.micro=3"), traced(settings, "batch.micro=3"), tolerance=0)


def normed():
    return nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))


def test_batch_norm_counts_a_recomputed_batch_once():
    for step in oarlock.train(**regression_settings(model=normed, recompute=True), out="run"):
        assert step.model[1].num_batches_tracked == step.number


def test_the_model_is_plain_after_the_run_and_in_copies():
    dropout = F.dropout
    for step in oarlock.train(**DROPPING, recompute=True, out="run"):
        twin = copy.deepcopy(step.model).eval()
    assert F.dropout is dropout
    assert not any(m._forward_hooks or "forward" in vars(m) for m in step.model.modules())
    tokens = models.Sequences().tokens.to(twin.table.weight.device)
    before = twin(tokens)
    assert torch.equal(before, step.model.eval()(tokens))
    step.model.layers[0].merge.weight.data.zero_()
    assert torch.equal(twin(tokens), before)


def drawing_late(output, batch, context):
    return (drawing_task if context.step > 20 else models.squared_error)(output, batch)


def test_a_draw_late_in_the_run_is_keyed():
    settings = regression_settings(task=drawing_late, steps=22)
    assert_same(traced(settings, "batch.micro=3"), traced(settings))


def test_an_unkeyed_draw_late_in_the_run_is_refused_at_that_step():
    def task(output, batch, context):
        noise = torch.ops.aten.rand_like(output) if context.step > 2 else 0
        return F.mse_loss(output, batch[1] + noise)

    steps = []
    with pytest.raises(oarlock.InputError, match="layout_independent: false"):
        for step in oarlock.train(
            None, "batch.micro=4", **regression_settings(task=task), out="run"
        ):
            steps.append(step.number)
    assert steps == [1, 2]


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.Linear(5, 2)
        self.slow = nn.Linear(5, 2).requires_grad_(False)

    def forward(self, x):
        self.slow.weight.data.lerp_(self.online.weight.data, 0.1)
        return F.dropout(self.online(torch.cat([x, -x])))[: len(x)]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(2))

    def forward(self, output, batch):
        self.centre = output.detach().mean(0)
        return output.square().mean()


def test_momentum_weights_a_tasks_buffers_and_joined_views_are_the_same_on_ranks():
    settings = regression_settings(model=Momentum, task=Centred)
    assert_same(traced(settings, "batch.micro=3", ranks=2), traced(settings))


DISTRIBUTIONS = {
    "rand": lambda x: torch.rand_like(x),
    "rand in bf16": lambda x: torch.rand(*x.shape, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape),
    "randint": lambda x: torch.randint(-2, 5, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 7),
    "normal": lambda x: torch.normal(x + 1, 3.0),
    "normal of a size": lambda x: torch.normal(1, 2, size=x.shape),
    "bernoulli": lambda x: torch.bernoulli(x + 0.2),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "uniform_": lambda x: x.clone().uniform_(-3, 1),
    "normal_": lambda x: x.clone().normal_(2, std=0.5),
    "log_normal_": lambda x: x.clone().log_normal_(0, 1),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "random_": lambda x: x.clone().random_(2, 9),
    "poisson": lambda x: torch.poisson(x + 3),
    "multinomial": lambda x: torch.multinomial(x[:, :3] + torch.tensor([1, 0, 5]), 2000, True),
    "without replacement": lambda x: (x.view(-1, 4) + torch.arange(4)).multinomial(2)[:, 1],
    "randperm": lambda x: torch.randperm(4000),
    "numpy": lambda x: torch.from_numpy(np.random.gamma(2.0, size=x.shape)),
}


def test_keyed_draws_have_the_distributions_and_types_of_the_plain_ones():
    zeros = torch.zeros(8, 2000)
    keyed = {name: [] for name in DISTRIBUTIONS}

    def task(output, batch):
        for name, draw in DISTRIBUTIONS.items():
            keyed[name].append(draw(torch.zeros(len(output), 2000)))
        return models.squared_error(output, batch)

    traced(regression_settings(task=task, steps=2), "data.validation=null")
    torch.manual_seed(0)
    np.random.seed(0)
    for name, (found, later) in keyed.items():
        plain = DISTRIBUTIONS[name](zeros)
        assert (found.shape, found.dtype) == (plain.shape, plain.dtype), name
        assert (not found.equal(later) and not found[0].equal(found[1])) or found.ndim == 1, name
        # This is the Kolmogorov-Smirnov distance.
        ours, theirs = (values.flatten().double().sort().values for values in (found, plain))
        below = [torch.searchsorted(values, theirs, right=True) for values in (ours, theirs)]
        assert (below[0] - below[1]).abs().max() / len(ours) < 0.04, name
    assert keyed["rand in bf16"][0].max() < 1
