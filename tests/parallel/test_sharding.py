"""Sharding takes any module: whatever a model or a task does with the weights, and wherever."""

import tempfile
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.processes import on_ranks, records
from support.traces import Trace, assert_same, batches_in_order, reference_loop
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import oarlock

WIDTH = 5  # Two ranks get shards of unequal sizes.


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.second = nn.Linear(WIDTH, WIDTH)

    def embed(self, x):
        return Scale.apply(self.first(x), self.second.bias)

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


class Net(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 2)

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x))


class Task:
    def prepare_model(self, model, facts):
        self.model = model

    def extra(self, output, x):
        return 0

    def __call__(self, output, batch):
        return F.mse_loss(output, batch[1]) + 0.1 * self.extra(output, batch[0])


def squares(tensors):
    return sum(tensor.square().sum() for tensor in tensors)


# Models.


class PartsFromOutside(Net):
    def forward(self, x):
        early, middle, late = self.blocks
        x = late.embed(self.stem(x)) + F.linear(x, middle.first.weight.T)
        x = late(middle.forward(early(early(x))))
        return self.head(early.second(x))


class Reparametrized(Net):
    def forward(self, x, is_inner=False):
        if is_inner:
            return super().forward(x)
        halved = {name: weight / 2 for name, weight in self.named_parameters()}
        x = functional_call(self.blocks[0], {"first.weight": self.stem.weight * 3}, (x,))
        x = functional_call(self.blocks[1], dict(self.blocks[2].named_parameters()), (x,))
        x = functional_call(self.blocks[2].first, {"bias": self.stem.bias}, (x,))
        return functional_call(self, halved, (x, True)) + super().forward(x)


class Forces(Net):
    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            energy = self.head(self.features(x)).tanh().sum()
            (forces,) = torch.autograd.grad(energy, x, create_graph=self.training)
        return forces[:, :2]


class Transformed(Net):
    def forward(self, x):
        jacobian = torch.func.vmap(torch.func.jacrev(self.blocks[0]))(x)
        _, tangent = torch.func.jvp(self.blocks[1], (x,), (torch.ones_like(x),))
        weights = dict(self.blocks[2].named_parameters())
        slopes = torch.func.grad(lambda w: squares(w.values()))(weights)
        return super().forward(jacobian.sum(1) + tangent + slopes["first.bias"])


class PenaltyInForward(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1].first.weight = self.blocks[0].first.weight
        self.blocks[2].first.bias.register_hook(lambda gradient: gradient * 2)
        self.listed = [self.blocks[2].second.weight]

    def forward(self, x):
        return super().forward(x) + 0.01 * squares([*self.parameters(), *self.listed])


class KeepsALoss(Block):
    def forward(self, x):
        output = super().forward(x)
        self.loss = self.first(output).square().mean(1, keepdim=True)
        return output, self.second.weight


class SideOutputs(Net):
    block = KeepsALoss

    def forward(self, x):
        for block in self.blocks:
            x, weight = block(x)
            x = x @ weight
        return self.head(x) + sum(block.loss for block in self.blocks)


class Normalised(Net):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.blocks[0].first)
        parametrizations.orthogonal(self.blocks[1].first)
        parametrizations.spectral_norm(self.blocks[2].first).parametrizations.eval()

    def train(self, mode=True):
        return self  # The power iteration stays off, so that it does not count the passes.

    def forward(self, x):
        return super().forward(self.blocks[0].first(x) @ self.blocks[2].first.weight)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, scale=1):
        return self.linear(self.lstm(x[:, None])[0][:, 0]) * scale


class CheckpointedParts(Net):
    block = Recurrent

    def forward(self, x):
        early, middle, late = self.blocks
        x = checkpoint(early.linear, self.stem(x), use_reentrant=self.training)
        x = checkpoint(late.linear, middle.lstm(x[:, None])[0][:, 0], use_reentrant=False)
        return super().forward(early(x, middle.linear.bias))


class Clamped(Block):
    def forward(self, x):
        self.first.weight.data.clamp_(-0.2, 0.2)
        self.second.weight.data = self.second.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


class Writes(Net):
    block = Clamped

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, WIDTH, max_norm=1.0)

    def forward(self, x):
        with torch.no_grad():
            self.blocks[1].first.bias.clamp_(min=0)
        return super().forward(x + self.table(models.index_of(x)))


class DropsLayers(Net):
    """The blocks that run depend on the step, which the samples' indices show."""

    def forward(self, x):
        step = int(models.index_of(x)[0]) // 8
        x = self.stem(x)
        for index in [(0, 2), (1,), (0, 1, 2), ()][step % 4]:
            x = self.blocks[index](x)
        return self.head(x)


class UsesSkips(Block):
    def forward(self, x, skips):
        skips.append(super().forward(x + skips[-1]).sin())
        return x * skips[-1]


class HandsOnAList(Net):
    block = UsesSkips

    def forward(self, x):
        skips = [self.stem(x)]
        for block in self.blocks:
            x = block(x, skips=skips)
        return self.head(x + sum(skips))


class UpdatesState(Block):
    def forward(self, state):
        state["x"] = super().forward(state["x"])
        state["notes"].depth = state["notes"].depth + state["x"].mean(1, keepdim=True).square()
        return state if state["is_returned"] else None


class HandsOnADict(Net):
    block = UpdatesState

    def forward(self, x):
        state = {"x": self.stem(x), "notes": types.SimpleNamespace(depth=0)}
        for index, block in enumerate(self.blocks):
            state["is_returned"] = index == 1
            block(state)
        return self.head(state["x"]) + state["notes"].depth


# Tasks.


class Penalty(Task):
    def prepare_model(self, model, facts):
        self.model = model
        self.kept = list(model.blocks[1].parameters())
        self.exempt = {id(model.stem.bias), id(model.blocks[0].first.bias)}
        self.found_later = None

    def extra(self, output, x):
        if self.found_later is None:
            self.found_later = self.model.blocks[2].first.weight
        decayed = [p for p in self.model.parameters() if id(p) not in self.exempt]
        return squares([*decayed, *self.kept, self.found_later, self.model.head.weight])


class OnlyPenalty(Task):
    def __call__(self, output, batch):
        return squares(self.model.blocks[1].parameters())


class CallsAgain(Task):
    def extra(self, output, x):
        before = self.model.blocks[1].first(x).square().mean()
        again = self.model(output.repeat(1, 3)[:, :WIDTH])
        with torch.no_grad():
            teacher = functional_call(
                self.model, {name: w * 0.9 for name, w in self.model.state_dict().items()}, (x,)
            )
        return before + F.mse_loss(again, teacher) + self.model.blocks[0](x).square().mean()


class GradientPenalty(Task):
    def extra(self, output, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (direction,) = torch.autograd.grad(self.model(x).sum(), x)
            (slope,) = torch.autograd.grad(self.model(x + direction).sum(), x, create_graph=True)
        return slope.square().mean()


class InnerLoop(Task):
    """Adapts the weights to a fixed support set, as MAML does, and scores the adapted model."""

    def extra(self, output, x):
        support = torch.eye(WIDTH, dtype=x.dtype)
        weights = dict(self.model.named_parameters())
        with torch.enable_grad():
            loss = self.model(support).square().mean()
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        fast = {n: w - 0.1 * slope for (n, w), slope in zip(weights.items(), slopes, strict=True)}
        slopes = torch.func.grad(lambda w: functional_call(self.model, w, (support,)).sum())(fast)
        faster = {name: weight - 0.01 * slopes[name] for name, weight in fast.items()}
        return functional_call(self.model, faster, (x,)).square().mean()


class CoupledPenalty(Penalty):
    coupled = "all"

    def extra(self, output, x):
        return super().extra(output, x) + (output @ output.T).logsumexp(1).mean()


CASES = {
    "parts from outside": (PartsFromOutside, Task),
    "functional_call": (Reparametrized, Task),
    "forces": (Forces, Task),
    "transforms": (Transformed, Task),
    "penalty in forward": (PenaltyInForward, Task),
    "side outputs": (SideOutputs, Task),
    "parametrizations": (Normalised, Task),
    "checkpointed parts": (CheckpointedParts, Task),
    "writes": (Writes, Task),
    "layer drop": (DropsLayers, Task),
    "a list argument": (HandsOnAList, Task),
    "a dict argument": (HandsOnADict, Task),
    "penalty": (Net, Penalty),
    "only a penalty": (Net, OnlyPenalty),
    "calls again": (Net, CallsAgain),
    "gradient penalty": (Net, GradientPenalty),
    "inner loop": (Net, InnerLoop),
    "coupled penalty": (Net, CoupledPenalty),
}
# PyTorch cannot differentiate compiled code twice.
COMPILABLE = ["parts from outside", "functional_call", "transforms", "side outputs", "writes"]
VALIDATION = models.Points(8, seed=1)


def settings_of(model, task):
    return models.regression_settings(
        model={"type": model},
        task={"type": task},
        evaluate={"every": 3},
        **{"data.validation": VALIDATION, "runtime.device": "cpu", "log.origin": False},
    )


def reference(model_class, task_class):
    """Returns the trace of a plain loop, and the validation loss after it."""
    task = task_class()

    def make_model():
        model = model_class()
        task.prepare_model(model, {})
        return model

    def loss_of(model, batch):
        batch = [item.double() for item in batch]
        return task(model(batch[0]), batch)

    trace = reference_loop(make_model, batches_in_order(models.Points(), 8), loss_of)
    with torch.no_grad():
        return trace, loss_of(task.model.eval(), default_collate(list(VALIDATION))).item()


def _train(out, settings, overrides, between_steps=lambda step: None):
    trace = Trace()
    for step in oarlock.train(None, *overrides, out=out, **settings):
        weights = step.weights()
        names = step._trainer.model.state.names
        sizes = step._trainer.model.parameter_sizes
        names = {n: first for n, first in names.items() if first in sizes}
        trace.add(step.loss, step.grad_norm, step.lr, weights, step.gradients(), names)
        between_steps(step)
    return trace


def _train_cases(folder, cases, overrides):
    return [_train(folder / case, settings_of(*CASES[case]), overrides) for case in cases]


def assert_cases_equal_one_process(cases, layout, ranks=2, tolerance=1e-11):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        traces, *_ = on_ranks(ranks, _train_cases, folder, cases, layout.split())
        for case, found in zip(cases, traces, strict=True):
            expected, validation_loss = reference(*CASES[case])
            try:
                assert_same(found, expected, tolerance)
                (record,) = records(folder / case, "validation")
                assert record["loss"] == pytest.approx(validation_loss, rel=tolerance)
            except AssertionError as error:
                error.add_note(f"The case is '{case}'.")
                raise


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "mesh.shard=2"),
        pytest.param(2, "mesh.shard=2 batch.micro=2", marks=pytest.mark.long),
        pytest.param(2, "mesh.shard=2 recompute=true", marks=pytest.mark.long),
        pytest.param(2, "mesh.shard=2 plan.blocks=[]", marks=pytest.mark.long),
        pytest.param(1, "sharding.offload=true", marks=pytest.mark.long),
        pytest.param(
            4, "mesh.shard=2 batch.micro=1 sharding.keep_gathered=true", marks=pytest.mark.long
        ),
    ],
)
def test_any_use_of_the_weights_equals_one_process(ranks, layout):
    assert_cases_equal_one_process(list(CASES), layout, ranks)


def test_a_recomputed_block_finds_its_arguments_as_they_were():
    cases = ["a list argument", "a dict argument"]
    assert_cases_equal_one_process(cases, "recompute=true", ranks=1)


@pytest.mark.long
def test_compiled_blocks_take_the_same_uses():
    assert_cases_equal_one_process(COMPILABLE, "mesh.shard=2 compile=true")


@pytest.mark.long
def test_weights_that_are_gathered_in_16_bits_take_the_same_uses():
    cases = ["parts from outside", "penalty", "calls again", "writes"]
    layout = "mesh.shard=2 batch.micro=2 precision=bf16 sharding.gather_in=compute"
    assert_cases_equal_one_process(cases, layout, tolerance=0.05)


class Chained(Net):
    plan = {"chain": ["stem", "blocks.*", "head"]}  # noqa: RUF012


class LastStagePenalty(Task):
    def extra(self, output, x):
        return squares([*self.model.blocks[2].parameters(), self.model.head.weight])


@pytest.mark.long
def test_the_task_uses_the_weights_of_a_pipelines_last_stage(tmp_path):
    layout = ["mesh.shard=2", "mesh.pipeline=2"]
    found, *_ = on_ranks(4, _train, tmp_path, settings_of(Chained, LastStagePenalty), layout)
    assert_same(found, reference(Chained, LastStagePenalty)[0])


class ReadsShapes(Net):
    def forward(self, x):
        sizes = [p.numel() for p in self.parameters() if p.requires_grad and p.is_floating_point()]
        weight = self.blocks[2].first.weight
        x = x.to(weight.device, weight.dtype) + weight.new_zeros(weight.shape[0])
        return super().forward(x) / len(sizes)


class Watched(Block):
    """Notes how many blocks have their weights in memory whenever one runs."""

    weights = {}  # noqa: RUF012
    counts = []  # noqa: RUF012

    def forward(self, x):
        self.weights[self] = self.second.weight
        self.counts.append(sum(w.untyped_storage().size() > 0 for w in self.weights.values()))
        return super().forward(x)


def _most_blocks_in_memory(folder):
    found = []
    for model in (ReadsShapes, PenaltyInForward, PartsFromOutside):
        Watched.weights.clear()
        Watched.counts.clear()
        model.block = Watched
        _train(folder / model.__name__, settings_of(model, Task), ["mesh.shard=2"])
        found.append(max(Watched.counts))
    return found


def test_only_blocks_that_are_in_use_stay_gathered(tmp_path):
    assert on_ranks(2, _most_blocks_in_memory, tmp_path)[0] == [1, 1, 3]


def _abandon_passes(step):
    model = step._trainer.model
    x = torch.ones(2, WIDTH, dtype=torch.float64)

    def fail(*_):
        raise KeyError

    with model.gradients.training_pass(is_first=True, is_last=False):
        loss = model.module(x).sum()
        with model.gradients.backward_pass(loss):
            loss.backward()
    for failing in (model.module.blocks[2].first, model.module.head):
        with (
            failing.register_forward_hook(fail),
            pytest.raises(KeyError),
            model.gradients.training_pass(is_first=False, is_last=False),
        ):
            model.module(x)
        model.gradients.abandon_pass()
        assert all(hasattr(weight, "placements") for weight in model.module.parameters())


def _train_with_abandoned_passes(out):
    settings = settings_of(PartsFromOutside, Task)
    return _train(out, settings, ["mesh.shard=2", "batch.micro=1"], _abandon_passes)


def test_an_abandoned_step_leaves_no_trace(tmp_path):
    found, *_ = on_ranks(4, _train_with_abandoned_passes, tmp_path)
    assert_same(found, reference(PartsFromOutside, Task)[0])


class Codebook(Net):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.mean)


def _write_samples_to_a_weight(folder):
    settings = settings_of(Codebook, Task)
    allowed = _train(folder / "allowed", settings, ["mesh.shard=2", "layout_independent=false"])
    assert allowed.weights[-1]["mean"].all()
    _train(folder / "refused", settings, ["mesh.shard=2"])


def test_a_write_that_depends_on_the_samples_is_refused(tmp_path):
    with pytest.raises(oarlock.OarlockError, match=r"(?s)mean.*layout_independent: false"):
        on_ranks(2, _write_samples_to_a_weight, tmp_path)
    assert records(tmp_path / "allowed")


class CoupledCalls(CallsAgain):
    coupled = "all"


@pytest.mark.long
@pytest.mark.parametrize("task", [Penalty, CoupledCalls])
def test_a_rank_without_samples_joins_a_task_that_uses_the_weights(tmp_path, task):
    settings = settings_of(Net, task) | {"data.validation": models.Points(9)}
    found, _ = on_ranks(2, _train, tmp_path, settings, ["mesh.shard=2", "batch.micro=2"])
    assert_same(found, reference(Net, task)[0])
    assert records(tmp_path, "validation")
