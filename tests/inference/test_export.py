"""`oarlock export` and `oarlock eval`."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import models
from support.files import write
from support.models import transformer_settings
from support.processes import Command, command, on_ranks, records, wait_until
from support.runs import contents
from support.traces import traced

import oarlock
from oarlock.checkpoint.weights import safetensors_writer
from oarlock.cli import main

SETTINGS = transformer_settings(checkpoint={"every": 1})


def exported(folder="export"):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def test_a_plain_model_loads_the_export_of_shards():
    found = traced(SETTINGS, "mesh.shard=3", ranks=3, out="run")
    assert main(["export", "run", "--to", "new/export"]) == 0
    assert os.listdir("new") == ["export"]
    model = models.Transformer().double()
    model.load_state_dict(load_file("new/export/model.safetensors"))
    torch.testing.assert_close(model.state_dict(), found.weights[-1], rtol=0, atol=0)
    assert (
        Path("new/export/model.safetensors").stat().st_mode == Path("run/train.log").stat().st_mode
    )


def test_a_chosen_step_cast_and_sharded_over_an_earlier_export():
    found = traced(SETTINGS, out="run")
    oarlock.export("run", "export")
    write("export/config.json", "{}")
    assert (
        main(["export", "run", "--to=export", "--step=2", "--dtype=bf16", "--shard-size=2KB"]) == 0
    )
    expected = {name: weight.bfloat16() for name, weight in found.weights[1].items()}
    torch.testing.assert_close(exported(), expected, rtol=0, atol=0)
    index = json.loads(Path("export/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in expected.values())
    for name, file in index["weight_map"].items():
        shard = load_file(Path("export", file))
        assert name in shard
        assert sum(tensor.nbytes for tensor in shard.values()) <= 2000
    oarlock.export("run/checkpoints/step-00000001", "export")
    assert sorted(os.listdir("export")) == ["config.json", "model.safetensors"]
    torch.testing.assert_close(exported(), found.weights[0], rtol=0, atol=0)


def test_an_export_that_fails_leaves_what_was_there(monkeypatch):
    found = traced(SETTINGS, out="run")
    oarlock.export("run", "export", step=1)
    written = []

    def fill_the_disk(*arguments):
        if written:
            raise OSError("No space left on device")
        written.append(save_file(*arguments))

    monkeypatch.setattr(safetensors_writer, "save_file", fill_the_disk)
    for to in ("export", "fresh"):
        with pytest.raises(oarlock.InputError, match="No space left"):
            oarlock.export("run", to, shard_bytes=2000)
    assert sorted(os.listdir()) == ["export", "run"]
    assert os.listdir("export") == ["model.safetensors"]
    torch.testing.assert_close(exported(), found.weights[0], rtol=0, atol=0)


def test_what_cannot_be_exported_is_an_error(capsys):
    with pytest.raises(ZeroDivisionError):
        traced(SETTINGS | {"task": lambda output, batch: 1 / 0}, out="empty")
    traced(SETTINGS, out="run")
    Path("theirs").mkdir()
    save_file({"weight": torch.ones(1)}, "theirs/model.safetensors")
    cases = {
        "empty --to export": "has no checkpoint",
        "absent --to export": "no run folder",
        "run --to export --step 9": "It has 1, 2, 3",
        "run --to export --step best": "checkpoint.keep_lowest",
        "run --to theirs": "not from an Oarlock export",
        "run --to run/train.log": "is a file",
        "run steps=2 --to export": "no effect",
    }
    for arguments, message in cases.items():
        assert main(["export", *arguments.split()]) == 2
        assert message in capsys.readouterr().err
    assert not Path("export").exists()


def _export_from_the_body(out):
    for step in oarlock.train(None, "mesh.shard=2", "runtime.device=cpu", out=out, **SETTINGS):
        if step.number == 2:
            step.export("export")
            return exported()
    return None


def test_the_body_can_export():
    expected = traced(SETTINGS).weights[1]
    for found in on_ranks(2, _export_from_the_body, "run"):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert not Path("run/.scratch").exists()


def test_a_checkpoint_of_the_trainable_parameters_exports_and_evaluates_whole():
    words = "train", write("run.yaml"), "freeze=layers.0"
    command(*words, "--out", "whole")
    command(*words, "checkpoint.only_trainable=true", "--out", "part")
    for run in ("whole", "part"):
        command("export", run, "--to", f"{run}/export")
    torch.testing.assert_close(exported("part/export"), exported("whole/export"), rtol=0, atol=0)
    assert json.loads(command("eval", "part", "--json").stdout) == records("whole")[-1]


def noisy_task(output, batch):
    print("from Python")
    os.write(1, b"from C\n")
    return models.token_loss(output, batch)


@pytest.mark.parametrize("layout", ["", "--nproc 3", "mesh.shard=3 batch.micro=1"])
def test_eval_gives_the_runs_own_record_on_any_layout(layout):
    settings = (
        "precision=fp64",
        "checkpoint.every=2",
        "evaluate.every=2",
        "task.type=test_export:noisy_task",
    )
    command("train", write("run.yaml"), "mesh.shard=2", *settings, "--out", "run")
    before = contents("run")
    found = json.loads(command("eval", "run", "--json", "--step", 2, *layout.split()).stdout)
    assert found == pytest.approx(records("run", "validation")[0], abs=1e-12)
    assert before == contents("run")


def test_eval_takes_other_data_and_names_what_it_cannot_build():
    command("train", write("run.yaml"), "--out", "run")
    assert "step 4  loss" in (shown := command("eval", "run", "data.validation.size=4").stdout)
    assert "samples 4" in shown
    assert "is not of this model" in command("eval", "run", "model.width=8", status=2).stderr
    traced(SETTINGS | {"data.validation": models.Sequences(3)}, out="objects")
    assert "data.validation: the run was given it" in command("eval", "objects", status=2).stderr


def test_eval_takes_another_data_path():
    small = "model.width=16", "model.depth=1", "vars.length=8", "steps=1", "task.sample_tokens=0"
    command("train", "lm", f"data.path={write('text2', 'ab' * 500)}", *small, "--out", "run")
    other = command("eval", "run", f"data.path={write('text', 'ab' * 1000)}", "--json")
    assert (records("run")[-1]["tokens"], json.loads(other.stdout)["tokens"]) == (20, 40)
    assert "has no effect" in command("eval", "run", "vars.length=4", status=2).stderr


def test_eval_follows_a_live_run():
    follower = None
    for step in oarlock.train(
        write("run.yaml"), "steps=6", "checkpoint.every=2", "evaluate.every=2"
    ):
        follower = follower or Command("eval", "runs/run", "--follow", "--json", "--nproc", 2)
        if step.number == 3:
            wait_until(lambda follower=follower: follower.stdout)
    assert follower.wait().status == 0
    found = list(map(json.loads, follower.stdout.splitlines()))
    assert found == [
        pytest.approx(record, abs=1e-5) for record in records("runs/run", "validation")
    ]
