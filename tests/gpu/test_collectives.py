"""What only a device shows: NCCL's one order of collectives, its groups, and where tensors lie."""

import functools

import pytest
import torch
from support import matrix, models, timelines, traces
from support.marks import long
from support.models import regression_settings, transformer_settings
from support.processes import on_ranks
from support.timelines import assert_one_order, started_early
from support.traces import assert_same, plain_loop, traced
from torch import nn


def regression_loop(model):
    return plain_loop(model, models.Points(), models.squared_error, 8)


@pytest.mark.parametrize("how", ["skipped", "without a gradient"])
def test_a_parameter_that_one_rank_leaves_unused_with_synchronised_batch_norm(how):
    model = functools.partial(timelines.Uneven, how)
    settings = regression_settings(model=model, sync_batch_norm=True)
    assert_one_order(timelines.timelines(settings, "", 2, regression_loop(model)))


@pytest.mark.parametrize(
    ("schedule", "axis"), [("1f1b", "shard"), long("zbv", "replicate"), long("dualpipev", "shard")]
)
def test_a_pipeline_sums_gradients_between_its_sends(schedule, axis):
    model = functools.partial(models.Transformer, depth=4)
    expected = plain_loop(model, models.Sequences(), models.token_loss, 8, steps=2)
    settings = transformer_settings(model=model, steps=2, batch={"size": 8})
    layout = f"mesh.pipeline=2 mesh.{axis}=2 pipeline.schedule={schedule}"
    for steps in timelines.timelines(settings, layout, 4, expected, bucket_bytes=8192):
        assert started_early(steps[-1], "sum" if axis == "replicate" else "reduce gradients")


@pytest.mark.long
def test_experts_that_are_gathered_ahead():
    subject = matrix.SUBJECTS["lm-moe"]
    expected = plain_loop(subject.model, subject.data(), subject.plain_task, 16, 2, clip=0.5)
    layout = "mesh.shard=4 mesh.expert=2"
    assert_one_order(timelines.timelines(subject.settings(steps=2), layout, 4, expected))


def _runs_in_turn(layouts, out):
    settings = transformer_settings(steps=1)
    return [
        traces._trace_here(settings, layout.split(), out / str(number), None)
        for number, layout in enumerate(layouts)
    ]


@pytest.mark.long
def test_a_second_run_after_a_pipeline_whose_ranks_are_in_unequal_numbers_of_groups(tmp_path):
    if torch.cuda.device_count() < 4:
        pytest.skip("It needs 4 devices.")
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss, steps=1)
    layouts = ["mesh.pipeline=4", "mesh.replicate=2 mesh.shard=2"]
    for found in on_ranks(4, _runs_in_turn, layouts, tmp_path)[0]:
        assert_same(found, expected)


class Scaling(nn.Module):
    """It has a scalar, a buffer and a plain tensor, and reads a value, as no meta tensor allows."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.tensor([0.25, 0.5]))
        self.signs = torch.tensor([1.0, -1.0])

    def forward(self, x):
        assert not x.isnan().any()
        return x * self.gain.exp() * self.signs + self.shift


def scaled(device="cpu"):
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2), Scaling()).to(device)
    model[3].signs = model[3].signs.to(device)
    return model


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "sharding.offload=true"),
        (2, "mesh.replicate=2"),
        (2, "mesh.pipeline=2"),
        long(2, "mesh.shard=2"),
        long(2, "mesh.shard=2 sharding.offload=true"),
        long(2, "mesh.tensor=2"),
        long(2, "runtime.device=cpu"),
    ],
)
def test_a_model_that_every_rank_builds_on_the_first_gpu(ranks, layout):
    plan = {"chain": ["*"], "columns": ["0"], "rows": ["2"]}
    settings = regression_settings(model=functools.partial(scaled, "cuda:0"), plan=plan)
    assert_same(traced(settings, *layout.split(), ranks=ranks), regression_loop(scaled), 1e-10)
