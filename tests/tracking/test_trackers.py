"""Trackers, read back with their own libraries."""

import base64
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from support.files import RUN, write
from support.models import Points, regression_settings
from support.processes import Command, command, events, is_running, records, wait_until
from support.tracked import KEY, board, csv_rows, offline_runs, serving

import oarlock
from oarlock.tracking.trackers import dispatch

FILES = ["csv", "tensorboard"]
SETTINGS = regression_settings(
    steps=8,
    checkpoint={"every": 4},
    evaluate={"every": 3},
    **{"data.validation": Points(5), "log.origin": False},
)
# Waits at step 7 to be killed, the first time.
STALLS = """
import pathlib, time, torch
from models import token_loss

class Stalls:
    def __call__(self, output, batch, context):
        if context.step == 7 and not pathlib.Path("stalled").exists():
            pathlib.Path("stalled").touch()
            time.sleep(100)
        return token_loss(output, batch)

    def sample(self):
        return {"words": "<b>=1+1</b>", "picture": torch.ones(3, 2, 5)}
"""


class Notebook:
    """No base class, and no way to take a step back."""

    def __init__(self):
        self.steps = []
        self.values = {}

    def log(self, step, values):
        self.steps.append(step)
        self.values[step] = values


class Erasable(Notebook, oarlock.Tracker):
    def start(self, run):
        self.run = run

    def rewind(self, step):
        self.steps = [known for known in self.steps if known <= step]

    def close(self, failed):
        self.failed = failed


def train(*trackers, **changes):
    return oarlock.train(out="run", **{**SETTINGS, "log.trackers": list(trackers), **changes})


def losses(split="train", run="run"):
    return [(record["step"], record["loss"]) for record in records(run, split)]


def assert_files_agree(run="run"):
    rows = csv_rows(run)
    shown = board(run)
    assert [int(row["step"]) for row in rows] == sorted({r["step"] for r in records(run)})
    for split in ("train", "validation"):
        name = f"{split}/loss"
        expected = losses(split, run)
        assert [(int(row["step"]), float(row[name])) for row in rows if row[name]] == expected
        found = [(event.step, event.value) for event in shown.Scalars(name)]
        assert found == [(step, pytest.approx(loss)) for step, loss in expected]


def test_files_hold_numbers_text_and_images():
    texts = ["=cmd|' /C calc'!A0", " @SUM(1)", "-1+2", 'a,"b"\r\n\nc\0', "*d*\n\n<i>é</i>"]
    for step in train(*FILES):
        if step.number <= len(texts):
            step.log({"note": texts[step.number - 1], "=named": -2.5})
        if step.number == 6:
            step.log(picture=torch.ones(3, 2, 5), nothing=math.nan)
    assert_files_agree()
    rows = csv_rows("run")
    shown = board("run")
    guarded = ["'" + text for text in texts[:3]] + ['a,"b"\r\n\nc\ufffd', texts[4]]
    assert [row["note"] for row in rows[:5]] == guarded
    assert (rows[0]["train/=named"], rows[5]["train/nothing"]) == ("-2.5", "nan")
    assert Path("run/trackers", rows[5]["picture"]).samefile("run/outputs/picture-00000006.png")
    assert [(i.step, i.width, i.height) for i in shown.Images("picture")] == [(6, 5, 2)]

    from tensorboard.plugin_util import markdown_to_safe_html

    page = markdown_to_safe_html(shown.Tensors("note")[4].tensor_proto.string_val[0])
    assert page == "<pre><code>*d*\n\n&lt;i&gt;é&lt;/i&gt;\n</code></pre>"


def test_a_resume_gives_no_step_twice_and_a_new_tracker_catches_up():
    kept = Notebook()
    erasable = Erasable()
    late = Notebook()
    with pytest.raises(ZeroDivisionError):
        for step in train(kept, erasable, *FILES):
            step.log(note=f"at {step.number}")
            1 / (7 - step.number)
    first = erasable.run
    assert kept.steps == erasable.steps == list(range(1, 8))
    assert erasable.failed
    with next(Path("run/trackers/tensorboard").iterdir()).open("r+b") as file:
        file.truncate(file.seek(0, os.SEEK_END) // 3)  # As a power cut might leave it.
    train(kept, erasable, late, *FILES).finish()
    assert kept.steps == erasable.steps == late.steps == list(range(1, 9))
    assert late.values[3] == kept.values[3]
    assert {"train/loss", "validation/loss", "note"} <= late.values[3].keys()
    assert (erasable.run.id, erasable.run.step, erasable.failed) == (first.id, 4, False)
    assert_files_agree()
    train(erasable, overwrite=True).finish()
    assert erasable.run.id != first.id
    assert not Path("run/trackers/metrics.csv").exists()


def test_a_run_that_is_rolled_back_doubles_no_step():
    def task(output, batch, context):
        return output.square().mean() * (math.nan if context.step == 7 else 1)

    kept = Notebook()
    erasable = Erasable()
    train(kept, erasable, *FILES, task=task, guard={"rollback": 3, "most_skipped": 1}).finish()
    assert events("run", "rollback")[0]["to"] == 4
    assert kept.steps == erasable.steps == list(range(1, 9))
    assert kept.values[6]["train/loss"] != erasable.values[6]["train/loss"] == losses()[5][1]
    assert [row["train/loss"] for row in csv_rows("run")][5:7] == [str(losses()[5][1]), "nan"]
    assert [event.step for event in board("run").Scalars("train/loss")] == kept.steps


def test_an_evaluation_that_is_made_up_for_joins_its_step():
    def task(output, batch, context):
        assert context.mode == "train" or is_mended
        return output.square().mean()

    is_mended = False
    with pytest.raises(AssertionError):
        train(*FILES, task=task).finish()
    is_mended = True
    train(*FILES, task=task).finish()
    assert [step for step, _ in losses("validation")] == [3, 6, 8]
    assert_files_agree()


def test_trackers_that_fail_or_hang_only_warn(monkeypatch):
    class Unreachable(Notebook):
        def start(self, run):
            raise ConnectionError("no route")

    class Flaky(Notebook):
        def log(self, step, values):
            super().log(step, 1 / (step % 2))

    class Stuck:
        def log(self, step, values):
            released.wait()

    released = threading.Event()
    unreachable = Unreachable()
    flaky = Flaky()
    train(Stuck(), unreachable, flaky, *FILES, **{"log.wait_for_trackers": 2}).finish()
    assert (unreachable.steps, flaky.steps) == ([], [1, 3, 5, 7])
    assert_files_agree()
    log = Path("run/train.log").read_text()
    assert "Unreachable has failed, and training goes on. ConnectionError: no route" in log
    assert log.count("Flaky has failed") == 1
    assert "Stuck has not finished in time" in log
    monkeypatch.setattr(dispatch, "_MAX_STEPS_BEHIND", 3)
    train(Stuck(), overwrite=True, **{"log.wait_for_trackers": 0.01}).finish()
    released.set()
    assert Path("run/train.log").read_text().count("Stuck has fallen too far behind") == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("log.trackers=tensorbord", "Did you mean 'tensorboard'"),
        ("log.trackers=[{type: wandb, projet: a}]", "Did you mean 'project'"),
        ("log.trackers=[{type: wandb, api_key: hunter2}]", "reads its key from the environment"),
        ("vars.key=${oc.env:WANDB_API_KEY}", "vars.key holds the value of WANDB_API_KEY"),
        ("log.trackers=collections:Counter", "has no method log"),
        ("log.trackers=oarlock:Tracker", "has no method log"),
        ("log.trackers=wandb", "needs the 'wandb' extra"),
    ],
)
def test_a_mistaken_tracker_is_refused_before_anything_is_written(setting, message, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(oarlock.InputError, match=message) as caught:
        oarlock.train(None, setting, out="run", **SETTINGS).finish()
    assert KEY not in str(caught.value) and "hunter2" not in str(caught.value)
    assert not Path("run").exists()


def killed_at_step_6(has_step_6, *more, environment):
    """With a checkpoint at 4. Returns the command that resumes."""
    write("stalls.py", STALLS)
    words = ["train", write("run.yaml", RUN), "--out", "run", "task=stalls.py:Stalls", "steps=8"]
    words += ["checkpoint.every=4", "evaluate.every=3", *more]
    job = Command(*words, environment=environment)
    wait_until(lambda: job.status or (Path("stalled").exists() and has_step_6()))
    wait_until(lambda: job.status or Path("run/checkpoints/step-00000004").exists())
    assert job.status is None, job.stderr
    family = psutil.Process(job.pid).children(recursive=True)
    assert not [process for process in family if KEY in " ".join(process.cmdline())]
    os.kill(job.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, family)), seconds=10)
    return words


def every_byte(*folders):
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        yield path, path.read_bytes()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from ((name, archive.read(name)) for name in archive.namelist())


@pytest.mark.long
def test_all_trackers_continue_one_run_after_a_kill():
    with serving() as server:
        environment = server.environment(Path("wandb-home").absolute())
        words = killed_at_step_6(
            lambda: any(len(run["history"]) == 6 for run in server.runs.values()),
            "log.trackers=[csv, tensorboard, {type: wandb, project: boats, tags: [a]}]",
            "--nproc=2",
            environment=environment,
        )
        (run,) = server.runs.values()
        del run["history"][2:]  # As if the rest had not been sent in time.
        done = command(*words, "clip=100", environment=environment)
    assert "Warning" not in done.stdout
    assert_files_agree()
    assert len(server.runs) == 1
    assert (run["project"], run["displayName"], run["tags"], run["exit"]) == (
        "boats",
        "run",
        ["a"],
        0,
    )
    assert [(row["_step"], row["train/loss"]) for row in run["history"]] == losses()
    validated = [row for row in run["history"] if "validation/loss" in row]
    assert [(row["_step"], row["validation/loss"]) for row in validated] == losses("validation")
    assert b"&lt;b&gt;=1+1&lt;/b&gt;" in server.files[validated[-1]["words"]["path"]]
    assert server.files[validated[-1]["picture"]["path"]].startswith(b"\x89PNG")
    assert json.loads(run["config"])["clip"]["value"] == 100
    assert server.credentials == {"Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()}
    assert [name for name, content in every_byte(".") if KEY.encode() in content] == []
    assert KEY not in done.stdout + done.stderr + str(server.bodies)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["online", "offline"])
def test_wandb_has_each_step_once_after_a_kill(mode):
    def has_step_6():
        if mode == "online":
            return any(len(run["history"]) == 6 for run in server.runs.values())
        note = Path("run/trackers/.wandb.step")
        return note.exists() and note.read_text().strip() == "6" and not time.sleep(2)

    with serving() as server:
        environment = server.environment(Path("wandb-home").absolute())
        # Without a key it goes offline by itself.
        given = environment | ({"WANDB_API_KEY": ""} if mode == "offline" else {})
        words = killed_at_step_6(has_step_6, "log.trackers=wandb", environment=given)
        done = command(*words, environment=given)
        if mode == "offline":
            assert "WANDB_API_KEY is not set, so the run is kept offline" in done.stdout
            assert server.bodies == []
            names, starts = zip(*offline_runs("run"), strict=True)
            assert names[0] == names[1]
            assert [row["train/loss"] for rows in starts for row in rows] == [
                *dict(losses()).values()
            ]
            sync = f"{sys.executable} -m {re.search('wandb sync .*', done.stdout)[0]}"
            subprocess.run(sync, shell=True, env=os.environ | environment, check=True, timeout=120)
    (run,) = server.runs.values()
    assert [(row["_step"], row["train/loss"]) for row in run["history"]] == losses()


@pytest.mark.long
def test_a_server_that_refuses_the_key_only_warns():
    with serving() as server:
        server.refuses = True
        environment = server.environment(Path("wandb-home").absolute())
        done = command("train", write("run.yaml"), "log.trackers=wandb", environment=environment)
    assert "The tracker wandb has failed, and training goes on" in done.stdout
    assert len(records("runs/run", "train")) == 4
    assert [name for name, content in every_byte(".") if KEY.encode() in content] == []


def test_a_run_is_evaluated_without_its_trackers():
    oarlock.train(write("run.yaml"), out="run", log={"trackers": [Notebook()]}).finish()
    assert json.loads(command("eval", "run", "--json").stdout)["step"] == 4
