"""The moving average of the weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import Sequences, Transformer, token_loss, transformer_settings
from support.processes import command
from support.traces import assert_same, batches_in_order, plain_loop, traced

import oarlock

AVERAGING = transformer_settings(
    task="support.models:token_loss",
    model={"type": "support.models:Transformer"},
    data={
        "train": {"type": "support.models:Sequences"},
        "validation": {"type": "support.models:Sequences", "size": 5, "seed": 1},
        "shuffle": False,
    },
    steps=4,
    ema={"decay": 0.6},
    evaluate={"every": 1},
)


def expected(decays=(0.6,) * 4):
    """The plain loop, and the average after it."""
    trace = plain_loop(Transformer, Sequences(), token_loss, steps=4)
    torch.manual_seed(0)
    average = Transformer().double().state_dict()
    for decay, weights in zip(decays, trace.weights, strict=True):
        average = {n: decay * average[n] + (1 - decay) * weights[n] for n in average}
    return trace, average


def validation_loss(weights):
    model = Transformer().double()
    batch = next(batches_in_order(Sequences(5, seed=1), 5))
    model.load_state_dict(weights)
    loss = token_loss(model(batch["tokens"]), batch)["loss"]
    return pytest.approx((loss.total / loss.count).item(), rel=1e-12)


def exported(run, **options):
    oarlock.export(run, "export", **options)
    return load_file("export/model.safetensors")


@pytest.mark.long
def test_it_is_kept_across_layouts_and_is_what_is_measured_and_exported(tmp_path):
    run = tmp_path / "run"
    trace, average = expected()
    traced(AVERAGING, "mesh.shard=2", "mesh.tensor=2", ranks=4, out=run, last_step=2)
    found = traced(AVERAGING, "mesh.pipeline=2", ranks=2, out=run)
    torch.testing.assert_close(found.weights[-1], trace.weights[-1], rtol=1e-12, atol=1e-12)
    assert found.records[-1]["weights"] == "ema" and "weights" not in found.records[-2]
    assert found.records[-1]["loss"] == validation_loss(average)
    torch.testing.assert_close(exported(run), average, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(exported(run, weights="trained"), found.weights[-1], rtol=0, atol=0)
    for kind, weights in (("ema", average), ("trained", trace.weights[-1])):
        record = json.loads(command("eval", run, f"evaluate.weights={kind}", "--json").stdout)
        assert (record["weights"], record["loss"]) == (kind, validation_loss(weights))


def test_the_body_can_use_either_and_training_is_untouched():
    trace, average = expected([0.1, 2 / 11, 0.2, 0.2])
    settings = AVERAGING | {
        "ema": {"decay": 0.2, "warmup": True},
        "evaluate": {"weights": "trained"},
    }
    for step in oarlock.train(**settings):
        with step.using("ema"):
            seen = step.model.state_dict()["table.weight"].cpu().clone()
            record = step.evaluate()
        step.export("live", weights="ema")
    torch.testing.assert_close(seen, average["table.weight"])
    torch.testing.assert_close(load_file("live/model.safetensors"), average)
    torch.testing.assert_close(step.model.state_dict(), trace.weights[-1], check_device=False)
    assert (record["weights"], record["loss"]) == ("trained", validation_loss(trace.weights[-1]))


def test_it_can_begin_at_a_resume_and_start_another_run():
    trace, _ = expected()
    traced(AVERAGING, "ema=null", out="run", last_step=3)
    with pytest.raises(oarlock.InputError, match="the run kept no average"):
        exported("run", weights="ema")
    assert "starts from step 3" in traced(AVERAGING, out="run").log
    average = {n: 0.6 * trace.weights[2][n] + 0.4 * last for n, last in trace.weights[3].items()}
    torch.testing.assert_close(exported("run"), average)
    started = traced(AVERAGING, "init_from=run", "optimizer.lr=0", "steps=1")
    torch.testing.assert_close(started.weights[0], average)


def test_frozen_parameters_are_exported_beside_it():
    found = traced(AVERAGING, "freeze=layers.0", "checkpoint.only_trainable=true", out="run")
    assert_same(found, traced(AVERAGING, "freeze=layers.0", "ema=null"), tolerance=0)
    assert found.records[-1]["loss"] == validation_loss(exported("run"))
    assert found.records[-1]["loss"] != validation_loss(exported("run", weights="trained"))


def test_asking_for_an_average_that_is_not_kept_is_refused():
    with pytest.raises(oarlock.InputError, match=r"ema\.decay"):
        traced(AVERAGING, "ema=null", "evaluate.weights=ema")


@pytest.mark.parametrize("kind", ["ema", "trained"])
def test_predictions_are_made_with_the_weights_that_are_asked_for(kind):
    trace, average = expected()
    traced(AVERAGING, out="run")
    asked = [] if kind == "ema" else ["evaluate.weights=trained"]
    assert f"its '{kind}' weights" in command("predict", "run", "--to", "out.jsonl", *asked).stdout
    rows = [json.loads(line)["output"] for line in Path("out.jsonl").read_text().splitlines()]
    model = Transformer().double()
    model.load_state_dict(average if kind == "ema" else trace.weights[-1])
    found = torch.tensor(rows, dtype=torch.float64)
    torch.testing.assert_close(found, model(Sequences(5, seed=1).tokens), rtol=1e-12, atol=1e-12)
