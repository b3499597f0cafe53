"""The same command again continues the same run."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from support import models
from support.files import write
from support.marks import long
from support.models import FULL, regression_settings, transformer_settings
from support.processes import command, is_measured, on_ranks, records, wait_until
from support.runs import saved_steps
from support.traces import assert_same, joined, plain_loop, traced
from torch import nn

import oarlock
from oarlock.engine import loop


def timeless(found):
    return [{k: v for k, v in r.items() if not is_measured(k)} for r in found]


def assert_resumes_exactly(settings, *layout, ranks=1, at=3):
    expected = traced(settings, *layout, ranks=ranks)
    first = traced(settings, *layout, ranks=ranks, out="run", last_step=at)
    second = traced(settings, *layout, ranks=ranks, out="run")
    assert f"Resuming from step {at}\n" in second.log
    assert "Changed" not in second.log
    assert "jumps" not in second.log
    assert_same(joined(first, second), expected, tolerance=0)
    assert timeless(second.records) == timeless(expected.records)
    return second


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "data.workers=2 data.prefetch=3 batch.micro=5"),
        (1, "precision=fp16 loss_scale.initial=1e6 loss_scale.growth_every=2"),
        long(3, "precision=fp32 data.workers=1"),
        long(3, "precision=bf16 mesh.shard=3 sharding.gather_in=compute"),
        long(4, "mesh.shard=2 batch.micro=2 recompute=true meta_device=true"),
        (2, "mesh.shard=2 sharding.offload=true optimizer.type=adagrad"),
        long(2, "mesh.shard=2 optimizer.type=torch.optim:RMSprop"),
        long(2, "optimizer.type=torch.optim:Adafactor"),
        (1, "optimizer.type=torch.optim:NAdam"),
        long(4, "mesh.tensor=2 mesh.pipeline=2 precision=bf16"),
    ],
)
def test_eight_steps_equal_three_and_five(ranks, layout):
    assert_resumes_exactly(FULL, *layout.split(), ranks=ranks)


@pytest.mark.long
def test_one_run_over_many_layouts():
    expected = traced(FULL)
    parts = []
    layouts = [
        (2, "mesh.shard=2"),
        (1, ""),
        (3, "mesh.shard=3"),
        (4, "mesh.shard=2"),
        (2, ""),
        (4, ""),
    ]
    for last_step, (ranks, layout) in zip((1, 3, 4, 5, 7, None), layouts, strict=True):
        parts.append(traced(FULL, *layout.split(), ranks=ranks, out="run", last_step=last_step))
    # Adam magnifies rounding where a gradient is nearly zero.
    assert_same(joined(*parts), expected, tolerance=1e-8)
    assert timeless(parts[-1].records) == [
        pytest.approx(r, abs=1e-9) for r in timeless(expected.records)
    ]


def test_tied_shards_stay_one_parameter():
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss)
    first = traced(transformer_settings(), "mesh.shard=2", ranks=2, out="run", last_step=1)
    second = traced(transformer_settings(), "mesh.shard=3", ranks=3, out="run")
    assert_same(joined(first, second), expected)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["{type: adamw}", "{type: sgd, lr: 0.1, momentum: 0.9}"])
@pytest.mark.parametrize(("ranks", "shard"), [(1, 1), (2, 2)])
def test_frozen_unused_and_late_parameters(ranks, shard, optimizer):
    settings = regression_settings(model=models.Branches, steps=5, freeze="branches.middle.0")
    layout = f"mesh.shard={shard}", "plan.blocks=[]", f"optimizer={optimizer}"
    found = assert_resumes_exactly(settings, *layout, ranks=ranks, at=2)
    assert found.gradients[0]["branches.late.0.weight"] is not None


def fail_at_once(output, batch):
    raise ZeroDivisionError


def test_a_save_before_the_first_step_has_no_effect():
    expected = traced(FULL)
    assert_same(traced(FULL, "checkpoint.keep_steps=0"), expected, tolerance=0)
    with pytest.raises(ZeroDivisionError):
        traced(FULL | {"task": fail_at_once}, "checkpoint.keep_steps=0", out="run")
    resumed = traced(FULL, out="run")
    assert "Resuming from step 0" in resumed.log
    assert_same(resumed, expected, tolerance=0)
    assert Path("run/checkpoints/step-00000000").exists()


def test_a_changed_rate_and_batch_size_apply_and_are_reported():
    seen = []

    def task(output, batch):
        seen.extend(models.index_of(batch[0]).tolist())
        return models.squared_error(output, batch)

    settings = regression_settings(task=task, steps=None, epochs=1, optimizer="adamw")
    traced(settings, out="run", last_step=2)
    found = traced(settings, "optimizer.lr=0.5", "batch.size=12", out="run")
    assert found.rates == [0.5, 0.5]
    assert seen == list(range(40))
    assert "Changed optimizer.lr: (not set) -> 0.5" in found.log
    assert "Changed batch.size: 8 -> 12" in found.log
    assert yaml.safe_load(Path("run/config.yaml").read_text())["batch"]["size"] == 12


def test_a_finished_run_does_nothing_until_it_is_extended(capsys):
    last = oarlock.train(out="run", **FULL)
    last.finish()
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for steps in (8, 5):
        again = oarlock.train(out="run", **FULL | {"steps": steps})
        assert list(again) == []
        assert "already finished, at step 8" in capsys.readouterr().out
        assert again.records == last.records
        torch.testing.assert_close(
            again.model.state_dict(), last.model.state_dict(), rtol=0, atol=0
        )
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    longer = traced(FULL, "steps=10", out="run")
    assert len(longer.losses) == 2
    assert "lr jumps: at step 8 it was 0.0006699" in longer.log


def die_at(output, batch, context):
    if context.step == int(os.environ.get("DIE_AT", 0)) and context.mode == "train":
        wait_until(Path("runs/run/checkpoints/step-00000004").exists)
        os.kill(os.getpid(), signal.SIGKILL)
    return models.token_loss(output, batch)


def test_saved_at_four_and_killed_at_six():
    words = ["train", write("run.yaml"), "steps=8", "checkpoint.every=4", "--nproc", 2]
    words += ["evaluate.every=5", "task.type=test_resume:die_at"]
    command(*words, status=1, environment={"DIE_AT": "7"})
    assert records("runs/run")[-1]["step"] == 6
    with Path("runs/run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "spl')
    command(*words)
    command(*words, "--out", "unbroken")
    assert timeless(records("runs/run")) == timeless(records("unbroken"))


def test_a_run_that_never_saved_says_that_it_starts_again():
    with pytest.raises(KeyError):
        for step in oarlock.train(out="run", **FULL):
            if step.number == 5:
                raise KeyError
    found = traced(FULL, out="run")
    assert "stopped before its first checkpoint" in found.log
    assert timeless(found.records) == timeless(traced(FULL).records)


class Remembering(nn.Module):
    """State of every kind, which differs between ranks and steers the training."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, inputs):
        self.calls += 1
        inputs = inputs + self.drift.add_(inputs.mean())
        self.seen = torch.cat([self.seen, inputs[:, 0]])
        return (
            self.layers(inputs) + self.seen.mean() + self.layers[1].running_mean.sum() / self.calls
        )


class RememberingTask:
    def __init__(self):
        from torchmetrics.classification import BinaryAUROC

        self.generator = np.random.default_rng(dist.get_rank())
        self.history = {}
        self.auroc = BinaryAUROC()

    def state_dict(self):
        return {"generator": self.generator.bit_generator.state, "history": self.history}

    def load_state_dict(self, state):
        self.generator.bit_generator.state = state["generator"]
        self.history = state["history"]

    def __call__(self, output, batch):
        self.history[len(self.history)] = (
            output.detach().mean(),
            np.float32(self.generator.random()),
        )
        shift = sum(mean * float(draw) for mean, draw in self.history.values())
        self.auroc.update(output[:, 0].detach().sigmoid(), batch[0][:, 3] > 0)
        return {"loss": models.squared_error(output - shift, batch), "auroc": self.auroc}


@pytest.mark.parametrize("shard", [long(1), 2])
def test_each_ranks_own_state_comes_back(shard):
    settings = regression_settings(
        model=Remembering, task=RememberingTask, steps=5, log={"every": 5}
    )
    assert_resumes_exactly(settings, f"mesh.shard={shard}", "layout_independent=false", ranks=2)


def test_a_plateau_scheduler_and_a_stream_resume():
    plateau = {
        "type": "torch.optim.lr_scheduler:ReduceLROnPlateau",
        "patience": 0,
        "threshold": 0.9,
    }
    settings = regression_settings(steps=6, schedule=plateau, evaluate={"every": 1})
    settings["data"] = {"train": models.Streamed, "validation": models.Points(3)}
    assert len(set(assert_resumes_exactly(settings).rates)) == 3


class Counting(torch.optim.SGD):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["params"][0].data += group["count"]


def test_an_optimizer_that_keeps_state_in_its_groups():
    assert_resumes_exactly(regression_settings(optimizer=Counting, steps=5))


def _with_an_average(out, last_step, shard):
    mine = {}
    settings = regression_settings(steps=4, mesh={"shard": shard}, log={"every": 4})
    run = oarlock.train(None, "runtime.device=cpu", out=out, state={"mine": mine}, **settings)
    for step in run:
        weight = step.model[0].weight.detach()
        weight = weight.full_tensor() if shard > 1 else weight
        mine["sum"] = mine.get("sum", 0) + weight
        step.log(**{f"at_{step.number}": step.number})
        if step.number == last_step:
            break
    return mine["sum"], timeless(run.records.values())


def test_the_bodys_state_and_numbers_are_saved():
    expected = _with_an_average("unbroken", None, 1)
    on_ranks(2, _with_an_average, "run", 2, 2)
    found = _with_an_average("run", None, 1)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=1e-12)
    assert found[1] == [pytest.approx(expected[1][0])]
    assert found[1][0]["at_1"] == 1


def test_state_that_would_need_a_pickle_is_refused_at_the_start():
    with pytest.raises(oarlock.InputError, match="state/mine/where is a PosixPath"):
        oarlock.train(out="run", state={"mine": {"where": Path()}}, **FULL).finish()
    assert not Path("run").exists()


def passing_on(steps):
    yield from steps


@pytest.mark.parametrize("wrap", [iter, enumerate, passing_on])
def test_break_saves_and_an_exception_does_not(wrap):
    with pytest.raises(KeyError):
        for _ in wrap(oarlock.train(out="run", **FULL)):
            try:
                {}["missing"]
            except ValueError:
                break
    with pytest.raises(KeyError):
        for _ in wrap(oarlock.train(out="run", **FULL)):
            {}["missing"]
    assert saved_steps() == []
    for _ in wrap(oarlock.train(out="run", **FULL)):
        try:
            {}["missing"]
        except KeyError as error:
            kept = error
            break
    assert kept.__traceback__
    assert saved_steps() == [1]


def test_the_body_can_save():
    for step in oarlock.train(out="run", **FULL):
        if step.number == 5:
            step.save()
    assert saved_steps() == [5, 8]


def _break_alone(out):
    loop._BREAK_TIMEOUT_SECONDS = 0.5
    steps = iter(oarlock.train(None, "runtime.device=cpu", out=out, **FULL))
    for step in steps:
        if step.rank == 0:
            steps.close()


def test_a_rank_that_breaks_alone_is_named(tmp_path):
    with pytest.raises(
        oarlock.OarlockError, match="Rank 0 left the loop at step 1, and others did"
    ):
        on_ranks(2, _break_alone, tmp_path)


def test_only_the_trainable_parameters():
    settings = FULL | {"freeze": ["layers"], "checkpoint": {"only_trainable": True}}
    expected = traced(settings)
    first = traced(settings, "mesh.shard=2", ranks=2, out="run", last_step=3)
    manifest = json.loads(Path("run/checkpoints/step-00000003/manifest.json").read_text())
    assert not [key for key in manifest["tensors"] if "layers" in key]
    assert manifest["run"]["left_out"]["source"] == "the constructor under seed 0"
    with pytest.raises(oarlock.InputError, match=r"these now differ or are not frozen: layers\.0"):
        traced(settings, "seed=1", "resume.accept=seed", out="run")
    assert_same(joined(first, traced(settings, ranks=3, out="run")), expected, tolerance=1e-9)
