"""Adapters, against a model that has them written out."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import hub_models
from support.files import write
from support.models import (
    Sequences,
    Transformer,
    regression_settings,
    token_loss,
    transformer_settings,
)
from support.traces import assert_same, joined, plain_loop, traced
from torch import nn

import oarlock
from oarlock.text import Decoder, NextToken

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


def test_a_merged_export_is_the_plain_model_and_so_is_a_new_runs_start():
    found = traced(transformer_settings(lora=LORA), out="run")
    adapted = with_adapters(found.weights[-1]).double()
    plain = Transformer().double()
    tokens = Sequences().tokens
    adapted.load_state_dict(found.weights[-1])
    oarlock.export("run", "merged")
    plain.load_state_dict(load_file("merged/model.safetensors"))
    torch.testing.assert_close(plain(tokens), adapted(tokens), rtol=1e-12, atol=1e-12)
    started = traced(transformer_settings(init_from="run"), "optimizer.lr=0", "steps=1")
    torch.testing.assert_close(started.weights[0], plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "train"),
    [
        ("qwen2", "[embed, norm]"),
        ("gpt2", "[]"),
        pytest.param("qwen3-moe", "[]", marks=pytest.mark.long),
    ],
)
def test_peft_and_transformers_give_the_same_logits_from_the_exports(name, train):
    import peft

    base = hub_models.saved(name, "base")
    tokens = Sequences().tokens[:2]
    before = base(tokens).logits
    write("text.txt", "row, row, row your boat\n" * 20)
    short = (
        "data.path=text.txt",
        "vars.length=16",
        "steps=3",
        "task.sample_tokens=0",
        "batch.size=4",
    )
    lora = "lora.rank=2", "lora.alpha=5", f"lora.train={train}", "checkpoint.only_trainable=true"
    run = oarlock.train(
        "lm-pretrained", "init_from=base", *short, *lora, "optimizer.lr=0.05", out="run"
    )
    run.finish()
    expected = run.model.eval().cpu()(tokens)
    assert (expected - before).abs().max() > 0.1
    oarlock.export("run", "merged")
    oarlock.export("run", "adapter", adapter=True)
    for model in (hub_models.loaded("merged"), peft.PeftModel.from_pretrained(base, "adapter")):
        torch.testing.assert_close(model(tokens).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora=null", "did not use lora"),
        ("lora.train=last_norm.bias", "rest of its module was not"),
    ],
)
def test_what_is_no_adapter_is_refused(override, message):
    traced(transformer_settings(lora=LORA, steps=1), override, out="run")
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.export("run", "adapter", adapter=True)


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 0.5 * self.weight, self.bias)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.read = nn.Linear(5, 4)
        self.scaled = Scaled(4, 4)
        self.norm = nn.LayerNorm(4)
        self.block = nn.ModuleDict({"norm": nn.LayerNorm(4), "out": nn.Linear(4, 2)})

    def forward(self, x):
        return self.block.out(
            self.block.norm(self.norm(self.scaled(F.linear(x, self.read.weight))))
        )


def test_layers_that_an_adapter_would_not_serve_are_named():
    settings = regression_settings(model=Unusual, lora={"rank": 2, "train": "norm"})
    found = traced(settings, out="run")
    assert "The adapters of read got no gradient" in found.log
    assert "scaled.lora_a" not in found.weights[0]
    with pytest.raises(oarlock.InputError, match="not a plain product"):
        traced(settings, "lora.match=scaled")
    with pytest.raises(oarlock.InputError, match=r"would take block\.norm for norm"):
        oarlock.export("run", "adapter", adapter=True)
