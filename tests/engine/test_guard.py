"""Steps that are not finite, spikes and rollbacks."""

import math
from pathlib import Path

import pytest
import torch
import yaml
from support import models
from support.marks import long
from support.processes import events, records
from support.runs import saved_steps
from support.traces import assert_same, batches_in_order, joined, reference_loop, traced
from torch import nn

import oarlock
from oarlock.distributed import scalars
from oarlock.errors import Diverged

ADAM = {"type": "adamw", "lr": 0.01}


class Spoiled(models.Points):
    """The last sample of each of these steps has a target that is far off, or NaN."""

    def __init__(self, steps: list[int], value: float = math.nan):
        super().__init__(8 * 40)
        for step in steps:
            self.targets[8 * step - 1] = value


def settings_for(spoiled, value=math.nan, **changes):
    data = {"train": Spoiled(spoiled, value), "shuffle": False}
    return models.regression_settings(**{"data": data, "optimizer": ADAM, "steps": 6, **changes})


def weights_without(left_out, steps):
    """From a plain loop that never sees those batches."""
    batches = enumerate(batches_in_order(models.Points(8 * 40), 8, steps), 1)
    return reference_loop(
        models.perceptron,
        (batch for step, batch in batches if step not in left_out),
        lambda model, batch: nn.functional.mse_loss(model(batch[0].double()), batch[1].double()),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    ).weights[-1]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)


@pytest.fixture(params=[0, 1], ids=["at once", "a step late"])
def lag(request, monkeypatch):
    """An accelerator's figures stay tensors, and are read a step late."""
    monkeypatch.setattr(scalars, "is_free_to_read", lambda device: not request.param)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        (1, ["optimizer.foreach=true"]),
        (2, ["mesh.shard=2", "batch.micro=2"]),
        long(3, []),
        long(2, ["mesh.pipeline=2", "plan.chain=['0','1','2','3']"]),
    ],
)
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(ranks, overrides):
    trace = traced(settings_for([1, 4]), *overrides, ranks=ranks, out="run")
    assert_close(trace.weights[-1], weights_without({1, 4}, 6))
    assert [(e["step"], e["positions"]) for e in events("run", "skipped")] == [
        (1, [0, 8]),
        (4, [24, 32]),
    ]
    assert "Step 4 is skipped: its loss is not finite" in trace.log
    assert "positions 24 to 31" in trace.log


def test_a_skipped_step_leaves_the_buffers_as_they_were(lag):
    def model():
        return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))

    settings = settings_for([], model=model, steps=3)
    seen = []
    settings["data"]["train"].inputs[9] = math.inf
    for step in oarlock.train(out="run", **settings):
        seen.append({name: buffer.clone() for name, buffer in step.model.named_buffers()})
    torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0)
    assert seen[2]["1.num_batches_tracked"] == 2
    assert not torch.equal(seen[2]["1.running_mean"], seen[0]["1.running_mean"])


def test_a_large_buffer_is_kept_from_the_time_that_it_changes():
    class Queue(nn.Linear):
        def __init__(self):
            super().__init__(5, 2)
            self.register_buffer("queue", torch.zeros(2**17))

        def forward(self, inputs, context):
            if context.step > 1:
                self.queue += inputs.sum()
            return super().forward(inputs)

    settings = settings_for([], model=Queue, steps=3)
    settings["data"]["train"].inputs[17] = math.inf
    *_, last = oarlock.train(out="run", **settings)
    assert last.model.queue[0].item() == pytest.approx(
        settings["data"]["train"].inputs[8:16].sum().item()
    )


def test_too_many_in_a_row_stop_the_run_and_spare_its_checkpoints(lag):
    settings = settings_for([2, 3, 5, 6, 7], steps=20, guard={"most_skipped": 3})
    with pytest.raises(Diverged, match=r"(?s)at step 7, after 3 skipped.*began at step 5"):
        traced(settings, "checkpoint={every: 2, keep: 1}", "log.every=50", out="run")
    assert saved_steps() == [4, 6]
    with pytest.raises(Diverged, match="at step 7"):  # The count is part of the checkpoint.
        traced(settings, out="run")


def test_overflows_of_a_loss_scale_are_not_too_many():
    overrides = "precision=fp16", "loss_scale.initial=1e12", "guard.most_skipped=2"
    trace = traced(settings_for([], steps=35), *overrides, out="run")
    assert {event["reason"] for event in events("run", "skipped")} == {"overflow"}
    assert len(events("run", "skipped")) > 10
    assert math.isfinite(trace.norms[-1])


def test_a_spike_is_skipped_and_the_decision_repeats_and_resumes(lag):
    settings = settings_for([14], 1e4, steps=16, guard={"spike": 10}, log={"every": 8})
    whole = traced(settings, out="run")
    assert_close(whole.weights[-1], weights_without({14}, 16))
    assert [(event["step"], event["reason"]) for event in events("run", "skipped")] == [
        (14, "spike")
    ]
    assert_same(
        joined(traced(settings, out="b", last_step=12), traced(settings, out="b")), whole, 0
    )

    given = {name: settings[name] for name in ("model", "task", "data")}
    *_, last = oarlock.train("run/repeat.yaml", out="again", **given)
    torch.testing.assert_close(last.weights(), whole.weights[-1], rtol=0, atol=0)
    assert [event["reason"] for event in events("again", "skipped")] == ["passed over"]


def test_a_lasting_rise_becomes_the_usual_norm():
    settings = settings_for(list(range(13, 41)), 100.0, steps=40)
    traced(settings, "guard={spike: 4, window: 3}", out="run")
    skipped = [event["step"] for event in events("run", "skipped")]
    assert skipped[0] == 13
    assert skipped[-1] < 23


ROLLING = settings_for([14], 1e4, steps=18, guard={"spike": 10, "rollback": 3}, log={"every": 2})


def assert_rolled_back(trace, to):
    assert_close(trace.weights[-1], weights_without({12, 13, 14}, 18))
    assert [(e["to"], e["passed_over"]) for e in events("run", "rollback")] == [(to, [12, 13, 14])]
    assert [record["step"] for record in trace.records] == list(range(2, 19, 2))


@pytest.mark.parametrize(("every", "to"), [(1, 11), (5, 10), (100, 0)])
def test_a_rollback_gives_one_result_whichever_checkpoint_it_goes_to(every, to, lag):
    assert_rolled_back(traced(ROLLING, f"checkpoint={{every: {every}, keep: 1}}", out="run"), to)


def test_a_rollback_on_shards_and_a_resume_after_it():
    overrides = "checkpoint.every=5", "mesh.shard=2"
    traced(ROLLING, *overrides, "steps=15", ranks=2, out="run")
    trace = traced(ROLLING, out="run")
    assert_close(trace.weights[-1], weights_without({12, 13, 14}, 18))
    repeat = yaml.safe_load(Path("run/repeat.yaml").read_text())
    assert repeat["guard"]["pass_over"] == [12, 13, 14]


def test_a_rollback_takes_back_the_bodys_state_the_average_and_the_records():
    def run(out, *overrides):
        state = {"seen": []}
        more = "ema.decay=0.9", "checkpoint.every=4", "model.dropout=0.2"
        for step in oarlock.train(None, *more, *overrides, out=out, state={"s": state}, **ROLLING):
            state["seen"].append(step.number)
        with step.using("ema"):
            return state["seen"], step.weights(), [record["loss"] for record in records(out)]

    rolled = run("run")
    plain = run("plain", "guard={spike: null, rollback: null, pass_over: [12, 13, 14]}")
    assert rolled[0] == list(range(1, 19))
    torch.testing.assert_close(rolled, plain, rtol=0, atol=0)


def test_a_rollback_gets_past_steps_that_are_not_finite_but_not_for_ever():
    settings = settings_for([4, 5, 9, 10], steps=12, guard={"rollback": 2, "most_skipped": 2})
    assert_close(traced(settings).weights[-1], weights_without({3, 4, 5, 8, 9, 10}, 12))
    with pytest.raises(Diverged, match="at step 10, after 1 rollbacks"):
        traced(settings, "guard.most_rollbacks=1")


def test_guard_settings_without_an_effect_are_refused():
    with pytest.raises(oarlock.InputError, match=r"window has no effect without guard\.spike"):
        traced(settings_for([]), "guard.window=5")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        points = Spoiled([14], 1e4)
        return (points[n] for n in range(len(points)))


def test_a_rollback_reads_a_stream_again():
    settings = ROLLING | {"data": {"train": Stream()}}
    assert_rolled_back(traced(settings, "checkpoint.every=5", out="run"), 10)
