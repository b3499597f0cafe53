"""Several optimizers and updates, thawing and changed gradients, against hand-written loops."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.marks import long
from support.processes import on_ranks, records
from support.traces import assert_same, batches_in_order, joined, traced, traced_together
from torch import nn

import oarlock

EXAMPLE = Path(__file__).parents[2] / "examples" / "gan"
STEPS = 4
LAYOUTS = ["mesh.replicate=2 batch.micro=3", "mesh.shard=2", "mesh.tensor=2", "mesh.pipeline=2"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 8)
        self.down = nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.actor = nn.Linear(6, 3)
        self.value = nn.Linear(6, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.actor(x), self.value(x)


def episodes():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(48, 6, generator=generator, dtype=torch.float64)
    actions = torch.randint(3, (48,), generator=generator)
    actions[::5] = -100
    return torch.utils.data.TensorDataset(x, actions, x.sum(1, keepdim=True))


def both_losses(output, batch):
    return {"actor": F.cross_entropy(output[0], batch[1]), "value": F.mse_loss(output[1], batch[2])}


def summed_loss(output, batch):
    return sum(both_losses(output, batch).values())


def settings(task=summed_loss, **more):
    return {
        "model": Agent,
        "task": task,
        "data": {"train": episodes, "shuffle": False},
        "batch": {"size": 12},
        "steps": STEPS,
        "precision": "fp64",
        "optimizer": {"type": "sgd", "lr": 0.05, "momentum": 0.9},
        "log": {"every": 2},
        **more,
    }


def by_hand(make_step):
    """Returns the weights after each step. `make_step(model)` gives a function of a step."""
    torch.manual_seed(0)
    model = Agent().double()
    step = make_step(model)
    weights = []
    for number, batch in enumerate(batches_in_order(episodes(), 12, STEPS), 1):
        step(number, batch)
        weights.append(copy.deepcopy(model.state_dict()))
    return weights


def descend(model, optimizers, loss, clip=None, change=None):
    model.zero_grad()
    loss.backward()
    if change:
        change()
    if clip:
        stepped = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(stepped, clip)
    for optimizer in optimizers:
        optimizer.step()


def typed_groups(model):
    optimizers = [
        torch.optim.SGD(model.blocks.parameters(), lr=0.05, momentum=0.9),
        torch.optim.AdamW(model.actor.parameters(), lr=0.01),
        torch.optim.Adagrad(model.value.parameters()),
    ]
    return lambda _, batch: descend(model, optimizers, summed_loss(model(batch[0]), batch), 0.5)


def two_updates(model):
    value = torch.optim.SGD([*model.blocks.parameters(), *model.value.parameters()], 0.05, 0.9)
    actor = torch.optim.Adam([*model.blocks[2:].parameters(), *model.actor.parameters()], lr=0.01)

    def step(number, batch):
        descend(model, [value], both_losses(model(batch[0]), batch)["value"])
        for _ in range(2 * (number % 2 == 0)):
            descend(model, [actor], both_losses(model(batch[0]), batch)["actor"], clip=0.1)

    return step


def thawing(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)

    def step(number, batch):
        model.blocks[:3].requires_grad_(number >= 3)
        descend(model, [optimizer], summed_loss(model(batch[0]), batch), clip=0.5)

    return step


class Smoother:
    """Mixes gradients across rows, parameters and steps, which no rank could do with its part."""

    def __init__(self):
        self.earlier = 0.0

    def __call__(self, gradients, weights, context):
        total = sum(gradient.abs().sum() for gradient in gradients.values()).item()
        gradients["blocks.0.up.weight"] = gradients["blocks.0.up.weight"].flip(0, 1) / context.step
        gradients["blocks.3.down.weight"].sub_(weights["blocks.0.up.weight"].T * self.earlier)
        del gradients["value.bias"]
        self.earlier = total / 1000

    def state_dict(self):
        return {"earlier": self.earlier}

    def load_state_dict(self, state):
        self.earlier = state["earlier"]


def smoothing(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    smoother = Smoother()

    def step(number, batch):
        def change():
            weights = dict(model.named_parameters())
            gradients = {name: weight.grad for name, weight in weights.items()}
            with torch.no_grad():
                smoother(gradients, weights, type("Context", (), {"step": number}))
            for name, weight in weights.items():
                weight.grad = gradients.get(name)

        descend(model, [optimizer], summed_loss(model(batch[0]), batch), 0.5, change)

    return step


CASES = {
    "typed groups": (
        settings(
            clip=0.5,
            parameter_groups=[
                {"match": "actor", "type": "adamw", "lr": 0.01},
                {"match": "value", "type": torch.optim.Adagrad},
            ],
        ),
        typed_groups,
    ),
    "two updates": (
        settings(
            both_losses,
            updates={
                "value": {"match": ["blocks", "value"]},
                "actor": {
                    "match": ["blocks.2", "blocks.3", "actor"],
                    "every": 2,
                    "repeat": 2,
                    "clip": 0.1,
                    "optimizer": {"type": "adam", "lr": 0.01},
                },
            },
        ),
        two_updates,
    ),
    "thaw": (
        settings(
            clip=0.5,
            optimizer={"type": "adamw", "lr": 0.01, "weight_decay": 0.5},
            parameter_groups=[{"match": ["blocks.0", "blocks.1", "blocks.2"], "thaw": 3}],
        ),
        thawing,
    ),
    "changed gradients": (settings(clip=0.5, change_gradients=Smoother), smoothing),
}


def assert_weights(trace, expected):
    torch.testing.assert_close(trace.weights, list(map(dict, expected)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_every_layout_equals_a_hand_written_loop(name):
    given, make_step = CASES[name]
    expected = by_hand(make_step)
    assert_weights(traced(given), expected)
    for trace in traced_together([(given, layout) for layout in LAYOUTS], 2):
        assert_weights(trace, expected)


@pytest.mark.parametrize(
    "layout",
    [
        long("mesh.shard=2 mesh.tensor=2 recompute=true"),
        long("mesh.shard=2 mesh.pipeline=2 pipeline.schedule=zbv"),
        long("mesh.shard=4 compile=true"),
    ],
)
def test_mixed_layouts_equal_a_hand_written_loop(layout):
    traces = traced_together([(given, layout) for given, _ in CASES.values()], 4)
    for trace, (_, make_step) in zip(traces, CASES.values(), strict=True):
        assert_weights(trace, by_hand(make_step))


@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact_and_may_change_the_layout(name):
    given, make_step = CASES[name]
    first = traced(given, out="same", last_step=2)
    assert_same(joined(first, traced(given, out="same")), traced(given), tolerance=0)
    first = traced(given, out="other", last_step=2)
    second = traced(given, "mesh.shard=2", ranks=2, out="other")
    assert_weights(joined(first, second), by_hand(make_step))


def test_records_have_each_updates_loss_norm_and_rate():
    given = CASES["two updates"][0] | {"log": {"every": 1}}
    given["data"] = given["data"] | {"validation": episodes}
    losses = [step.losses for step in oarlock.train(out="run", **given)]
    first, second, *_, validation = records("run")
    assert (first["loss"], first["lr"], first["lr/actor"]) == (first["loss/value"], 0.05, 0.01)
    assert "loss/actor" not in first
    assert list(losses[0]) == ["value"]
    assert second["loss/value"] == pytest.approx(losses[1]["value"])
    assert second["grad_norm"] == second["grad_norm/value"] != second["grad_norm/actor"]
    assert validation["loss"] == validation["loss/value"] != validation["loss/actor"]


def test_a_frozen_group_gets_no_gradient_before_it_thaws():
    trace = traced(CASES["thaw"][0])
    is_frozen = [each["blocks.0.up.weight"] is None for each in trace.gradients]
    assert is_frozen == [True, True, False, False]


def test_muon_can_be_one_groups_optimizer():
    group = {"match": "blocks", "type": "muon", "lr": 0.02, "adamw_lr": 0.001}
    given = settings(parameter_groups=[group])
    alone = traced(given)
    assert_same(traced(given, "mesh.shard=2", ranks=2), alone, 1e-9)
    assert (alone.records[0]["lr/0"], alone.records[0]["lr/0/adamw"]) == (0.02, 0.001)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"updates": {"actor": {"match": "actor"}}}, "none of them trains blocks.0"),
        ({"updates": {"a": {"every": 2}}}, "one of them has to be made in every step"),
        ({"updates": {"policy": {}}, "task": both_losses}, "neither 'policy' nor 'loss'"),
        ({"updates": {"a/b": {}}}, "a name of letters"),
        ({"parameter_groups": [{"match": "actor", "type": "sdg"}]}, "Did you mean 'sgd'"),
        ({"parameter_groups": [{"match": "actor", "type": "adam", "momentum": 1}]}, "no such arg"),
        ({"parameter_groups": [{"match": "**", "thaw": 2}]}, "nothing is left to train before"),
        ({"change_gradients": lambda gradients: 3}, "it returned a int"),
        ({"change_gradients": lambda gradients: {"actor.bias": torch.ones(2)}}, r"shape \[3\]"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train(out="run", **settings(**changes)).finish()


@pytest.mark.parametrize("override", ["parameter_groups.0.type=adam", "updates.only.every=1"])
def test_a_resume_refuses_other_optimizers(override):
    given = CASES["typed groups"][0]
    traced(given, out="run", last_step=1)
    with pytest.raises(oarlock.InputError, match="cannot resume with these changes"):
        traced(given, override, out="run")


class OwnOptimizer:
    def __init__(self):
        self.critic = nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.critic.parameters(), lr=0.1)

    def __call__(self, output, batch):
        if torch.is_grad_enabled():
            self.critic(output[1].detach()).mean().backward()
            self.optimizer.step()
        return summed_loss(output, batch)


def searches_an_input(output, batch):
    with torch.enable_grad():
        shift = torch.zeros_like(output[1], requires_grad=True)
        optimizer = torch.optim.SGD([shift], lr=0.1)
        (output[1].detach() + shift).square().sum().backward()
        optimizer.step()
    return F.mse_loss(output[1] + shift.detach(), batch[2])


def test_an_optimizer_that_the_task_steps_is_refused_where_it_would_drift():
    with pytest.raises(oarlock.OarlockError, match=r"steps an optimizer of its own(.|\n)*updates:"):
        traced(settings(OwnOptimizer), ranks=2, out="run")
    assert not Path("run/checkpoints").exists()
    assert traced(settings(OwnOptimizer)).losses
    searching = settings(searches_an_input)
    assert_same(traced(searching, "batch.micro=4"), traced(searching))


def load_example():
    spec = importlib.util.spec_from_file_location("gan_example", EXAMPLE / "gan.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def train_gan(out, *overrides):
    """Returns the example's last weights, and its batches and draws."""
    gan = load_example()
    calls = []

    class Recording:
        def __init__(self, context):
            self.update = context.update
            self.context = context

        def __getattr__(self, name):
            def draw(*shape):
                calls[-1].append(getattr(self.context, name)(*shape))
                return calls[-1][-1]

            return draw

    class Watched(gan.Gan):
        def forward(self, real, context):
            calls.append([context.step, context.update, real])
            return super().forward(real, Recording(context))

    fixed = ["steps=6", "precision=fp64", "batch.size=16", "schedule=null", "data.validation=null"]
    for step in oarlock.train(EXAMPLE / "run.yaml", *fixed, *overrides, model=Watched, out=out):
        weights = step.weights()
    return weights, {(step, update): rest for step, update, *rest in calls if len(rest[0]) == 16}


def test_the_gan_example_equals_a_hand_written_loop():
    found, calls = train_gan("one")
    torch.manual_seed(0)
    model = load_example().Gan().double()
    generator = model.generator
    critic = model.critic
    of_critic = torch.optim.Adam(critic.parameters(), lr=3e-3, betas=(0.5, 0.9))
    of_generator = torch.optim.Adam(generator.parameters(), lr=3e-3, betas=(0.5, 0.9))
    for number in range(1, 7):
        real, noise, mix = calls[number, "critic"]
        fake = generator(noise).detach()
        between = (real + mix * (fake - real)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
        descend(model, [of_critic], critic(fake).mean() - critic(real).mean() + 0.1 * penalty)
        if number % 2 == 0:
            _, other_noise = calls[number, "generator"]
            assert not torch.equal(noise, other_noise)
            descend(model, [of_generator], -critic(generator(other_noise)).mean())
    # The critic's last bias cancels out of its loss, and Adam magnifies the rounding that is left.
    expected = {
        name: value for name, value in model.state_dict().items() if name != "critic.6.bias"
    }
    sharded, _ = on_ranks(2, train_gan, "two", "mesh.shard=2")[0]
    for weights in (found, sharded):
        own = {name: weights[name] for name in expected}
        torch.testing.assert_close(own, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.long
def test_the_gan_example_learns_every_mode():
    run = oarlock.train(EXAMPLE / "run.yaml", out="run")
    assert run.finish()["validation"]["near_a_centre"] > 0.8
    with torch.no_grad():
        points = run.model.generator(torch.randn(8000, 2, generator=torch.Generator()))
    shares = torch.cdist(points, load_example().centres()).argmin(1).bincount(minlength=8) / 8000
    assert shares.min() > 0.08
