"""Parameters that the task holds outside the model are trained, saved and restored."""

import functools
import json
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.models import (
    VOCABULARY,
    Points,
    Sequences,
    Transformer,
    index_of,
    perceptron,
    regression_settings,
    token_loss,
    transformer_settings,
)
from support.processes import command, on_ranks
from support.traces import Trace, assert_same, batches_in_order, joined, reference_loop
from torch import nn

import oarlock
from oarlock.errors import InputError


def ramp(*shape):
    return nn.Parameter(torch.linspace(-0.5, 1, torch.Size(shape).numel()).view(shape))


def linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight = ramp(outputs, inputs)
    return layer


class Scaled:
    """A plain object, with a parameter that only the first samples use and one that none does."""

    def __init__(self):
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.heads = [linear(2, 2)]
        self.extra = {"early": ramp(2), "idle": ramp(3)}
        self.fixed = linear(2, 2).requires_grad_(False)

    def named(self):
        extra = {f"extra.{name}": parameter for name, parameter in self.extra.items()}
        return {"scale": self.scale, "heads.0.weight": self.heads[0].weight, **extra}

    def project(self, output, batch):
        output = self.heads[0](output) * self.scale + self.fixed.to(output.dtype)(output)
        is_early = index_of(batch[0]) < 2
        return output + is_early[:, None] * self.extra["early"] if is_early.any() else output

    def __call__(self, output, batch):
        return F.mse_loss(self.project(output, batch), batch[1])

    def predict(self, output, batch):
        return {"scaled": output * self.scale}


class Contrastive(Scaled):
    coupled = "all"

    def __call__(self, output, batch):
        logits = self.project(output, batch) @ batch[1].T
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


class Partly(Scaled):
    """From sample 6 on, the loss does not depend on the model."""

    def __call__(self, output, batch):
        is_scored = index_of(batch[0]) < 6
        total = (self.scale - batch[1]).square().sum()
        if is_scored.any():
            total = total + (output - batch[1])[is_scored].square().sum()
        return oarlock.Mean(total, len(output))


class PartlyCoupled(Partly):
    coupled = "all"


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.head = linear(VOCABULARY, VOCABULARY)

    def named(self):
        return dict(self.named_parameters())

    def forward(self, logits, batch):
        return token_loss(self.head(logits) / self.temperature, batch)["loss"]


class Joint(nn.Module):
    """The model and the task's parameters in one module, for the plain loop."""

    def __init__(self, make_model, task):
        super().__init__()
        self.model = make_model()
        self.own = nn.ParameterList(task.named().values())


def expected_trace(make_task, is_text=False, is_frozen=False, **options):
    task = make_task()

    def make_model():
        return (Transformer() if is_text else perceptron()).requires_grad_(not is_frozen)

    def loss_of(joint, batch):
        if not is_text:
            batch = [field.double() for field in batch]
        loss = task(joint.model(batch["tokens" if is_text else 0]), batch)
        return loss if isinstance(loss, torch.Tensor) else loss.total / loss.count

    batches = batches_in_order(Sequences() if is_text else Points(), 12)
    trace = reference_loop(lambda: Joint(make_model, task), batches, loss_of, 0.5, **options)
    names = {f"own.{index}": f"task.{name}" for index, name in enumerate(task.named())}
    for tensors in (*trace.weights, *trace.gradients):
        for name in list(tensors):
            tensors[names.get(name, name.removeprefix("model."))] = tensors.pop(name)
    return trace


def settings_for(task, is_text=False, **changes):
    make = transformer_settings if is_text else regression_settings
    return make(**{"task": task, "batch": {"size": 12}, "clip": 0.5, **changes})


def trace_of(settings, *overrides, out="run", last_step=None):
    trace = Trace()
    if "mesh.pipeline=2" in overrides and settings["model"] == {"type": perceptron}:
        overrides += ('plan.chain=["*"]',)
    for step in oarlock.train(None, "log.origin=false", *overrides, out=out, **settings):
        weights = step.weights()
        names = {name: name for name in weights}
        if "table.weight" in names:
            names["output.weight"] = "table.weight"
        trace.add(step.loss, step.grad_norm, step.lr, weights, step.gradients(), names)
        if step.number == last_step:
            break
    return trace


def run_cases(cases, folder):
    traces = []
    for index, (make_task, *overrides) in enumerate(cases):
        task = make_task()
        settings = settings_for(task, is_text=make_task is Tempered)
        traces.append(trace_of(settings, *overrides, out=Path(folder, str(index))))
        for name, parameter in task.named().items():
            assert torch.equal(parameter.cpu(), traces[-1].weights[-1][f"task.{name}"])
    return traces


FROZEN = 'freeze=["0", "3"]'
ONE_RANK = [
    (Scaled,),
    (Scaled, "batch.micro=5"),
    (Contrastive, "batch.micro=5"),
    (Contrastive, "batch.micro=5", FROZEN),
    (Partly, "batch.micro=3"),
    (PartlyCoupled, "batch.micro=5"),
]
TWO_RANKS = [
    (Scaled,),
    (Contrastive, "mesh.shard=2"),
    (Partly, "mesh.shard=2"),
    (Tempered, "mesh.tensor=2"),
    (Tempered, "mesh.pipeline=2", "batch.micro=3"),
]
MORE_ON_TWO_RANKS = [
    (Scaled, "mesh.shard=2", "sharding.offload=true", "batch.micro=4"),
    (Scaled, "mesh.shard=2", FROZEN),
    (Scaled, "mesh.pipeline=2", "batch.micro=4", FROZEN),
    (Contrastive, "batch.micro=4"),
    (Contrastive, "mesh.shard=2", FROZEN),
    (Contrastive, "mesh.pipeline=2", "batch.micro=4"),
    (Contrastive, "mesh.pipeline=2", "batch.micro=4", FROZEN),
    (Partly, "mesh.pipeline=2", "batch.micro=3"),
    (PartlyCoupled, "mesh.shard=2"),
    (Tempered, "mesh.pipeline=2", "batch.micro=3", "pipeline.schedule=zbv"),
]
FOUR_RANKS = [
    (Tempered, "mesh.pipeline=2", "mesh.shard=2", "batch.micro=3"),
    (Tempered, "mesh.tensor=2", "runtime.cpu.shared_memory=false"),
]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, ONE_RANK),
        (2, TWO_RANKS),
        pytest.param(2, MORE_ON_TWO_RANKS, marks=pytest.mark.long),
        pytest.param(4, FOUR_RANKS, marks=pytest.mark.long),
    ],
)
def test_gradients_are_those_of_a_plain_loop(ranks, cases, tmp_path):
    if ranks == 1:
        by_rank = [run_cases(cases, tmp_path)]
    else:
        by_rank = on_ranks(ranks, run_cases, cases, tmp_path)
    for (make_task, *overrides), found, *others in zip(cases, *by_rank, strict=True):
        print(make_task.__name__, overrides)
        assert_same(found, expected_trace(make_task, make_task is Tempered, FROZEN in overrides))
        for other in others:
            assert_same(other, found, tolerance=0)


def scaled_error(output, batch, scale):
    return F.mse_loss(output * scale, batch[1])


def closing_over(scale):
    return lambda output, batch: scaled_error(output, batch, scale)


class Prepared:
    """Makes its parameter late, and holds a layer of the model."""

    def prepare_model(self, model, facts):
        self.last = model[3]
        self.scale = nn.Parameter(torch.full((self.last.out_features,), 1.5))

    def __call__(self, output, batch):
        return scaled_error(output, batch, self.scale)


class Replacing:
    """Its `load_state_dict` assigns a plain tensor in place of the parameter."""

    def __init__(self):
        self.scale = torch.full((2,), 1.5, requires_grad=True)

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]

    def __call__(self, output, batch):
        return scaled_error(output, batch, self.scale)


@pytest.mark.long
def test_every_way_to_hold_a_parameter_trains_and_resumes_alike():
    def scale():
        return nn.Parameter(torch.full((2,), 1.5))

    makers = [
        Prepared,
        Replacing,
        lambda: functools.partial(scaled_error, scale=scale()),
        lambda: closing_over(scale()),
    ]
    expected = trace_of(settings_for(Prepared()))
    assert list(expected.weights[0]) == ["0.weight", "0.bias", "3.weight", "3.bias", "task.scale"]
    assert not torch.equal(expected.weights[1]["task.scale"], expected.weights[2]["task.scale"])
    for index, make in enumerate(makers):
        first = trace_of(settings_for(make()), out=f"run{index}", last_step=1)
        rest = trace_of(settings_for(make()), out=f"run{index}")
        assert_same(joined(first, rest), expected, tolerance=0)


class WithTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.task = perceptron()

    def forward(self, inputs):
        return self.task(inputs)


def test_settings_select_the_parameters_by_name():
    groups = [{"match": ["task.scale"], "lr": 0.0}]
    settings = settings_for(Scaled(), parameter_groups=groups, freeze=["task.heads"])
    trace = trace_of(settings, "lora.rank=2")
    assert trace.weights[-1]["task.scale"] == 1.5
    assert trace.gradients[-1]["task.scale"] != 0
    assert trace.gradients[0]["task.heads.0.weight"] is None
    assert not torch.equal(trace.weights[0]["task.extra.early"], ramp(2).double())

    trace = trace_of(settings_for(Scaled(), model=WithTask, freeze=["task"]), out="named")
    assert trace.gradients[0]["task.0.weight"] is None
    assert trace.weights[0]["task_.scale"] != 1.5


def stateful_settings(**changes):
    return settings_for(
        {"type": Scaled},
        steps=4,
        optimizer={"type": "adamw", "lr": 0.05},
        ema={"decay": 0.5},
        **{"data.validation": {"type": Points, "size": 12}},
        **changes,
    )


@pytest.mark.long
def test_a_saved_run_is_evaluated_and_exported_with_its_averages():
    task = Scaled()
    run = oarlock.train(None, out="run", **stateful_settings() | {"task": task})
    for step in run:
        with step.using("ema"):
            average = task.scale.item()
        assert average != task.scale.item()
        loss = step.evaluate()["loss"]

    trace_of(stateful_settings(), out="saved")
    assert json.loads(command("eval", "saved", "--json").stdout)["loss"] == pytest.approx(
        loss, rel=1e-12
    )
    oarlock.export("saved", "export")
    assert load_file("export/model.safetensors").keys() == perceptron().state_dict().keys()
    warm = trace_of(stateful_settings(init_from={"path": "saved", "optimizer": True}), out="warm")
    assert warm.weights[0]["task.scale"].item() == pytest.approx(1.5, abs=0.06)


class Unseeded(Scaled):
    def __init__(self):
        super().__init__()
        self.scale.data += torch.distributed.get_rank()


def resume_on_ranks(folder):
    settings = stateful_settings()
    unbroken = trace_of(settings | {"task": {"type": Unseeded}}, out=folder / "unbroken")
    first = trace_of(settings, "mesh.pipeline=2", out=folder / "run", last_step=1)
    return unbroken, first, trace_of(settings, "mesh.shard=2", out=folder / "run", last_step=2)


@pytest.mark.long
def test_a_run_resumes_on_other_layouts(tmp_path):
    expected = trace_of(stateful_settings(), out=tmp_path / "expected")
    for unbroken, *_ in (by_rank := on_ranks(2, resume_on_ranks, tmp_path)):
        assert_same(unbroken, expected)
    rest = trace_of(stateful_settings(), out=tmp_path / "run")
    assert_same(joined(*by_rank[0][1:], rest), expected)


class Spiking(Scaled):
    def __call__(self, output, batch, context):
        return super().__call__(output, batch) * (torch.nan if context.step in (3, 4) else 1)


@pytest.mark.long
def test_a_rollback_takes_the_parameters_back():
    def last_weights(out, guard):
        settings = settings_for(Spiking(), steps=6, optimizer={"type": "muon"}, guard=guard)
        return trace_of(settings, "checkpoint.every=1", out=out).weights[-1]

    rolled = last_weights("rolled", {"rollback": 2, "most_skipped": 2})
    skipped = last_weights("skipped", {"pass_over": [2, 3, 4]})
    torch.testing.assert_close(rolled, skipped, rtol=0, atol=0)


def with_experts():
    return nn.Sequential(nn.Linear(5, 4), oarlock.nn.MixtureOfExperts(4, 6, 4), nn.Linear(4, 2))


class Attending(nn.Module):
    plan: ClassVar = {"sequence_fields": ["tokens", "labels"]}

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 4)
        self.attend = oarlock.nn.Attention(causal=True)
        self.output = nn.Linear(4, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)[:, None]
        return self.output(self.attend(x, x, x)[:, 0])


def run_with_muon(model, folder, *overrides):
    is_text = model is Attending
    settings = settings_for(Tempered() if is_text else Scaled(), is_text, model=model)
    groups = [{"match": ["task.head*"], "orthogonal": True}]
    settings |= {"optimizer": {"type": "muon"}, "parameter_groups": groups}
    return trace_of(settings, *overrides, out=folder)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "overrides"),
    [(with_experts, ["mesh.shard=2", "mesh.expert=2"]), (Attending, ["mesh.context=2"])],
)
def test_muon_updates_them_on_the_expert_and_context_axes(model, overrides, tmp_path):
    found, _ = on_ranks(2, run_with_muon, model, tmp_path / "two", *overrides)
    assert_same(found, run_with_muon(model, tmp_path / "one"), tolerance=1e-10)


@pytest.mark.long
def test_the_commands_take_a_task_with_parameters():
    task = Scaled()
    for step in oarlock.train(None, out="run", **stateful_settings() | {"task": task}):
        with step.using("ema"), torch.no_grad():
            expected = step.model(Points(12).inputs.double()) * task.scale
    trace_of(stateful_settings(), out="saved")
    command("predict", "saved", "--to", "out.jsonl")
    found = [json.loads(line)["scaled"] for line in Path("out.jsonl").read_text().splitlines()]
    torch.testing.assert_close(torch.tensor(found, dtype=torch.float64), expected)
    command("check", "saved/config.yaml", "mesh.shard=2")
    command("plan", "saved/config.yaml", "--devices", 2, 'plan.chain=["*"]')


class Late:
    def __call__(self, output, batch):
        self.scale = getattr(self, "scale", nn.Parameter(output.new_ones(())))
        return scaled_error(output, batch, self.scale)


def test_a_parameter_that_no_optimizer_could_hold_is_refused():
    with pytest.raises(InputError, match="made scale after the optimizer was built"):
        trace_of(settings_for(Late()))
    task = Scaled()
    task.heads = [nn.LazyLinear(2)]
    with pytest.raises(InputError, match=r"task\.heads\.0\.weight.* has no values"):
        trace_of(settings_for(task), out="lazy")
