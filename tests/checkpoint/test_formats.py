"""What any release has stored still opens. `formats/` has a sample of each format."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from formats import write
from safetensors.torch import load_file
from support.processes import is_measured, records
from support.runs import contents

import oarlock
from oarlock.checkpoint import manifest
from oarlock.cli import main
from oarlock.recipes.bst import network
from oarlock.settings import registry
from oarlock.text import Decoder
from oarlock.tracking import run_folder

SAMPLES = [Path(write.__file__).with_name(str(n + 1)) for n in range(manifest.FORMAT)]


@pytest.fixture(params=[f"{sample.name}/{name}" for sample in SAMPLES for name in write.RUNS])
def name(request):
    shutil.copytree(SAMPLES[0].parent / request.param, "run")
    return request.param.partition("/")[2]


def figures(record):
    return pytest.approx({n: value for n, value in record.items() if not is_measured(n)})


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_it_resumes_as_an_unbroken_run_goes_on(name):
    write.train(name, "unbroken", stop=None)
    assert main(["train", "run/config.yaml", "mesh=null", "--out", "run"]) == 0
    assert "Resuming from step 3" in Path("run/train.log").read_text()
    for found, expected in zip(records("run"), records("unbroken"), strict=True):
        assert {n: value for n, value in found.items() if not is_measured(n)} == figures(expected)


def test_it_evaluates_predicts_exports_and_reports_as_it_did(name, capfd):
    assert main(["eval", "run", "--json"]) == 0
    assert lines(capfd.readouterr().out) == [figures(records("run")[-1])]
    assert main(["generate", "run", "--prompt", "abc", "--json"]) == 0
    generated = lines(capfd.readouterr().out)[0]["output"]
    assert main(["predict", "run", "--to", "new.jsonl"]) == 0
    new, old = (lines(Path(file).read_text()) for file in ("new.jsonl", "run/predictions.jsonl"))
    assert [row["index"] for row in new] == [row["index"] for row in old]
    for found in (generated, [row["output"] for row in new]):
        torch.testing.assert_close(found, [row["output"] for row in old])
    exported = load_file("run/export/model.safetensors")
    exported = {key: tensor.clone() for key, tensor in exported.items()}
    oarlock.export("run", "run/export")
    torch.testing.assert_close(load_file("run/export/model.safetensors"), exported)
    table = pyarrow.parquet.read_table("run/export/table.parquet")
    assert table["id"].to_pylist() == list("abcde")
    page = oarlock.plot_runs("run")
    assert page.notes == [] and "text" in page.html


def test_weights_that_were_drawn_whole_and_left_out_are_made_again(capfd):
    """Format 1 does not say `resets_in_tiles`. This run's model and companion depend on that."""
    shutil.copytree(SAMPLES[0] / "drawn", "run")
    for steps in (4, 5):
        assert main(["eval", "run", "--json"]) == 0
        assert lines(capfd.readouterr().out) == [figures(records("run")[-1])]
        assert main(["train", "run/config.yaml", f"steps={steps}", "--out", "run"]) == 0
        assert f"Resuming from step {steps - 1}" in Path("run/train.log").read_text()
        capfd.readouterr()


def _keys(value):
    return {k: _keys(item) for k, item in value.items()} if isinstance(value, dict) else None


def _shape_of(run):
    content = json.loads(next(run.glob("checkpoints/*/manifest.json")).read_text())
    del content["run"]["settings"]  # New ones have defaults.
    # The samples lack these, and the tests above show that they open without them.
    content["run"].pop("structure", None)
    content["run"].pop("cut", None)
    content["run"]["guard"].pop("skips", None)
    content["run"]["data_fingerprint"].pop("held", None)
    notes = [json.loads((run / file).read_text()) for file in ("progress.json", "facts/facts.json")]
    notes[0]["settings_crc32"] = None
    return _keys(content), notes, {event["event"]: _keys(event) for event in _events(run)}


def _events(run):
    return lines((run / "events.jsonl").read_text())


@pytest.mark.parametrize("name", write.RUNS)
def test_the_newest_sample_is_what_a_run_writes(name):
    """If this fails, the readers must take the sample's form too, or it is a new format."""
    assert run_folder.FORMAT == manifest.FORMAT
    write.write_run(name, Path("run").absolute())
    assert _shape_of(Path("run")) == _shape_of(SAMPLES[-1] / name)


def test_the_names_that_runs_have_stored_are_public_and_still_found():
    for sample in SAMPLES:
        listed = (sample / "types.txt").read_text().split()
        stored = b"".join(contents(sample).values()).decode("latin-1")
        assert set(re.findall(r"oarlock[\w.]*:\w+", stored)) == set(listed)
        for name in {*listed, *write.stored_types()}:
            assert registry.qualified_name(registry.resolve_type(name, "model")) == name


def test_the_class_names_of_oarlocks_own_layers_stay():
    """A checkpoint stores them, and a resume takes a renamed class for a changed model."""
    shape = {"vocabulary": 8, "length": 4, "width": 8, "depth": 1, "heads": 2}
    models = [Decoder(**shape, experts=2), network(**shape, end_of_text=0)]
    layers = [layer for model in models for layer in list(model.modules())[1:]]
    own = {type(layer).__name__ for layer in layers if layer.__module__.startswith("oarlock.")}
    assert own == {
        *("Attention", "Block", "Experts", "LinearCrossEntropy", "MixtureOfExperts"),
        *("PairHead", "Positions", "RMSNorm", "Rotary", "Stack", "SwiGLU"),
    }
