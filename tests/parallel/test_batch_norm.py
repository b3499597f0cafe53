"""Batch norm across ranks."""

import pytest
import torch
from support.models import Points, regression_settings, squared_error
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced
from torch import nn

import oarlock


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


def normed(last=nn.BatchNorm1d):
    return nn.Sequential(
        nn.Sequential(
            nn.Linear(5, 8), nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2, momentum=None)
        ),
        nn.Sequential(nn.Flatten(), nn.Linear(8, 4), WithActivation(4, affine=False)),
        nn.Sequential(nn.Linear(4, 2), last(2)),
    )


def _buffers(settings, overrides, out):
    run = oarlock.train(None, *overrides, out=out, **settings)
    run.finish()
    return {name: buffer.cpu().clone() for name, buffer in run.model.named_buffers()}


@pytest.mark.parametrize(
    ("ranks", "overrides", "last"),
    [
        (2, [], nn.SyncBatchNorm),
        (3, ["sync_batch_norm=true", "mesh.shard=3", "recompute=true"], nn.BatchNorm1d),
    ],
)
def test_synchronised_it_is_that_of_one_process(ranks, overrides, last, tmp_path):
    changes = {"model": {"type": normed, "last": last}, "data.validation": Points(1)}
    settings = regression_settings(batch={"size": 5}, **changes)
    found = traced(settings, *overrides, ranks=ranks)
    expected = plain_loop(normed, Points(), squared_error, size=5)
    assert_same(found, expected, tolerance=1e-10)
    assert "Accumulation still changes its statistics" in found.log
    for buffers in on_ranks(ranks, _buffers, settings, overrides, tmp_path / "run"):
        torch.testing.assert_close(buffers, expected.buffers, rtol=1e-10, atol=1e-10)


def test_unsynchronised_its_buffers_are_the_mean_of_the_ranks(tmp_path):
    settings = regression_settings(model=normed, steps=1)
    ours, theirs = on_ranks(2, _buffers, settings, [], tmp_path / "run")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    whole = plain_loop(normed, Points(), squared_error, size=8, steps=1).buffers
    torch.testing.assert_close(ours["0.2.running_mean"], whole["0.2.running_mean"])
    assert ours["0.2.num_batches_tracked"] == 1
