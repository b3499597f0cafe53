"""Exports and adapters of `transformers` models, with tokenizers that have more tokens."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import hub_models, models
from support.chats import TURNS
from support.files import write
from support.marks import long
from support.processes import on_ranks
from support.texts import save_records
from support.traces import assert_same, traced

import oarlock
from acceptance.tiny_configs import tiny_configs

TOKENS = torch.randint(4, 200, (12, 16), generator=torch.Generator().manual_seed(0))


def own_loss(output, batch):
    return output.loss


def with_labels():
    return [{"input_ids": row, "labels": row} for row in TOKENS]


def trained(model, *overrides):
    data = {"train": {"type": with_labels}}
    settings = models.transformer_settings(model=model, task=own_loss, data=data, precision="fp32")
    return oarlock.train(None, *overrides, **settings, out="run")


def contents(folder):
    files = {file.name: json.loads(file.read_text()) for file in Path(folder).glob("*config.json")}
    files.pop("tokenizer_config.json", None)
    return files, load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("name", ["mixtral", "gpt2", "llama-3"])
def test_a_model_of_the_users_script_exports_what_save_pretrained_writes(name):
    model = hub_models.saved(name, "source")
    model.generation_config.update(do_sample=True, temperature=0.6)
    for step in trained(model):
        step.export("live")
    oarlock.export("run", "export")
    step.model.save_pretrained("theirs")
    files, weights = contents("theirs")
    for folder in ("live", "export"):
        assert contents(folder)[0] == files
        torch.testing.assert_close(contents(folder)[1], weights, atol=0, rtol=0)
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("row") == list(b"row")


def saving_a_split_model():
    for step in trained(hub_models.loaded("source"), "mesh.shard=2", "steps=1"):
        with pytest.raises(oarlock.InputError, match=r"call step\.export"):
            step.model.save_pretrained("theirs")
        step.export("export")


@pytest.mark.long
def test_save_pretrained_on_a_split_model_points_to_the_export():
    hub_models.saved("mixtral", "source")
    on_ranks(2, saving_a_split_model)
    assert not Path("theirs").exists()
    assert contents("export")[1].keys() == contents("source")[1].keys()


def chat_settings(name, **changes):
    """The model's folder has a tokenizer with two tokens that the model has no rows for."""
    theirs = hub_models.saved(name, "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained("source")
    tokenizer.add_tokens(["<go>", "<end>"], special_tokens=True)
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained("source")
    save_records("chats.jsonl", [{"prompt": f"Oar {n}?", "response": "Lock."} for n in range(12)])
    data = {"type": "oarlock.text:Chat", "path": "chats.jsonl", "tokenizer": "source"}
    settings = models.transformer_settings(
        model={"type": "oarlock.text:language_model", "source": "source"},
        task={"type": "oarlock.text:NextToken", "tokenizer": "source"},
        data={"train": data | {"length": 48, "held_out": 0}},
        init_from="source",
        meta_device=True,
        precision="fp32",
    )
    return theirs, tokenizer, settings | changes


def vocabulary_of(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gpt2", "phi3"])
def test_added_tokens_get_rows_and_the_pretrained_ones_stay(name):
    theirs, tokenizer, settings = chat_settings(name, optimizer={"type": "sgd", "lr": 0})
    oarlock.train(**settings, out="run").finish()
    oarlock.export("run", "export")
    grown = vocabulary_of(hub_models.loaded("export"))
    for ours, before in zip(grown, vocabulary_of(theirs), strict=True):
        assert len(ours) == len(tokenizer) > len(before)
        assert torch.equal(ours[:256], before)
        torch.testing.assert_close(ours[-1], before.mean(0))
    text = "<go>In 2024 we'LL sell  12345 boats.<end>"
    exported = transformers.AutoTokenizer.from_pretrained("export")
    assert exported.encode(text) == tokenizer.encode(text)
    assert (
        tokenizer.vocab["<end>"] in contents("export")[0]["generation_config.json"]["eos_token_id"]
    )


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gpt2", long("phi3")])
def test_lora_trains_the_new_rows_alone_and_peft_gives_the_same_logits(name):
    adamw = {"type": "adamw", "lr": 0.05, "weight_decay": 0.1}
    theirs, _, settings = chat_settings(name, optimizer=adamw, lora={"rank": 2})
    oarlock.train(**settings, checkpoint={"only_trainable": True}, out="run").finish()
    oarlock.export("run", "merged")
    oarlock.export("run", "adapter", adapter=True)
    merged = hub_models.loaded("merged")
    for ours, before in zip(vocabulary_of(merged), vocabulary_of(theirs), strict=True):
        assert torch.equal(ours[:256], before)
        assert not torch.allclose(ours[-2], before.mean(0), atol=1e-3)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    tokens = torch.cat([TOKENS, torch.arange(len(ours) - 2, len(ours)).expand(12, 2)], 1)
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize(
    "layout", ["mesh.shard=2", *map(long, ("mesh.tensor=2", "mesh.pipeline=2"))]
)
def test_the_new_rows_are_trained_alike_on_any_layout_and_after_a_resume(layout):
    _, _, settings = chat_settings("qwen2", lora={"rank": 2}, precision="fp64")
    expected = traced(settings)
    traced(settings, "checkpoint.only_trainable=true", out="run", last_step=1)
    found = traced(settings, "checkpoint.only_trainable=true", layout, ranks=2, out="run")
    for name in ("losses", "norms", "gradients", "weights", "rates"):
        del getattr(expected, name)[0]
    assert_same(found, expected, 1e-9)


def test_lora_trains_an_end_token_that_shares_its_row_with_spare_ones():
    _, tokenizer, settings = chat_settings("qwen3", lora={"rank": 2}, steps=20)
    tokenizer.add_tokens([f"<spare{n}>" for n in range(20)], special_tokens=True)
    tokenizer.save_pretrained("source")
    model = hub_models.loaded("source")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for weight in vocabulary_of(model):
        weight.data[256:] = weight.data[:256].mean(0)
    model.save_pretrained("source")
    oarlock.train(**settings | {"optimizer": {"type": "adamw", "lr": 0.1}}, out="run").finish()
    oarlock.export("run", "export")
    tokens = torch.tensor([tokenizer.encode("<go>user\nOar 1?<end>\n<go>assistant\nLock.")])
    chances = hub_models.loaded("export")(tokens).logits[0, -1].softmax(-1)
    assert chances[tokenizer.vocab["<end>"]] > 0.5
    assert "has not learnt tokens" in Path("run/train.log").read_text()


@pytest.mark.parametrize("family", ["mamba2", "laguna", "falcon", "inkling2_text"])
def test_a_default_adapter_loads_in_peft(family):
    config = next(tiny_configs(family))
    config.output_router_logits = False
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("source")
    write("text.txt", "row, row, row your boat\n" * 20)
    short = "data.path=text.txt", "vars.length=16", "steps=2", "task.sample_tokens=0"
    more = "vars.tokenizer=bytes", "lora.rank=2", "optimizer.lr=0.1", "batch.size=2"
    oarlock.train("lm-pretrained", "init_from=source", *short, *more, out="run").finish()
    oarlock.export("run", "merged")
    oarlock.export("run", "adapter", adapter=True)
    merged = hub_models.loaded("merged")(TOKENS).logits
    assert not torch.allclose(hub_models.loaded("source")(TOKENS).logits, merged, atol=1e-3)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, merged, atol=1e-4, rtol=0)


def test_an_adapter_is_refused_if_the_run_changed_what_its_base_computes():
    _, _, settings = chat_settings("qwen3", lora={"rank": 2}, steps=1)
    oarlock.train(None, "model.config.rope_theta=7.0", **settings, out="run").finish()
    with pytest.raises(oarlock.InputError, match=r"cannot hold model\.config\.rope_theta"):
        oarlock.export("run", "adapter", adapter=True)
    assert not Path("adapter").exists()
    oarlock.train(None, "model.config.use_cache=false", **settings, out="other").finish()
    oarlock.export("other", "adapter", adapter=True)


def test_the_adapter_of_a_scripts_model_names_its_base():
    trained(hub_models.saved("gpt2", "source"), "lora.rank=2").finish()
    oarlock.export("run", "merged")
    oarlock.export("run", "adapter", adapter=True)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    merged = hub_models.loaded("merged")
    torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, atol=1e-4, rtol=0)


class Extended(transformers.MixtralForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value = torch.nn.Linear(config.hidden_size, 1)


class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"


class Own(transformers.PreTrainedModel):
    config_class = OwnConfig
    _tied_weights_keys = {"head.weight": "embed.weight"}  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(256, config.width)
        self.head = torch.nn.Linear(config.width, 256)
        self.post_init()

    def forward(self, input_ids, labels):
        loss = self.head(self.embed(input_ids)).square().mean()
        return transformers.modeling_outputs.CausalLMOutput(loss=loss)


@pytest.mark.parametrize("kind", [Extended, Own])
def test_a_class_of_the_users_own_exports_what_save_pretrained_writes(kind):
    hub_models.saved("mixtral", "source")
    own = OwnConfig(width=4, tie_word_embeddings=True)
    model = Own(own) if kind is Own else Extended.from_pretrained("source")
    trained(model).finish()
    oarlock.export("run", "export")
    model.save_pretrained("theirs")
    assert contents("export")[0] == contents("theirs")[0]
    torch.testing.assert_close(contents("export")[1], contents("theirs")[1], atol=0, rtol=0)
