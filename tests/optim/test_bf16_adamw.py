"""AdamW with moments in bf16: near to PyTorch's, unbiased, and the same on every layout."""

import functools

import pytest
import torch
from support import matrix, models
from support.marks import long
from support.traces import assert_same, joined, traced

import oarlock
from oarlock.optim import bf16_adamw
from oarlock.optim.bf16_adamw import Bf16AdamW, position_hashes, round_to_bf16

OPTIMIZER = {"type": "adamw_bf16", "lr": 0.01, "eps": 1e-4}
EXPERTS = matrix.SUBJECTS["lm-moe"].settings(optimizer=OPTIMIZER)


def stepped(gradients, name="weight", seed=0, **options):
    weight = torch.ones_like(gradients[0])
    optimizer = Bf16AdamW([weight], **options)
    optimizer.locate({name: weight}, {name: weight}, seed)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return weight, optimizer.state[weight]


def gradients_of(shape, steps):
    return list(torch.randn(steps, *shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("shape", [(), (7,), (30, 4, 3)])
def test_the_updates_are_pytorchs_but_for_the_rounding(shape):
    options = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 0.3}
    gradients = gradients_of(shape, 20)
    expected = torch.ones(shape)
    optimizer = torch.optim.AdamW([expected], **options)
    for number, gradient in enumerate(gradients):
        expected.grad = gradient
        optimizer.step()
        if number == 0:
            torch.testing.assert_close(stepped(gradients[:1], **options)[0], expected)
    weight, state = stepped(gradients, **options)
    torch.testing.assert_close(weight, expected, rtol=0, atol=1e-3)
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.bfloat16


@pytest.mark.parametrize("value", [1 + 2**-9, -3e-20, 0.0, 1.5])
def test_rounding_gives_a_neighbour_and_is_right_on_average(value):
    values = torch.full((2**16,), value)
    rounded = round_to_bf16(values, torch.arange(2**16, dtype=torch.int32)).double()
    assert rounded.mean() == pytest.approx(values[0].item(), rel=1e-12, abs=0)
    assert len(rounded.unique()) <= 2 and (rounded - value).abs().max() <= abs(value) * 2**-7


def test_a_moment_decays_by_less_than_bf16_resolves():
    """Rounding to the nearest value would leave the moment at 0.001 for ever."""
    _, state = stepped([torch.ones(40, 50), *[torch.zeros(40, 50)] * 300])
    assert state["exp_avg_sq"].float().mean() == pytest.approx(0.001 * 0.999**300, rel=0.005)


def test_the_draws_depend_on_the_name_and_the_seed_but_not_on_the_blocks(monkeypatch):
    gradients = gradients_of((9, 5), 3)
    weight, _ = stepped(gradients)
    assert not torch.equal(stepped(gradients, name="other")[0], weight)
    assert not torch.equal(stepped(gradients, seed=1)[0], weight)
    monkeypatch.setattr(bf16_adamw, "_BLOCK_ELEMENTS", 10)
    torch.testing.assert_close(stepped(gradients)[0], weight, rtol=0, atol=2e-7)
    hashes = position_hashes(2**63, (0, 0), torch.empty(64, 64))
    assert len(hashes.unique()) > 4090


@functools.cache
def one_process():
    return traced(EXPERTS)


def test_the_rounding_shows_at_the_tolerance_of_the_layout_tests():
    plain = traced(EXPERTS, "optimizer.type=adamw").weights[-1]
    differences = [
        (weight - plain[n]).abs().max() for n, weight in one_process().weights[-1].items()
    ]
    assert 1e-5 < max(differences) < 1e-2


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "mesh.pipeline=2 batch.micro=4"),
        long(2, "mesh.replicate=2"),
        long(3, "mesh.shard=3"),
        long(2, "mesh.tensor=2"),
        long(2, "mesh.expert=2"),
        long(4, "mesh.shard=2 mesh.tensor=2"),
    ],
)
def test_every_layout_rounds_as_one_process_does(ranks, layout):
    assert_same(traced(EXPERTS, *layout.split(), ranks=ranks), one_process(), 1e-10)


def test_a_run_resumes_on_other_layouts():
    run = functools.partial(traced, EXPERTS, out="run")
    first = run("mesh.tensor=2", "mesh.expert=2", ranks=2, last_step=1)
    found = joined(first, run(last_step=2), run("mesh.shard=2", ranks=2))
    assert_same(found, one_process(), 1e-10)


def test_a_resumed_run_is_exact_and_keeps_its_moments_in_bf16():
    settings = models.regression_settings(optimizer=OPTIMIZER, precision="fp32")
    run = functools.partial(traced, settings)
    assert_same(joined(run(out="run", last_step=1), run(out="run")), run(), tolerance=0)
    for step in oarlock.train(None, "steps=4", out="run", **settings):
        (part,) = step._trainer.optimizers[""].parts
        assert {state["exp_avg"].dtype for state in part.inner.state.values()} == {torch.bfloat16}
    assert step.number == 4


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (OPTIMIZER | {"betas": [0.9, 1]}, "betas should be from 0 to below 1"),
        (OPTIMIZER | {"lr": -1}, "lr should be 0 or more"),
        (lambda groups: Bf16AdamW(groups), "not a factory"),
    ],
)
def test_mistakes_are_refused(optimizer, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(models.regression_settings(optimizer=optimizer))
