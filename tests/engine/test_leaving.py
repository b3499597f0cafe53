"""However a run ends, its status and its checkpoints tell the truth."""

import contextlib
import ctypes
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from sys import exit as leave

import pytest
from support import tiny
from support.files import write
from support.processes import Command, command
from support.runs import saved_steps

import oarlock
from oarlock.checkpoint import storage


def by_call():
    sys.exit(0)


def by_another_name():
    leave(max(0, -1))


def by_raising():
    raise SystemExit


def within_a_block():
    with contextlib.nullcontext():
        sys.exit("Enough.")


@pytest.mark.parametrize("way", [by_call, by_another_name, by_raising, within_a_block])
@pytest.mark.parametrize("in_a_block", [False, True])
def test_an_exit_in_the_body_saves_that_step(way, in_a_block):
    def train():
        for step in tiny.run(steps=9):
            if step.number == 3 and in_a_block:
                with contextlib.nullcontext():
                    way()
            elif step.number == 3:
                way()

    with pytest.raises(SystemExit):
        train()
    assert saved_steps("run") == [3]


def test_an_error_in_the_arguments_of_an_exit_saves_nothing():
    with pytest.raises(ValueError, match="invalid literal"):
        for _ in tiny.run():
            sys.exit(int("no"))
    assert saved_steps("run") == []


def _full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("last", [1, 3, 4])
def test_a_save_that_fails_after_a_break_is_raised_at_the_break(last, monkeypatch):
    went_on = []
    with pytest.raises(oarlock.OarlockError, match="No space left") as raised:
        for step in tiny.run("checkpoint.every=2", steps=4):
            if step.number == last:
                monkeypatch.setattr(storage.FolderStore, "write", _full)
                break
        went_on.append(True)
    assert not went_on
    assert ("intact" in str(raised.value)) == bool(saved_steps("run"))


@pytest.mark.long
@pytest.mark.parametrize("steps", ["tiny.run()", "(kept := iter(tiny.run()))"])
def test_a_script_whose_last_save_fails_has_a_failing_status(steps):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))"
    script = f"import resource\nfrom support import tiny\nfor _ in {steps}:\n    {limit}\n    break"
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    words = sys.executable, write("go.py", script)
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 1 and b"Cannot save the checkpoint" in done.stderr


SETTINGS = """
model: {type: "support.tiny:line"}
task: {type: "test_leaving:faulty_loss"}
data: {train: {type: "support.tiny:points"}, shuffle: false}
batch: {size: 8}
steps: 20
runtime: {device: cpu}
"""


def faulty_loss(output, batch, context, good_every=1, hangs_up_at=0):
    if context.step == hangs_up_at:
        os.kill(os.getpid(), signal.SIGHUP)
    return tiny.loss(output, batch) * (float("nan") if context.step % good_every else 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hangup_saves(ranks):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("The tests run under nohup, which a run respects.")
    words = "train", write("run.yaml", SETTINGS), f"--nproc={ranks}", "task.hangs_up_at=3"
    assert "Stopped by SIGHUP at step 3" in command(*words, status=128 + signal.SIGHUP).stdout
    assert saved_steps("runs/run") == [3]


@pytest.mark.parametrize(("steps", "skipped"), [(9, 9), (100, 90)])
def test_a_run_that_has_skipped_most_updates_fails_each_time(steps, skipped):
    words = "train", write("run.yaml", SETTINGS), "task.good_every=10", f"steps={steps}"
    for _ in range(2):
        done = command(*words, status=1)
        assert f"{skipped} of its {steps} updates were skipped" in done.stderr
        assert "inished" not in done.stdout
    command(*words, "task.good_every=2", "steps=10", "--overwrite")


def test_divergence_names_a_checkpoint_only_if_there_is_one():
    words = "train", write("run.yaml", SETTINGS), "task.good_every=99"
    assert "checkpoint" not in command(*words, status=1).stderr
    command(*words, "task.good_every=1", "steps=2")
    assert "The checkpoint of step 2 is from before it" in command(*words, status=1).stderr


class Faulty:
    def __init__(self, hangs: bool):
        self.hangs = hangs

    def __len__(self):
        return 6400

    def __getitem__(self, index):
        if index == 83 and self.hangs:  # In C, where no signal handler runs.
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        if index == 83:
            raise KeyError("label")
        return tiny.X[index], tiny.Y[index]


@pytest.mark.parametrize(("hangs", "message"), [(True, "timeout.step"), (False, "KeyError")])
def test_a_lone_process_ends_when_its_worker_fails(hangs, message):
    data = "data.train.type=test_leaving:Faulty", f"data.train.hangs={hangs}", "data.workers=2"
    done = Command("train", write("run.yaml", SETTINGS), *data, "timeout.step=2").wait(45)
    assert done.status == 1 and message in done.stderr
