"""Signals, the time budget and restarts."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support import faulty, models
from support.files import write
from support.marks import long
from support.processes import Command, command, events, is_running, records, wait_until
from support.runs import saved_steps
from support.traces import assert_same, joined, traced

import oarlock

FULL = "precision=fp64", "steps=8"


def losses(folder):
    return [(record["step"], record["loss"]) for record in records(folder)]


@pytest.mark.parametrize(
    ("number", "layout"),
    [
        (signal.SIGUSR1, ["mesh.shard=2"]),
        long(signal.SIGTERM, ["--nproc=3"]),
        long(signal.SIGTERM, ["mesh.pipeline=2"]),
    ],
)
def test_a_signal_to_one_rank_saves_that_step_and_it_resumes_exactly(number, layout):
    run = "train", write("run.yaml"), *FULL, *layout
    signalling = "task.type=support.faulty:signalling", f"task.number={number.value}"
    done = command(*run, *signalling, status=128 + number)
    assert f"Stopped by {number.name} at step 3, and saved" in done.stdout
    assert done.stderr == ""
    assert saved_steps("runs/run") == [3]
    command(*run)
    command(*run, "--out=unbroken")
    assert losses("runs/run") == losses("unbroken")


def endless(*arguments):
    job = Command("train", write("run.yaml"), "steps=1000000", "log.origin=false", *arguments)
    wait_until(lambda: "step 2/" in job.stdout)
    return job, psutil.Process(job.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("number", "ranks", "to_all"),
    [
        (signal.SIGINT, 2, False),
        (signal.SIGTERM, 2, True),
        long(signal.SIGUSR1, 2, True),
        long(signal.SIGTERM, 2, False),
        long(signal.SIGINT, 1, True),
        long(signal.SIGTERM, 1, True),
    ],
)
def test_a_signal_to_the_launcher_or_to_every_process_saves(number, ranks, to_all):
    job, processes = endless(f"--nproc={ranks}", "data.workers=1")
    for pid in (job.pid, *(process.pid for process in processes if to_all)):
        os.kill(pid, number)
    assert job.wait().status == 128 + number
    assert "Traceback" not in job.stderr
    assert saved_steps("runs/run") == [records("runs/run")[-1]["step"]]
    assert events("runs/run", "stop")[0]["reason"] == number.name
    wait_until(lambda: not any(map(is_running, processes)), seconds=10)


@pytest.mark.parametrize("ranks", [2, long(1)])
def test_a_second_ctrl_c_stops_at_once(ranks):
    hanging = "task.type=support.faulty:hanging", "task.how=sleep", "task.rank=0"
    job, processes = endless(f"--nproc={ranks}", *hanging)
    os.kill(job.pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in job.stderr)
    os.kill(job.pid, signal.SIGINT)
    assert job.wait().status == 130
    assert "Traceback" not in job.stderr
    wait_until(lambda: not any(map(is_running, processes)), seconds=10)


def test_nothing_outlives_a_launcher_that_is_killed():
    data = "data.train.type=support.faulty:with_a_helper_process", "data.workers=1"
    job, processes = endless("--nproc=2", *data)
    assert [process.name() for process in processes].count("sleep") == 2
    (reaper,) = (process for process in processes if "oarlock-reaper" in process.cmdline())
    made = {Path(reaper.cmdline()[4])}
    mapped = (Path(m.path) for process in processes for m in process.memory_maps())
    made |= {path for path in mapped if path.is_relative_to("/dev/shm")}
    assert any(path.exists() for path in made)
    os.kill(job.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, processes)), seconds=10)
    assert not any(path.exists() for path in made)
    command("train", "run.yaml", "--overwrite")


def test_a_signal_ends_a_python_program_after_saving():
    task = {"type": faulty.signalling, "number": signal.SIGTERM.value, "rank": 0, "step": 2}
    with pytest.raises(SystemExit, match="143"):
        traced(models.FULL | {"task": task}, out="run")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert traced(models.FULL, out="run").losses == traced(models.FULL).losses[2:]


def test_the_time_budget_ends_the_loop_and_the_next_start_has_its_own():
    run = oarlock.train(None, "timeout.run=1e-9", "runtime.device=cpu", out="once", **models.FULL)
    assert [step.number for step in run] == [1]
    assert not run.is_finished
    first = traced(models.FULL, "timeout.run=1e-9", ranks=2, out="run")
    assert "Stopped by timeout.run at step 1" in first.log
    assert_same(joined(first, traced(models.FULL, out="run")), traced(models.FULL), 1e-10)


def dying(*steps):
    return "task.type=support.faulty:dying_once", f"task.steps={list(steps)}"


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, (1)])
def test_restarts_carry_a_run_through_and_overwrite_only_once(ranks):
    run = "train", write("run.yaml"), *FULL, f"--nproc={ranks}", "checkpoint.every=1"
    command(*run, "--out=unbroken")
    command(*run, "seed=1", "steps=2")
    done = command(*run, *dying(4, 7), "--restarts=1", "--overwrite")
    assert done.stderr.count(f"rank {ranks - 1} was killed by SIGKILL") == 2
    assert losses("runs/run") == losses("unbroken")
    starts = events("runs/run", "start")
    assert [event["restart"] for event in starts] == [False, True, True]
    assert 0 == starts[0]["step"] < starts[1]["step"] < starts[2]["step"]
    assert Path("runs/run/train.log").read_text().count("killed by SIGKILL") == 2


def test_restarts_end_where_they_get_no_further_and_skip_what_cannot_pass():
    run = "train", write("run.yaml"), "--restarts=1"
    assert command(*run, *dying(2, 3), status=1).stderr.count("Restarting") == 1
    assert "Restarting" not in command(*run, "model.width=x", "--out=b", status=2).stderr


def signalled_in_evaluation(output, batch, context, step: int):
    if context.mode != "train" and context.step == step and not Path("signalled").exists():
        Path("signalled").touch()
        os.kill(os.getpid(), signal.SIGTERM)
    return models.token_loss(output, batch)


@pytest.mark.parametrize("step", [3, 8])
def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_it(step):
    settings = models.FULL | {"task": {"type": signalled_in_evaluation, "step": step}}
    settings |= {"data.validation": models.Sequences(60)}
    with pytest.raises(SystemExit, match="143"):
        traced(settings, out="run")
    assert saved_steps("run") == [step]
    assert step not in [record["step"] for record in records("run", "validation")]
    traced(settings, out="run")
    traced(settings, out="unbroken")
    assert losses("run") == losses("unbroken")
