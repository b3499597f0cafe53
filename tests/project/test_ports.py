"""Two models that no recipe resembles, through every command that a researcher would use."""

import json
import os
import runpy
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support.marks import long
from support.processes import Command, command, events, is_running, records, wait_until
from torch import nn
from torch.utils.data import default_collate

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = {"convnet": "resnet.py", "clicks": "clicks.py"}
TARGETS = {"convnet": ("accuracy", 0.95), "clicks": ("auc", 0.9)}


def settings_of(name):
    return EXAMPLES / name / "run.yaml"


def kill_after_a_checkpoint(*arguments):
    job = Command("train", *arguments, "checkpoint.every=10")
    wait_until(lambda: events("runs/run", "checkpoint") or job.status is not None)
    ranks = psutil.Process(job.pid).children(recursive=True)
    os.kill(job.pid, signal.SIGKILL)
    assert job.wait().status == -signal.SIGKILL
    wait_until(lambda: not any(map(is_running, ranks)))


def plain_score(name, code, weights):
    """Of the export, in a model that has nothing of Oarlock's, on samples that are new to it."""
    if name == "convnet":
        model = code["ResNet"]()
        dataset = code["Shapes"](200)
        model.load_state_dict(weights)
        images, labels = default_collate([dataset[n] for n in range(len(dataset))])
        return (model.eval()(images).argmax(1) == labels).float().mean()
    model = code["Clicks"]()
    dataset = code["Impressions"](1000)
    model.tables.update(
        {n: nn.EmbeddingBag(rows, 8, mode="sum") for n, rows in code["BAGS"].items()}
    )
    model.load_state_dict(weights)
    batch = code["collate"]([dataset[n] for n in range(len(dataset))])
    logits = model(batch["dense"], batch["bags"])
    clicked = batch["clicked"]
    return (logits[clicked, None] > logits[~clicked]).float().mean()


@pytest.mark.long
@pytest.mark.parametrize("name", FILES)
def test_it_learns_across_a_kill_and_another_layout(name):
    metric, target = TARGETS[name]
    kill_after_a_checkpoint(settings_of(name), "mesh.shard=2")
    assert "Resuming from step" in command("train", settings_of(name)).stdout
    steps = [record["step"] for record in records("runs/run", "train")]
    assert steps == [steps[0] * n for n in (1, 2, 3, 4)]
    assert records("runs/run", "validation")[-1][metric] > target

    command("report", "runs/run")
    assert metric in Path("runs/run/report.html").read_text()
    command("export", "runs/run", "--to", "export")
    torch.manual_seed(5)
    code = runpy.run_path(str(EXAMPLES / name / FILES[name]))
    assert plain_score(name, code, load_file("export/model.safetensors")) > target


@pytest.mark.parametrize("name", ["convnet", long("clicks")])
def test_check_passes(name):
    assert command("check", settings_of(name), "mesh.shard=2").stdout.count(" same") == 7


@pytest.mark.long
@pytest.mark.parametrize("name", FILES)
def test_plan_eval_and_predict(name):
    assert "oarlock train" in command("plan", settings_of(name), "--devices", "4").stdout
    command("train", settings_of(name), "steps=20")
    (trained,) = records("runs/run", "validation")
    metric = TARGETS[name][0]
    again = json.loads(command("eval", "runs/run", "mesh.shard=3", "--json").stdout)
    assert again[metric] == pytest.approx(trained[metric], abs=1e-5)
    command("predict", "runs/run", "--to", "rows.jsonl", "--nproc", "2")
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert [row["index"] for row in rows] == list(range(trained["samples"]))
    assert rows[0].keys() == {"index", "shape" if name == "convnet" else "chance"}
