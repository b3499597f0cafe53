"""Timeouts, slow ranks and a lack of memory."""

import re
import time
from pathlib import Path

import pytest
import torch
from support import faulty, models
from support.files import write
from support.marks import long
from support.processes import command

import oarlock
from oarlock.watchdog import hang_detector
from oarlock.watchdog.status import RankStatus
from oarlock.watchdog.stragglers import StragglerDetector

HANGING = "task.type=support.faulty:hanging"


@pytest.mark.parametrize(
    ("how", "rank", "layout", "shown"),
    [
        ("sleep", 1, ["--nproc=3"], "in _sleep_for_ever"),
        ("stop", 0, ["mesh.shard=2"], "no sign of life"),
        long("stop", 1, ["--nproc=2"], "no sign of life"),
        long("lock", 1, ["--nproc=2"], "in hanging"),
        long("sleep", 0, ["mesh.shard=2"], "in _sleep_for_ever"),
        long("sleep", 1, ["mesh.tensor=2"], "in _sleep_for_ever"),
        long("sleep", 1, ["mesh.pipeline=2"], "in _sleep_for_ever"),
        long("stop", 0, ["--restarts=0", "--nproc=2"], "no sign of life"),
    ],
)
def test_a_hang_ends_the_job_and_names_the_rank(how, rank, layout, shown):
    fault = HANGING, f"task.how={how}", f"task.rank={rank}", "timeout.step=2"
    done = command("train", write("run.yaml"), *fault, *layout, status=1)
    assert done.stderr.count("The job hangs") == 1
    assert f"The job hangs: rank {rank} is behind" in done.stderr
    assert re.search(r"waiting for others at step 3 \(compute\)", done.stderr)
    assert shown in done.stderr
    assert shown in Path("runs/run/train.log").read_text()


def test_a_hang_in_a_lone_process_is_an_error_and_a_long_body_is_none():
    settings = models.transformer_settings(task={"type": faulty.hanging, "how": "sleep", "rank": 0})
    with pytest.raises(oarlock.OarlockError, match=r"(?s)step 3 \(compute\).*_sleep_for_ever"):
        for step in oarlock.train(None, "timeout.step=0.6", out="run", **settings):
            time.sleep(1 if step.number == 2 else 0)


def prepared(seconds, *more):
    data = "data.train.type=support.faulty:slowly_prepared", f"data.train.seconds={seconds}"
    return "train", write("run.yaml"), "--nproc=2", *data, *more


@pytest.mark.long
@pytest.mark.parametrize(("step", "seconds"), [(2, 3.5), (3, 8)])
def test_preparation_may_take_longer_than_a_step(step, seconds):
    command(*prepared(seconds, f"timeout.step={step}"))


def test_a_failed_preparation_ends_every_rank():
    done = command(*prepared(0.2, "data.train.fails=true"), status=1)
    assert done.stderr.count("ZeroDivisionError: the preparation's own fault") == 1


@pytest.mark.long
def test_a_start_that_never_ends():
    done = command(*prepared(3600, "timeout.start=4"), status=1)
    assert "rank 0 is behind, while starting. It has passed timeout.start" in done.stderr
    assert "in slowly_prepared" in done.stderr


@pytest.mark.long
def test_compiling_again_later_may_take_longer_than_a_step():
    def slow_compiler(graph, inputs):
        time.sleep(2)
        return graph

    doubled = torch.compile(lambda x: 2 * x, backend=slow_compiler)

    def task(output, batch, context):
        return models.squared_error(doubled(output) if context.step == 3 else output, batch)

    run = oarlock.train(None, "timeout.step=1", out="run", **models.regression_settings(task=task))
    run.finish()
    assert run.is_finished


def verdicts(monkeypatch, *ranks):
    """Second by second, with a step timeout of 3 and a start timeout of 20."""
    monkeypatch.setattr(hang_detector.PausableClock, "lap", lambda self: 1)
    detector = hang_detector.HangDetector()
    for second in range(1, 30):
        usual = {"tick": second, "stalled_seconds": second, "step": 5, "phase": "compute"}
        usual |= {"is_patient": False, "is_waiting": True}
        if report := detector.check([RankStatus("a", 0, 20, 3, **usual | r) for r in ranks]):
            return second, report.message.splitlines()[0]
    return None, ""


SAVING = {"phase": "save", "is_patient": True, "is_waiting": False}


@pytest.mark.parametrize(
    ("ranks", "second", "named"),
    [
        ([{}, {"is_waiting": False}, {}], 4, "rank 1 is behind, at step 5 (compute)"),
        ([{"step": 6}, {"step": 6}, {}], 4, "rank 2 is behind"),
        ([{}, SAVING], 21, "rank 1 is behind, at step 5 (save). It has passed timeout.start"),
        ([{}, SAVING | {"tick": 0}], 5, "rank 1 is behind"),
        ([SAVING | {"is_waiting": True}, {"is_waiting": False}], 4, "rank 1 is behind"),
        ([{"stalled_seconds": 0}, {"exit_error": "KeyError: 1"}], 6, "rank 1 failed: KeyError: 1"),
        ([{"stalled_seconds": 0}, {"exit_error": "", "tick": 0}], None, ""),
    ],
)
def test_who_is_behind_and_which_timeout_counts(monkeypatch, ranks, second, named):
    when, verdict = verdicts(monkeypatch, *ranks)
    assert when == second
    assert named in verdict


def found_slow(busy, stages=(0, 0, 0)):
    """`busy(second, rank)` is the share of that second that the rank spends on its own work."""
    finder = StragglerDetector()
    totals = [0.0] * len(stages)
    found = []
    for second in range(1, 60):
        totals = [total + busy(second, rank) for rank, total in enumerate(totals)]
        usual = {"step": second, "sampled_seconds": second}
        found += finder.update(
            [
                RankStatus("a", s, 9, 9, **usual, busy_seconds={"data": t})
                for s, t in zip(stages, totals, strict=True)
            ]
        )
    return [straggler.rank for straggler in found]


def test_only_a_rank_that_is_always_slower_than_its_stage_is_named_and_once():
    assert found_slow(lambda second, rank: 0.9 if rank == 2 else 0.6) == [2]
    assert found_slow(lambda second, rank: 1 if rank == second // 3 % 3 else 0.1) == []
    assert found_slow(lambda second, rank: 0.9 if rank == 2 else 0.3, stages=(0, 0, 1)) == []


@pytest.mark.long
@pytest.mark.parametrize("layout", ["--nproc=2", "mesh.shard=2"])
def test_a_slow_rank_is_named_in_the_log(layout):
    slow = "task.type=support.faulty:slow", "task.seconds=0.25", "task.rank=1"
    command("train", write("run.yaml"), *slow, layout, "steps=20", "timeout.step=3")
    assert "waiting for rank 1, which is slow" in Path("runs/run/train.log").read_text()


def test_running_out_of_memory_says_what_would_help():
    settings = models.transformer_settings(task=faulty.greedy, recompute=True)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        oarlock.train(out="run", **settings).finish()
    message = str(caught.value)
    assert re.match(r"Rank 0 ran out of memory at step 2 \(compute\), with [\d.]+ GiB", message)
    assert "batch.micro=6" in message
    assert "recompute=true" not in message
