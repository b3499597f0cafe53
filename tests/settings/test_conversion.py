"""`oarlock convert`, on configs that are written here in the form of each trainer's own."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import hub_models
from support.chats import tokenizer
from support.digits import write_digits
from support.files import RUN, write
from support.marks import long
from support.processes import records
from support.scaling_files import save_scaling_tokens
from support.texts import save_records

import oarlock
from oarlock.cli import main
from oarlock.optim.lr_scheduler import GroupScheduler
from oarlock.settings import TypeBlock, load_settings
from oarlock.settings.conversion import convert

BST = """
trainer: {train_batches: 2, val_batches: 1, compile: false, out_dir: somewhere}
data:
  dataset: pretokenized
  effective_batch_size: 4
  gradient_accum_steps: 2
  pretokenized_data_path: ids
  pretokenized_train_data: [[a.npy, 2], b.npy]
  pretokenized_val_data: [c.npy, d.npy]
  tokenizer_eos_id: 0
model:
  {n_layer: 1, n_head: 2, n_embd: 32, vocab_size: 12, block_size: 9, bst_pair_maximum_gap: 5,
   bst_single_gap_prediction_mode: next_token}
optimizer: {learning_rate: 1e-3}
"""
TWHIN = """
training: {num_train_steps: 2, num_epochs: 3}
model:
  translation_optimizer: {adam: {lr: 0.25}}
  embeddings:
    tables:
      - {name: rower, num_embeddings: 20, embedding_dim: 4, optimizer: {sgd: {lr: 0.5}}}
      - name: boat
        num_embeddings: 30
        embedding_dim: 4
        optimizer: {adagrad: {lr: 0.125, eps: 0.001}, learning_rate: {constant: 0.125}}
  relations:
    - {name: rows, lhs: rower, rhs: boat, operator: translation}
    - {name: knows, lhs: rower, rhs: rower, operator: translation}
train_data: {data_root: edges/*, per_replica_batch_size: 12, in_batch_negatives: 3}
"""
SCALING_COMMON = """
"topology": {"data_parallel_size": 1, "micro_batch_size": 2, "gradient_accumulation_steps": 3},
"trainer": {"train_iterations": 2, "save_dir": "out", "assert_checkpoint_loaded": False},
"""
RATE = '"learning_rate_scheduler": {"learning_rate": 0.01, "learning_rate_decay_iters": 4}'
MLP = f'{{{SCALING_COMMON} "architecture": {{"n_hidden_layers": 1, "hidden_dim": 8}}, {RATE}}}'
TRANSFORMER = f"""{{{SCALING_COMMON}
"training_groups": [{{"group_name": "all", "weight_decay": 0.5, {RATE}}}],
"transformer_architecture": {{
  "vocab_size": 300, "hidden_size": 16, "num_layers": 1, "num_attention_heads": 2,
  "sequence_length": 8, "norm_type": "rms", "mlp_type": "swiglu", "mlp_bias": False,
  "mlp_factor": 1.5, "dropout_embedding": 0.25}},
"data": {{"data_prefixes": ["ids/tokens"]}},
}}"""
TORCH4X = """
max_steps: 2
data { type_: instruct_json_dataset, filepath: a.json, max_token_length: 192, batch_size: 2 }
optimizer { type_: FusedAdam, lr: 0.001 }
lr_scheduler {
  type_: lr_scheduler_from_hf_transformer, lr_scheduler_type: linear
  num_warmup_steps: 0, num_training_steps: ${max_steps}
}
zero { stage: 0, overlap_comm: true }
ds_config { train_batch_size: -1, gradient_accumulation_steps: 2, zero_optimization: ${zero} }
model {
  type_: causallm_model_with_tokenizer, model_name_or_path: ./base
  use_lora: true, lora_r: 2, lora_alpha: 4
}
"""
CONFIGS = {
    "bst.yaml": BST,
    "twhin.yaml": TWHIN,
    "mlp.yml": MLP,
    "transformer.yml": TRANSFORMER,
    "sft.hocon": TORCH4X,
}
GRAPHS = ("data.dataset=stargraph", "data.stargraph_data_path=graphs.txt")
CHAT = (
    "data.finetuning_chat_dataset=true",
    "data.data_prefixes=[chat.jsonl]",
    "transformer_architecture.vocab_file=words/tokenizer.json",
)


def converted(name, *changes):
    """The settings lie in another folder than the data, so that their paths have to change."""
    write(name, CONFIGS[name])
    assert main(["convert", name, *changes, "--to", "new/run.yaml"]) == 0
    return load_settings("new/run.yaml")


def write_data(name):
    generator = np.random.default_rng(0)
    Path("ids").mkdir()
    if name == "bst.yaml":
        for stem in "abcd":
            np.save(f"ids/{stem}.npy", generator.integers(12, size=60))
        orders = {tuple(generator.permutation(9)[:5]) for _ in range(80)}
        lines = [f"{a},{b}|{b},{c}|{a},{d}|{d},{e}/{a},{c}={a},{b},{c}" for a, b, c, d, e in orders]
        write("graphs.txt", "\n".join(lines))
    elif name == "twhin.yaml":
        columns = generator.integers([20, 2, 20], size=(200, 3)).tolist()
        Path("edges").mkdir()
        edges = [dict(zip(("lhs", "rel", "rhs"), edge, strict=True)) for edge in columns]
        save_records("edges/part-0.parquet", edges)
    elif name == "mlp.yml":
        write_digits("digits")
    elif name == "transformer.yml":
        save_scaling_tokens("ids/tokens", generator.integers(300, size=(20, 5)))
        tokenizer().save("words")
        pieces = [{"type": "text", "content": text, "has_loss": text != "A"} for text in "AB"]
        write("chat.jsonl", f"{json.dumps(pieces)}\n" * 6)
    else:
        hub_models.saved("llama-2", "base")
        config = json.loads(Path("base/config.json").read_text())
        write("base/config.json", json.dumps(config | {"max_position_embeddings": 192}))
        write("a.json", json.dumps([{"instruction": "Row.", "input": "", "output": "Yes."}] * 8))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bst.yaml", ()),
        long("bst.yaml", ("use_bst=false",)),
        long("bst.yaml", ("use_bst=false", "model.gpt_mode=fim")),
        long("bst.yaml", GRAPHS),
        long("bst.yaml", (*GRAPHS, "use_bst=false")),
        ("twhin.yaml", ()),
        ("mlp.yml", ()),
        ("transformer.yml", ()),
        long("transformer.yml", CHAT),
        long("transformer.yml", ("data.validation_data_prefixes=[ids/other]",)),
        long("sft.hocon", ()),
    ],
)
def test_each_config_converts_and_trains(name, changes, capsys):
    write_data(name)
    save_scaling_tokens("ids/other", [[1, 2, 3]] * 9)
    converted(name, *changes)
    assert not re.search("Unknown|Not found", capsys.readouterr().out)
    data = ["data.path=digits"] if name == "mlp.yml" else []
    oarlock.train("new/run.yaml", *data, "log.every=1", "log.origin=false", out="run").finish()
    losses = [record["loss"] for record in records("run", "train")]
    assert len(losses) == 2 and all(0 < loss < math.inf for loss in losses)


def test_bst_gets_its_own_defaults_and_conventions():
    settings = converted("bst.yaml", "--ranks=2")
    model = settings.model.arguments
    assert (model["length"], model["max_gap"], model["closed_gap"]) == (8, 4, "next_token")
    assert (model["hidden"], model["head_hidden"], model["loss_mean"]) == (128, 128, "sequences")
    assert (settings.batch.size, settings.batch.micro, settings.clip) == (4, 1, 1.0)
    assert settings.optimizer.arguments == {"lr": 1e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}
    assert settings.data.path == [str(Path(f"ids/{stem}.npy").absolute()) for stem in "ab"]
    data = settings.data.train.arguments
    assert (data["repeats"], data["stride"], data["end_of_text"]) == ([2, 1], 9, 0)


def test_twhin_has_an_optimizer_for_each_table():
    settings = converted("twhin.yaml", "--ranks=3")
    assert (settings.batch.size, settings.task.arguments["chunk"]) == (36, 4)
    assert settings.optimizer.arguments == {"lr": 0.25, "betas": [0.9, 0.999], "eps": 1e-7}
    tables = [(each.match, each.optimizer, each.lr, each.eps) for each in settings.tables]
    assert tables == [
        (["entities.rower"], "sgd", 0.5, None),
        (["entities.boat"], "adagrad", 0.125, 0.001),
    ]


def test_scaling_decays_every_parameter_and_keeps_its_layout():
    layout = ["topology.data_parallel_size=4", "topology.model_parallel_size=2"]
    settings = converted("transformer.yml", *layout, "optimizer.zero=true")
    assert (settings.batch.size, settings.batch.micro, settings.seed) == (24, 2, 42)
    assert (settings.mesh.tensor, settings.mesh.shard) == (2, "all")
    assert settings.optimizer.arguments["weight_decay"] == 0.5 and not settings.parameter_groups
    model = settings.model.arguments
    assert (model["hidden"], model["tied"], model["qkv_bias"], model["qk_norm"]) == (24, 1, 1, 0)
    assert settings.precision == "fp32" and settings.data.validation is None


def test_torch4x_gets_its_deepspeed_block_written_out(capsys):
    settings = converted("sft.hocon", "--ranks=2", "zero.stage=3", "ds_config.bf16.enabled=true")
    assert (settings.batch.size, settings.batch.micro, settings.ds_config) == (8, 2, None)
    assert (settings.mesh.shard, settings.precision, settings.clip) == ("all", "bf16", None)
    assert (settings.lora.rank, settings.lora.alpha) == (2, 4)
    assert settings.optimizer.arguments["weight_decay"] == 0
    assert "ds_config.zero_optimization.overlap_comm" in capsys.readouterr().out


def rates(settings, steps):
    arguments = dict(settings["schedule"])
    block = TypeBlock(arguments.pop("type"), arguments, "schedule")
    scheduler = GroupScheduler(block, {"lr": settings["optimizer"]["lr"]}, steps)
    return [scheduler.options_at(step, None)["lr"] for step in range(1, steps + 1)]


def settings_of(name, *changes):
    return convert(write(name, CONFIGS[name]), Path.cwd(), changes).settings


def test_bst_counts_its_steps_from_0():
    schedule = "lr_scheduler={warmup_iters: 2, lr_decay_iters: 5, min_lr: 2e-4}"
    expected = [0, 5e-4, 1e-3, 8e-4, 4e-4, 2e-4, 2e-4]
    assert rates(settings_of("bst.yaml", schedule), 7) == pytest.approx(expected)
    assert rates(settings_of("bst.yaml", schedule), 4) == pytest.approx(expected[:4])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"decay_iters": 3}, [0.75, 0.25, 0, 0]),
        ({"decay_style": "linear", "warmup_steps": 2, "minimum": 0.005}, [0.5, 1, 0.75, 0.5, 0.5]),
        ({"decay_style": "constant", "warmup_steps": 2, "warmup_delay_steps": 1}, [0, 0.5, 1, 1]),
    ],
)
def test_scaling_counts_its_steps_from_1(changes, expected):
    changes = [f"learning_rate_scheduler.learning_rate_{k}={v}" for k, v in changes.items()]
    found = rates(settings_of("mlp.yml", *changes), len(expected))
    assert found == pytest.approx([0.01 * each for each in expected])


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant", "constant_with_warmup"])
def test_torch4x_gets_the_rates_of_transformers(kind):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.001)
    scheduler = get_scheduler(kind, optimizer, 3, 9)
    expected = []
    for _ in range(9):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    changes = [f"lr_scheduler.lr_scheduler_type={kind}", "lr_scheduler.num_warmup_steps=3"]
    assert rates(settings_of("sft.hocon", *changes, "max_steps=9"), 9) == pytest.approx(expected)


def test_what_has_no_counterpart_is_named(capsys):
    changes = ["transformer_architecture.weight_tyin=false", "logger.wandb_api_key=hunter2"]
    converted("transformer.yml", *changes)
    shown = " ".join(capsys.readouterr().out.split())
    differs, unknown, unused, missing = re.split("Unknown|No counterpart|Not found", shown)
    assert "dropout_embedding: The decoder has no dropout" in differs
    assert "weight_tyin (did you mean transformer_architecture.weight_tying?)" in unknown
    assert re.findall(r"\w+\.[\w.]+", unused) == [
        "trainer.save_dir",
        "trainer.assert_checkpoint_loaded",
        "training_groups.0.group_name",
        "logger.wandb_api_key",
    ]
    assert "ids/tokens" in missing
    written = Path("new/run.yaml").read_text()
    assert "dropout_embedding" in written and "weight_tyin " in written
    assert "hunter2" not in shown + written


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bst.yaml", "model.bias=true", "no counterpart: .* add model.bias=false"),
        ("bst.yaml", "model.n_embd=wide", "model.n_embd: 'wide' is not allowed"),
        ("bst.yaml", "optimizer.learning_rate=0", "optimizer.learning_rate: 0 is not allowed"),
        ("bst.yaml", "data.dataset=poems", "data.dataset: 'poems' is not allowed"),
        ("twhin.yaml", "model.embeddings.tables.0.embedding_dim=8", "the same embedding_dim"),
        ("twhin.yaml", "model.embeddings.tables.0.optimizer.sgd.momentum=0.9", "has no momentum"),
        ("twhin.yaml", "model.relations=[]", "a list with one entry or more"),
        ("twhin.yaml", "train_data=null", "train_data.data_root is missing"),
        ("transformer.yml", "transformer_architecture.lora_config.rank=4", "lora_config=null"),
        ("transformer.yml", "transformer_architecture.norm_type=layernorm", "norm_type=rms"),
        ("sft.hocon", "model.type_=resnet20", "only causallm_model_with_tokenizer has a recipe"),
        ("sft.hocon", "ds_config.sparse_attention.mode=fixed", "changes the mathematics"),
    ],
)
def test_what_cannot_be_converted_is_refused(name, change, message, capsys):
    write(name, CONFIGS[name])
    assert main(["convert", name, change, "--to", "run.yaml"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("run.yaml").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bst.yaml --to bst.yaml", "exists already"),
        ("bst.yaml --to own.yaml", "exists already"),
        ("bst.yaml --to own.yaml/run.yaml", "Cannot write"),
        ("bst.yaml --to run.json", "end run.json in .yaml"),
        ("own.yaml --to run.yaml", "needs no conversion"),
        ("other.yaml --to run.yaml", "not a config of a trainer that Oarlock knows"),
        ("absent.yaml --to run.yaml", "absent.yaml"),
    ],
)
def test_no_file_is_overwritten(words, message, capsys):
    files = {"bst.yaml": BST, "own.yaml": RUN, "other.yaml": "max_steps: 3"}
    for name, text in files.items():
        write(name, text)
    assert main(["convert", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


@pytest.mark.parametrize("name", CONFIGS)
def test_training_on_such_a_config_points_to_the_command(name, capsys):
    write(name, CONFIGS[name])
    assert main(["train", name]) == 2
    assert f"oarlock convert {name} --to settings.yaml" in capsys.readouterr().err


def test_a_mistake_in_settings_that_look_alike_keeps_its_own_error():
    write("own.hocon", "extends = lm\nmax_steps = 2\nsteps = ${max_steps}\nclipp = 1")
    with pytest.raises(oarlock.InputError, match="clipp is not a setting"):
        load_settings("own.hocon")
