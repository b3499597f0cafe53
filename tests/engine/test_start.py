"""The model that a run starts from."""

import pytest
import torch
import torch.distributed as dist
from support import models
from support.models import regression_settings, transformer_settings
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced
from torch import nn

import oarlock
from oarlock import compat
from oarlock.parallel.plan import resolve_plan
from oarlock.settings.schema import PlanConfig

STILL = {"steps": 1, "optimizer.lr": 0, "precision": "fp32"}


@pytest.mark.parametrize(("ranks", "shard"), [(1, 1), (3, 1), (3, 3)])
def test_initial_weights_are_the_constructors(ranks, shard):
    found = traced(transformer_settings(seed=5, **STILL), f"mesh.shard={shard}", ranks=ranks)
    torch.manual_seed(5)
    torch.testing.assert_close(found.weights[0], models.Transformer().state_dict(), rtol=0, atol=0)


def different_on_each_rank():
    torch.manual_seed(dist.get_rank())
    return models.perceptron()


@pytest.mark.parametrize("shard", [1, 2])
def test_ranks_that_built_different_weights_take_the_firsts(shard):
    expected = plain_loop(models.perceptron, models.Points(), models.squared_error, size=8)
    settings = regression_settings(model=different_on_each_rank)
    assert_same(traced(settings, f"mesh.shard={shard}", ranks=2), expected)


class WithBuffer(models.Transformer):
    def __init__(self):
        super().__init__()
        self.register_buffer("slope", torch.arange(models.LENGTH) / 7, persistent=False)
        self.offset = nn.Parameter(torch.empty(models.VOCABULARY))

    def reset_parameters(self):
        nn.init.trunc_normal_(self.offset)
        self.layers[0].merge.weight.data = torch.eye(16)
        self.layers[1].merge.weight[3] *= 2

    def forward(self, tokens):
        assert torch.equal(self.slope.float().cpu(), torch.arange(models.LENGTH) / 7)
        assert self.table.weight is self.output.weight
        return super().forward(tokens) * self.slope[:, None] + self.offset


@pytest.mark.long
def test_a_model_on_the_meta_device_is_the_same_on_every_layout():
    settings = transformer_settings(model=WithBuffer, meta_device=True)
    expected = traced(settings | STILL).weights[0]
    assert torch.equal(expected["layers.0.merge.weight"], torch.eye(16))
    assert not torch.equal(expected["layers.0.key.weight"], expected["layers.1.key.weight"])
    found = traced(settings | STILL, "mesh.shard=3", ranks=3).weights[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_same(traced(settings, "mesh.shard=2", ranks=4), traced(settings))


def test_a_parameter_that_nothing_resets_is_named():
    with pytest.raises(oarlock.InputError, match="no reset_parameters method gives values to gain"):
        traced(regression_settings(model=models.Branches, meta_device=True))


def _held_elements(out, shard):
    settings = transformer_settings(
        optimizer="adamw", mesh={"shard": shard}, **{"runtime.device": "cpu"}
    )
    run = oarlock.train(out=out, **settings)
    for step in run:
        state = step._trainer.optimizers[""].parts[0].inner.state.values()
        weights = list(step.model.parameters())
        assert step.model.table.weight is step.model.output.weight
        groups = weights, [p.grad for p in weights], [moments["exp_avg"] for moments in state]
    return [sum(compat.local_tensor(tensor).numel() for tensor in group) for group in groups]


def test_sharding_divides_weights_gradients_and_optimizer_state(tmp_path):
    whole = sum(parameter.numel() for parameter in models.Transformer().parameters())
    assert on_ranks(2, _held_elements, tmp_path, 2) == [[whole // 2] * 3] * 2


def test_blocks_are_found_without_a_plan():
    def blocks(model):
        return resolve_plan(model, PlanConfig()).blocks

    assert blocks(models.Transformer()) == ["layers.0", "layers.1"]
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder = nn.Sequential(nn.Embedding(3, 8), nn.TransformerEncoder(layer, 2))
    assert blocks(encoder) == ["1.layers.0", "1.layers.1"]
    assert resolve_plan(models.perceptron(), PlanConfig()).units == ["0", "3"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"plan": {"blocks": ["layer.*"]}},
            r"plan.blocks: 'layer.\*' matches nothing.*'layers.\*'",
        ),
        ({"plan": {"rows": ["*.merge"]}}, r"Did you mean '\*\*.merge'"),
        ({"plan": {"blocks": ["layers"]}}, "has no forward"),
        ({"freeze": ["tabel"]}, "freeze: 'tabel' matches nothing"),
        ({"freeze": ["**"]}, "no parameter left to train"),
        ({"model": dict}, "gave a dict, not an nn.Module"),
        ({"model": {"type": nn.LazyLinear, "out_features": 2}}, "shape of weight, bias"),
        ({"model": models.perceptron}, "forward takes 'input', but the batch has no such field"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(change, message, tmp_path):
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train(out="runs/new", **transformer_settings(**change)).finish()
    assert not (tmp_path / "runs").exists()


def test_the_start_shows_the_arithmetic_and_the_fields():
    log = traced(transformer_settings(batch={"size": 11, "micro": 3}), ranks=2).log
    assert "11 samples = 2 ranks x 2 passes x 2 or 3 samples" in log
    assert "forward gets tokens; not passed: labels" in log
