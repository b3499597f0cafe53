"""A CPU takes shortcuts. Here it takes an accelerator's way, with gloo in the place of NCCL.

So a step's scalars stay tensors, an update is skipped inside the optimizer's kernel, gradients are
summed while the backward pass goes on, and the loss has the form that is compiled.
"""

import pytest
import torch
from support import traces
from support.marks import long
from support.matrix import SUBJECTS
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced

from oarlock.logits import kernels
from oarlock.nn import loss
from oarlock.settings.schema import CpuConfig

ALL_OFF = [f"runtime.cpu.{name}=false" for name in CpuConfig.model_fields]


def as_on_an_accelerator(settings, overrides, out):
    loss.LinearCrossEntropy._choose_kernel = lambda *_, **__: kernels.cross_entropy
    return traces._trace_here(settings, [*ALL_OFF, *overrides], out, None)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=5"),
        (3, "batch.micro=3"),
        (4, "mesh.shard=2 mesh.expert=2"),
        long(4, "mesh.tensor=2 mesh.pipeline=2"),
        (2, "mesh.context=2"),
    ],
)
def test_gradients_equal_a_plain_loops(ranks, layout, tmp_path):
    subject = SUBJECTS["lm-moe"]
    expected = plain_loop(subject.model, subject.data(), subject.plain_task, 16, clip=0.5)
    overrides = ["precision=fp64", *layout.split()]
    for found in on_ranks(ranks, as_on_an_accelerator, subject.settings(), overrides, tmp_path):
        assert_same(found, expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "adamw", "lr": 0.01, "weight_decay": 0.1},
        {"type": "adam", "lr": 0.01, "weight_decay": 0.1, "maximize": True},
    ],
    ids=["adamw", "adam"],
)
def test_adams_shortcut_is_its_step(optimizer, tmp_path):
    subject = SUBJECTS["mnist"]
    settings = subject.settings() | {"optimizer": optimizer, "steps": 5}
    overrides = ["precision=fp64", "guard.pass_over=[3]"]
    (slowly,) = on_ranks(1, as_on_an_accelerator, settings, overrides, tmp_path)
    assert_same(traced(settings, *overrides), slowly)
    torch.testing.assert_close(slowly.weights[2], slowly.weights[1], rtol=0, atol=0)
    assert not all(map(torch.equal, slowly.weights[3].values(), slowly.weights[2].values()))
