"""Chains, cuts and schedules."""

import contextlib
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.marks import long
from support.matrix import SCHEDULES
from support.models import regression_settings, transformer_settings
from support.processes import on_ranks
from support.traces import assert_same, joined, plain_loop, traced
from torch import nn
from torch.utils.data import default_collate

import oarlock
from oarlock.engine.pipeline_forward_backward import PipelineForwardBackward
from oarlock.errors import LayoutMismatch
from oarlock.parallel.meta import parameters_on_meta
from oarlock.parallel.pipeline.cuts import link_costs, partition_chain
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.parallel.pipeline.tracing import trace_model
from oarlock.parallel.plan import resolve_plan
from oarlock.parallel.trial import ForwardArguments
from oarlock.settings.schema import PipelineConfig, PlanConfig
from oarlock.text import Decoder

TWO = "mesh.pipeline=2"


def lopsided():
    """The last stage's gradients are about 100 times the first's."""
    model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    model[2].weight.data /= 100
    return model


def test_clipping_uses_one_global_norm():
    expected = plain_loop(lopsided, models.Points(), models.squared_error, 8, clip=0.01)
    gradients = expected.gradients[0]
    assert gradients["2.weight"].norm() > 50 * gradients["0.weight"].norm()
    settings = regression_settings(model=lopsided, clip=0.01, plan={"chain": ["*"]})
    assert_same(traced(settings, TWO, "pipeline.cuts='1'", ranks=2), expected)


@pytest.mark.long
@pytest.mark.parametrize("schedule", [pytest.param("1f1b", marks=pytest.mark.long), "zbv"])
def test_tied_and_sharded_weights_on_the_first_and_last_stage(schedule):
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss, clip=0.5)
    layout = TWO, "mesh.shard=2", f"pipeline.schedule={schedule}"
    parts = [
        traced(transformer_settings(clip=0.5), *layout, ranks=4, out="run", last_step=n)
        for n in (1, None)
    ]
    assert_same(joined(*parts), expected)


@pytest.mark.long
def test_a_frozen_first_stage():
    def frozen():
        model = models.Transformer(tied=False)
        model.table.requires_grad_(False)
        return model

    expected = plain_loop(frozen, models.Sequences(), models.token_loss)
    settings = transformer_settings(freeze="table", **{"model.tied": False})
    assert_same(traced(settings, TWO, "pipeline.cuts=layers.0", "mesh.shard=2", ranks=4), expected)


def trimmed(samples):
    batch = default_collate(samples)
    length = (batch["labels"] != models.UNSCORED).sum(1).max()
    return {name: field[:, :length] for name, field in batch.items()}


def test_the_length_may_change_with_every_micro_batch():
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss)
    settings = transformer_settings(**{"data.collate": trimmed, "batch.micro": 2})
    assert_same(traced(settings, TWO, "pipeline.schedule=interleaved_1f1b", ranks=2), expected)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, skip, tokens, context, squash=False):
        mixed = self.linear(x + skip) + tokens[..., None] / 10 + context.randn(1, 16)
        return {"hidden": mixed.tanh() if squash else mixed, "penalty": mixed.square().mean((1, 2))}


class Skipping(nn.Module):
    """Modules take batch fields, constants, and the output of any module before them."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(14, 16)
        self.layer = models.Layer(16, 0.2)
        self.mixer = Mixer()
        self.output = nn.Linear(16, 14)
        self.plan = {"chain": ["table", "layer", "mixer", "output"]}

    def forward(self, tokens, context):
        start = self.table(tokens)
        mixed = self.mixer(
            self.layer(start), start, tokens=tokens, context=context, squash=self.training
        )
        return self.output(mixed["hidden"]), mixed["penalty"]


def penalised(output, batch):
    loss = models.token_loss(output[0], batch)["loss"]
    return oarlock.Mean(loss.total + output[1].sum(), loss.count)


def test_a_chain_with_fields_skips_and_several_outputs():
    settings = transformer_settings(
        model=Skipping, task=penalised, **{"data.validation": models.Sequences(5)}
    )
    found = traced(settings, "mesh.pipeline=4", ranks=4)
    expected = traced(settings)
    assert_same(found, expected)
    assert found.records[-1] == pytest.approx(expected.records[-1], abs=1e-12)


@dataclasses.dataclass
class Hidden:
    values: torch.Tensor


class Wrapping(nn.Linear):
    def forward(self, x, shift):
        return Hidden(super().forward(x.values if isinstance(x, Hidden) else x).tanh() + shift)


class Unwrapping(nn.Linear):
    def forward(self, hidden, scale):
        return super().forward(hidden.values) * scale


class Unusual(nn.Module):
    """A backbone without gradients, a module called twice, a dataclass, and its own tensors."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(5, 4)
        self.twice = Wrapping(4, 4)
        self.head = Unwrapping(4, 2)
        self.shift = nn.Parameter(torch.randn(4))
        self.register_buffer("scale", torch.tensor([2.0, 3.0]))
        self.plan = {"chain": ["backbone", "twice", "twice", "head"]}

    def forward(self, inputs):
        with torch.no_grad():
            features = self.backbone(inputs)
        return self.head(self.twice(self.twice(features, self.shift), self.shift), self.scale)


def test_an_unusual_but_sound_chain():
    expected = plain_loop(Unusual, models.Points(), models.squared_error, 8)
    assert expected.gradients[0]["backbone.weight"] is None
    assert_same(traced(regression_settings(model=Unusual), "mesh.pipeline=3", ranks=3), expected)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("pipeline.cuts=[layer.1]", "Did you mean 'layers.1'"),
        ("pipeline.cuts=[layers.0,layers.1]", "2 stages need 1 cuts"),
        ("pipeline.schedule=looped_bfs pipeline.stages_per_rank=3", "5 stages at most"),
        ("pipeline.stages_per_rank=2", "1f1b has 1, not 2"),
        ("pipeline.schedule=dualpipev batch.size=3", "needs 4 micro-batches.*Use 4"),
        ("pipeline.schedule=zbv compile=true", "compiled code cannot"),
    ],
)
def test_a_pipeline_that_cannot_be_is_refused(layout, message):
    with pytest.raises(oarlock.OarlockError, match=message):
        traced(transformer_settings(), TWO, *layout.split(), ranks=2)


@given(st.lists(st.integers(0, 50), min_size=3, max_size=8))
def test_cuts_make_the_slowest_stage_as_cheap_as_can_be(costs):
    def slowest(starts):
        return max(
            sum(costs[a:b]) + b - a for a, b in zip(starts, [*starts[1:], len(costs)], strict=True)
        )

    stages = partition_chain([str(n) for n in range(len(costs))], costs, 3, None, {})
    every = [[0, a, b] for a in range(1, len(costs)) for b in range(a + 1, len(costs))]
    assert slowest([stage.start for stage in stages]) == min(map(slowest, every))


def _trace(model, paths, *inputs):
    plan = resolve_plan(model, PlanConfig(chain=paths))
    return trace_model(
        model, plan, lambda _: contextlib.nullcontext(ForwardArguments(inputs, {})), {}
    )


def _costs(model, paths, *inputs):
    return _trace(model, paths, *inputs).costs


def test_a_link_costs_its_forward_and_backward_products():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Identity(), nn.Linear(4, 4))
    model[0].requires_grad_(False), model[2].requires_grad_(False)
    product = 2 * 5 * 4 * 4
    assert _costs(model, list("01234"), torch.ones(5, 4)) == [n * product for n in (1, 2, 2, 0, 3)]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_recomputed_link_costs_another_forward_pass_if_it_has_a_backward_one():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    paths = list("0123")
    x = torch.ones(5, 4)
    model[0].requires_grad_(False)
    trace = _trace(model, paths, x)
    assert link_costs(trace, ["0", "2"]) == [n * 2 * 5 * 4 * 4 for n in (1, 2, 4, 3)]


@pytest.mark.parametrize("tied", [False, True])
def test_an_output_layer_worth_two_blocks_is_cut_as_such(tied):
    """It makes its gradients in the forward pass, which must not make it look heavier."""
    paths = ["embed", *(f"blocks.{n}" for n in range(4)), "norm", "head"]
    with parameters_on_meta():
        model = Decoder(8192, tied=tied)
    tokens = torch.zeros(2, 256, dtype=torch.long)
    costs = _costs(model, paths, tokens, tokens.clone())
    assert costs[-1] == 6 * tokens.numel() * 256 * 8192
    assert paths[partition_chain(paths, costs, 2, None, {})[1].start] == "blocks.3"


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_finishes_for_every_count_that_it_takes(name):
    for ranks, count in [(ranks, count) for ranks in (2, 3, 4) for count in range(1, 14)]:
        schedule = PipelineSchedule.from_settings(PipelineConfig(schedule=name), ranks)
        if not schedule.accepts(count):
            continue
        queues = schedule.training_order(count)
        done = set()
        last = len(schedule.owners) - 1
        while any(queues):
            before = len(done)
            for rank, queue in enumerate(queues):
                for kind, stage, micro in queue[:1]:
                    needs = {"F": ("F", stage - 1), "W": ("I", stage)}.get(
                        kind, ("I", stage + 1) if stage < last else ("F", stage)
                    )
                    if needs == ("F", -1) or (*needs, micro) in done:
                        assert schedule.owners[stage] == rank
                        done |= {(part, stage, micro) for part in kind.replace("B", "IW")}
                        queue.pop(0)
            assert len(done) > before, (ranks, count)
        assert len(done) == 3 * (last + 1) * count


def _waiting_for_its_sends():
    """As on a GPU, where whatever waits for the whole device waits for those too."""
    keyed = PipelineForwardBackward.keyed_randomness
    PipelineForwardBackward.keyed_randomness = lambda self, *a, **k: (
        self._channel.flush() or keyed(self, *a, **k)
    )
    return models.Transformer(depth=4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("schedule", "ranks"),
    [("zbv", 2), *((name, 3) for name in SCHEDULES)],
)
def test_ranks_that_wait_for_their_sends_before_each_pass_do_not_hang(schedule, ranks):
    model = functools.partial(models.Transformer, depth=4)
    expected = plain_loop(model, models.Sequences(), models.token_loss)
    changes = {"model": _waiting_for_its_sends, "data.validation": models.Sequences(12)}
    layout = f"mesh.pipeline={ranks}", f"pipeline.schedule={schedule}", "timeout.start=60"
    assert_same(traced(transformer_settings(**changes), *layout, ranks=ranks), expected)


def _order_of_work(out, schedule):
    events = []

    def note(kind, *_):
        events.append(kind)

    settings = transformer_settings(steps=2, batch={"size": 4}, **{"model.depth": 4})
    for step in oarlock.train(
        None, TWO, "runtime.device=cpu", f"pipeline.schedule={schedule}", out=out, **settings
    ):
        layer = [layer for layer in step.model.layers if layer is not None][-1]
        layer.register_forward_hook(functools.partial(note, "F"))
        layer.first_norm.bias.register_hook(functools.partial(note, "b"))
        layer.widen.weight.register_hook(functools.partial(note, "w"))
    return "".join(events)


@pytest.mark.long
def test_the_schedules_really_differ():
    orders = {name: on_ranks(2, _order_of_work, name, name) for name in ("gpipe", "1f1b", "zbv")}
    assert orders["gpipe"][0] == "FFFF" + "wb" * 4
    assert orders["1f1b"] == ["FFwbFwbFwbwb", "Fwb" * 4]
    # The later layer's weight gets its gradient after the pass has gone by.
    assert all(order.index("b") < order.index("w") for order in orders["zbv"])


def test_a_stream_is_not_used_up_by_the_trial():
    expected = plain_loop(models.perceptron, models.Points(40), models.squared_error, 8)
    settings = regression_settings(
        plan={"chain": ["*"]},
        **{
            "data.train": functools.partial(
                iter, list(zip(models.Points().inputs, models.Points().targets, strict=True))
            )
        },
    )
    assert_same(traced(settings, TWO, ranks=2), expected)


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 4)
        self.first.register_buffer("scale", torch.ones(()))
        self.last = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.last(self.first(inputs))


def squares(tensors):
    return sum(tensor.square().sum() for tensor in tensors)


PENALTIES = {
    "parameters": lambda task: squares(task.model.parameters()),
    "kept": lambda task: squares(task.kept),
    "by name": lambda task: task.model.first.weight.norm(),
    "buffer": lambda task: task.model.first.scale,
    "own stage": lambda task: (
        squares(p for n, p in task.model.named_parameters() if n.startswith("last"))
        + torch.ones((), device=next(task.model.parameters()).device)
        + len(task.kept[0])
    ),
}


class Penalty:
    def __init__(self, how: str):
        self.how = how

    def prepare_model(self, model, facts):
        self.model = model
        self.kept = list(model.parameters())

    def __call__(self, output, batch):
        return F.mse_loss(output, batch[1]) + 0.1 * PENALTIES[self.how](self)


def _penalties_refused():
    names = []
    for number, how in enumerate(list(PENALTIES)[:-1]):
        settings = regression_settings(model=Reaching, task={"type": Penalty, "how": how})
        with pytest.raises(LayoutMismatch, match="layout_independent: false") as caught:
            next(iter(oarlock.train(None, TWO, "runtime.device=cpu", out=str(number), **settings)))
        names.append(caught.value.module)
    return names


def test_all_ranks_refuse_a_use_of_another_stages_tensors():
    expected = [*["first.weight"] * 3, "first.scale"]
    assert on_ranks(2, _penalties_refused) == [expected] * 2


@pytest.mark.parametrize(("layout", "ranks"), [("", 2), long("mesh.shard=2", 4)])
def test_a_task_may_use_the_last_stages_weights_and_the_shapes_of_others(layout, ranks):
    task = Penalty("own stage")

    def prepared():
        task.prepare_model(Reaching(), {})
        return task.model

    expected = plain_loop(prepared, models.Points(), task, 8)
    settings = regression_settings(model=Reaching, task={"type": Penalty, "how": "own stage"})
    assert_same(traced(settings, TWO, *layout.split(), ranks=ranks), expected)
