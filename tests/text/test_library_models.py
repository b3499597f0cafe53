"""A `transformers` model means in a run what it means in the library, which is the reference."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from support import hub, hub_models, models
from support.files import write
from support.marks import long
from support.processes import on_ranks
from support.server import serving
from support.traces import assert_same, batches_in_order, reference_loop, traced

import oarlock
from acceptance.tiny_configs import tiny_configs
from oarlock.checkpoint.weights.sources import SafetensorsWeights
from oarlock.cli import main
from oarlock.text import language_model

TOKENS = torch.randint(4, 200, (12, 16), generator=torch.Generator().manual_seed(0))
LINEAR = {"rope_type": "linear", "factor": 4.0}


def samples():
    return [{"tokens": row, "labels": F.pad(row[1:], (0, 1), value=-100)} for row in TOKENS]


def from_folder(folder="source", **arguments):
    return models.transformer_settings(
        model={"type": "oarlock.text:language_model", "source": folder, **arguments},
        task="oarlock.text:NextToken",
        data={"train": {"type": samples}, "shuffle": False},
        init_from=folder,
        meta_device=True,
    )


def first_model(settings):
    """Returns the model with the weights that it started with."""
    still = {"steps": 1, "optimizer": {"type": "sgd", "lr": 0}, "precision": "fp32"}
    (step,) = oarlock.train(**settings | still, out="run", overwrite=True)
    return step.model.eval()


def test_a_config_with_infinity_is_read_and_written_as_the_library_does():
    theirs = hub_models.saved("mamba2", "source")
    assert theirs.config.time_step_limit[1] == math.inf
    torch.testing.assert_close(first_model(from_folder())(TOKENS), theirs(TOKENS).logits)
    oarlock.export("run", "export")
    assert hub_models.loaded("export").config.time_step_limit[1] == math.inf


@pytest.mark.parametrize("name", ["llama-3", "gpt2"])
def test_the_weights_of_a_base_model_without_its_prefix_are_found(name):
    theirs = hub_models.saved(name, "source")
    prefix = f"{theirs.base_model_prefix}."
    weights = load_file("source/model.safetensors")
    bare = {name.removeprefix(prefix): weight for name, weight in weights.items()}
    save_file(bare, "source/model.safetensors", {"format": "pt"})
    ours = first_model(from_folder())
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_file_that_the_index_does_not_name_is_passed_over():
    theirs = hub_models.saved("phi3", "source", max_shard_size="10KB")
    stale = {name: weight + 1 for name, weight in theirs.state_dict().items()}
    save_file(stale, "source/consolidated.safetensors")
    torch.testing.assert_close(first_model(from_folder())(TOKENS), theirs(TOKENS).logits)


def test_the_language_model_is_taken_out_of_one_that_also_sees():
    whole = transformers.Qwen3_5ForConditionalGeneration(next(tiny_configs("qwen3_5")))
    whole.save_pretrained("source")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("source")
    torch.testing.assert_close(first_model(from_folder())(TOKENS), theirs(TOKENS).logits)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("change", "rotary"),
    [
        ({"rope_theta": 7.0}, {"rope_theta": 7.0}),
        ({"rope_parameters": {"rope_theta": 7.0}}, {"rope_theta": 7.0}),
        ({"rope_scaling": LINEAR}, LINEAR),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, LINEAR),
    ],
)
def test_a_rotary_override_has_its_effect(change, rotary, native):
    before = hub_models.saved("qwen3", "source")
    rotary = before.config.rope_parameters | rotary
    theirs = transformers.AutoModelForCausalLM.from_pretrained("source", rope_parameters=rotary)
    assert not torch.allclose(theirs(TOKENS).logits, before(TOKENS).logits, atol=1e-3)
    ours = first_model(from_folder(config=change, native=native))
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)
    oarlock.export("run", "export")
    assert torch.equal(hub_models.loaded("export")(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3", {"rms_norm_epsilon": 0.1}, "has no such entry. Did you mean 'rms_norm_eps'"),
        ("qwen3", {"rope_scaling": {"factor": 4.0}}, "no effect without a rope_type"),
        ("qwen3", {"sliding_window": 4}, "sliding_window has no effect"),
        ("gpt2", {"rope_theta": 7.0}, "gpt2 has no such entry"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(name, change, message):
    hub_models.saved(name, "source")
    with pytest.raises(oarlock.InputError, match=message):
        language_model("source", config=change)


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("mixtral", "batch.micro=5", 1),
        ("qwen3-moe", "batch.micro=4 model.native=false", 2),
        long("mixtral", "mesh.shard=2 recompute=true", 2),
    ],
)
def test_the_auxiliary_loss_is_the_librarys_over_the_whole_batch(name, layout, ranks):
    hub_models.saved(name, "source")
    asked = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    asked["experts_implementation"] = "eager"

    def theirs():
        model = transformers.AutoModelForCausalLM.from_pretrained("source", **asked)
        return torch.nn.ModuleDict({"inner": model})

    def loss_of(model, batch):
        # The last token has no label, and so is padding.
        mask = batch["labels"] >= 0
        return model.inner(batch["tokens"], attention_mask=mask, labels=batch["tokens"]).loss

    expected = reference_loop(theirs, batches_in_order(samples(), 12), loss_of)
    found = traced(from_folder(config=asked), *layout.split(), ranks=ranks)
    assert_same(found, expected, 1e-5)
    assert found.records[0]["auxiliary_loss"] > 0.4


def test_the_native_decoder_does_not_leave_out_an_auxiliary_loss():
    hub_models.saved("qwen3-moe", "source")
    with pytest.raises(oarlock.InputError, match=r"output_router_logits.*model\.native=false"):
        language_model("source", config={"output_router_logits": True}, native=True)


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_generation_stops_at_every_stop_id(name, capfd):
    theirs = hub_models.saved(name, "source")
    made = theirs.generate(torch.tensor([list(b"row")]), max_new_tokens=8, do_sample=False)[0, 3:]
    stop = next(token for token in made.tolist() if token != made[0])
    write("source/generation_config.json", json.dumps({"eos_token_id": [255, stop]}))
    capfd.readouterr()
    assert main(["generate", "source", "--prompt=row", "--temperature=0", "--json"]) == 0
    answer = json.loads(capfd.readouterr().out)
    assert answer["stopped"] and answer["tokens"] == made.tolist().index(stop)


def stock(family):
    sizes = {"vocab_size": 200, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
    if family == "t5":
        more = {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 2, "dropout_rate": 0.0}
        config = transformers.T5Config(**sizes, **more, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)
    more = hub_models.OTHERS["gpt2"][1] if family == "gpt2" else {"intermediate_size": 8}
    config = transformers.AutoConfig.for_model(family, **sizes, **more)
    return transformers.AutoModelForCausalLM.from_config(config)


def own_loss(output, batch):
    return output.loss


def with_labels():
    return [{"input_ids": row, "labels": row} for row in TOKENS]


def of_a_script(family, **changes):
    return models.transformer_settings(
        model={"type": stock, "family": family},
        task=own_loss,
        data={"train": {"type": with_labels}, "shuffle": False},
        **changes,
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_a_stock_model_is_recomputed_and_still_generates(family):
    batches = batches_in_order(with_labels(), 12)
    expected = reference_loop(lambda: stock(family), batches, lambda m, batch: m(**batch).loss)
    assert_same(traced(of_a_script(family, recompute=True)), expected, 1e-6)
    model = first_model(of_a_script(family, recompute=True))
    cached, plain = (
        model.generate(TOKENS[:1], max_new_tokens=4, use_cache=cache) for cache in (True, False)
    )
    assert torch.equal(cached, plain)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_the_meta_device_starts_from_the_librarys_initialisation(family):
    ours = first_model(of_a_script(family, meta_device=True)).state_dict()
    for name, weight in stock(family).state_dict().items():
        if weight.std() == 0:
            assert torch.equal(ours[name], weight), name
        elif weight.numel() > 100:
            assert 0.7 < ours[name].std() / weight.std() < 1.4, name


def numbers_read(layout):
    sizes = []
    read_into = SafetensorsWeights.read_into

    def counting(self, name, part):
        sizes.extend(piece.tensor.numel() for piece in part.pieces)
        read_into(self, name, part)

    SafetensorsWeights.read_into = counting
    SafetensorsWeights.read = None
    oarlock.train(None, layout, **from_folder() | {"steps": 1, "precision": "fp32"}).finish()
    return sum(sizes)


def test_each_rank_reads_its_own_part_through_the_librarys_conversions():
    whole = hub_models.saved("mixtral", "source").num_parameters()
    assert on_ranks(2, numbers_read, "mesh.shard=2") == [whole // 2] * 2


def test_an_id_outside_the_vocabulary_is_named():
    data = {"train": {"type": lambda: [{"input_ids": row, "labels": row} for row in TOKENS + 99]}}
    with pytest.raises(IndexError, match=f"200 rows was given the id {TOKENS.max() + 99}"):
        oarlock.train(**of_a_script("llama") | {"data": data}).finish()


class HubWithRevisions(hub.Hub):
    """Each commit has a folder, and the file `newest` names that of the main branch."""

    def do_GET(self):
        root = Path(self.directory)
        asked = (folder.name for folder in root.iterdir() if folder.name in self.path)
        self.commit = next(asked, (root / "newest").read_text())
        self.directory = str(root / self.commit)
        super().do_GET()
        self.directory = str(root)

    do_HEAD = do_POST = do_GET


@pytest.mark.long
def test_a_resume_takes_the_revision_of_the_first_start(tmp_path, monkeypatch):
    old = "a" * 40
    new = "b" * 40
    theirs = hub_models.saved("qwen3", f"hub/{old}/some/model")
    hub_models.saved("qwen2", f"hub/{new}/some/model")
    write("text.txt", "row, row, row your boat\n" * 20)
    command = [sys.executable, "-m", "oarlock", "train", "lm-pretrained", "--out", "run"]
    command += ["init_from=some/model", "data.path=text.txt", "vars.length=16", "batch.size=2"]
    command += ["lora.rank=2", "checkpoint.only_trainable=true", "task.sample_tokens=0"]
    with serving(tmp_path / "hub", HubWithRevisions) as address:
        # The client reads these as it is imported, so this takes new interpreters.
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        for steps, commit in enumerate((old, new), 1):
            write("hub/newest", commit)
            monkeypatch.setenv("HF_HOME", str(tmp_path / f"home-{steps}"))
            subprocess.run([*command, f"steps={steps}"], check=True, timeout=200)
        for more in (["--to", "export"], ["--to", "adapter", "--adapter"]):
            subprocess.run([*command[:3], "export", "run", *more], check=True, timeout=200)
    assert torch.equal(hub_models.loaded("export").model.norm.weight, theirs.model.norm.weight)
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == old
