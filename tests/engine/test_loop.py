"""The loop from Python, and the run folder."""

import gc
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import models
from support.files import write
from support.models import regression_settings
from support.processes import on_ranks, records

import oarlock


def _log_from_the_body(out):
    settings = regression_settings(
        steps=4, log={"every": 2}, **{"data.validation": models.Points(3)}
    )
    for step in oarlock.train(None, "runtime.device=cpu", out=out, **settings):
        step.log(number=step.number, ranks=oarlock.Sum(1), largest=step.model[0].bias.max())
        if step.number == 1:
            step.log({"a/b": "[red]plain\x1b[0m"}, picture=torch.linspace(0, 1, 24).view(3, 2, 4))
            early = step.evaluate()
    return early


def test_the_body_logs_and_evaluates(tmp_path):
    first, second = on_ranks(2, _log_from_the_body, tmp_path)
    assert first == second == records(tmp_path)[0]
    assert [(r["number"], r["ranks"]) for r in records(tmp_path, "train")] == [(2, 4), (4, 4)]
    assert (tmp_path / "outputs/a_b-00000001.txt").read_text() == "[red]plain\x1b[0m"
    with Image.open(tmp_path / "outputs/picture-00000001.png") as picture:
        assert (picture.size, picture.getpixel((0, 0))) == ((4, 2), (0, 89, 177))


def test_text_reaches_the_terminal_as_text(capsys):
    for step in oarlock.train(out="run", **regression_settings(steps=1)):
        step.log(note="[red]plain\x1b[0m :smile: %s")
    assert "[red]plain\ufffd[0m :smile: %s" in capsys.readouterr().out


def test_a_record_is_on_disk_as_soon_as_it_is_made():
    for step in oarlock.train(out="run", **regression_settings()):
        assert [record["step"] for record in records("run")] == list(range(1, step.number))


class Sampling:
    def __init__(self):
        self.calls = []

    def __call__(self, output, batch):
        return models.squared_error(output, batch)

    def sample(self, model, context):
        self.calls.append((context.step, context.mode, model.training, torch.is_grad_enabled()))
        return {"text": "sampled", "score": 0.5}

    def finish(self):
        self.calls.append("finish")


def test_a_task_samples_and_finishes():
    task = Sampling()
    last = oarlock.train(
        out="run", **regression_settings(task=task, evaluate={"every": 2})
    ).finish()
    assert task.calls == [(2, "predict", False, False), (3, "predict", False, False), "finish"]
    assert last["validation"] == {"step": 3, "split": "validation", "score": 0.5}
    assert Path("run/outputs/text-00000002.txt").read_text() == "sampled"


def test_a_model_object_is_trained_in_place_and_keeps_its_modes():
    model = models.perceptron()
    before = model[0].weight.detach().clone()
    settings = regression_settings(model=model, evaluate={"every": 1})
    for step in oarlock.train(out="run", **settings, **{"data.validation": models.Points(2)}):
        assert step.model is model
        assert (model.training, model[2].training) == (True, step.number == 1)
        model[2].eval()
    assert not torch.equal(model[0].weight.float().cpu(), before)


def test_the_process_is_put_back_after_a_break_or_an_error():
    threads = torch.get_num_threads()
    settings = regression_settings(deterministic=True, runtime={"threads": threads + 1})
    for _ in oarlock.train(out="first", **settings):
        inside = (
            gc.isenabled(),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        )
        break
    with pytest.raises(KeyError):
        for _ in oarlock.train(out="first", overwrite=True, **settings):
            raise KeyError
    assert inside == (False, threads + 1, True)
    assert (gc.isenabled(), torch.get_num_threads()) == (True, threads)
    assert not torch.are_deterministic_algorithms_enabled()


def test_garbage_is_collected_at_fixed_steps():
    collected = []
    settings = regression_settings(steps=7, runtime={"collect_garbage_every": 3})
    for _ in oarlock.train(out="run", **settings):
        collected.append(sum(generation["collections"] for generation in gc.get_stats()))
    assert [count - collected[0] for count in collected] == [0, 1, 1, 2, 2, 2, 3]


def test_a_run_that_is_never_iterated_warns():
    with pytest.warns(UserWarning, match="has trained nothing"):
        oarlock.train(**regression_settings())


def test_overwrite_deletes_only_what_a_run_wrote_and_only_when_the_new_one_starts():
    oarlock.train(out="run", **regression_settings()).finish()
    write("run/outputs/notes.txt", "mine")
    with pytest.raises(oarlock.InputError, match="forward takes"):
        settings = regression_settings(**{"data.train": models.Sequences()})
        oarlock.train(out="run", overwrite=True, **settings).finish()
    assert len(records("run")) == 3
    oarlock.train(out="run", overwrite=True, **regression_settings(steps=1)).finish()
    assert len(records("run")) == 1
    assert Path("run/outputs/notes.txt").read_text() == "mine"


def test_a_folder_with_the_users_own_settings_is_not_a_run_folder(tmp_path):
    Path("config.yaml").write_text("mine: true")
    with pytest.raises(oarlock.InputError, match="not a run folder"):
        oarlock.train(out=".", overwrite=True, **regression_settings()).finish()
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_failure_is_in_the_log():
    with pytest.raises(ZeroDivisionError):
        oarlock.train(out="run", **regression_settings(task=lambda output, batch: 1 / 0)).finish()
    assert "ZeroDivisionError" in Path("run/train.log").read_text()


def _change_a_weight_after_running_the_model(out, shard):
    settings = regression_settings(mesh={"shard": shard}, plan={"blocks": []})
    for step in oarlock.train(None, "runtime.device=cpu", out=out, **settings):
        with torch.no_grad():
            step.model(torch.ones(1, 5, dtype=torch.float64))
            step.model[0].weight.clamp_(-0.1, 0.1)
    return step.loss


def test_the_bodys_change_to_a_shard_lasts():
    expected = _change_a_weight_after_running_the_model("whole", 1)
    assert (
        on_ranks(2, _change_a_weight_after_running_the_model, "shards", 2)
        == [pytest.approx(expected)] * 2
    )


def test_thawing_a_weight_is_refused():
    with pytest.raises(oarlock.OarlockError, match=r"0\.weight, 0\.bias was frozen at the start"):
        for step in oarlock.train(out="run", **regression_settings(freeze="0")):
            step.model.requires_grad_(True)


def test_a_frozen_part_that_was_put_in_evaluation_mode_stays_in_it():
    model = models.perceptron().eval()
    for step in oarlock.train(out="run", **regression_settings(model=model, freeze="0", steps=1)):
        assert [layer.training for layer in step.model] == [False, True, True, True]
