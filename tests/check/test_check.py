"""`oarlock check` passes what is right, and names what is not."""

import json
import os

import pytest
from support.files import write
from support.processes import command

FLAWED = "model.type=support.flawed:Flawed"
INEXACT = "layout_independent=false"


def verdict(*arguments, status):
    return json.loads(
        command("check", write("run.yaml"), "--json", *arguments, status=status).stdout
    )


def test_a_sound_layout_passes_and_writes_nothing():
    shown = command(
        "check", write("run.yaml"), "mesh.tensor=2", "mesh.pipeline=2", "precision=bf16"
    ).stdout
    assert shown.count(" same") == 7
    assert "Warning" not in shown
    assert os.listdir() == ["run.yaml"]


@pytest.mark.long
def test_a_recipe_passes_and_so_does_one_process():
    small = (
        "model.width=32",
        "model.depth=2",
        "vars.length=8",
        "batch.size=4",
        "task.sample_tokens=0",
    )
    text = write("text.txt", "the cat sat " * 50)
    command("check", "lm-moe", f"data.path={text}", *small, "mesh.expert=2", "mesh.context=2")
    found = verdict(FLAWED, "model.flaw=none", "steps=1", status=0)
    assert (found["ok"], found["reference"]) == (True, "12 samples = 1 rank x 3 passes x 4 samples")
    assert found["warnings"] == [
        "These trainable parameters got no gradient: spare.weight, spare.bias."
    ]


@pytest.mark.parametrize(
    ("arguments", "module", "cause"),
    [
        ([FLAWED, "model.flaw=batch norm", "batch.micro=4"], "last_norm.norm", "batch_norm.group"),
        ([FLAWED, "model.flaw=batch norm", "--nproc=2", INEXACT], "last_norm.norm", "each pass"),
        ([FLAWED, "model.flaw=noise", "mesh.shard=2", INEXACT], "last_norm", "global random"),
        (
            ["task.type=support.flawed:plain_mean", "--nproc=2", INEXACT],
            "task",
            "oarlock.Mean(total, count)",
        ),
        (
            ["task.type=support.flawed:Forgetful"],
            "the model or the task",
            "A checkpoint lacks some state",
        ),
        (
            ["data.train.type=support.flawed:OwnGenerator", "--nproc=2", INEXACT],
            "data.train",
            "function of its position",
        ),
    ],
)
def test_a_flaw_is_located_and_explained(arguments, module, cause):
    found = verdict(*arguments, status=1)
    assert (found["ok"], found["module"]) == (False, module)
    assert cause in found["cause"]


def test_the_table_shows_where_the_results_part():
    arguments = "task.type=support.flawed:plain_mean", "batch.micro=5", INEXACT
    lines = command("check", write("run.yaml"), *arguments, status=1).stdout.splitlines()
    outcomes = {line[:23].strip(): line[23:34].strip() for line in lines[3:8]}
    assert list(outcomes.values()) == ["same", "same", "DIFFERENT", "DIFFERENT", "DIFFERENT"]
    assert "The results first part in task." in lines


def test_a_mistake_in_the_settings_is_no_verdict():
    for mistake in ("model.widht=3", "mesh.expert=2"):
        assert command("check", write("run.yaml"), "--json", mistake, status=2).stdout == ""


FRAGILE = """
import os
import signal

import torch
import torch.nn.functional as F
from support import models


class Fragile(models.Transformer):
    def __init__(self, failure: str):
        super().__init__()
        self.failure = failure

    def forward(self, tokens):
        if self.failure == "allocation" and len(tokens) > 6:
            torch.empty(2**60, dtype=torch.uint8)
        if self.failure == "kill" and len(tokens) > 6:
            os.kill(os.getpid(), signal.SIGKILL)
        logits = super().forward(tokens)
        if self.failure == "fp32":
            return F.linear(logits, torch.eye(logits.shape[-1], dtype=torch.float32))
        return logits
"""


@pytest.mark.long
@pytest.mark.parametrize(("failure", "passes"), [("allocation", 3), ("kill", 3), ("fp32", 1)])
def test_the_reference_is_tried_again_in_a_form_that_runs(failure, passes):
    model = f"model.type={write('fragile.py', FRAGILE)}:Fragile"
    found = verdict(model, f"model.failure={failure}", "batch.micro=2", status=0)
    assert f"x {passes} pass" in found["reference"]
