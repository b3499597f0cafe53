"""Tasks that need several samples together, and losses of several terms."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from support.marks import long
from support.models import (
    UNSCORED,
    Points,
    Sequences,
    Streamed,
    Transformer,
    index_of,
    perceptron,
    regression_settings,
    transformer_settings,
)
from support.traces import assert_same, batches_in_order, plain_loop, reference_loop, traced
from torch import nn
from torch.utils.data import default_collate

import oarlock
from oarlock.distributed.layout import Layout
from oarlock.engine.building.batching import make_batch_split
from oarlock.settings import load_settings


class Rank:
    """Within each group, an output should be nearest to its own target."""

    def __init__(self, coupled, size=12):
        self.coupled = coupled
        self.group = size if coupled == "all" else coupled

    def __call__(self, output, batch):
        total = 0
        for outputs, targets in zip(
            output.split(self.group), batch[1].split(self.group), strict=True
        ):
            own = torch.arange(len(outputs), device=outputs.device)
            total = total + F.cross_entropy(outputs @ targets.T, own, reduction="sum")
        return oarlock.Mean(total, len(output))


def ranking(coupled, **changes):
    validation = {"data.validation": Points(17, seed=1)}
    return regression_settings(task=Rank(coupled), batch={"size": 12}, **validation, **changes)


@pytest.mark.parametrize(
    ("coupled", "ranks", "overrides", "how"),
    [
        (3, 1, ["batch.micro=7"], "2 passes x 6 samples, in groups of 3"),
        (3, 3, ["mesh.shard=3"], "1 pass x 3 or 6 samples, in groups of 3"),
        (6, 1, ["batch.micro=5", "recompute=true"], "gathered into groups of 6"),
        (4, 2, ["batch.micro=4"], "gathered into groups of 4"),
        (6, 3, ["mesh.shard=3", "batch.micro=3"], "gathered into groups of 6"),
        ("all", 2, ["recompute=true"], "gathered into groups of 12"),
    ],
)
def test_groups_are_scored_together(coupled, ranks, overrides, how):
    found = traced(ranking(coupled), *overrides, ranks=ranks)
    assert how in found.log
    assert_same(found, plain_loop(perceptron, Points(), Rank(coupled)))
    model = perceptron().double()
    total = 0
    model.load_state_dict(found.weights[-1])
    inputs, targets = Points(17, seed=1)[:]
    for part in (slice(12), slice(12, None)):
        total += Rank(coupled)(model(inputs[part].double()), (None, targets[part].double())).total
    assert found.records[-1]["loss"] == pytest.approx(total.item() / 17, rel=1e-12)
    assert found.records[-1]["samples"] == 17


@given(
    st.integers(1, 6),
    st.integers(1, 8),
    st.integers(1, 4),
    st.none() | st.integers(1, 20),
    st.data(),
)
def test_passes_cover_the_batch_and_keep_the_groups_that_they_claim_to(
    group, groups, ranks, micro, data
):
    size = group * groups
    settings = load_settings(keywords=regression_settings(batch={"size": size, "micro": micro}))
    try:
        shares = make_batch_split(settings, Layout(replicate=ranks), group)
    except oarlock.InputError:
        assume(False)
    if ranks == 1 and group <= (micro or size):
        assert not shares.splits_groups
    last = data.draw(st.integers(1, size))
    for cutter, length in ((shares, size), (shares.for_size(last), last)):
        parts = [
            part for rank in range(ranks) for part in cutter.micro_batches(range(length), rank)
        ]
        assert [position for part in parts for position in part] == list(range(length))
        assert max(map(len, parts)) <= (micro or size)
        if group > 1 and not cutter.splits_groups:
            assert all(part.start % group == 0 for part in parts if part)


class PerPairAndPerToken:
    coupled = 2

    def counts(self, batch):
        return {"pair": len(batch["labels"]) // 2, "token": (batch["labels"] != UNSCORED).sum()}

    def __call__(self, logits, batch):
        losses = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none").sum(1)
        pair = F.softplus(losses[0::2] - losses[1::2]).sum()
        return {"loss": {"pair": 0.1 * pair, "token": losses.sum()}}


def two_terms(model, batch):
    losses = F.cross_entropy(
        model(batch["tokens"]).transpose(1, 2), batch["labels"], reduction="none"
    )
    pairs = losses.sum(1).view(-1, 2)
    return 0.1 * F.softplus(pairs[:, 0] - pairs[:, 1]).mean() + losses[batch["labels"] >= 0].mean()


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["batch.micro=1"]),
        long(4, ["mesh.tensor=2", "batch.micro=4"]),
        (2, ["mesh.pipeline=2"]),
        long(4, ["mesh.pipeline=2", "mesh.shard=2", "batch.micro=1"]),
    ],
)
def test_each_term_is_divided_by_its_own_count(ranks, overrides):
    validation = {"data.validation": Sequences(6, seed=1)}
    settings = transformer_settings(task=PerPairAndPerToken(), **validation)
    found = traced(settings, *overrides, ranks=ranks)
    assert_same(found, reference_loop(Transformer, batches_in_order(Sequences(), 12), two_terms))
    for record in found.records:
        assert record["loss"] == record["loss/pair"] + record["loss/token"]
    assert [record["loss"] for record in found.records[:3]] == pytest.approx(found.losses)
    model = Transformer().double()
    model.load_state_dict(found.weights[-1], strict=False)
    expected = two_terms(model, next(batches_in_order(Sequences(6, seed=1), 6))).item()
    assert found.records[-1]["loss"] == pytest.approx(expected, rel=1e-12)


class Masked:
    """A term over a drawn part of the samples, and one that never has anything."""

    def counts(self, batch, context):
        return {"drawn": (context.rand() < 0.5).sum(), "none": 0}

    def __call__(self, output, batch, context):
        drawn = context.rand() < 0.5
        terms = {"drawn": (output[drawn, 0] * 0 + 3).sum(), "none": 0}
        return {"loss": terms}


def test_counts_and_the_task_draw_alike_and_an_empty_term_adds_nothing():
    found = traced(regression_settings(task=Masked()), "batch.micro=3")
    assert found.losses == pytest.approx([3, 3, 3])
    assert found.records[0]["loss/none"] is None and found.records[0]["loss"] == 3


class Restless(nn.Module):
    """It draws from the global generator, and counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.layers = perceptron(dropout=0.3)
        self.outputs = []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        output = self.layers(inputs) + torch.rand(len(inputs), 2, device=inputs.device) + self.calls
        self.outputs.append(output.detach())
        return output


@pytest.mark.parametrize(("is_exact", "calls"), [("true", 2), ("false", 6)])
def test_the_second_round_of_passes_repeats_the_first(is_exact, calls):
    model = Restless()
    overrides = "batch.micro=4", "data.validation=null", f"layout_independent={is_exact}"
    traced(ranking("all", model=model, steps=2), *overrides)
    first = model.outputs[:3]
    second = model.outputs[3:6]
    next_step = model.outputs[6:9]
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert not first[0].equal(next_step[0]) and model.calls == calls


class Counted(nn.Module):
    """Notes how many of its activations autograd is holding."""

    def __init__(self):
        super().__init__()
        self.layers = perceptron()
        self.held = []
        self.most = 0

    def forward(self, inputs):
        self.most = max(self.most, sum(held() is not None for held in self.held))
        hidden = self.layers[0](inputs)
        self.held.append(weakref.ref(hidden.untyped_storage()))
        return self.layers[1:](hidden.square())


def test_only_one_pass_has_activations_at_a_time():
    model = Counted()
    traced(ranking("all", model=model), "batch.micro=2")
    assert len(model.held) > 30 and model.most == 0


class Labelled(Points):
    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return {"input": inputs, "targets": targets, "name": f"n{index}", "odd": index % 2 == 1}


def reads_by_value(output, batch, context):
    """The ranks that score the two groups read different fields."""
    assert [int(name[1:]) for name in batch["name"]] == context.positions.tolist()
    total = (output * context.rand(2)).sum()
    for rows in torch.arange(len(output)).split(6):
        if context.positions[rows[0]] % 12:
            total = total + (output[rows] @ batch["targets"][rows].T).tanh().sum()
        else:
            assert index_of(batch["input"][rows]).equal(context.positions[rows])
            total = total + (output[rows] * batch["odd"][rows, None]).sum().square()
    return oarlock.Mean(total, len(output))


reads_by_value.coupled = 6


def test_fields_are_gathered_as_the_task_reads_them():
    settings = regression_settings(
        task=reads_by_value, batch={"size": 12}, **{"data.train": Labelled}
    )
    assert_same(traced(settings, ranks=3), traced(settings))


def coupled(task, group="all", counts=None):
    task.coupled = group
    task.counts = counts
    return task


class Returning(nn.Linear):
    def __init__(self, change):
        super().__init__(5, 2)
        self.change = change

    def forward(self, inputs):
        return self.change(super().forward(inputs))


def returning(change, task=lambda output, batch: (2 * output).sum()):
    return {"task": coupled(task), "model": Returning(change)}


def test_what_cannot_be_joined_does_no_harm_unused():
    def task(output, batch):
        rows, scale, _ = output
        rows /= scale
        return (rows @ rows.T).square().mean()

    def run(*overrides):
        torch.manual_seed(0)
        changes = returning(
            lambda x: (x, x.new_full([1], 2), {"cache": object(), "own": x.sum()}), task
        )
        return traced(regression_settings(**changes), *overrides)

    assert_same(run("batch.micro=3"), run())
    assert_same(run("batch.micro=2"), run())


def test_similarities_that_the_model_takes_within_a_pass_are_refused():
    changes = returning(lambda x: x @ x.T, lambda output, batch: output.square().mean())
    with pytest.raises(oarlock.InputError, match=r"coupled samples are joined|would not give"):
        traced(regression_settings(**changes), "batch.micro=4")


class Redundancy(nn.Module):
    """As Barlow Twins, with a batch norm of its own."""

    coupled = "all"
    func = staticmethod(F.mse_loss)

    def forward(self, output, batch):
        normed = F.batch_norm(output, None, None, training=True)
        return self.func(normed.T @ normed, torch.eye(2).to(normed)) + normed.pow(3).sum()


def normed():
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))


def test_a_tasks_own_batch_norm_sees_the_gathered_rows_once():
    settings = regression_settings(model=normed, task=Redundancy, sync_batch_norm=True)
    assert_same(traced(settings, ranks=2), plain_loop(normed, Points(), Redundancy(), size=8), 1e-9)


def padded_by_size(samples):
    inputs, targets = default_collate(samples)
    return inputs[:, None].expand(-1, int(index_of(inputs).max()) + 1, -1), targets


def against_the_start(output, batch, context):
    gains = (output - context.companions["start"](batch[0]))[:, 0, 0].view(-1, 4)
    return (gains + batch[1][:, 0].view(-1, 4)).logsumexp(1).mean()


against_the_start.coupled = 4


def test_groups_stay_whole_in_a_last_batch_that_leaves_a_rank_without_one():
    changes = {
        "data.validation": Streamed(12),
        "data.collate": padded_by_size,
        "companions": {"start": {}},
    }
    settings = regression_settings(task=against_the_start, **changes)
    found = traced(settings, "mesh.shard=2", ranks=2).records[-1]
    assert found["loss"] == pytest.approx(traced(settings).records[-1]["loss"], rel=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": Rank(5)}, "groups of 5 samples, which do not make 8. Use 5 or 10"),
        ({"task": Rank("pairs")}, "coupled is 'pairs'"),
        (returning(lambda x: x.sum(0)[None]), r"shape \[1, 2\] for 3 samples"),
        (returning(lambda x: x @ x.T), r"shape \[3, 3\] for 3 samples in one pass and shape"),
        (returning(lambda x: x.sum()), r"has -?[\d.]+ in one pass and"),
        (returning(lambda x: [row[None] for row in x]), "3 parts in one pass and 2 parts"),
        ({"task": coupled(lambda out, batch: out.detach().sum())}, "does not depend on any"),
        (
            {"task": lambda out, batch: {"loss": {"a": out.sum()}}},
            r"needs a method counts\(batch\)",
        ),
        (
            {"task": coupled(lambda out, batch: out.sum(), 1, lambda batch: {"a": 1})},
            "counts gave a, but the loss has no terms",
        ),
        (
            {"task": coupled(lambda out, batch: 0, 1, lambda batch: {f"n{len(batch[0])}": 1})},
            "counts gave n2 for one micro-batch and n3 for another",
        ),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(regression_settings(**changes), "batch.micro=3")
