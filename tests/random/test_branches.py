"""Draws that only some steps, passes or samples make are the same on every layout."""

import functools
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ordinary
from support.ordinary import SIZE, assert_equal_runs, settings_of
from support.traces import assert_same, joined, traced
from torch import nn

import oarlock


def gate_then_rows(self, x):
    if torch.rand(1) < 0.3:
        return x * torch.rand(len(x))[:, None, None]
    return x


def rows_or_weight(self, x):
    x = x + F.dropout(x.mean(1), 0.3)[:, None]
    if random.random() < 0.3:
        return x @ F.dropout(self.linear.weight, 0.5)
    return x


def hard_samples(self, x):
    is_hard = (x.detach().flatten(1).sum(1) > 2.5)[:, None, None]
    if is_hard.any():
        x = x + is_hard * torch.randn_like(x)
        x = x + is_hard * torch.rand(SIZE, SIZE)
    return F.dropout(x, 0.3)


def _augment(row):
    return row * random.uniform(0.5, 1.5) + torch.randn(SIZE, SIZE)


def some_samples(self, x):
    return torch.stack([_augment(row) if random.random() < 0.5 else row for row in x])


def few_samples(self, x):
    return torch.stack([_augment(row) if random.random() < 0.08 else row for row in x])


def two_loops(self, x):
    if torch.rand(1) < 0.8:
        x = torch.stack([row * torch.rand(1) for row in x])
    first = torch.stack([row[torch.randperm(SIZE)] for row in x])
    second = torch.stack([row[torch.randperm(SIZE)] for row in x])
    return first + 2 * second


def host_arrays(self, x):
    factors = [
        np.random.randint(1, 4, size=x.shape, dtype=np.int64),
        np.random.binomial(1, x.detach().sigmoid().cpu().numpy()),
        np.random.triangular(0, 1, 2, (SIZE, len(x), SIZE)).swapaxes(0, 1),
        np.random.rand(len(x) * SIZE).reshape(-1, SIZE, 1),
        np.reshape(random.choices([1, 2, 3], k=len(x)), (-1, 1, 1)),
        random.triangular(0.5, 1.5),
        int(torch.empty((), dtype=torch.int64).random_()) % 3,
    ]
    return x * torch.from_numpy(sum(factors)).to(x) / 8 + self.noise(x)


def seeded_dropout(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(torch.seed() % 1000)
        return F.dropout(x, 0.3)


BRANCHES = [
    *(gate_then_rows, rows_or_weight, hard_samples, some_samples, few_samples),
    *(two_loops, host_arrays, seeded_dropout),
]


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.noise = torch.randn_like
        self.linear = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return x + self.function(self, self.linear(x)).tanh()


def stack(*functions):
    return nn.Sequential(*map(Block, functions))


def run(functions, *overrides, ranks=1, out=None, last_step=None, steps=6, **changes):
    model = functools.partial(stack, *functions)
    settings = settings_of(
        [], model=model, steps=steps, plan={"blocks": ["*"], "chain": ["*"]}, **changes
    )
    return traced(settings, *overrides, ranks=ranks, out=out, last_step=last_step)


@pytest.mark.parametrize(
    ("seed", "ranks", "layout"),
    [
        (1, 1, "batch.micro=3"),
        pytest.param(2, 1, "batch.micro=1 recompute=true", marks=pytest.mark.long),
        pytest.param(3, 2, "mesh.shard=2 batch.micro=2", marks=pytest.mark.long),
        pytest.param(4, 2, "mesh.pipeline=2", marks=pytest.mark.long),
    ],
)
def test_branches_are_the_same_on_every_layout(seed, ranks, layout):
    found = run(BRANCHES, *layout.split(), ranks=ranks, seed=seed)
    assert_equal_runs(found, run(BRANCHES, seed=seed))


@pytest.mark.parametrize("micro", [8, pytest.param(3, marks=pytest.mark.long)])
def test_a_resume_is_exact_whichever_branches_it_meets_first(micro):
    given = BRANCHES[:5], f"batch.micro={micro}", "data.validation=null"
    parts = [run(*given, out="run", last_step=step) for step in (2, 4, 6)]
    assert_same(joined(*parts), run(*given), tolerance=0)


@pytest.mark.long
def test_compiled_blocks_tell_branches_apart():
    functions = [gate_then_rows, rows_or_weight, seeded_dropout]
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        found = run(functions, "compile=true", "batch.micro=4", seed=1)
    assert "Cannot compile" not in found.log
    assert_equal_runs(found, run(functions, seed=1))


def test_another_thread_takes_no_keys():
    def with_thread(draws):
        def draw():
            for _ in range(draws):
                F.dropout(torch.ones(8, SIZE, SIZE))
                random.random()

        def function(self, x):
            thread = threading.Thread(target=draw)
            thread.start()
            thread.join()
            return F.dropout(x, 0.3) * random.random()

        return run([function], steps=2)

    assert_same(with_thread(1), with_thread(0), tolerance=0)


def test_a_seed_in_the_task_does_not_reach_the_next_pass():
    def task(output, batch):
        torch.manual_seed(0)
        return (output @ torch.randn(SIZE, SIZE).to(output)).square().mean()

    given = {"parts": ["noise"], "task": task, "steps": 2}
    assert_equal_runs(ordinary.run(**given, batch={"size": 8, "micro": 3}), ordinary.run(**given))


def test_the_shared_draws_of_a_coupled_task():
    weights = []

    def task(output, batch):
        weights.append(torch.distributions.Beta(2.0, 2.0).sample().item())
        return weights[-1] * (output.flatten(1) @ torch.randn(16, 3).to(output)).square().mean()

    task.coupled = 2
    ordinary.run(["plain"], task=task, size=2, steps=2)
    assert all(0 < weight < 1 for weight in weights)
    given = {"parts": ["plain"], "task": task, "steps": 2}
    assert_equal_runs(ordinary.run(**given, batch={"size": 8, "micro": 2}), ordinary.run(**given))


def test_dropout_under_vmap_is_refused_on_a_cut():
    def mapped(self, x):
        return torch.vmap(F.dropout, randomness="different")(x)

    with pytest.raises(oarlock.InputError, match="layout_independent: false"):
        run([mapped], "batch.micro=4")
