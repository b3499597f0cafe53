"""Habits from plain PyTorch and other trainers either work, or are named with their cure."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from support import models
from support.files import write
from support.models import transformer_settings
from support.processes import command
from support.traces import assert_same, traced
from torch import nn
from torch.utils.data import TensorDataset, default_collate
from torchmetrics.classification import MulticlassAccuracy

import oarlock

PAIRS = TensorDataset(torch.ones(8, 2), torch.zeros(8, dtype=torch.long))


def classify(logits, batch):
    return F.cross_entropy(logits, batch[1])


def trained(**changes):
    settings = {"model": lambda: nn.Linear(2, 3), "task": classify, "data": {"train": PAIRS}}
    return traced(settings | {"batch": {"size": 4}, "steps": 2} | changes)


def calls_backward(logits, batch):
    (loss := classify(logits, batch)).backward()
    return loss


@pytest.mark.parametrize(
    ("task", "note"),
    [
        (nn.CrossEntropyLoss(), "the batch is (Tensor[4, 2], Tensor[4])"),
        (lambda model, batch: model(batch[0]), "Here the output is Tensor[4, 3]"),
        (calls_backward, "The run calls backward itself"),
    ],
)
def test_a_task_of_another_form_fails_with_a_note(task, note):
    with pytest.raises((TypeError, RuntimeError)) as caught:
        trained(task=task)
    assert note in " ".join(caught.value.__notes__)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": lambda logits, x, y: 0}, r"takes \(logits, x, y\), but a task takes"),
        ({"task": lambda logits, batch: (logits.sum(), {})}, "it returned a tuple"),
        ({"optimizer": {"type": torch.optim.SparseAdam}}, "Use adam, and oarlock.nn.Table"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(changes, message):
    with pytest.raises(oarlock.InputError, match=message):
        trained(**changes)


class Scored:
    def __init__(self, returns_object):
        self.accuracy = MulticlassAccuracy(3)
        self.returns_object = returns_object

    def __call__(self, logits, batch):
        value = self.accuracy(logits, batch[1])
        accuracy = self.accuracy if self.returns_object else value
        return {"loss": classify(logits, batch), "accuracy": accuracy}


@pytest.mark.parametrize("returns_object", [True, False])
def test_a_metric_object_that_is_not_returned_is_warned_of(returns_object):
    log = trained(task=Scored(returns_object)).log
    assert ("updates accuracy, but does not return the object" in log) != returns_object


@pytest.mark.parametrize(
    ("options", "warning"),
    [({"sparse": True}, "sparse=True is switched off"), ({"max_norm": 1.0}, ""), ({}, "")],
)
def test_embedding_options_that_a_run_cannot_keep_are_warned_of(options, warning):
    bags = TensorDataset(*(tensor.long() for tensor in PAIRS.tensors))
    log = trained(model=lambda: nn.EmbeddingBag(2, 3, **options), data={"train": bags}).log
    assert warning in log if warning else "Warning" not in log


@functools.cache
def ramp(length):
    return torch.arange(length, dtype=torch.float64)[:, None] / length


class CachedRamp(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) + ramp(tokens.shape[1])


def with_a_cache():
    model = models.Transformer(tied=False)
    model.table = CachedRamp(models.VOCABULARY, 16)
    return model


@pytest.mark.long
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_a_trial_on_the_meta_device_fills_no_cache_of_the_models(axis):
    settings = transformer_settings(model={"type": with_a_cache})
    assert_same(traced(settings, f"mesh.{axis}=2", ranks=2), traced(settings))


def pixels():
    return TensorDataset(torch.randint(256, (40, 4), dtype=torch.uint8), torch.randint(3, (40,)))


class Pixels(nn.Sequential):
    CASTS = (
        lambda x: x.float() / 255,
        lambda x: x / 255,
        lambda x: x.to(torch.float32) / 255,
        lambda x: torch.sin(x * torch.arange(4, dtype=torch.float32)),
        lambda x: x.new_ones(4, dtype=torch.float) * x.cumsum(1, dtype=torch.float) / 255,
        lambda x: F.softmax(x / 255, -1, dtype=torch.float32),
    )

    def __init__(self, cast: int = 0):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        self.cast = cast

    def forward(self, x):
        return super().forward(self.CASTS[self.cast](x))


def weighted(logits, batch):
    return F.cross_entropy(logits, batch[1], torch.tensor([1.0, 2, 9]))


def mixup(samples):
    x, labels = default_collate(samples)
    return x / 2 + x.flip(0) / 2, labels


def checked(*arguments, status):
    blocks = {"model": "Pixels", "task": "classify", "data.train": "pixels"}
    settings = [f"{key}.type=test_newcomers:{name}" for key, name in blocks.items()]
    file = write("run.yaml", "batch: {size: 8}\nsteps: 9\nsync_batch_norm: true\n")
    return json.loads(command("check", file, *settings, *arguments, "--json", status=status).stdout)


@pytest.mark.long
@pytest.mark.parametrize("cast", range(len(Pixels.CASTS)))
def test_check_runs_a_model_that_asks_for_fp32(cast):
    assert checked(f"model.cast={cast}", "--nproc=2", status=0)["ok"]


class Waves(nn.Linear):
    """As a diffusion model embeds its time step."""

    def __init__(self):
        super().__init__(4, 4, dtype=torch.float32)

    def forward(self, x):
        waves = torch.linspace(1, 2, 4, dtype=torch.float32).sin()
        return x * super().forward(waves).tanh() / 255


def with_waves():
    return nn.Sequential(Waves(), nn.Linear(4, 3))


@pytest.mark.long
@pytest.mark.parametrize("layout", ["mesh.shard=2", "mesh.pipeline=2"])
def test_check_recomputes_a_block_that_makes_fp32_and_starts_from_a_file_in_fp32(layout):
    save_file(with_waves().state_dict(), "start.safetensors")
    start = "model.type=test_newcomers:with_waves", "init_from=start.safetensors"
    plan = "plan={blocks: ['0'], chain: ['0', '1']}", "recompute=true", "meta_device=true"
    assert checked(*start, *plan, "sync_batch_norm=false", layout, status=0)["ok"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "module", "cause"),
    [
        (["task.type=test_newcomers:weighted", "--nproc=2"], "task", "class weights"),
        (["data.collate=test_newcomers:mixup", "--nproc=2"], "data.collate", "mixup"),
        ([], "1", "statistics from each pass"),
    ],
)
def test_check_blames_batch_norm_only_where_it_is_the_cause(arguments, module, cause):
    found = checked(*arguments, "layout_independent=false", status=1)
    assert found["module"] == module and cause in found["cause"]
