"""Ordinary models and tasks give the result of one process with one pass, or are refused."""

import functools

import pytest
from support import ordinary
from support.ordinary import Net, Samples, metrics_of, run
from support.traces import assert_same, plain_loop

import oarlock

CUTS = ("batch.micro=4", "batch.micro=3", "batch.micro=1")


def assert_equal_runs(found, expected, tolerance=1e-10):
    assert_same(found, expected, tolerance)
    for record, reference in zip(metrics_of(found), metrics_of(expected), strict=True):
        assert record == pytest.approx(reference, rel=tolerance, abs=tolerance, nan_ok=True)


def plain(parts, task=ordinary.squared_error, data=None):
    task = task() if isinstance(task, type) else task
    return plain_loop(functools.partial(Net, *parts), data or Samples(), task, size=8)


@pytest.mark.parametrize("part", ordinary.RANDOM_PARTS)
def test_random_draws_are_the_same_for_every_cut(part):
    whole = run([part])
    assert whole.losses != run(["plain"]).losses
    for cut in CUTS:
        assert_equal_runs(run([part], cut), whole)


@pytest.mark.parametrize("part", ordinary.FIXED_PARTS)
def test_what_forward_changes_is_changed_once_a_step(part):
    tolerance = 1e-6 if part == "max norm" else 1e-10  # It divides by the norm plus 1e-7.
    whole = run([part])
    assert_same(whole, plain([part]))
    for cut in CUTS:
        assert_equal_runs(run([part], cut), whole, tolerance)


@pytest.mark.parametrize("task", ordinary.TASKS, ids=lambda task: task.__name__)
def test_losses_and_metrics_are_those_of_the_whole_batch(task):
    whole = run(["plain"], task=task)
    if task in ordinary.FIXED_TASKS:
        assert_same(whole, plain(["plain"], task))
    for cut in CUTS:
        assert_equal_runs(run(["plain"], cut, task=task), whole)


@pytest.mark.parametrize("part", ordinary.FAULTY_PARTS)
@pytest.mark.parametrize("cut", ["batch.micro=4", "batch.micro=1"])
def test_what_cannot_be_made_right_is_refused_by_name(part, cut, tmp_path):
    settings = ordinary.settings_of(["plain", part, "plain"])
    with pytest.raises(oarlock.InputError, match=r"(?s)parts\.1.*'layout_independent: false'"):
        oarlock.train(None, cut, out=tmp_path / "refused", **settings).finish()
    assert not (tmp_path / "refused" / "metrics.jsonl").exists()
    assert run(["plain", part, "plain"]).losses
    assert run(["plain", part, "plain"], cut, "layout_independent=false").losses
