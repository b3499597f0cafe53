"""What holds for the libraries' own random functions also holds for their stand-ins."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ordinary
from support.traces import assert_same, traced
from torch import nn

SAMPLES = 8


def ones(*shape, **options):
    return torch.ones(SAMPLES, *shape, **options)


def mask():
    return F.dropout(ones(40)).tolist()


def noise():
    return torch.rand(3).tolist()


def repeats(get_state, set_state, draw):
    earlier_state = get_state()
    earlier = draw()
    state = copy.deepcopy(get_state())
    first = draw()
    set_state(state)
    second = draw()
    set_state(earlier_state)
    return first == second, first == earlier, draw() == earlier


def repeats_after_seeding(draw):
    values = []
    with torch.random.fork_rng([]):
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            values.append(draw())
    return values[0] == values[1], values[0] == values[2], draw() == values[0]


def other_library_moves_on():
    with torch.random.fork_rng([]):
        first = random.random()
    return random.random() != first


def state_from_elsewhere():
    with torch.random.fork_rng([]):
        torch.set_rng_state(torch.Generator().manual_seed(3).get_state())
        return noise()


def different_rows(function):
    return len(torch.vmap(function, randomness="different")(ones(9, 9)).unique(dim=0))


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def alpha_dropout(function):
    x = ones(20, 3)
    is_in_place = function(x, 0.3, True, True) is x
    return is_in_place, x.unique().round(decimals=4).tolist(), bool(x.std(2).max() < 1e-6)


def scripted():
    def noisy(x):
        return F.dropout(x, 0.1) + torch.rand_like(x)

    return torch.jit.script(noisy)(ones(3)).shape


def raises(function):
    with pytest.raises(RuntimeError):
        function()


def gradient_through(draw):
    p = torch.full((3,), 0.5, requires_grad=True)
    return torch.autograd.grad(draw(p).sum(), p)[0].tolist()


def eighths_reached(values):
    return (values >> 61).unique().tolist()


FACTS = {
    "python's state": lambda: repeats(random.getstate, random.setstate, random.random),
    "numpy's state": lambda: repeats(np.random.get_state, np.random.set_state, np.random.rand),
    "numpy's state as a dict": lambda: repeats(
        lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.rand
    ),
    "torch's state": lambda: repeats(torch.get_rng_state, torch.set_rng_state, mask),
    "torch.random": lambda: repeats(torch.random.get_rng_state, torch.random.set_rng_state, noise),
    "seeded dropout": lambda: repeats_after_seeding(mask),
    "seeded attention": lambda: repeats_after_seeding(lambda: attend(ones(9, 9)).tolist()),
    "other library": other_library_moves_on,
    "state from elsewhere": state_from_elsewhere,
    "mapped dropout": lambda: different_rows(F.dropout),
    "mapped attention": lambda: different_rows(attend),
    "dirichlet": lambda: round(float(torch.distributions.Dirichlet(ones()).sample().sum()), 4),
    "script": scripted,
    "strides of bernoulli": lambda: torch.bernoulli(ones(2, 3).transpose(1, 2)).stride(),
    "strides of dropout": lambda: F.dropout(torch.ones(5, 1, 1, 6).expand(5, 8, 2, 6)).stride(),
    "alpha dropout": lambda: alpha_dropout(F.alpha_dropout),
    "feature alpha dropout": lambda: alpha_dropout(F.feature_alpha_dropout),
    "wide randint": lambda: eighths_reached(torch.randint(2**63 - 1, (200,))),
    "widest randint": lambda: eighths_reached(torch.randint(-(2**62), 2**63 - 1, (200,))),
    "random_": lambda: eighths_reached(torch.empty(200, dtype=torch.int64).random_()),
    "random_ of booleans": lambda: torch.empty(50, dtype=torch.bool).random_().unique().tolist(),
    "probability of NaN": lambda: raises(lambda: torch.bernoulli(ones() * torch.nan)),
    "probability above 1": lambda: raises(lambda: ones().bernoulli_(ones() * 1.5)),
    "gradient of bernoulli": lambda: gradient_through(torch.bernoulli),
    "gradient of normal": lambda: gradient_through(lambda p: torch.normal(p, p)),
    "randperm": lambda: torch.randperm(3, out=torch.empty(3, dtype=torch.int32)).dtype,
    "numpy's arrays": lambda: np.random.binomial(1, np.eye(SAMPLES)).tolist(),
    "nothing": lambda: (np.random.rand(0, 2).shape, torch.poisson(ones(0)).shape),
}


def in_a_pass(function, *overrides):
    """Returns what the function gives in the last pass of a run."""
    results = []

    def task(output, batch):
        results.append(function())
        return ordinary.squared_error(output, batch)

    ordinary.run(["plain"], "data.validation=null", *overrides, task=task, steps=1)
    return results[-1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_stand_ins_behave_as_the_originals_do():
    def facts():
        return {name: fact() for name, fact in FACTS.items()}

    assert in_a_pass(facts) == facts()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripting_works_if_only_dropout_is_keyed():
    assert in_a_pass(scripted, "layout_independent=false") == (SAMPLES, 3)


def test_a_stand_in_that_outlives_its_run_serves_the_next():
    kept = in_a_pass(lambda: torch.rand)
    assert kept is not torch.rand
    assert torch.equal(in_a_pass(lambda: kept(3)), in_a_pass(lambda: torch.rand(3)))
    torch.manual_seed(0)
    assert torch.equal(kept(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))


class Recompute(torch.autograd.Function):
    """Saves memory as reversible layers do, by seeding the generator for both of its runs."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.seed = torch.seed()
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        torch.manual_seed(ctx.seed)
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.layer(x), x, gradient)


class Reversible(nn.Linear):
    def __init__(self, recomputes):
        super().__init__(4, 4)
        self.recomputes = recomputes
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        x = super().forward(x).transpose(0, 1)
        if self.recomputes:
            return Recompute.apply(self.drop, x).transpose(0, 1)
        torch.seed()
        return self.drop(x).transpose(0, 1)


def test_a_backward_pass_that_seeds_the_generator_repeats_its_masks():
    def run(recomputes, *overrides):
        model = functools.partial(Reversible, recomputes)
        return traced(ordinary.settings_of([], model=model, steps=2), *overrides)

    assert_same(run(True, "batch.micro=3"), run(False))


@pytest.mark.long
def test_a_full_graph_may_call_pythons_generator_during_a_run_and_after_it():
    def scale():
        torch.compiler.reset()
        compiled = torch.compile(
            lambda x: x * random.uniform(2, 3), backend="eager", fullgraph=True
        )
        return float(compiled(torch.ones(())))

    assert 2 <= in_a_pass(scale) <= 3
    assert 2 <= scale() <= 3
