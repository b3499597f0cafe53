"""Pretrained models in the native decoder, those of `transformers` as they are, and exports."""

import functools
import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import hub_models, models
from support.files import write
from support.marks import long
from support.traces import assert_same, plain_loop, traced

import oarlock
from oarlock.cli import main
from oarlock.settings import load_settings
from oarlock.text import language_model
from oarlock.text.models import families
from oarlock.text.models.causal_lm import separates_documents
from oarlock.text.models.configs import load_config, override_config
from oarlock.text.tokenizers import load_tokenizer

TEXT = "row, row, row your boat\n" * 20
SHORT = "data.path=text.txt", "vars.length=16", "steps=1", "task.sample_tokens=3", "batch.size=4"
TINY = *SHORT, "model.width=16", "model.depth=2"
TOKENS = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(0))


def weights_in(folder):
    return {n: t for file in Path(folder).glob("*.safetensors") for n, t in load_file(file).items()}


def trained(recipe, *overrides, export=None):
    """The model after the last step."""
    write("text.txt", TEXT)
    for step in oarlock.train(recipe, *overrides, out="run", overwrite=True):
        if export:
            step.export(export)
    return step.model.eval()


@pytest.mark.parametrize(
    "name",
    [
        *("llama-2", "llama-3", "mistral", "qwen2", "qwen3", "qwen3-moe", "gpt2"),
        *map(long, ("llama-biased", "qwen3-moe-raw", "mixtral", "phi3", "gemma2", "mamba")),
    ],
)
def test_an_import_computes_and_generates_the_same_and_exports_bit_for_bit(name, capfd):
    theirs = hub_models.saved(name, "source", torch.bfloat16, max_shard_size="10KB")
    ours = trained("lm-pretrained", "init_from=source", *SHORT, "optimizer.lr=0")
    tokens = TOKENS.repeat(1, 3)
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)

    oarlock.export("run", "export", dtype=torch.bfloat16)
    before = weights_in("source")
    after = weights_in("export")
    again = hub_models.loaded("export")
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert torch.equal(again(tokens).logits, theirs(tokens).logits)

    expected = theirs.generate(torch.tensor([list(b"row")]), max_new_tokens=12, do_sample=False)
    expected = load_tokenizer("bytes").decode([t for t in expected[0, 3:].tolist() if t != 255])
    capfd.readouterr()
    greedy = "--prompt=row", "--temperature=0", "--tokens=12", "--json"
    assert main(["generate", "export", *greedy]) == 0
    assert json.loads(capfd.readouterr().out)["text"] == expected


class Logits(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.inner = hub_models.loaded(folder)

    def forward(self, tokens):
        return self.inner(tokens, use_cache=False).logits


def imported(folder, **arguments):
    model = {"type": language_model, "source": folder, **arguments}
    task = "oarlock.text:NextToken"
    return models.transformer_settings(model=model, task=task, init_from=folder, meta_device=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("qwen2", ["mesh.tensor=2", "mesh.shard=2"], 4),
        ("qwen3-moe", ["mesh.pipeline=2", "mesh.expert=2"], 4),
        ("llama-3", ["mesh.shard=3"], 3),
        ("llama-3", ["mesh.pipeline=2", "mesh.context=2"], 4),
        ("llama-biased", ["mesh.tensor=2", "plan.sequence_parallel=true"], 2),
        ("qwen3-moe-raw", ["mesh.tensor=2", "mesh.shard=2", "mesh.expert=2"], 4),
    ],
)
def test_an_import_trains_on_any_layout_as_in_transformers(name, layout, ranks):
    hub_models.saved(name, "source")
    expected = plain_loop(lambda: Logits("source"), models.Sequences(), models.token_loss)
    found = traced(imported("source"), *layout, ranks=ranks, out="run")
    assert_same(found, traced(imported("source")), 1e-9)
    # The library computes its norms and rotary tables in fp32, whatever the weights are.
    oarlock.export("run", "export", overrides=["task=" + imported("")["task"]])
    weights = {f"inner.{n}": t for n, t in hub_models.loaded("export").named_parameters()}
    wanted = {name: expected.weights[-1][name].float() for name in weights}
    torch.testing.assert_close(weights, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        long("qwen3", "mesh.tensor=2"),
        long("gpt2", "mesh.shard=2 recompute=true"),
        long("qwen2", "mesh.tensor=2 mesh.shard=2"),
        *(long(name, "mesh.tensor=2") for name in ("gpt-neox", "phi3", "gemma2", "mixtral")),
    ],
)
def test_a_transformers_model_has_the_gradients_of_a_plain_loop(name, layout):
    hub_models.saved(name, "source")
    expected = plain_loop(lambda: Logits("source"), models.Sequences(), models.token_loss)
    settings = imported("source", native=False, config={"experts_implementation": "eager"})
    found = traced(settings, *layout.split(), ranks=2 ** layout.count("=2"))
    assert_same(found, expected, 1e-5)


def classes(logits, batch):
    return torch.nn.functional.cross_entropy(logits.logits, batch["input_ids"][:, 0] % 3)


def test_a_model_that_is_no_causal_one_trains_and_exports():
    import transformers

    config = transformers.BertConfig(**hub_models.SIZES, intermediate_size=8)
    transformers.BertModel(config).save_pretrained("source")
    auto = "AutoModelForSequenceClassification"
    model = {"type": "oarlock.text:from_pretrained", "source": "source", "auto": auto}
    data = {"train": {"type": lambda: [{"input_ids": row} for row in TOKENS]}}
    settings = models.transformer_settings(model=model | {"num_labels": 3}, task=classes, data=data)
    for step in oarlock.train(**settings | {"precision": "fp32"}):
        step.export("export")
    again = getattr(transformers, auto).from_pretrained("export")
    assert torch.equal(again(TOKENS).logits, step.model.eval()(TOKENS).logits)
    with pytest.raises(oarlock.InputError, match="not a causal"):
        language_model("source")


def test_finetune_learns_a_chat_and_its_export_answers_and_stops(capfd):
    import transformers

    hub_models.saved("qwen3", "source")
    line = json.dumps({"prompt": "Oar?", "response": "Lock."})
    quick = "steps=40", "optimizer.lr=3e-2", "batch.size=2", "vars.length=48", "task.prompt=Oar?"
    write("chats.jsonl", f"{line}\n" * 8)
    trained("finetune", "init_from=source", "data.path=chats.jsonl", *quick, "task.sample_tokens=0")
    oarlock.export("run", "export")
    capfd.readouterr()
    assert main(["generate", "run", "--prompt=Oar?", "--temperature=0"]) == 0
    assert capfd.readouterr().out == "Lock.\n"
    chat = transformers.pipeline("text-generation", "export", do_sample=False)
    (answer,) = chat([{"role": "user", "content": "Oar?"}], max_new_tokens=20)
    assert answer["generated_text"][-1]["content"] == "Lock."


@pytest.mark.parametrize("name", ["gpt2", "mamba"])
def test_packed_documents_are_kept_apart_or_refused(name):
    hub_models.saved(name, "source")
    model = language_model("source").eval()
    places = torch.arange(16).expand(2, 16)
    packed = functools.partial(model, TOKENS, documents=places // 9, positions=places % 9)
    if name == "mamba":
        with pytest.raises(oarlock.InputError, match="cannot keep packed documents apart"):
            packed()
    else:
        torch.testing.assert_close(packed()[:, 9:], model(TOKENS[:, 9:]))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("family", "separates"),
    [("gpt2", True), ("diffllama", True), ("bloom", False), ("roberta", False)],
)
def test_finding_whether_a_model_separates_documents_draws_no_random_number(
    family, separates, device
):
    import transformers

    config = transformers.AutoConfig.for_model(family, **hub_models.SIZES)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config)
    before = torch.get_rng_state()
    assert separates_documents(model) is separates
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "changes",
    [
        [],
        ["model.qk_norm=false", "model.tied=true", "model.kv_heads=2", "vars.tokenizer=characters"],
        long(["model.qk_norm=false", "model.qkv_bias=true", "model.rotary_scaling={factor: 2}"]),
        long(["model.experts=4", "model.scoring=softmax", "model.balance_rate=0"]),
    ],
)
def test_a_model_trained_from_scratch_loads_in_transformers_and_back(changes):
    import transformers

    settings = *TINY, *changes, "model.init_std=0.3"
    ours = trained("lm", *settings, export="export")
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained("export").encode(TEXT[:16])])
    logits = ours(tokens)
    torch.testing.assert_close(hub_models.loaded("export")(tokens).logits, logits)
    assert main(["export", "run", "--to", "plain", "--plain"]) == 0
    assert [file.name for file in Path("plain").iterdir()] == ["model.safetensors"]
    assert weights_in("plain").keys() == ours.state_dict().keys()
    for source in ("export", "plain"):
        again = trained("lm", *settings, f"init_from={source}", "optimizer.lr=0")
        assert torch.equal(again(tokens), logits)


def test_an_export_replaces_its_own_files_and_no_others(caplog):
    trained("lm", *TINY, export="export")
    write("mine/config.json", "{}")
    with pytest.raises(oarlock.InputError, match=r"config\.json is not from an Oarlock export"):
        oarlock.export("run", "mine")
    ours = trained("lm-moe", *TINY)
    with caplog.at_level(logging.WARNING):
        oarlock.export("run", "export")
    assert "plain names" in caplog.text
    assert weights_in("export").keys() == ours.state_dict().keys()
    assert Path("export/tokenizer.json").exists() and not Path("export/config.json").exists()


def test_lm_says_what_to_run_for_weights_of_another_architecture():
    trained("lm", *TINY, export="export")
    message = r"(?s)rotary_base is 10000\.0 there and 99\.0 here.*train lm-pretrained init_from="
    with pytest.raises(oarlock.InputError, match=message):
        trained("lm", *TINY, "init_from=export", "model.rotary_base=99")


def described(family, **changes):
    sizes = hub_models.SIZES | {"intermediate_size": 8, "moe_intermediate_size": 8}
    return sizes | {"model_type": family, "num_attention_heads": 32, "hidden_size": 64} | changes


@pytest.mark.parametrize("family", families.FAMILIES)
def test_what_a_config_leaves_out_is_as_in_transformers(family):
    import transformers

    config = described(family, num_experts=4, num_experts_per_tok=2)
    del config["max_position_embeddings"]
    write("short/config.json", json.dumps(config))
    transformers.AutoConfig.for_model(**config).save_pretrained("full")
    short, full = (language_model(folder).eval() for folder in ("short", "full"))
    full.load_state_dict(short.state_dict())
    assert short.length == full.length and torch.equal(short(TOKENS), full(TOKENS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'.*model.native=false"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type is 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "architectures"),
        ({"use_sliding_window": True, "sliding_window": 8}, "attends to 8 at most"),
        ({"model_type": "unheard_of"}, "has no model_type 'unheard_of'"),
    ],
)
def test_what_would_be_computed_differently_is_refused(changes, message):
    write("source/config.json", json.dumps(described("qwen3_moe", **changes)))
    with pytest.raises(oarlock.InputError, match=message):
        language_model("source", length=16)


@pytest.mark.parametrize("change", [{"rope_theta": 7.0}, {"rope_parameters": {"rope_theta": 7.0}}])
def test_a_change_to_the_config_keeps_the_rest(change):
    write("source/config.json", json.dumps(described("llama", rope_parameters=hub_models.LLAMA_3)))
    config = load_config(Path("source"))
    expected = families.decoder_arguments(config.to_dict()) | {"rotary_base": 7.0}
    assert families.decoder_arguments(override_config(config, change).to_dict()) == expected


@pytest.mark.parametrize(
    ("given", "is_name"),
    [("owner/model-1.5", True), ("runs/typo", False), ("a/b.safetensors", False), ("./a/b", False)],
)
def test_a_hub_name_is_told_from_a_path(given, is_name):
    Path("runs").mkdir()
    settings = load_settings("finetune", [f"init_from={given}"])
    expected = given if is_name else str(Path(given).absolute())
    assert settings.init_from.path == settings.model.arguments["source"] == expected


def test_a_config_that_changed_after_training_is_noticed():
    hub_models.saved("qwen3", "source")
    trained("lm-pretrained", "init_from=source", *SHORT)
    config = Path("source/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    with pytest.raises(oarlock.InputError, match="The model is not the one that"):
        oarlock.export("run", "export")
    with pytest.raises(oarlock.InputError, match=r"resume\.accept=model"):
        oarlock.train("lm-pretrained", "init_from=source", *SHORT, "steps=2", out="run").finish()
