"""What programs that are written for a GPU do, and those for a CPU do not."""

import functools

import pytest
import torch
from support import models
from support.marks import long
from support.matrix import SUBJECTS
from support.models import regression_settings
from support.processes import on_ranks, records
from support.traces import assert_same, plain_loop, traced
from torch.utils.data import TensorDataset, default_collate

import oarlock


def points(device="cpu"):
    data = models.Points()
    columns = default_collate([data[index] for index in range(len(data))])
    return TensorDataset(*(column.to(device) for column in columns))


@pytest.mark.parametrize("workers", ["null", 0, 2])
def test_a_dataset_of_cuda_tensors(workers):
    data = {"data.train": points("cuda"), "data.validation": points("cuda")}
    found = traced(regression_settings(**data), f"data.workers={workers}")
    assert_same(found, plain_loop(models.perceptron, points(), models.squared_error, size=8))
    assert found.records[-1]["samples"] == len(points())


def with_one_target(samples):
    inputs, targets = default_collate(samples)
    return inputs, targets.new_ones(1).expand_as(targets)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_expanded_tensor_in_a_batch(workers):
    inputs, targets = points().tensors
    data = TensorDataset(inputs, torch.ones_like(targets))
    settings = regression_settings(**{"data.collate": with_one_target})
    found = traced(settings, f"data.workers={workers}")
    assert_same(found, plain_loop(models.perceptron, data, models.squared_error, size=8))


def losses(settings, overrides, default_device):
    """Stops after two steps, and resumes."""
    given = None, "log.origin=false", "runtime.device=cuda", *overrides
    torch.set_default_device(default_device)
    found = []
    for last_step in (2, None):
        for step in oarlock.train(*given, out=default_device, **settings):
            found.append(step.loss)
            if step.number == last_step:
                step.export(f"{default_device}-export")
                break
    assert torch.get_default_device().type == default_device
    return found


def built_on_the_host(build):
    """A constructor on the GPU would draw other weights."""
    with torch.device("cpu"):
        return build()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "meta_device=true"),
        long(2, "mesh.shard=2 mesh.expert=2"),
        long(1, "data.workers=1 optimizer.type=muon sharding.offload=true"),
        long(2, "mesh.pipeline=2"),
        long(2, "mesh.tensor=2"),
        long(2, "mesh.context=2"),
    ],
)
def test_cuda_as_the_default_device(ranks, layout):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"It needs {ranks} devices.")
    subject = SUBJECTS["lm-moe"]
    model = functools.partial(built_on_the_host, functools.partial(subject.model, dropout=0.1))
    data = {"train": subject.data(), "validation": subject.data(5)}
    settings = subject.settings(model=model, data=data, ema={"decay": 0.9})
    found, expected = (
        on_ranks(ranks, losses, settings, layout.split(), device)[0] for device in ("cuda", "cpu")
    )
    assert len(found) == 3 and found == pytest.approx(expected, rel=1e-9)


def products_after_switching(switch, setting):
    matmul = torch.backends.cuda.matmul
    setattr(matmul, *switch)
    settings = regression_settings(precision="fp32", steps=1, **setting)
    during = [(matmul.fp32_precision, matmul.allow_tf32) for _ in oarlock.train(**settings)]
    return during[0], getattr(matmul, switch[0])


@pytest.mark.parametrize("switch", [("fp32_precision", "tf32"), ("allow_tf32", True)])
@pytest.mark.parametrize("is_allowed", [False, True])
def test_tf32_that_the_program_has_switched_on(switch, is_allowed):
    ((during, after),) = on_ranks(1, products_after_switching, switch, {"tf32": is_allowed})
    assert during == ("tf32" if is_allowed else "ieee", is_allowed)
    assert after == switch[1]


def test_a_second_run_has_its_share_of_peak():
    for out in ("first", "second"):
        traced(models.transformer_settings(precision="bf16"), out=out)
        assert records(out, "train")[-1]["peak_flops_share"] > 0


def test_the_host_reads_its_batch_and_its_draws_without_waiting():
    def task(logits, batch, context):
        if context.step > 1:
            go_back = context._scope.snapshot()
            torch.cuda.set_sync_debug_mode("error")
            try:
                on_host = oarlock.on_host(batch["tokens"]), context.rand(3, on_host=True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            go_back()
            assert torch.equal(on_host[0], batch["tokens"].cpu())
            assert torch.equal(on_host[1], context.rand(3).cpu())
            checked.append(context.step)
        return models.token_loss(logits, batch)

    checked = []
    traced(models.transformer_settings(task=task), "batch.micro=6")
    assert checked == [2, 2, 3, 3]


def test_a_batch_that_has_changed_on_the_device_is_read_from_there():
    def task(logits, batch):
        batch["labels"].fill_(3)
        seen.append(oarlock.on_host(batch["labels"]).unique().tolist())
        return models.token_loss(logits, batch)

    seen = []
    traced(models.transformer_settings(task=task))
    assert seen == [[3]] * 3
