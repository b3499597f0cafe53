"""Validation counts each sample once, and metrics are those of one process."""

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.models import regression_settings, transformer_settings
from support.traces import assert_same, traced

import oarlock


def counting(output, batch):
    index = models.index_of(batch[0])
    return {"loss": F.mse_loss(output, batch[1]), "seen": oarlock.Sum((10**index).sum())}


def loss_of(weights, data):
    model = models.perceptron().double()
    model.load_state_dict(weights)
    return F.mse_loss(model(data.inputs.double()), data.targets.double()).item()


@pytest.mark.parametrize(
    ("samples", "ranks", "layout"),
    [
        (5, 1, "batch.micro=2"),
        (5, 2, "mesh.shard=2 batch.micro=1"),
        (5, 3, "mesh.shard=3"),
        (5, 4, ""),
        (1, 4, ""),
        (1, 4, "mesh.shard=4"),
        (11, 2, "mesh.shard=2 data.workers=2 batch.micro=3"),
    ],
)
def test_each_sample_counts_once(samples, ranks, layout):
    data = models.Points(samples, seed=1)
    settings = regression_settings(task=counting, **{"data.validation": data, "model.dropout": 0.5})
    found = traced(settings, *layout.split(), ranks=ranks)
    assert found.records[-1] == {
        "step": 3,
        "split": "validation",
        "loss": pytest.approx(loss_of(found.weights[-1], data), abs=1e-12),
        "seen": int("1" * samples),
        "samples": samples,
    }


def test_validation_can_be_capped():
    settings = regression_settings(task=counting, evaluate={"samples": 3})
    record = traced(settings | {"data.validation": models.Points(9)}, ranks=2).records[-1]
    assert (record["samples"], record["seen"]) == (3, 111)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "mesh.shard=2")])
def test_evaluating_does_not_change_training(ranks, layout):
    settings = transformer_settings(
        **{"model.dropout": 0.2, "data.validation": models.Sequences(7)}
    )
    expected = traced(settings, *layout.split(), ranks=ranks)
    assert_same(traced(settings, "evaluate.every=1", *layout.split(), ranks=ranks), expected, 0)


def test_periods_are_independent_and_fire_at_the_end():
    settings = regression_settings(steps=7, log={"every": 3}, evaluate={"every": 2})
    found = traced(settings | {"data.validation": models.Points(3)}).records
    assert [r["step"] for r in found if r["split"] == "train"] == [3, 6, 7]
    assert [r["step"] for r in found if r["split"] == "validation"] == [2, 4, 6, 7]


def ranking_metrics():
    from torchmetrics import MetricCollection, classification, regression

    both = [classification.BinaryPrecision(0.1), classification.BinaryRecall(0.1)]
    return {
        "auroc": classification.BinaryAUROC(),
        "error": regression.MeanSquaredError(),
        "pearson": regression.PearsonCorrCoef(),
        "set": MetricCollection(both),
    }


class Ranking:
    def __init__(self):
        self.metrics = torch.nn.ModuleDict(ranking_metrics())
        self.error = self.metrics["error"]

    def __call__(self, output, batch):
        update(self.metrics, output, batch[1])
        return {"loss": F.mse_loss(output, batch[1]), **self.metrics}


def update(metrics, output, targets):
    scores = output[:, 0].detach().float()
    labels = targets[:, 0] > 0
    metrics["auroc"].update(scores.sigmoid(), labels)
    metrics["set"].update(scores.sigmoid(), labels)
    metrics["error"].update(scores, targets[:, 0].float())
    metrics["pearson"].update(scores, targets[:, 0].float())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("samples", "ranks"), [(21, 1), (21, 3), (3, 4)])
def test_torchmetrics_objects_see_all_samples(samples, ranks):
    data = models.Points(samples, seed=3)
    settings = regression_settings(task=Ranking, batch={"size": 8, "micro": 2})
    found = traced(settings | {"data.validation": data}, ranks=ranks)
    model = models.perceptron().double()
    metrics = ranking_metrics()
    model.load_state_dict(found.weights[-1])
    update(metrics, model(data.inputs.double()), data.targets)
    # torchmetrics cannot merge a correlation from parts that each hold one sample.
    names = ["auroc", "error", "pearson"] if samples > ranks else ["auroc", "error"]
    expected = {name: metrics[name].compute().item() for name in names}
    expected |= {f"set/{name}": value.item() for name, value in metrics["set"].compute().items()}
    assert {name: found.records[-1][name] for name in expected} == pytest.approx(expected, abs=1e-5)


def failing_in_validation(output, batch, context):
    return models.squared_error(output, batch) * (1 / (context.mode == "train"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_evaluation_loses_no_training_and_is_made_on_the_resume(ranks):
    settings = regression_settings(**{"data.validation": models.Points(4)})
    with pytest.raises((ZeroDivisionError, oarlock.OarlockError), match="division by zero"):
        traced(settings | {"task": failing_in_validation}, ranks=ranks, out="run")
    mended = traced(settings, out="run")
    assert mended.losses == []
    assert mended.records[3:] == [pytest.approx(traced(settings).records[-1])]
