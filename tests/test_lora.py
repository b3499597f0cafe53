"""Adapters, against a model that has them written out."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from support.models import Sequences, Transformer, token_loss, transformer_settings
from support.traces import assert_same, joined, plain_loop, traced
from torch import nn

import oarlock
from oarlock.recipes.lm.model import Decoder
from oarlock.recipes.lm.task import NextToken

LORA = {"rank": 3, "alpha": 6, "match": ["layers.0", "layers.1.merge"], "train": ["last_norm"]}


class WrittenOut(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight + 2 * self.lora_b @ self.lora_a, self.bias)


def with_adapters(starts):
    model = Transformer().requires_grad_(False)
    model.last_norm.requires_grad_(True)
    for name, start in starts.items():
        if "lora" in name:
            layer = model.get_submodule(name.rpartition(".")[0])
            layer.__class__ = WrittenOut
            layer.register_parameter(name.rpartition(".")[2], nn.Parameter(start.clone()))
    return model


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["batch.micro=5", "recompute=true"]),
        (4, ["mesh.shard=2", "mesh.tensor=2"]),
        (2, ["mesh.pipeline=2", "pipeline.schedule=zbv"]),
    ],
)
def test_gradients_are_those_of_a_plain_loop(ranks, overrides):
    settings = transformer_settings(lora=LORA)
    starts = traced(settings, "optimizer.lr=0", "steps=1").weights[0]
    assert sum("lora_a" in name for name in starts) == 7
    assert not starts["layers.0.key.lora_b"].any() and starts["layers.0.key.lora_a"].all()
    expected = plain_loop(lambda: with_adapters(starts), Sequences(), token_loss)
    assert expected.gradients[-1]["layers.0.key.lora_a"].any()
    assert_same(traced(settings, *overrides, ranks=ranks), expected)


def decoder_settings(**changes):
    model = {
        "type": Decoder,
        "vocabulary": 14,
        "length": 12,
        "width": 16,
        "depth": 2,
        "kv_heads": 2,
    }
    lora = {"rank": 2, "dropout": 0.3}
    return transformer_settings(model=model, task=NextToken, lora=lora, **changes)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (4, ["mesh.tensor=2", "mesh.context=2", "plan.sequence_parallel=true", "meta_device=true"]),
        (2, ["mesh.expert=2", "model.experts=2", "model.shared_expert=true"]),
    ],
)
def test_with_dropout_and_fused_layers_the_layout_changes_nothing(ranks, overrides):
    alone = [override for override in overrides if not override.startswith("mesh")]
    expected = traced(decoder_settings(), *alone)
    assert not expected.weights[0]["blocks.0.attention.qkv.lora_a"].equal(
        expected.weights[1]["blocks.0.attention.qkv.lora_a"]
    )
    assert_same(traced(decoder_settings(), *overrides, ranks=ranks), expected)


def test_dropout_is_the_same_where_layers_share_an_input():
    settings = transformer_settings(lora={"rank": 2, "dropout": 0.3})
    assert_same(traced(settings, "mesh.tensor=2", ranks=2), traced(settings))


def test_it_starts_as_the_model_it_adapts_and_resumes_from_the_adapters_alone():
    torch.manual_seed(3)
    save_file(Transformer(tied=False).state_dict(), "base.safetensors")
    changes = {
        "init_from": "base.safetensors",
        "model.tied": False,
        "checkpoint.only_trainable": True,
    }
    settings = transformer_settings(lora=LORA, **changes)
    unbroken = traced(settings)
    assert unbroken.losses[0] == traced(settings, "lora=null").losses[0]
    first = traced(settings, out="run", last_step=1)
    with pytest.raises(oarlock.InputError, match=r"lora\.alpha: 6\.0 -> 1\.0"):
        traced(settings, "lora.alpha=1", out="run")
    assert_same(joined(first, traced(settings, out="run")), unbroken, tolerance=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.match=query", r"Did you mean '\*\*\.query'"),
        ("lora.match=output", "'output' can have no adapter: its weight is tied"),
        ("lora.match=table", "no linear layer to adapt in 'table'"),
        ("lora.train=layers", "every layer that would get an adapter"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(transformer_settings(lora=LORA), override)
