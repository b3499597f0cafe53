"""Embedding tables, against dense embeddings in a plain loop."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.models import regression_settings, squared_error
from support.processes import on_ranks
from support.recommender import Clicks, Recommender, dense_loss, settings_with
from support.traces import assert_same, batches_in_order, joined, reference_loop, traced
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock
from oarlock.parallel import tables


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["batch.micro=3", "recompute=true"]),
        (2, ["batch.micro=3", "tables=[{match: lookups.users, replicate: true}]"]),
        (2, ["tables=[{on_host: true}]"]),
        (3, ["mesh.shard=3", "recompute=true"]),
        (4, ["mesh.tensor=2", "mesh.pipeline=2"]),
    ],
)
def test_gradients_and_the_clipping_norm_are_those_of_dense_embeddings(ranks, overrides):
    found = traced(settings_with(clip=0.1), *overrides, ranks=ranks)
    assert_same(
        found, reference_loop(Recommender, batches_in_order(Clicks(), 8), dense_loss, clip=0.1)
    )
    assert found.records[-1]["samples"] == 2 and found.norms[0] > 0.1


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for table in group["params"]:
                gradient = table.grad.to_dense()
                squares = self.state[table].get("sum", 0) + gradient.square().mean(1, keepdim=True)
                self.state[table]["sum"] = squares
                table.data -= group["lr"] * gradient / (squares.sqrt() + 1e-10)


KINDS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": torch.optim.SparseAdam,
}


def own_optimizer(kind):
    schedule = {"type": torch.optim.lr_scheduler.ExponentialLR, "gamma": 0.5}
    return settings_with(steps=5, tables=[{"optimizer": kind, "lr": 0.3, "schedule": schedule}])


@pytest.mark.parametrize("kind", KINDS)
def test_each_optimizer_is_its_namesake_on_the_layer_outside_a_run(kind):
    torch.manual_seed(0)
    model = Recommender().double()
    optimizers = (
        KINDS[kind](model.lookups.parameters(), lr=0.3),
        torch.optim.SGD(model.layers.parameters(), 0.1),
    )
    for batch in batches_in_order(Clicks(), 8, 5):
        model.zero_grad()
        squared_error(model(batch[0]), [None, batch[1].double()]).backward()
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].param_groups[0]["lr"] /= 2
    found = traced(own_optimizer(kind), "batch.micro=3")
    torch.testing.assert_close(
        found.weights[-1], dict(model.named_parameters()), rtol=1e-9, atol=1e-9
    )
    assert (found.records[1]["lr"], found.records[1]["lr/lookups.users"]) == (0.1, 0.15)


@pytest.mark.parametrize("kind", ["rowwise_adagrad", "adam"])
def test_a_run_saved_on_three_ranks_resumes_on_two(kind):
    first = traced(own_optimizer(kind), ranks=3, out="run", last_step=2)
    rest = traced(own_optimizer(kind), "mesh.shard=2", ranks=2, out="run")
    assert_same(joined(first, rest), traced(own_optimizer(kind)), tolerance=1e-9)


def test_a_resume_in_half_precision_is_exact():
    run = functools.partial(
        traced, own_optimizer("adam"), "precision=fp32", "tables.0.precision=bf16"
    )
    unbroken = run()
    assert unbroken.weights[0]["lookups.users.weight"].dtype == torch.bfloat16
    assert_same(joined(run(out="run", last_step=2), run(out="run")), unbroken, tolerance=0)
    run(out="other", last_step=2)
    with pytest.raises(oarlock.InputError, match=r"state of adam for the table lookups\.users"):
        run("tables.0.optimizer=sgd", out="other")


class Ids:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor(index)


def only_a_table(**changes):
    model = {"type": oarlock.nn.Table, "rows": 9, "width": 512, "init_std": 1.0}
    settings = {"model": model, "task": lambda rows, ids: rows.sum(1).mean(), "data.train": Ids}
    return regression_settings(**settings | changes)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_updates_too_small_for_half_precision_add_up(precision):
    settings = only_a_table(
        precision="fp32", steps=50, tables=[{"precision": precision, "lr": 8e-5}]
    )
    first, *_, last = (weights["weight"].double() for weights in traced(settings).weights)
    assert (last - first)[:8].mean().item() == pytest.approx(-49e-5, rel=0.15)
    assert last[8].equal(first[8])


def _own_rows(out):
    tables.MOST_VALUES_BUILT_WHOLE = 0
    seen = []

    def large():
        seen.append(table := oarlock.nn.Table(5000, 512))
        seen.append(table.weight.device.type == "meta")
        return table

    settings = only_a_table(steps=1, **{"optimizer.lr": 0}) | {"model": large}
    oarlock.train(**settings, out=out).finish()
    return seen[1], seen[0].weight.to_local().detach().cpu().clone()


def test_each_rank_draws_only_its_own_rows_of_a_large_table(tmp_path):
    were_deferred, parts = zip(*on_ranks(3, _own_rows, tmp_path / "run"), strict=True)
    assert all(were_deferred) and [len(part) for part in parts] == [1667, 1667, 1666]
    torch.manual_seed(0)
    assert torch.cat(parts).equal(oarlock.nn.Table(5000, 512).weight.double())


def test_init_from_takes_a_single_table():
    before = traced(settings_with(), out="run").weights[-1]
    fresh = settings_with(seed=1, steps=1)
    fresh["optimizer.lr"] = 0
    found = traced(fresh, "init_from={path: run, only: lookups.users}").weights[0]
    expected = traced(fresh).weights[0] | {"lookups.users.weight": before["lookups.users.weight"]}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_bags_with_offsets_and_weights_are_those_of_embedding_bag():
    table = oarlock.nn.Table(5, 3, "sum")
    ids = torch.tensor([4, 1, 1])
    offsets = torch.tensor([0, 1, 1])
    weights = torch.tensor([2.0, 3.0, 4.0])
    padded = torch.tensor([[4, -1], [-1, -1], [1, 1]])
    expected = F.embedding_bag(ids, table.weight, offsets, mode="sum", per_sample_weights=weights)
    torch.testing.assert_close(table(ids, offsets, weights), expected)
    torch.testing.assert_close(
        table(padded, weights=torch.tensor([[2.0, 9], [9, 9], [3, 4]])), expected
    )


class Misused(Recommender):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "written":
            nn.init.zeros_(self.lookups.users.weight)
        if how == "tied":
            self.other = nn.Linear(4, 7)
            self.other.weight = self.lookups.users.weight

    def forward(self, ids):
        if self.how == "branch" and torch.distributed.get_rank():
            self.lookups.items(ids[:, 1:])
        if self.how == "reentrant":
            ones = torch.ones((), dtype=torch.float64, requires_grad=True)
            return self.layers(
                checkpoint(lambda x: x * self.lookups(ids), ones, use_reentrant=True)
            )
        if self.how == "last" and not self.training and torch.distributed.get_rank():
            return self.layers(self.lookups.users(ids[:, 0]))
        read = self.lookups.users.weight.sum() if self.how == "read" else 0
        return super().forward(ids + 7 * (self.how == "stray")) + read


@pytest.mark.parametrize(
    ("how", "ranks", "message"),
    [
        ("stray", 1, "lookups.users has 7 rows, but got id"),
        ("stray", 2, "lookups.users has 7 rows, but got id"),
        ("branch", 2, "must look up sharded tables in the same order"),
        ("last", 2, "must look up sharded tables in the same order"),
        ("read", 1, "lookups.users.weight was used directly"),
        ("tied", 1, "tied to another layer's"),
        ("written", 1, "too large to be built whole"),
    ],
)
def test_misuse_is_named(how, ranks, message, monkeypatch):
    monkeypatch.setattr(tables, "MOST_VALUES_BUILT_WHOLE", 0)
    with pytest.raises(oarlock.OarlockError, match=message):
        traced(settings_with(model={"type": Misused, "how": how}), ranks=ranks)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tables=[{match: user}]", "tables.0.match: 'user' matches nothing"),
        ("tables=[{}, {lr: 1}]", "tables.1 is empty"),
        ("tables=[{eps: 1}]", "eps has no effect"),
        ("optimizer.type=torch.optim:RMSprop", "RMSprop has no sparse form"),
    ],
)
def test_mistakes_in_the_settings_are_named(override, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(settings_with(), override)


def test_a_lookup_that_a_sharded_rank_skips_is_named():
    with pytest.raises(oarlock.OarlockError, match=r"same (blocks|order)"):
        traced(settings_with(model={"type": Misused, "how": "branch"}), "mesh.shard=2", ranks=2)


def test_a_table_trains_under_reentrant_checkpointing():
    found = traced(settings_with(model={"type": Misused, "how": "reentrant"}))
    assert_same(found, traced(settings_with()))


def test_adam_leaves_a_row_alone_that_only_padding_has_looked_up():
    def masked(rows, ids, context):
        return (rows.sum(1) * ((ids > 0) | (context.step == 1))).mean()

    first, *_, last = traced(only_a_table(task=masked, tables=[{"optimizer": "adam"}])).weights
    assert last["weight"][0].equal(first["weight"][0]) and not last["weight"].equal(first["weight"])


WRITES = {
    "trunc_normal_": nn.init.trunc_normal_,
    "orthogonal_": nn.init.orthogonal_,
    "uniform_": nn.init.uniform_,
    "copy_": lambda weight: weight.data.copy_(torch.ones(weight.shape)),
    "a row": lambda weight: weight.data[0].zero_(),
    "an item": lambda weight: weight.detach().__setitem__(0, 1),
    "data": lambda weight: setattr(weight, "data", torch.ones(weight.shape)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_way_to_initialise_a_table_that_is_not_built_is_passed_over(write, monkeypatch):
    monkeypatch.setattr(tables, "MOST_VALUES_BUILT_WHOLE", 0)
    with tables.defer_large_tables(every=False):
        table = oarlock.nn.Table(5, 4).double().requires_grad_(False)
        with pytest.raises(oarlock.InputError, match="too large to be built whole"):
            write(table.weight)
        torch.ones(table.weight.shape).mul_(2)
    assert type(table.weight) is nn.Parameter and table.weight.is_meta
