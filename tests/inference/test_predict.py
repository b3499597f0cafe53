"""`oarlock predict`."""

import json
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from support.models import (
    Points,
    Sequences,
    Transformer,
    perceptron,
    regression_settings,
    transformer_settings,
)
from support.processes import command
from support.traces import traced


def rows(path):
    if path.endswith(".parquet"):
        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def trained(model, settings, *overrides):
    model.double().load_state_dict(traced(settings, *overrides, out="run").weights[-1])
    return model.eval()


def described(dataset="Points"):
    data = {
        "train": "support.models:Points",
        "predict": {"type": f"support.models:{dataset}", "size": 29},
    }
    model = {"type": "support.models:perceptron", "dropout": 0.5}
    return regression_settings(task="support.predicting:Described", model=model, data=data)


@pytest.mark.parametrize(
    "overrides",
    [["mesh.shard=3", "batch.micro=2"], ["mesh.tensor=2", "mesh.pipeline=2"]],
)
def test_each_samples_output_is_written_once_and_in_order(overrides):
    settings = transformer_settings(
        model="support.models:Transformer",
        task="support.models:token_loss",
        data={
            "train": "support.models:Sequences",
            "validation": {"type": "support.models:Sequences", "size": 13},
        },
        evaluate={"samples": 2},
    )
    model = trained(Transformer(), settings)
    command("predict", "run", "--to", "out.parquet", *overrides)
    found = rows("out.parquet")
    assert [row["index"] for row in found] == list(range(13))
    outputs = torch.tensor([row["output"] for row in found], dtype=torch.float64)
    torch.testing.assert_close(outputs, model(Sequences(13).tokens), rtol=1e-12, atol=1e-12)
    assert not Path("out.parquet.parts").exists()


@pytest.mark.parametrize(
    ("file", "dataset"), [("out.parquet", "Points"), ("a é.jsonl", "Streamed")]
)
def test_it_resumes_after_a_kill_on_another_layout(file, dataset):
    model = trained(perceptron(dropout=0.5), described(dataset))
    command("predict", "run", "--to", f"whole/{file}")
    killed = {"OARLOCK_DIE_AT": "21"}
    command("predict", "run", "--to", file, environment=killed, status=-9)
    assert not Path(file).exists()
    refused = command("predict", "run", "--to", file, "seed=1", status=2)
    assert "seed: 0 -> 1" in refused.stderr
    # It would die again, were it to go back to the start.
    again = command(
        *("predict", "run", "--to", file, "--nproc", 2, "batch.size=6"),
        environment={"OARLOCK_DIE_AT": "3"},
    )
    assert "Resuming after 16" in again.stdout
    found = rows(file)
    whole = rows(f"whole/{file}")
    points = torch.tensor([row.pop("point") for row in found], dtype=torch.float64)
    torch.testing.assert_close(points, model(Points(29).inputs.double()), rtol=1e-12, atol=1e-12)
    assert found == [{n: value for n, value in row.items() if n != "point"} for row in whole]
    assert found[17] | {"noise": 0} == {
        "index": 17,
        "noise": 0,
        "text": '=n17, "é"\n',
        "ragged": [0, 1],
    }


def test_mistakes_are_named_and_lose_nothing():
    traced(described(), out="run")
    Path("mine.jsonl").write_text("mine")
    assert "add --overwrite" in command("predict", "run", "--to", "mine.jsonl", status=2).stderr
    assert Path("mine.jsonl").read_text() == "mine"
    assert ".parquet or .jsonl" in command("predict", "run", "--to", "out.csv", status=2).stderr
    unset = command("predict", "run", "--to", "out.jsonl", "data.predict=null", status=2)
    assert "no data.predict or data.validation" in unset.stderr
    command("predict", "run", "--to", "mine.jsonl", "--overwrite", "evaluate.samples=3")
    assert len(rows("mine.jsonl")) == 3


def test_sharded_ranks_may_call_the_model_different_numbers_of_times():
    model = trained(perceptron(dropout=0.5), described(), "task=support.predicting:Repeating")
    command("predict", "run", "--to", "out.jsonl", "mesh.shard=2")
    found = [row["output"] for row in rows("out.jsonl")]
    assert len(found) == 29 and found[3] is None
    assert found[28] == pytest.approx(model(Points(29).inputs[28].double() * 6).tolist())


def test_parts_that_are_lost_or_cut_are_made_again():
    traced(described(), out="run")
    command("predict", "run", "--to", "a.jsonl", environment={"OARLOCK_DIE_AT": "25"}, status=-9)
    origin = Path("a.jsonl.parts/origin.json")
    noted = origin.read_text()
    for text, cause in (("[", "is damaged"), ('{"format": 99}', "Upgrade Oarlock")):
        origin.write_text(text)
        assert cause in command("predict", "run", "--to", "a.jsonl", status=2).stderr
    origin.write_text(noted)
    next(origin.parent.glob("8-*.part")).write_text("{")
    assert "Resuming after 8" in command("predict", "run", "--to", "a.jsonl").stdout
    assert [row["index"] for row in rows("a.jsonl")] == list(range(29))
