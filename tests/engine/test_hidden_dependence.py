"""Code that only some batches expose, or that a trial's own passes break, equals a plain loop."""

import copy
import dataclasses
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import ordinary
from support.marks import long
from support.ordinary import Net, Samples, assert_equal_runs, settings_of, squared_error
from support.traces import assert_same, joined, plain_loop, traced
from torch import nn
from torch.utils.data import default_collate

import oarlock

STEPS = 4


def without_labels(*rows, column=slice(None)):
    """Returns samples that have all their labels, apart from those in these rows of a column."""
    data = Samples(unlabelled=(), uniform=40)
    for each in rows:
        data.labels[each, column] = -100
    return data


def given(model=ordinary.chain, task=squared_error, data=None, **changes):
    settings = settings_of([], task, steps=STEPS, model=model, **changes)
    settings["data"] = {"train": data or Samples(), "shuffle": False}
    return settings


def assert_right_and_resumable(model, task, data, ranks, layout):
    settings = given(model, task, data)
    found = traced(settings, *layout.split(), ranks=ranks)
    assert_same(found, plain_loop(model, data, task, 8, STEPS))
    before = traced(settings, *layout.split(), ranks=ranks, out="run", last_step=2)
    after = traced(settings, *layout.split(), ranks=ranks, out="run")
    assert_same(joined(before, after), found, tolerance=0)
    return found


# Means


def _detection_total(output, batch):
    is_positive = batch[2] >= 0
    total = F.binary_cross_entropy_with_logits(
        output[..., 0], is_positive.double(), reduction="sum"
    )
    return total, is_positive.sum()


def over_clamped_count(output, batch):
    total, positives = _detection_total(output, batch)
    return total / positives.clamp(min=1)


def over_python_max(output, batch):
    total, positives = _detection_total(output, batch)
    return total / max(1, positives.item())


def clamped_and_plain(output, batch):
    return over_clamped_count(output, batch) + squared_error(output, batch)


def terms_in_a_loop(output, batch):
    loss = 0
    for column in range(2):
        is_scored = batch[2][:, column] >= 0
        if is_scored.any():
            loss = loss + F.cross_entropy(output[is_scored, column], batch[2][is_scored, column])
    return loss


def two_optional_terms(output, batch):
    loss = 0
    if (batch[2][:, 0] >= 0).any():
        loss += F.cross_entropy(output[:, 0], batch[2][:, 0])
    if (batch[2][:, 1] >= 0).any():
        loss += F.cross_entropy(output[:, 1], batch[2][:, 1])
    return loss


def each_pass_lacks_a_term():
    data = without_labels(slice(16, 20), column=0)
    data.labels[20:24, 1] = -100
    return data


def summed_in_a_dot(output, batch):
    terms = torch.stack([ordinary.cross_entropy(output, batch), squared_error(output, batch)])
    return terms.dot(output.new_tensor([0.2, 3.0]))


def needs_a_label(output, batch):
    assert (batch[2] >= 0).any(), "The batch has no labels."
    return ordinary.cross_entropy(output, batch)


def in_vmap(output, batch):
    return torch.vmap(F.cross_entropy)(output, batch[2]).mean()


MEAN_CASES = {
    "a pass without positives": (over_clamped_count, without_labels(slice(16, 20))),
    "a batch without positives": (over_clamped_count, without_labels(slice(16, 24))),
    "max in Python": (over_python_max, without_labels(slice(16, 20))),
    "beside another mean": (clamped_and_plain, without_labels(slice(16, 20))),
    "terms in a loop": (terms_in_a_loop, without_labels(slice(16, 20), column=0)),
    "two optional terms": (two_optional_terms, each_pass_lacks_a_term()),
    "means that cannot be followed": (summed_in_a_dot, without_labels(16, 21, 22)),
    "no label in the first sample": (needs_a_label, without_labels(0)),
    "no label in half a pass": (needs_a_label, without_labels(0, 1)),
    "vmap": (in_vmap, without_labels()),
}


@pytest.mark.parametrize("case", MEAN_CASES)
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, "batch.micro=4"), long(2, ""), long(2, "mesh.pipeline=2 plan.chain=['*'] batch.micro=4")],
)
def test_means_are_those_of_the_whole_batch(case, ranks, layout):
    assert_right_and_resumable(ordinary.chain, *MEAN_CASES[case], ranks, layout)


def warmed_up(output, batch, context):
    weight = min(1, (context.step - 1) / 2)
    return squared_error(output, batch) + weight * ordinary.contrastive(output, batch)


def late_dice(output, batch, context):
    loss = squared_error(output, batch)
    if context.step > 2:
        found = output.sigmoid()
        loss = loss - (found * batch[1]).sum() / (found.sum() + batch[1].abs().sum())
    return loss


def psnr(output, batch):
    error = (output - batch[1])[batch[2] >= 0].square().mean()
    return {"loss": error, "psnr": -10 * error.log10(), "python": -10 * math.log10(error.item())}


@pytest.mark.parametrize("task", [warmed_up, late_dice, psnr])
def test_what_the_first_step_hides_equals_one_pass(task):
    settings = given(task=task, data=without_labels(slice(16, 20)))
    assert_equal_runs(traced(settings, "batch.micro=4"), traced(settings))


def test_a_fault_is_seen_although_the_samples_of_each_pass_are_alike():
    def task(output, batch):
        return (output - batch[1])[batch[2] >= 0].square().mean(0).sum()

    settings = given(task=task, data=without_labels(slice(0, 8), column=slice(1, None)), size=16)
    assert_same(traced(settings, "batch.micro=8", "steps=1"), traced(settings, "steps=1"))


class SumsItsLoss(nn.Linear):
    def forward(self, inputs, targets):
        return 0.01 * F.mse_loss(super().forward(inputs), targets, reduction="sum")


@pytest.mark.parametrize(("ranks", "layout"), [(1, "batch.micro=3"), long(2, "mesh.shard=2")])
def test_a_loss_that_the_model_sums_is_added_up(ranks, layout):
    samples = Samples()
    data = [{"inputs": samples[i][0], "targets": samples[i][1]} for i in range(35)]
    settings = given(functools.partial(SumsItsLoss, 4, 4), "own_loss", data)
    settings["data"]["validation"] = data[:11]
    assert_equal_runs(traced(settings, layout, ranks=ranks), traced(settings))


# Gathering


@dataclasses.dataclass(frozen=True)
class Output:
    features: torch.Tensor


class ReturnsDataclass(Net):
    def forward(self, x):
        return Output(super().forward(x))


def test_a_dataclass_is_gathered():
    def task(output, batch):
        return ordinary.contrastive(output.features, batch)

    model = functools.partial(ReturnsDataclass, "plain")
    assert_right_and_resumable(model, task, Samples(), 1, "batch.micro=4")


class KeepsPenalty(Net):
    def forward(self, x):
        self.penalty = self.head.weight.square().sum()
        return super().forward(x)


class ReadsPenalty:
    def __init__(self, coupled):
        self.coupled = coupled

    def prepare_model(self, model, facts):
        self.model = model

    def __call__(self, output, batch):
        return ordinary.contrastive(output, batch) + self.model.penalty


@pytest.mark.parametrize("coupled", [None, "all"])
def test_gathering_is_refused_if_it_would_lose_a_gradient(coupled):
    with pytest.raises(oarlock.InputError, match="a tensor that the model has kept"):
        traced(given(KeepsPenalty, ReadsPenalty(coupled)), "batch.micro=4")


# Tensors that a pass writes to


class Momentum(nn.Module):
    """The copy starts equal to the encoder, so the first step does not change it."""

    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        layers = nn.Linear(4, width), nn.Dropout(dropout), nn.Linear(width, width)
        self.encoder = nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 4))
        self.copy = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, x):
        for old, new in zip(self.copy.parameters(), self.encoder.parameters(), strict=True):
            old.data = 0.5 * old.data + 0.5 * new.data
        return self.encoder(x) - self.copy(x.flip(1))


class Triangular(nn.Linear):
    def forward(self, x):
        self.weight.data.tril_()
        return super().forward(x)


def too_large_to_copy():
    return nn.Sequential(nn.Linear(4, 1500), Triangular(1500, 1500), nn.Linear(1500, 4))


class Peak(Net):
    def __init__(self):
        super().__init__("plain")
        self.register_buffer("peak", torch.tensor(0.0))

    def forward(self, x):
        output = super().forward(x / (1 + self.peak))
        self.peak.copy_(self.peak.maximum(x.abs().max()))
        return output


def with_peaks():
    """One pass raises the peak in step 1, none in step 2, and both in step 3."""
    data = Samples()
    data.inputs[:4] = 0
    data.inputs[5, 0, 0] = 5
    data.inputs[17, 0, 0] = 7
    data.inputs[22, 0, 0] = 9
    return data


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        (Momentum, 1, "batch.micro=4"),
        long(Momentum, 2, "mesh.shard=2 batch.micro=2"),
        long(Momentum, 2, ""),
        (Peak, 1, "batch.micro=4"),
        long(Peak, 2, ""),
        long(too_large_to_copy, 1, "batch.micro=4"),
    ],
)
def test_a_tensor_is_changed_once_a_step(model, ranks, layout):
    assert_right_and_resumable(model, squared_error, with_peaks(), ranks, layout)


def test_a_count_is_exact_in_bf16_however_large_it_is():
    class Counts(Net):
        def forward(self, x):
            self.seen += len(x)
            return super().forward(x)

    model = Counts()
    model.register_buffer("seen", torch.tensor(40_000))
    oarlock.train(None, "batch.micro=2", out="run", **given(model, precision="bf16")).finish()
    assert model.seen == 40_000 + 8 * STEPS


def test_learning_the_draws_of_one_pass_leaves_large_weights_as_they_were():
    settings = given(functools.partial(Momentum, 1500, 0.1))
    assert_same(traced(settings), traced(settings, "layout_independent=false"), tolerance=0)


# One process with one pass


def test_the_task_is_called_once_a_step_although_the_model_draws():
    numbers = itertools.count()

    def task(output, batch):
        next(numbers)
        return squared_error(output, batch)

    traced(given(functools.partial(Net, "length first"), task))
    assert next(numbers) == STEPS


def test_a_batch_that_is_repeated_later_is_counted_once():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))
            self.losses = []

        def forward(self, output, batch, context):
            self.steps += 1
            noise = torch.randn_like(output) if context.step > 2 else 0
            self.losses.append(squared_error(output + noise, batch).item())
            return squared_error(output + noise, batch)

    task = Counts()
    found = traced(given(task=task))
    assert (task.steps, task.losses) == (STEPS, pytest.approx(found.losses))


def _collate_one(samples):
    (sample,) = samples
    return default_collate([sample])


@pytest.mark.parametrize("size", [1, 4])
def test_samples_that_cannot_be_collated_together_train_one_by_one(size):
    settings = given(functools.partial(Net, "dropout"), size=size)
    expected = traced(settings)
    settings["data"]["collate"] = _collate_one
    assert_same(traced(settings, "batch.micro=1"), expected)
