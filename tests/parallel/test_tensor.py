"""Tensor and sequence parallel."""

import functools

import pytest
import torch
from support import matrix, models
from support.attention import Fused
from support.marks import long
from support.models import transformer_settings
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced
from torch import nn

import oarlock

SP = matrix.SEQUENCE_PARALLEL


def _replicated_weights(out):
    settings = transformer_settings(
        model={"type": Fused, "how": "normed"}, precision="fp32", optimizer="adamw"
    )
    run = oarlock.train(None, "mesh.tensor=4", SP, "runtime.device=cpu", out=out, **settings)
    run.finish()
    return {n: p.detach() for n, p in run.model.named_parameters() if not hasattr(p, "placements")}


def test_sequence_parallel_with_a_norm_on_queries_and_keys(tmp_path):
    normed = functools.partial(Fused, "normed")
    expected = plain_loop(normed, models.Sequences(), models.token_loss)
    assert_same(traced(transformer_settings(model=normed), "mesh.tensor=2", SP, ranks=2), expected)
    first, *others = on_ranks(4, _replicated_weights, tmp_path)
    assert "blocks.0.attention.head_norm.weight" in first
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["", f"{SP} recompute=true"])
def test_dropout_on_attention_weights(layout):
    settings = transformer_settings(model={"type": Fused, "dropout": 0.3})
    assert_same(traced(settings, "mesh.tensor=2", *layout.split(), ranks=2), traced(settings))


def test_rows_without_columns():
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss)
    assert_same(
        traced(transformer_settings(), "mesh.tensor=2", "plan.columns=[]", ranks=2), expected
    )


@pytest.mark.parametrize("field", ["tokens", "labels"])
def test_an_id_outside_a_split_vocabulary_still_fails(field):
    data = matrix.Packed()
    getattr(data, field)[5, 0] = 13
    with pytest.raises(oarlock.OarlockError, match=r"out of (range|bounds)|device-side assert"):
        traced(matrix.SUBJECTS["lm"].settings(**{"data.train": data}), "mesh.tensor=2", ranks=2)


@pytest.mark.parametrize(
    ("ranks", "layout", "message"),
    [
        (2, "plan.columns=[layers.*.first_norm]", "is a LayerNorm, not a linear layer"),
        (2, "plan.columns=[output] plan.rows=[output]", "is under plan.columns too"),
        (5, "model.width=4", "4 features of layers.0.query leave a rank with none"),
    ],
)
def test_a_split_that_cannot_be_is_refused(ranks, layout, message):
    with pytest.raises(oarlock.OarlockError, match=message) as caught:
        traced(transformer_settings(), f"mesh.tensor={ranks}", *layout.split(), ranks=ranks)
    assert caught.value.exit_status == 2


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, ""),
        long(2, "plan.vocabulary=[output]"),
        long(2, "plan.columns=[output] plan.rows=[]"),
        long(3, SP),
    ],
)
def test_a_plan_that_does_not_fit_the_heads_or_the_layers_is_still_right(ranks, layout):
    expected = plain_loop(models.Transformer, models.Sequences(), models.token_loss)
    found = traced(transformer_settings(), f"mesh.tensor={ranks}", *layout.split(), ranks=ranks)
    assert_same(found, expected)


class Interleaved(nn.Module):
    def __init__(self, dropout: float = 0.0, normed: bool = False):
        super().__init__()
        self.up, self.down = (
            nn.ModuleList(nn.Linear(*size) for _ in "ab") for size in [(5, 4), (4, 2)]
        )
        self.dropout = nn.Dropout(dropout)
        self.plan = {"columns": "up.*", "rows": "down.*"}
        if normed:
            nn.utils.parametrizations.weight_norm(self.up[0])

    def forward(self, inputs):
        hidden = [up(inputs).tanh() for up in self.up]
        return sum(down(self.dropout(h)) for down, h in zip(self.down, hidden, strict=True))


def test_interleaved_stretches_with_dropout():
    settings = models.regression_settings(model={"type": Interleaved, "dropout": 0.5})
    assert_same(traced(settings, "mesh.tensor=2", ranks=2), traced(settings))
    with pytest.raises(oarlock.OarlockError, match="is computed"):
        traced(settings, "mesh.tensor=2", "model.normed=true", ranks=2)
