"""Context and expert parallel, in models of a user's own."""

import functools

import pytest
import torch
from support import matrix, models
from support.matrix import SUBJECTS
from support.models import transformer_settings
from support.traces import assert_same, plain_loop, traced
from torch import nn

import oarlock
import oarlock.nn
from oarlock.split import layouts


class Encoder(nn.Module):
    def __init__(self, causal: bool, dropout: float = 0.0):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.table = nn.Embedding(models.VOCABULARY, 8)
        self.places = nn.Embedding(models.LENGTH, 8)
        self.positions = oarlock.nn.Positions()
        self.attend = oarlock.nn.Attention(causal)
        self.qkv = nn.Linear(8, 24)
        self.output = nn.Linear(8, models.VOCABULARY)

    def forward(self, tokens):
        x = self.table(tokens) + self.places(self.positions(tokens))
        heads = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.output(self.dropout(self.attend(*heads)).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("causal", [True, False])
def test_a_users_model_with_learnt_positions_on_three_ranks(causal):
    model = functools.partial(Encoder, causal)
    expected = plain_loop(model, models.Sequences(), models.token_loss)
    settings = transformer_settings(model=model, plan={"sequence_fields": ["tokens", "labels"]})
    assert_same(traced(settings, "mesh.context=3", ranks=3), expected)


def test_dropout_on_the_heads_and_a_misspelt_field():
    settings = transformer_settings(model={"type": Encoder, "causal": True, "dropout": 0.3})
    settings["plan"] = {"sequence_fields": ["tokens", "labels"]}
    assert_same(traced(settings, "mesh.context=2", ranks=2), traced(settings))
    with pytest.raises(oarlock.OarlockError, match="Did you mean 'labels'"):
        traced(settings, "mesh.context=2", "plan.sequence_fields=[tokens,lables]", ranks=2)


def test_documents_of_three_seven_and_six_tokens_do_not_see_each_other():
    data = matrix.Packed(size=1)

    def apart(_, batch):
        logits = torch.cat([model(part) for part in batch["tokens"].split([3, 7, 6], 1)], 1)
        return models.token_loss(logits, batch)

    torch.manual_seed(0)
    model = matrix.decoder().double()
    expected = plain_loop(lambda: model, data, apart, size=1, clip=0.5)
    found = traced(
        SUBJECTS["lm"].settings(**{"data.train": data, "batch.size": 1}), "mesh.context=2", ranks=2
    )
    # Rotary tables are in fp32, so a shift of position changes their last digits.
    assert_same(found, expected, tolerance=1e-6)


def test_a_length_that_does_not_divide():
    subject = SUBJECTS["lm-moe"]
    expected = plain_loop(subject.model, subject.data(), subject.plain_task, size=16, clip=0.5)
    assert_same(traced(subject.settings(), "mesh.context=3", ranks=3), expected)


def test_the_causal_load_is_even():
    shares = [layouts.indices_of(layouts.zigzag(32, 4), rank) for rank in range(4)]
    assert len({share.sum().item() for share in shares}) == 1


def starved():
    """No token goes to the last expert, nor in the first block to any of the second rank's."""
    model = matrix.mixture()
    for block in model.blocks:
        block.feed_forward.routing_bias[3] = -9
    model.blocks[0].feed_forward.routing_bias[2] = -9
    return model


@pytest.mark.parametrize("precision", ["fp64", "fp32"])
@pytest.mark.parametrize("layout", ["", "mesh.tensor=2", "mesh.shard=2 recompute=true"])
def test_experts_that_get_no_token(layout, precision):
    dtype, tolerance = (torch.float64, 1e-12) if precision == "fp64" else (torch.float32, 1e-5)
    expected = plain_loop(starved, matrix.Packed(), models.token_loss, 16, clip=0.5, dtype=dtype)
    assert min(expected.norms) > 0.5
    settings = SUBJECTS["lm-moe"].settings(model=starved, precision=precision)
    found = traced(settings, "mesh.expert=2", *layout.split(), ranks=2)
    assert_same(found, expected, tolerance)
    assert found.records[0]["load/blocks.0.feed_forward"] == [256, 256, 0, 0]


def test_the_bias_evens_out_the_load():
    def spread(rate):
        model = functools.partial(matrix.mixture, depth=1, balance_rate=rate)
        found = traced(
            SUBJECTS["lm-moe"].settings(model=model, steps=30, log={"every": 10}), "optimizer.lr=0"
        )
        load = found.records[-1]["load/blocks.0.feed_forward"]
        return max(load) - min(load)

    assert spread(0.01) < spread(0) / 2


@pytest.mark.parametrize(
    ("settings", "ranks", "layout", "message"),
    [
        (SUBJECTS["lm"].settings(), 2, "mesh.expert=2", "no experts to spread"),
        (
            SUBJECTS["lm-moe"].settings(),
            3,
            "mesh.expert=3",
            r"does not divide 4 experts.*degrees: 1, 2, 4\.",
        ),
        (SUBJECTS["lm-moe"].settings(), 3, "mesh.expert=2", "needs a multiple of 2 ranks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_axis_that_the_model_cannot_serve_is_refused(settings, ranks, layout, message):
    with pytest.raises(oarlock.OarlockError, match=message) as caught:
        traced(settings, layout, ranks=ranks)
    assert caught.value.exit_status == 2
