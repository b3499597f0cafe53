"""Batch norm across ranks, and over groups of samples."""

import functools
import json
import re
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from support.models import Points, index_of, regression_settings, squared_error
from support.processes import command, on_ranks, records
from support.traces import _trace_here, assert_same, batches_in_order, plain_loop, traced
from torch import nn
from torch.nn.functional import batch_norm as imported_by_name

import oarlock
from oarlock.errors import InputError, LayoutMismatch, OarlockError


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class SyncWithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def normed(last=nn.BatchNorm1d):
    return nn.Sequential(
        nn.Sequential(
            nn.Linear(5, 8), nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2, momentum=None)
        ),
        nn.Sequential(Apply(channels_last), nn.BatchNorm2d(2), nn.Tanh()),
        nn.Sequential(nn.Flatten(), nn.Linear(8, 4), WithActivation(4, affine=False)),
        nn.Sequential(nn.Linear(4, 2), last(2)),
    )


CHAIN = {"chain": ["0", "1", "2", "3"]}


def synced():
    return nn.Sequential(normed(nn.SyncBatchNorm), SyncWithActivation(2))


class Functional(nn.Linear):
    """It has no layer, and uses the batch's statistics in validation too."""

    def __init__(self):
        super().__init__(5, 2)

    def forward(self, x):
        x = imported_by_name(super().forward(x), None, None, training=True).tanh()
        return F.batch_norm(x, None, None, self.bias, training=True).sin()


KEPT = functools.partial(F.batch_norm, training=True)


def kept():
    return nn.Sequential(nn.Linear(5, 2), Apply(lambda x: KEPT(x, None, None)))


class Standardised(nn.Linear):
    """It uses batch norm's function on its weight, and on each sample by itself."""

    def __init__(self):
        super().__init__(5, 6)

    def forward(self, x):
        weight = F.batch_norm(self.weight[None], None, None, training=True, momentum=0.0)[0]
        x = F.linear(x, weight, self.bias).view(1, -1, 3)
        return F.batch_norm(x, None, None, training=True).view(-1, 2, 3)[..., 0]


class Forces(nn.Module):
    """Its output is a gradient, so training differentiates batch norm twice."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())

    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0][:, :2]


class Masked(nn.Module):
    """Only the first half of a batch of 8 reaches batch norm, so a rank may have no rows."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 2)
        self.norm = nn.BatchNorm1d(2)

    def forward(self, inputs):
        x = self.linear(inputs)
        rows = index_of(inputs) % 8 < 4
        return x.index_put((rows,), self.norm(x[rows]))


class NormedTask(nn.Module):
    def __init__(self, coupled=None):
        super().__init__()
        self.coupled = coupled
        self.norm = nn.BatchNorm1d(2, affine=False, track_running_stats=False)

    def forward(self, output, batch):
        return squared_error(self.norm(output), batch)


def linear():
    return nn.Linear(5, 2)


def expected_of(model, size, task=squared_error):
    return plain_loop(model, Points(), task, size=size)


def _runs(cases, out):
    """Returns each case's trace with its buffers, or its error."""
    results = []
    for number, (settings, overrides) in enumerate(cases):
        folder = out / str(number)
        try:
            trace = _trace_here(settings, overrides.split(), folder, None)
        except OarlockError as error:
            results.append(error)
            continue
        trace.buffers = {name: b.cpu() for name, b in _MODELS.pop().named_buffers()}
        results.append(trace)
    return results


_MODELS = []


def _remembered(make):
    _MODELS[:] = [make()]
    return _MODELS[0]


def case(model, overrides="", size=8, **changes):
    block = {"type": functools.partial(_remembered, model)}
    return regression_settings(model=block, batch={"size": size}, **changes), overrides


def assert_like_one_process(found, expected):
    if isinstance(found, Exception):
        raise found
    assert_same(found, expected, tolerance=1e-9)
    torch.testing.assert_close(found.buffers, expected.buffers, rtol=1e-9, atol=1e-9)


def test_ranks_take_the_statistics_of_the_whole_batch(tmp_path):
    runs = [
        (synced, "", 5),
        (normed, "mesh.shard=2 recompute=true", 5),
        (Functional, "", 3),
        (kept, "", 3),
        (Forces, "", 5),
        (Masked, "", 8),
        (Standardised, "batch.micro=2", 8),
    ]
    for results in on_ranks(2, _runs, [case(*run) for run in runs], tmp_path):
        for found, (model, _, size) in zip(results, runs, strict=True):
            assert_like_one_process(found, expected_of(model, size))


def test_validation_without_running_statistics_is_that_of_one_process(tmp_path):
    """Of the last batch's two samples, the third rank gets none."""
    validation = {"data.validation": Points(7)}
    runs = [(Functional, squared_error), (linear, NormedTask())]
    cases = [case(model, size=5, task=task, **validation) for model, task in runs]
    results = on_ranks(3, _runs, cases, tmp_path)[0]
    for number, (make, task) in enumerate(runs):
        expected = expected_of(make, 5, task)
        assert_like_one_process(results[number], expected)
        model = make().double()
        model.load_state_dict(expected.weights[-1])
        x, y = (item.double() for item in next(batches_in_order(Points(7), 7)))
        parts = [task(model(x[rows]), (None, y[rows])) for rows in (slice(5), slice(5, 7))]
        (record,) = records(tmp_path / str(number), "validation")
        assert record["loss"] == pytest.approx((5 * parts[0] + 2 * parts[1]).item() / 7, rel=1e-9)


def several_rows():
    """Each sample has two rows."""
    to_rows = Apply(lambda x: x.reshape(-1, 2))
    to_samples = Apply(lambda x: x.reshape(-1, 4)[:, :2])
    return nn.Sequential(nn.Linear(5, 4), to_rows, nn.BatchNorm1d(2), to_samples)


def in_groups(make, group):
    """Returns a model that runs each group of samples by itself."""
    model = make()
    forward = model.forward
    model.forward = lambda x: torch.cat([forward(part) for part in x.split(group)])
    return model


def test_groups_are_the_same_on_every_layout(tmp_path):
    runs = [
        (normed, "", 9),
        (normed, "batch.micro=3 mesh.shard=2 recompute=true", 12),
        (several_rows, "", 12),
        (Functional, "", 12),
    ]
    cases = [case(model, f"batch_norm.group=3 {more}", size) for model, more, size in runs]
    for results in on_ranks(2, _runs, cases, tmp_path):
        for found, (model, _, size) in zip(results, runs, strict=True):
            expected = expected_of(functools.partial(in_groups, model, 3), size)
            assert_same(found, expected, tolerance=1e-9)


@pytest.mark.parametrize("length", [1, 1024], ids=["in one call", "in a call for each"])
def test_running_statistics_move_once_towards_the_mean_of_the_groups(length, tmp_path):
    stretch = Apply(lambda x: x[..., None].repeat(1, 1, length))

    def model():
        return nn.Sequential(stretch, nn.BatchNorm1d(5), Apply(lambda x: x[:, :2, 0].tanh()))

    (found,) = _runs([case(model, "batch_norm.group=4 steps=1")], tmp_path)
    grouped = functools.partial(in_groups, model, 4)
    assert_same(found, plain_loop(grouped, Points(), squared_error, 8, steps=1), 1e-9)
    groups = stretch(next(batches_in_order(Points(), 8))[0].double()).view(2, 4, 5, length)
    variance, mean = torch.var_mean(groups, (1, 3))
    torch.testing.assert_close(found.buffers["1.running_mean"], 0.1 * mean.mean(0))
    torch.testing.assert_close(found.buffers["1.running_var"], 0.9 + 0.1 * variance.mean(0))
    assert found.buffers["1.num_batches_tracked"] == 1


def test_the_last_group_of_validation_may_be_short():
    settings = regression_settings(model=Functional, **{"data.validation": Points(7)})
    found = traced(settings, "batch_norm.group=4")
    model = in_groups(Functional, 4).double()
    model.load_state_dict(found.weights[-1])
    x, y = (item.double() for item in next(batches_in_order(Points(7), 7)))
    assert found.records[-1]["loss"] == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-9)


@pytest.mark.parametrize(
    ("model", "task", "path"),
    [(normed, squared_error, "0.2"), (kept, squared_error, "1"), (linear, NormedTask, "task.norm")],
)
def test_accumulation_is_refused_with_a_group_that_fits(model, task, path):
    settings = regression_settings(model=model, task={"type": task}, batch={"size": 10, "micro": 4})
    with pytest.raises(LayoutMismatch, match=r"'batch_norm.group: 2'.*layout_independent") as error:
        traced(settings)
    assert error.value.module == path
    assert traced(settings, "batch_norm.group=2").losses


class FrozenInForward(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 2), nn.BatchNorm1d(2))

    def forward(self, x):
        self[1].eval()
        return super().forward(x)


def test_layers_in_eval_mode_are_not_refused():
    found = traced(regression_settings(model=FrozenInForward), "batch.micro=3")
    assert_same(found, expected_of(FrozenInForward, 8))


@pytest.mark.parametrize(
    ("model", "group", "message"),
    [(linear, 4, "has no effect"), (linear, 8, "has no effect"), (normed, 1, "only one value")],
)
def test_a_group_that_cannot_work_is_refused(model, group, message):
    with pytest.raises(InputError, match=message):
        traced(regression_settings(model=model), f"batch_norm.group={group}")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 2)
        self.norms = nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(2)])

    def forward(self, inputs):
        return self.norms[int(index_of(inputs)[0] % 8 < 4)](self.linear(inputs))


def test_every_rank_refuses_what_the_layout_cannot_compute(tmp_path):
    cases = [
        case(normed, "mesh.pipeline=2", plan=CHAIN),
        case(linear, task=NormedTask(coupled=4), size=12, overrides="batch.micro=2"),
        case(Branching),
    ]
    for pipeline, coupled, branching in on_ranks(2, _runs, cases, tmp_path):
        assert isinstance(pipeline, LayoutMismatch) and "(0.2)" in str(pipeline)
        assert isinstance(coupled, LayoutMismatch) and "group: 2" in str(coupled)
        assert "different batch norm layers" in str(branching)


@pytest.mark.long
def test_a_pipeline_takes_the_group_that_its_refusal_names(tmp_path):
    layout = "mesh.pipeline=2 batch.micro=4"
    (error,) = on_ranks(2, _runs, [case(normed, layout, 12, plan=CHAIN)], tmp_path)[0]
    group = int(re.search(r"batch_norm.group: (\d+)", str(error))[1])
    settings = regression_settings(model=normed, batch={"size": 12}, plan=CHAIN)
    found = traced(settings, *layout.split(), f"batch_norm.group={group}", ranks=2)
    assert_same(found, expected_of(functools.partial(in_groups, normed, group), 12), 1e-9)


class OverTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.widen = nn.Linear(2, 4)
        self.narrow = nn.Linear(4, 2)

    def forward(self, x):
        normed = self.norm(x.transpose(1, 2)).transpose(1, 2)
        return x + self.narrow(self.widen(normed).tanh())


class Tokens(nn.Module):
    plan: ClassVar = {
        "blocks": ["block"],
        "columns": ["block.widen"],
        "rows": ["block.narrow"],
        "sequence_fields": ["x", "labels"],
    }

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.block = OverTokens()
        self.attend = oarlock.nn.Attention(causal=True)

    def forward(self, x):
        heads = self.block(self.first(x))[:, None]
        return self.attend(heads, heads, heads)[:, 0]


def sequences():
    values = torch.randn(16, 2, 8, 2, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": labels} for x, labels in values.double()]


def token_error(output, batch):
    total = F.mse_loss(output, batch["labels"], reduction="sum")
    return oarlock.Mean(total, output.numel())


@pytest.mark.long
def test_the_statistics_cover_tokens_that_other_ranks_hold(tmp_path):
    changes = {"task": token_error, "data.train": {"type": sequences}}
    layouts = ["mesh.context=2", "mesh.tensor=2 plan.sequence_parallel=true"]
    cases = [case(Tokens, layout, **changes) for layout in layouts]
    cases.append(case(Tokens, "mesh.context=2 batch_norm.group=2", **changes))
    whole = plain_loop(Tokens, sequences(), token_error, 8)
    grouped = plain_loop(lambda: in_groups(Tokens, 2), sequences(), token_error, 8)
    for context, sequence, groups in on_ranks(4, _runs, cases, tmp_path):
        assert_like_one_process(context, whole)
        assert_like_one_process(sequence, whole)
        assert_same(groups, grouped, tolerance=1e-9)


@pytest.mark.long
def test_compiled_blocks_take_the_same_statistics(tmp_path):
    cases = [
        case(normed, "compile=true recompute=true", 5),
        case(Functional, "compile=true", 5),
        case(several_rows, "compile=true batch_norm.group=3", 12),
        case(normed, "compile=true batch.micro=2"),
        case(kept, "compile=true", 5),
    ]
    grouped = expected_of(functools.partial(in_groups, several_rows, 3), 12)
    for results in on_ranks(2, _runs, cases, tmp_path):
        layers, function, groups, error, in_partial = results
        assert_like_one_process(in_partial, expected_of(kept, 5))
        assert_like_one_process(layers, expected_of(normed, 5))
        assert_like_one_process(function, expected_of(Functional, 5))
        assert_same(groups, grouped, tolerance=1e-9)
        assert isinstance(error, LayoutMismatch) and "(0.2)" in str(error)


@pytest.mark.long
@pytest.mark.parametrize("overrides", ["", "mesh.shard=2", "batch_norm.group=8"])
def test_in_bf16_it_differs_from_one_process_only_by_rounding(overrides):
    settings = regression_settings(model=normed, precision="bf16", steps=1, batch={"size": 32})
    found = traced(settings, *overrides.split(), ranks=2)
    expected = traced(settings, *(overrides.split() if "group" in overrides else []))
    assert_same(found, expected, tolerance=0.03)


def test_without_the_promise_each_pass_has_its_own_statistics(tmp_path):
    cases = [
        case(normed, "layout_independent=false steps=1"),
        case(normed, "layout_independent=false sync_batch_norm=true", 5),
        case(normed, "layout_independent=false batch.micro=4", 16),
    ]
    ours, theirs = on_ranks(2, _runs, cases, tmp_path)
    torch.testing.assert_close(ours[0].buffers, theirs[0].buffers, rtol=0, atol=0)
    whole = plain_loop(normed, Points(), squared_error, size=8, steps=1).buffers
    torch.testing.assert_close(ours[0].buffers["0.2.running_mean"], whole["0.2.running_mean"])
    assert ours[0].buffers["0.2.num_batches_tracked"] == 1
    assert_like_one_process(ours[1], expected_of(normed, 5))
    assert_same(ours[2], expected_of(functools.partial(in_groups, normed, 4), 16), 1e-9)


def test_fixed_statistics_mix_no_samples_and_leave_the_buffers():
    run = oarlock.train(None, out="run", **regression_settings(model=normed))
    for step in run:
        model = step._trainer.model
        before = {name: buffer.clone() for name, buffer in model.module.named_buffers()}
        x = next(batches_in_order(Points(), 8))[0].double().to(model.device)
        with model.batch_norms.fixed_statistics():
            whole = model.module(x)
            singly = torch.cat([model.module(row) for row in x.split(1)])
        torch.testing.assert_close(singly, whole)
        torch.testing.assert_close(dict(model.module.named_buffers()), before, rtol=0, atol=0)


@pytest.mark.long
def test_a_plan_proposes_several_passes_only_with_a_group():
    example = Path(__file__).parents[2] / "examples/convnet/run.yaml"

    def plan(*words):
        return json.loads(command("plan", example, "--devices=2", *words, "--json").stdout)

    whole = plan("batch.micro=4")
    assert "batch_norm.group: 4" in whole["as_set"]["refused"]
    assert {layout["passes"] for layout in whole["ranking"]["layouts"]} == {1}
    assert "batch_norm.group" in " ".join(whole["notes"])
    grouped = plan("batch.size=64", "batch.micro=16", "batch_norm.group=16")
    assert grouped["as_set"]["passes"] == 2
    assert not grouped["notes"] and not grouped["ranking"]["refused"]
