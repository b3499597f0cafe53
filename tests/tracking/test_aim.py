"""The Aim tracker, read back with Aim itself. The extra `all` does not install that."""

import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support.files import RUN, write
from support.models import Points, regression_settings
from support.processes import Command, command, records, wait_until

import oarlock

SETTINGS = regression_settings(
    steps=6, evaluate={"every": 3}, **{"data.validation": Points(5), "log.origin": False}
)
STALLS = """
import pathlib, time
from models import token_loss

def loss(output, batch, context):
    if context.step == 7 and not pathlib.Path("stalled").exists():
        pathlib.Path("stalled").touch()
        time.sleep(100)
    return token_loss(output, batch)
"""
needs_aim = pytest.mark.skipif(
    not importlib.util.find_spec("aim"), reason="It needs the aim extra."
)


def only_run(folder):
    import aim
    from aim.sdk.index_manager import RepoIndexManager

    # Aim keeps a repository's index open, so each reading has a copy of its own.
    repo = aim.Repo(shutil.copytree(folder, tempfile.mkdtemp(dir="."), dirs_exist_ok=True))
    (run_hash,) = repo.list_all_runs()
    RepoIndexManager.get_index_manager(repo).index(run_hash)  # `aim up` does this by itself.
    return aim.Run(run_hash, repo=repo, read_only=True)


def assert_has_losses(run, splits=("train", "validation")):
    from aim.storage.context import Context

    for split in splits:
        steps, values = run.get_metric(f"{split}/loss", Context({})).data.view("val").items_list()
        expected = [(record["step"], record["loss"]) for record in records("run", split)]
        assert sorted(zip(steps, values[0], strict=True)) == expected


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "aim", None)
    with pytest.raises(oarlock.InputError, match="needs the 'aim' extra"):
        oarlock.train(None, "log.trackers=aim", out="run", **SETTINGS).finish()


@needs_aim
def test_a_resumed_run_continues_one_aim_run(monkeypatch):
    from aim.storage.context import Context

    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    tracker = "log.trackers=[{type: aim, experiment: boats, tags: [a], description: Rows.}]"
    for step in oarlock.train(None, tracker, out="run", **SETTINGS):
        step.log(words="é <b>", picture=torch.ones(3, 2, 5))
        if step.number == 3:
            break
    oarlock.train(None, tracker, "clip=100", out="run", **SETTINGS).finish()
    assert "Warning" not in Path("run/train.log").read_text()
    run = only_run("run/trackers/aim")
    assert_has_losses(run)
    assert (run.name, run.experiment, run.tags, run.description) == ("run", "boats", ["a"], "Rows.")
    assert run["hparams"]["clip"] == 100 and not run.active
    assert run.get_text_sequence("words", Context({})).values.last_value().data == "é <b>"
    assert run.get_image_sequence("picture", Context({})).values.last_value().size == (5, 2)
    files = [path for path in Path("run/trackers").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


@needs_aim
def test_another_repository_gets_the_earlier_steps():
    oarlock.train(None, "log.trackers=aim", "steps=3", out="run", **SETTINGS).finish()
    oarlock.train(None, "log.trackers=[{type: aim, repo: shared}]", out="run", **SETTINGS).finish()
    assert_has_losses(only_run("shared"))


@needs_aim
@pytest.mark.long
def test_each_step_is_there_once_after_a_kill():
    write("stalls.py", STALLS)
    words = ["train", write("run.yaml", RUN), "--out", "run", "task=stalls.py:loss", "steps=8"]
    words += ["checkpoint.every=4", "log.trackers=aim"]
    job = Command(*words)
    note = Path("run/trackers/.aim.step")
    wait_until(lambda: job.status or (note.exists() and note.read_text().strip() == "6"))
    wait_until(lambda: job.status or Path("stalled").exists())
    wait_until(lambda: job.status or Path("run/checkpoints/step-00000004").exists())
    assert job.status is None, job.stderr
    os.kill(job.pid, signal.SIGKILL)
    wait_until(lambda: job.status is not None)
    # With other clipping, step 6 has another loss than it had before the kill.
    assert "has failed" not in command(*words, "clip=0.001").stdout
    assert_has_losses(only_run("run/trackers/aim"), ["train"])
    command(*words, "--overwrite")
    assert_has_losses(only_run("run/trackers/aim"), ["train"])
