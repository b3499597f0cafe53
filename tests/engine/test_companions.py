"""Frozen models beside the one in training."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.marks import long
from support.models import (
    Points,
    Sequences,
    Transformer,
    perceptron,
    regression_settings,
    transformer_settings,
)
from support.processes import on_ranks
from support.traces import assert_same, batches_in_order, reference_loop, traced
from torch import nn

import oarlock
from oarlock.text import Decoder

TEACHER = {"type": Transformer, "width": 8, "depth": 3, "dropout": 0.5, "tied": False}


def saved(model, seed=5, file="teacher.safetensors"):
    torch.manual_seed(seed)
    model = model()
    save_file(model.state_dict(), file)
    return model.double().eval()


def teacher():
    return Transformer(8, 3, 0.5, tied=False)


def divergence(logits, taught):
    return F.cross_entropy(logits.flatten(0, 1), taught.flatten(0, 1).softmax(-1))


def distil(logits, batch, context):
    taught = context.companions["teacher"](batch["tokens"])
    assert not taught.requires_grad
    return divergence(logits, taught)


def distilling(**changes):
    companions = {"teacher": {"model": TEACHER, "init_from": "teacher.safetensors"}}
    validation = {"data.validation": Sequences(2, seed=1)}
    return transformer_settings(task=distil, companions=companions, **validation, **changes)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["batch.micro=5"]),
        (3, ["mesh.shard=3", "batch.micro=2", "companions.teacher.meta_device=true"]),
        long(4, ["mesh.shard=2", "mesh.tensor=2"]),
    ],
)
def test_a_teacher_gives_what_it_would_in_a_plain_loop(ranks, overrides, tmp_path):
    plain = saved(teacher)

    def loss(model, batch):
        return divergence(model(batch["tokens"]), plain(batch["tokens"]).detach())

    settings = distilling(**{"companions.teacher.init_from": tmp_path / "teacher.safetensors"})
    found = traced(settings, *overrides, ranks=ranks, out=tmp_path / "run")
    assert_same(found, reference_loop(Transformer, batches_in_order(Sequences(), 12), loss))
    assert found.records[-1]["samples"] == 2
    manifest = json.loads(next((tmp_path / "run").glob("checkpoints/*/manifest.json")).read_text())
    assert "layers.1." in str(manifest) and "layers.2." not in str(manifest)
    oarlock.export(tmp_path / "run", "export")
    assert load_file("export/model.safetensors").keys() == Transformer().state_dict().keys()


def stay_near(logits, batch, context):
    return (logits - context.companions["start"](batch["tokens"]) + 1).square().mean()


class Unlabelled(Sequences):
    def __getitem__(self, index):
        return {"tokens": self.tokens[index]}


@pytest.mark.parametrize("axis", ["context", "expert"])
def test_a_copy_of_the_model_follows_it_on_other_axes(axis):
    model = {"type": Decoder, "vocabulary": 14, "length": 12, "width": 16, "depth": 1, "experts": 2}
    changes = {"task": stay_near, "companions": {"start": {}}, "data.train": Unlabelled}
    settings = transformer_settings(model=model, **changes)
    found = traced(settings, f"mesh.{axis}=2", ranks=2)
    assert found.losses[0] == pytest.approx(1) and found.losses[1] < 0.999
    assert_same(found, traced(settings))


class Judge(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))

    def features(self, x):
        return self.blocks[1](self.blocks[0](self.first(x)))


def perceptual(output, batch, context):
    judge = context.companions["judge"]
    wanted = judge.blocks[1](judge.blocks[0](judge.first(batch[1])))
    return (judge.features(output) - wanted).sum(0).square().sum() / 8


perceptual.coupled = "all"


def test_gradients_pass_through_a_method_of_a_sharded_companion(tmp_path):
    judge = saved(Judge).requires_grad_(False)

    def loss(model, batch):
        output = model(batch[0].double())
        wanted = judge.features(batch[1].double())
        return (judge.features(output) - wanted).sum(0).square().sum() / 8

    companions = {"judge": {"model": Judge, "init_from": tmp_path / "teacher.safetensors"}}
    settings = regression_settings(task=perceptual, companions=companions)
    expected = reference_loop(perceptron, batches_in_order(Points(), 8), loss)
    assert_same(traced(settings, "mesh.shard=2", ranks=2), expected)


def _held_by_this_rank(out, precision, run_precision):
    seen = {}

    def look(logits, batch, context):
        companion = context.companions["teacher"]
        taught = companion(batch["tokens"])
        weights = [getattr(p, "_local_tensor", p) for p in companion.parameters()]
        seen.update(size=sum(w.numel() for w in weights), stored={w.dtype for w in weights})
        seen.update(given=taught.dtype, training=companion.training)
        return divergence(logits, taught)

    companions = {"teacher": {"model": TEACHER, "precision": precision}}
    settings = transformer_settings(task=look, companions=companions, precision=run_precision)
    oarlock.train(None, "mesh.shard=2", "steps=1", out=out, **settings).finish()
    return seen


@pytest.mark.parametrize(
    ("precision", "run_precision", "stored", "given"),
    [
        ("bf16", "fp32", torch.bfloat16, torch.float32),
        ("fp32", "bf16", torch.float32, torch.float32),
    ],
)
def test_it_is_sharded_and_has_a_precision_of_its_own(
    precision, run_precision, stored, given, tmp_path
):
    half = sum(parameter.numel() for parameter in teacher().parameters()) // 2
    for seen in on_ranks(2, _held_by_this_rank, tmp_path / "run", precision, run_precision):
        assert seen == {"size": half, "stored": {stored}, "given": given, "training": False}


def test_a_model_given_as_an_object_is_copied():
    settings = {"task": stay_near, "companions": {"start": {}}}
    torch.manual_seed(0)
    found = traced(transformer_settings(model=Transformer(), **settings))
    assert_same(found, traced(transformer_settings(**settings)))


def test_a_resume_notices_other_weights():
    saved(teacher)
    traced(distilling(), out="run", last_step=1)
    saved(teacher, seed=6)
    with pytest.raises(oarlock.InputError, match=r"teacher does not have the weights that it had"):
        traced(distilling(), out="run")
    assert len(traced(distilling(), "resume.accept=companions", out="run").losses) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "companions.teacher.init_from=gone.safetensors",
            "companions.teacher: init_from: there is no",
        ),
        ("companions.teacher.model.width=4", "companions.teacher: init_from: .* does not fit"),
        ("companions.teacher.model.widht=4", "companions.teacher.model.widht: .* 'width'"),
        ("companions.teacher.precison=bf16", "Did you mean 'companions.teacher.precision'"),
        ("companions.teacher=null", "no companion 'teacher'"),
    ],
)
def test_mistakes_are_named(override, message):
    saved(teacher)
    with pytest.raises(oarlock.InputError, match=message):
        traced(distilling(), override)


def test_one_that_cannot_be_tried_for_an_axis_is_named():
    settings = transformer_settings(companions={"judge": {"model": Judge}})
    with pytest.raises(oarlock.OarlockError, match=r"companions\.judge: .*'nothing'"):
        traced(settings, "mesh.tensor=2", ranks=2)
