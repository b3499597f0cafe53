"""Which changes a resumed run takes, and which it refuses."""

import functools
import json
from pathlib import Path

import pytest
import yaml
from support import models
from support.files import write
from support.models import FULL, regression_settings
from support.processes import command
from support.traces import traced

import oarlock


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=8", r"model.width: \(not set\) -> 8"),
        ("model.width=8 resume.accept=model", r"table.weight was \[14, 16\], and is \[14, 8\]"),
        ("model.tied=false resume.accept=model", "output.weight is tied differently"),
        ("model.depth=3 resume.accept=model", "layers.2.first_norm.weight is new"),
        ("data.train.size=60", "it had 50 samples, and has 60"),
        ("data.train.seed=1", r"(?s)its content differs.*resume.accept=\[data\]"),
        ("seed=1", r"(?s)seed: 0 -> 1.*init_from=.*--overwrite.*resume.accept=\[seed\]"),
        ("data.shuffle=false", "data.shuffle: true -> false"),
        ("optimizer.type=sgd", "optimizer.type"),
        ("optimizer.amsgrad=true", "optimizer.amsgrad"),
        ("checkpoint.path=elsewhere", "saved step 2 to .*, but .*elsewhere has no checkpoint"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused(change, message):
    traced(FULL, out="run", last_step=2)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(oarlock.InputError, match=message):
        traced(FULL, *change.split(), out="run")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "change",
    [
        "data.train.seed=1 resume.accept=data",
        "model.dropout=0 precision=fp32 freeze=table clip=null",
    ],
)
def test_accepted_and_harmless_changes_apply(change):
    traced(FULL, out="run", last_step=2)
    found = traced(FULL, *change.split(), out="run")
    assert len(found.losses) == 6
    assert f"Changed {change.split('=')[0]}" in found.log


def test_float_data_is_told_apart_from_its_rounding():
    def with_data(change):
        data = models.Points()
        data.targets *= 1e6
        change(data.inputs)
        return regression_settings(**{"data.train": data})

    traced(with_data(lambda inputs: None), out="run", last_step=1)
    with pytest.raises(oarlock.InputError, match="content differs"):
        traced(with_data(lambda inputs: inputs[17, 2].add_(0.5)), out="run")
    assert len(traced(with_data(lambda inputs: inputs.mul_(1 + 1e-7)), out="run").losses) == 2


def test_a_stream_from_another_file_and_a_partials_arguments_are_changes():
    def settings(path, width):
        data = {"train": {"type": lambda path: models.Streamed(), "path": Path(path)}}
        return regression_settings(
            model=functools.partial(models.perceptron, width=width), data=data
        )

    traced(settings("a/train.txt", 7), out="run", last_step=1)
    with pytest.raises(oarlock.InputError, match=r"(?s)model.width: 7 -> 8.*data.train.path"):
        traced(settings("b/train.txt", 8), out="run")


def test_a_project_and_its_run_can_be_moved():
    write("old/own.py", Path(models.__file__).read_text())
    text = yaml.safe_load(write("old/run.yaml").read_text().replace(models.__file__, "own.py"))
    write("old/run.yaml", json.dumps(text))
    command("train", "old/run.yaml", "--out", "old/run")
    Path("old").rename("new")
    assert (
        "Resuming from step 4"
        in command("train", "new/run.yaml", "--out", "new/run", "steps=5").stdout
    )
