"""Named validation sets, and what follows their metrics: `stop`, plateaus and the best step."""

import json
import math

import pytest
import torch
from support import tiny
from support.processes import command, events, on_ranks, records
from support.runs import saved_steps
from torch.utils.data import TensorDataset

import oarlock
from oarlock.report.runs import RecordedRun
from oarlock.report.summary import headline_figures, last_validation

# The metric `score` of the evaluation after each step, from step 1 on.
SCORES = [5, 3, 4, 2, math.nan, 2.5, 6, 1, 1.5, 1.5, 1.5, 1.5, 1]


def scripted(output, batch, context):
    score = SCORES[max(context.step, 1) - 1]
    return {"loss": tiny.loss(output, batch), "score": score, "negated": -score}


def near():
    return TensorDataset(tiny.X[:21], tiny.Y[:21])


def far():
    return TensorDataset(tiny.X[100:107], tiny.Y[100:107] + 10)


def run(*overrides, validation=near, out="run", **settings):
    data = {"train": tiny.points, "validation": validation}
    given = {"model": tiny.line, "task": scripted, "batch": {"size": 8}, "steps": 12, **settings}
    return oarlock.train(None, "evaluate.every=1", *overrides, data=data, out=out, **given)


def steps_of(*overrides, **settings):
    return [step.number for step in run(*overrides, **settings)]


@pytest.mark.parametrize("stop", [{"lowest": "score"}, {"highest": "negated"}])
def test_stop_finishes_a_run_that_then_stays_finished(stop):
    stop = stop | {"patience": 3}
    first = run("checkpoint.keep_lowest=score", stop=stop)
    assert [step.number for step in first] == list(range(1, 8))
    assert first.is_finished
    assert (first.records["train"]["step"], saved_steps()[-1]) == (7, 7)
    assert oarlock.SavedWeights("run", step="best").step == 4

    for overrides in ([], ["steps=20"]):
        again = run("checkpoint.keep_lowest=score", *overrides, stop=stop)
        assert list(again) == []
        assert again.is_finished
        assert again.records["validation"]["step"] == 7
    assert len(events("run", "finish")) == 1
    assert steps_of("stop.patience=4", stop=stop) == [8, 9, 10, 11, 12]


def test_stop_counts_on_across_a_resume_on_another_layout():
    stop = {"lowest": "score", "patience": 3}
    for step in run(stop=stop):
        if step.number == 6:
            break
    assert on_ranks(2, steps_of, "mesh.shard=2", stop=stop) == [[7], [7]]
    assert steps_of(stop=stop) == []


def finish_at(number, *overrides, leaves=False):
    rates = []
    for step in run("schedule.type=warmup_cosine", *overrides):
        rates.append(step.lr)
        if step.number == number:
            step.finish()
            assert step.every(1000)
            if leaves:
                break
    return rates


@pytest.mark.parametrize("leaves", [False, True])
def test_finish_makes_a_step_the_last_and_leaves_the_schedule_as_planned(leaves):
    whole = [step.lr for step in run("schedule.type=warmup_cosine", out="whole")]
    assert finish_at(5, "evaluate.every=null", leaves=leaves) == whole[:5]
    assert [record["step"] for record in records("run")] == [5, 5]
    assert [event["step"] for event in events("run", "finish")] == [5]
    assert on_ranks(2, finish_at, 5) == [[], []]
    assert len(finish_at(None, "steps=13")) == 8


def plateau_rates(last=None, *overrides):
    schedule = {"type": "plateau", "highest": "far/negated", "factor": 0.5, "patience": 1}
    rates = []
    sets = {"near": near, "far": far}
    for step in run("optimizer.lr=1", *overrides, validation=sets, schedule=schedule):
        rates.append(step.lr)
        if step.number == last:
            break
    return rates


def test_a_plateau_of_any_metric_cuts_the_rate_as_pytorchs_does():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 1)
    expected = []
    for score in SCORES[:12]:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(-score)
    assert len(set(expected)) > 2
    assert plateau_rates(5) + on_ranks(2, plateau_rates)[0] == expected


def evaluations(out, *overrides):
    sets = {"near": near, "far": far, "listed": list(far())}
    return run("steps=2", *overrides, validation=sets, out=out).finish()


@pytest.mark.parametrize("layout", ["mesh.shard=2", "batch.micro=3"])
def test_each_named_set_has_the_record_that_it_would_have_alone(layout):
    found = on_ranks(2, evaluations, "named", layout)[0]
    assert list(found) == ["validation/near", "validation/far", "validation/listed", "train"]
    for name, dataset in (("near", near), ("far", far), ("listed", far)):
        alone = run("steps=2", validation=dataset, out=name).finish()["validation"]
        assert found[f"validation/{name}"] == pytest.approx(alone | {"split": f"validation/{name}"})


def test_named_sets_reach_the_body_the_best_step_the_trackers_and_the_report(tmp_path):
    sets = {"near": near, "far": far}
    for step in run(
        "checkpoint.keep_lowest=validation/far/score", "log.trackers=csv", validation=sets
    ):
        metrics = step.evaluate()
    assert metrics["far/loss"] > metrics["near/loss"] + 50
    assert len(records("run", "validation/far")) == 12
    assert oarlock.SavedWeights("run", step="best").step == 8
    assert "validation/far/loss" in next((tmp_path / "run").rglob("*.csv")).read_text()
    recorded = RecordedRun("run", tmp_path / "run")
    assert {"Validation loss, near", "Validation loss, far"} <= headline_figures(recorded).keys()
    assert {"near/score", "far/loss"} <= dict(last_validation([recorded])).keys()


def test_the_commands_take_named_sets(tmp_path):
    (tmp_path / "run.yaml").write_text(f"""
        model: support.tiny:line
        task: support.tiny:loss
        data:
          train: support.tiny:points
          validation: {{near: "{__file__}:near", far: {{type: "{__file__}:far"}}}}
        batch: {{size: 8}}
        steps: 2
    """)
    found = oarlock.train("run.yaml", out="run").finish()
    printed = command("eval", "run", "--json").stdout.splitlines()
    assert list(map(json.loads, printed)) == [found["validation/near"], found["validation/far"]]
    assert (
        "several validation sets" in command("predict", "run", "--to", "p.jsonl", status=2).stderr
    )
    command("predict", "run", "--to", "p.jsonl", "data.predict=${data.validation.far}")
    assert len((tmp_path / "p.jsonl").read_text().splitlines()) == 7
    one = oarlock.train("run.yaml", data={"validation": {"type": near}}, out="one").finish()
    assert list(one) == ["train", "validation"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": {"lowest": "scores", "patience": 1}}, "Did you mean 'score'"),
        ({"stop": {"patience": 1}}, "needs either lowest or highest"),
        ({"stop": {"lowest": "loss", "patience": 1}, "validation": None}, "needs data.validation"),
        (
            {"checkpoint": {"keep_lowest": "loss"}, "validation": {"a": near, "b": far}},
            "a/loss or b/loss",
        ),
        ({"validation": {"size": 3}}, "needs a 'type'"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(oarlock.InputError, match=message):
        run(**settings).finish()
