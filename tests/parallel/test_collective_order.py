"""Collectives start early, and in one order on all ranks. So do those of later runs."""

import functools
import re

import psutil
import pytest
from support import matrix, models, timelines, traces
from support.device import DEVICE
from support.marks import long
from support.models import regression_settings, transformer_settings
from support.processes import on_ranks
from support.timelines import assert_one_order, started_early
from support.traces import assert_same, plain_loop
from torch import nn

import oarlock

INEXACT = "layout_independent=false"
MIXTURE = matrix.SUBJECTS["lm-moe"]


def regression(model, layout, ranks, **changes):
    expected = plain_loop(model, models.Points(), models.squared_error, 8)
    return timelines.timelines(regression_settings(model=model, **changes), layout, ranks, expected)


def mixture(layout, ranks):
    expected = plain_loop(MIXTURE.model, MIXTURE.data(), MIXTURE.plain_task, 16, 1, clip=0.5)
    return timelines.timelines(MIXTURE.settings(steps=1), layout, ranks, expected, 4096)


@pytest.mark.parametrize("how", ["skipped", "without a gradient", long("hidden")])
def test_a_parameter_that_one_rank_leaves_unused_does_not_change_the_order(how):
    model = functools.partial(timelines.Uneven, how)
    assert_one_order(regression(model, "sync_batch_norm=true", 2))


@pytest.mark.long
def test_nor_does_it_beside_the_tensor_axis():
    model = functools.partial(timelines.Uneven, norm=False)
    assert_one_order(regression(model, "mesh.tensor=2", 4))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "batch.micro=4"),
        long(2, "mesh.context=2 recompute=true"),
        long(4, "mesh.tensor=2"),
        long(4, "mesh.tensor=2 plan.sequence_parallel=true"),
        long(4, "mesh.expert=2"),
    ],
)
def test_replicas_that_run_alike_sum_during_the_backward_pass(ranks, layout):
    found = mixture(layout, ranks)
    kinds = [[e.kind for e in steps[0] if e.kind != "product"] for steps in found]
    assert all(other == kinds[0] for other in kinds)
    if "tensor" in layout:
        # The tensor ranks hold parts of the vocabulary that differ in size. And what a replica's
        # ranks exchange for the loss has a row for each of that replica's scored tokens.
        sums = [[[e for e in steps[0] if e.kind == "sum"]] for steps in found[::2]]
        assert_one_order(sums)
    else:
        assert_one_order(found)
    (events,) = found[0]
    assert started_early(events, "sum") > 0.75 * [event.kind for event in events].count("sum")


def test_replicas_that_differ_still_sum_what_comes_before_the_difference():
    for steps in regression(timelines.Uneven, f"{INEXACT} sync_batch_norm=true batch.micro=4", 2):
        assert started_early(steps[0], "sum") == 2  # The head's weight and bias.


_QUICK = [("1f1b", "shard"), ("zbv", "shard"), ("interleaved_1f1b", "replicate")]


@pytest.mark.parametrize(
    ("schedule", "axis"),
    [
        (schedule, axis) if (schedule, axis) in _QUICK else long(schedule, axis)
        for schedule in matrix.SCHEDULES
        for axis in ("replicate", "shard")
    ],
)
def test_a_pipeline_sums_gradients_during_its_last_passes(schedule, axis):
    model = functools.partial(models.Transformer, depth=4)
    expected = plain_loop(model, models.Sequences(), models.token_loss, 8, steps=2)
    settings = transformer_settings(model=model, steps=2, batch={"size": 8})
    layout = f"mesh.pipeline=2 mesh.{axis}=2 pipeline.schedule={schedule}"
    ranks = timelines.timelines(settings, layout, 4, expected, bucket_bytes=8192)
    kind = "sum" if axis == "replicate" else "reduce gradients"
    for stage in (ranks[:2], ranks[2:]):
        assert_one_order(stage)
        for events in stage[0]:
            assert started_early(events, kind)
    kinds = [event.kind for event in ranks[0][-1]]
    assert kinds.count("reduce gradients") == kinds.count("gather weights")  # Once for each unit.


@pytest.mark.parametrize("axis", ["shard", long("replicate")])
def test_a_stage_whose_ranks_go_back_through_different_blocks(axis):
    ranks = regression(timelines.Forked, f"mesh.pipeline=2 mesh.{axis}=2 pipeline.cuts=left", 4)
    assert_one_order(ranks[2:])


@pytest.mark.parametrize("extra", ["", long("recompute=true")])
def test_sharded_experts_are_gathered_a_block_ahead(extra):
    ranks = mixture(f"mesh.shard=4 mesh.expert=2 {extra}", 4)
    assert_one_order(ranks)
    layer = next(m for m in MIXTURE.model().modules() if isinstance(m, oarlock.nn.MixtureOfExperts))
    size = sum(parameter.numel() for parameter in layer.experts.parameters()) // 2
    letters = {("gather weights", size): "G", ("exchange", 0): "x"}
    order = "".join(letters.get(event, "") for event in ranks[0][0])
    assert re.fullmatch("(Gx+){3}" + "GGx+Gx+", order)


class _ExpertsInTraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixture = oarlock.nn.MixtureOfExperts(4, 4, experts=2, top_k=1)

    def forward(self, x):
        return x + self.mixture(x) if self.training else x * 1


def _with_experts_in_training():
    return nn.Sequential(nn.Linear(5, 4), _ExpertsInTraining(), nn.Linear(4, 2))


@pytest.mark.long
def test_experts_that_were_gathered_in_vain_are_gathered_anew():
    """Evaluation would leave the averaged weights behind for the next step."""
    changes = {"data.validation": models.Points(4), "evaluate.every": 1, "plan.blocks": ["1"]}
    regression(_with_experts_in_training, "mesh.shard=4 mesh.expert=2 ema.decay=0.5", 4, **changes)


def _runs_in_turn(layouts, out):
    results = []
    for number, layout in enumerate(layouts):
        settings = transformer_settings(steps=1)
        trace = traces._trace_here(settings, layout.split(), out / str(number), None)
        results.append((trace, len(psutil.Process().net_connections())))
    return results


def test_later_runs_take_over_the_process_groups_of_earlier_ones(tmp_path):
    if DEVICE != "cpu":
        pytest.skip("It counts gloo's sockets.")
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss, steps=1)
    layouts = ["mesh.pipeline=3", "mesh.shard=3"] * 2
    for results in on_ranks(3, _runs_in_turn, layouts, tmp_path):
        for trace, _ in results:
            assert_same(trace, expected)
        sockets = [count for _, count in results]
        assert 0 < sockets[3] <= sockets[1]
