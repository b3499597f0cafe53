"""A step on any layout is the step of a plain loop."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.models import regression_settings, transformer_settings
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced
from torch import nn

import oarlock
from oarlock import compat
from oarlock.compat import fsdp
from oarlock.parallel import lockstep

LAYOUTS = [
    (1, ""),
    (1, "batch.micro=5"),
    (1, "batch.micro=1 recompute=true"),
    (1, "sharding.offload=true"),
    (2, ""),
    (3, "batch.micro=3"),
    (5, "batch.micro=2"),
    (2, "mesh.shard=2"),
    (3, "mesh.shard=3 batch.micro=3 recompute=true"),
    (2, "mesh.shard=2 batch.micro=2 sharding.keep_gathered=true"),
    (2, "mesh.shard=2 batch.micro=4 sharding.offload=true"),
    (4, "mesh.shard=2 batch.micro=2"),
]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_gradients_equal_a_plain_loops(ranks, layout):
    expected = plain_loop(
        models.Transformer, models.Sequences(), models.token_loss, steps=5, clip=1.15
    )
    assert min(expected.norms) < 1.15 < max(expected.norms)
    found = traced(transformer_settings(steps=5, clip=1.15), *layout.split(), ranks=ranks)
    assert_same(found, expected)
    assert [record["loss"] for record in found.records] == pytest.approx(expected.losses, abs=1e-12)
    assert [r["grad_norm"] for r in found.records] == pytest.approx(expected.norms, abs=1e-12)


@pytest.mark.parametrize(("ranks", "layout"), [(2, "batch.micro=4"), (4, "mesh.shard=2")])
def test_gradients_in_fp32(ranks, layout):
    expected = plain_loop(
        models.Transformer, models.Sequences(), models.token_loss, dtype=torch.float32
    )
    found = traced(transformer_settings(precision="fp32"), *layout.split(), ranks=ranks)
    assert_same(found, expected, tolerance=1e-5)


@pytest.mark.parametrize("shard", [1, 2])
def test_micro_batches_with_unequal_counts(shard):
    data = {"type": models.Sequences, "size": 4, "scored": [1, 7, 0, 12]}
    expected = plain_loop(
        models.Transformer, models.Sequences(4, scored=[1, 7, 0, 12]), models.token_loss, size=4
    )
    settings = transformer_settings(batch={"size": 4, "micro": 1}, **{"data.train": data})
    assert_same(traced(settings, f"mesh.shard={shard}", ranks=2), expected)


def zero_when_unscored(logits, batch):
    if (batch["labels"] == models.UNSCORED).all():
        return oarlock.Mean(0.0, 0)
    return models.token_loss(logits, batch)


def test_a_task_may_return_a_constant_when_nothing_is_scored():
    data = models.Sequences(4, scored=[1, 7, 0, 12])
    expected = plain_loop(models.Transformer, data, models.token_loss, size=4)
    settings = transformer_settings(batch={"size": 4, "micro": 1}, task=zero_when_unscored)
    assert_same(traced(settings | {"data.train": data}, "mesh.shard=2", ranks=2), expected)


def test_a_count_of_zero_gives_zero_gradients():
    found = traced(
        transformer_settings(clip=1, **{"data.train": models.Sequences(2, scored=[0, 0])})
    )
    assert all(not gradient.any() for gradient in found.gradients[-1].values())
    assert found.norms == [0, 0, 0]
    assert found.records[0]["loss"] is None


@pytest.mark.parametrize(("ranks", "layout"), [(1, "batch.micro=3"), (3, ""), (3, "mesh.shard=3")])
def test_a_scalar_loss_is_weighted_by_its_samples(ranks, layout):
    expected = plain_loop(models.perceptron, models.Points(), models.squared_error, size=8)
    assert_same(traced(regression_settings(), *layout.split(), ranks=ranks), expected)


def test_the_logged_loss_covers_the_steps_since_the_last_record():
    data = models.Sequences()
    found = traced(transformer_settings(steps=3, log={"every": 2}))
    counts = [(data.labels[n : n + 12] != models.UNSCORED).sum().item() for n in (0, 12)]
    both = (found.losses[0] * counts[0] + found.losses[1] * counts[1]) / sum(counts)
    assert [(r["step"], r["loss"]) for r in found.records] == [
        (2, pytest.approx(both, abs=1e-12)),
        (3, pytest.approx(found.losses[2], abs=1e-12)),
    ]


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


BRANCHING = regression_settings(
    model=models.Branches,
    steps=4,
    optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
)


def branching_reference():
    return plain_loop(
        models.Branches, models.Points(), models.squared_error, 8, 4, optimizer=with_momentum
    )


@pytest.mark.parametrize("layout", ["", "batch.micro=1", "mesh.shard=2 plan.blocks=[]"])
def test_ranks_that_take_different_branches(layout):
    expected = branching_reference()
    assert expected.gradients[0]["branches.late.0.weight"] is None
    assert_same(traced(BRANCHING, *layout.split(), ranks=2), expected)


def _branch_as_on_older_pytorch(out):
    fsdp.reduce_unused_parameters = fsdp.fill_unused_gradients
    for step in oarlock.train(
        None, "mesh.shard=2", "plan.blocks=[]", "runtime.device=cpu", out=out, **BRANCHING
    ):
        weights = {
            name: compat.local_tensor(p) if p.ndim == 0 else p.full_tensor()
            for name, p in step.model.named_parameters()
        }
    return {name: weight.detach() for name, weight in weights.items()}


def test_unused_shards_without_pytorchs_own_switch(tmp_path):
    found, _ = on_ranks(2, _branch_as_on_older_pytorch, tmp_path)
    torch.testing.assert_close(found, branching_reference().weights[-1], rtol=0, atol=1e-12)


@pytest.mark.parametrize("layout", ["mesh.shard=2", "sharding.offload=true"])
def test_sharded_ranks_in_different_blocks_are_named(layout):
    with pytest.raises(oarlock.OarlockError, match=r"different paths.*branches\.(early|middle)"):
        traced(BRANCHING, layout, ranks=2)


def _part_ways_late(out):
    lockstep.LOCKSTEP_TIMEOUT /= 40
    settings = BRANCHING | {
        "batch": {"size": 2},
        "data.train": [models.Points()[n] for n in (0, 1, 3, 4)],
    }
    oarlock.train(None, "mesh.shard=2", "runtime.device=cpu", out=out, **settings).finish()


def test_a_rank_that_leaves_the_known_path_alone_is_named(tmp_path):
    with pytest.raises(oarlock.OarlockError, match=r"rank 1 reached .* branches\.middle"):
        on_ranks(2, _part_ways_late, tmp_path)


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (2, "mesh.shard=2 sharding.gather_in=compute")]
)
def test_bf16_keeps_small_updates(ranks, layout):
    settings = transformer_settings(
        precision="bf16", steps=20, optimizer={"type": "adamw", "lr": 1e-4}
    )
    found = traced(settings, *layout.split(), ranks=ranks)
    norm = found.weights[-1]["last_norm.weight"]
    assert norm.dtype == torch.float32
    assert (norm != 1).all()
    exact = traced(settings, "precision=fp32")
    assert found.losses != exact.losses
    assert found.losses == pytest.approx(exact.losses, rel=0.01)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "mesh.shard=2")])
def test_fp16_skips_overflows_and_lowers_the_scale(ranks, layout):
    settings = regression_settings(
        precision="fp16", steps=12, loss_scale={"initial": 2**20, "growth_every": 2}
    )
    settings["optimizer"] = {"type": "adamw", "lr": 0.01}
    found = traced(settings, *layout.split(), ranks=ranks)
    torch.manual_seed(0)
    torch.testing.assert_close(found.weights[0], models.perceptron().state_dict(), rtol=0, atol=0)
    scales = [record["loss_scale"] for record in found.records]
    good = next(number for number, norm in enumerate(found.norms) if math.isfinite(norm))
    assert scales[:good] == [2 ** (19 - n) for n in range(good)]
    assert {after / before for before, after in itertools.pairwise(scales)} == {0.5, 1, 2}
    assert all(weight.isfinite().all() for weight in found.weights[-1].values())
    assert not torch.equal(found.weights[good]["0.weight"], found.weights[0]["0.weight"])


def test_fp16_gradients_are_unscaled():
    expected = plain_loop(models.perceptron, models.Points(), models.squared_error, size=8)
    found = traced(regression_settings(precision="fp16", loss_scale={"initial": 1024}))
    assert_same(found, expected, tolerance=5e-3)


class Checkpointed(models.Transformer):
    reentrant = False

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.output(self.last_norm(x))


@pytest.mark.parametrize("shard", [1, 2])
def test_a_model_that_recomputes_by_itself(shard):
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss)
    found = traced(transformer_settings(model=Checkpointed), f"mesh.shard={shard}", ranks=2)
    assert_same(found, expected)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_recomputes_by_itself_gets_the_same_masks(reentrant, recompute, monkeypatch):
    monkeypatch.setattr(Checkpointed, "reentrant", reentrant)
    expected = traced(transformer_settings(), "model.dropout=0.3")
    assert_same(
        traced(transformer_settings(model=Checkpointed, recompute=recompute), "model.dropout=0.3"),
        expected,
    )


def convolutions():
    layers = (
        nn.Unflatten(1, (5, 1, 1)),
        nn.Conv2d(5, 6, 3, padding=1),
        nn.Flatten(),
        nn.Linear(6, 2),
    )
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("shard", [1, 2])
def test_channels_last_weights_under_a_fused_optimizer(shard):
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    expected = plain_loop(convolutions, models.Points(), models.squared_error, 8, optimizer=adam)
    settings = regression_settings(model=convolutions, optimizer={"type": "adam", "lr": 0.01})
    assert_same(traced(settings, f"mesh.shard={shard}", ranks=2), expected, tolerance=1e-10)


def in_place():
    layers = nn.Linear(5, 6), nn.ReLU(inplace=True), nn.Linear(6, 2), nn.ReLU(inplace=True)
    return nn.Sequential(nn.Unflatten(1, (1, 5)), *layers, nn.Flatten())


def test_a_shards_output_may_be_changed_in_place():
    expected = plain_loop(in_place, models.Points(), models.squared_error, 8)
    assert_same(traced(regression_settings(model=in_place), "mesh.shard=2", ranks=2), expected)


def spectral():
    return nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)), nn.Tanh(), nn.Linear(4, 2)
    )


def test_recomputation_neither_sees_nor_repeats_changes_to_buffers():
    expected = plain_loop(spectral, models.Points(), models.squared_error, 8)
    found = traced(regression_settings(model=spectral, recompute=True))
    assert_same(found, expected)


def scaled(output, batch, by):
    return F.mse_loss(output, batch[1]) * torch.as_tensor(by, device=output.device)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda output, batch: F.mse_loss(output, batch[1], reduction="none"), r"shape \[8, 2\]"),
        (lambda output, batch: {"error": output.sum()}, "error, but no 'loss'"),
        (lambda output, batch: None, "is None"),
        (lambda output, batch: output.sum().item(), "does not depend on any trainable"),
        (lambda output, batch: {"loss": output.sum(), "step": 1}, "use the name 'step'"),
        (lambda output: output.sum(), r"a task takes \(output, batch\)"),
        (functools.partial(scaled, by=torch.ones(3)), r"shape \[3\]"),
    ],
)
def test_a_task_that_returns_no_loss_is_named(task, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(regression_settings(task=task))
