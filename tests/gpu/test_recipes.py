"""Each recipe on the device, with nothing said of the device or the precision."""

import inspect
import json
import math
import os
import signal
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import graphs, hub_models
from support.digits import write_digits
from support.files import write
from support.marks import long
from support.processes import Command, command, is_measured, records, wait_until
from support.texts import json_lines

import oarlock
from oarlock.cli import main

TEXT = ["data.path=text.txt", "vars.length=16", "task.sample_tokens=4", "evaluate.samples=4"]
SMALL = ["model.width=32", "model.depth=2", "model.heads=2", "batch.size=4"]
CHATS = ["init_from=source", "data.path=chats.jsonl", "vars.length=48", "batch.size=4"]
CHATS += ["task.prompt=Oar?", "task.sample_tokens=4"]
LANGUAGE = {
    "lm": ["lm", *TEXT, *SMALL],
    "lm-moe": ["lm-moe", *TEXT, *SMALL],
    "shakespeare": ["shakespeare", *TEXT, *SMALL],
    "tinystories": ["tinystories", *TEXT, *SMALL, "vars.tokenizer=bpe:300"],
    "finetune": ["finetune", *CHATS],
    "finetune-lora": ["finetune-lora", *CHATS],
    "bst": ["bst", *TEXT, *SMALL],
    "bst-fim": ["bst", *TEXT, *SMALL, "model.kind=fim"],
    "bst-forward": ["bst", *TEXT, *SMALL, "model.kind=forward"],
    "stargraph": ["stargraph", *SMALL, "evaluate.samples=8"],
}
POST_TRAINING = ["init_from=source", "data.path=pairs.jsonl", "vars.length=48", "batch.size=4"]
OTHERS = {
    "dpo-lora": ["dpo-lora", *POST_TRAINING, "task.sample_tokens=0"],
    "grpo": [
        *("grpo", *POST_TRAINING, "task.beta=0.1", "task.max_completion_length=4"),
        "task.reward.type=support.post_training:rewards_for",
    ],
    "mnist": ["mnist", "data.path=digits"],
    "triples": ["triples", "data.path=edges", "model.width=8", "batch.size=12"],
    "twhin": [
        *("twhin", "data.train.planted={communities: 4, users: 10, posts: 10}"),
        *("model.width=16", "batch.size=256"),
    ],
}
QUIET = ["log.origin=false", "data.workers=0"]


def write_data(recipe):
    if recipe == "mnist":
        write_digits("digits")
    elif recipe == "triples":
        graphs.write_splits(Path("edges"))
    elif recipe.startswith(("finetune", "dpo", "grpo")):
        pytest.importorskip("transformers")
        hub_models.saved("qwen3", "source")
        pair = {"chosen": " Lock.", "rejected": " No.", "scale": 1}
        write("pairs.jsonl", json_lines([pair | {"prompt": f"Oar {n}?"} for n in range(60)]))
        write("chats.jsonl", json_lines([{"prompt": "Oar?", "response": "Lock."}] * 60))
    else:
        write("text.txt", inspect.getsource(textwrap))


@pytest.mark.parametrize("name", LANGUAGE)
def test_a_language_recipe_computes_in_bf16_and_no_step_waits(name):
    write_data(name)
    try:
        for step in oarlock.train(*LANGUAGE[name], *QUIET, "steps=5", out="run"):
            # The first steps count FLOPs and check the model. The last is logged and evaluated.
            torch.cuda.set_sync_debug_mode("error" if step.number in (2, 3) else "default")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "1 rank on cuda, bf16" in Path("run/train.log").read_text()
    assert math.isfinite(records("run", "validation")[-1]["loss"])


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, 1) for name in ("bst", "bst-fim", "stargraph", *OTHERS)),
        ("twhin", 2),
        *(long(name, 2) for name in ("lm-moe", "bst", "stargraph", "mnist", "triples", "grpo")),
    ],
)
def test_a_recipe_has_the_cpus_records(name, ranks):
    write_data(name)
    given = *(LANGUAGE | OTHERS)[name], *QUIET, "steps=3", "log.every=1", "precision=fp64"
    given += ("optimizer=null", "optimizer={type: sgd, lr: 0.01}")
    command("train", *given, "--nproc", ranks, "--out", "gpu")
    oarlock.train(*given, "runtime.device=cpu", out="cpu").finish()
    assert " on cuda" in Path("gpu/train.log").read_text()
    for found, expected in zip(records("gpu"), records("cpu"), strict=True):
        figures = {n: v for n, v in expected.items() if isinstance(v, float) and not is_measured(n)}
        assert "loss" in figures or "mrr" in figures
        assert {name: found[name] for name in figures} == pytest.approx(figures, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lm", ["--temperature=0", "--tokens=8"]),
        ("lm", ["--seed=3", "--top-k=20", "--tokens=8"]),
        ("bst", ["--goal=)", "--mode=plan", "--with=rollouts=2", "--tokens=3"]),
        ("bst", ["--goal=)", "--reverse", "--tokens=4"]),
    ],
)
def test_generation_gives_the_cpus_text(name, options, capfd):
    write_data(name)
    oarlock.train(*LANGUAGE[name], *QUIET, "steps=2", "precision=fp64", out="run").finish()
    texts = []
    for device in ("cuda", "cpu"):
        capfd.readouterr()
        words = "run", f"runtime.device={device}", "--prompt=def", *options, "--json"
        assert main(["generate", *words]) == 0
        texts.append(json.loads(capfd.readouterr().out)["text"])
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize(("ranks", "layout"), [(1, "mesh.shard=1"), (2, "mesh.shard=2")])
@pytest.mark.parametrize("name", ["lm", long("finetune")])
def test_the_command_trains_stops_resumes_and_exports(name, ranks, layout):
    transformers = pytest.importorskip("transformers")
    write_data(name)
    given = "train", *LANGUAGE[name], *QUIET, layout, "--nproc", ranks
    given += ("steps=24", "log.every=1", "optimizer.lr=1e-2", "deterministic=true")
    command(*given, "--out", "unbroken")
    running = Command(*given, "--out", "run")
    metrics = Path("run/metrics.jsonl")
    wait_until(lambda: running.status is not None or (metrics.exists() and metrics.read_text()))
    os.kill(running.pid, signal.SIGTERM)
    running.wait()
    assert len(records("run", "train")) < 24
    assert "Resuming from step" in command(*given, "--out", "run").stdout

    assert "on cuda, bf16" in Path("run/train.log").read_text()
    found, expected = ([r["loss"] for r in records(out)] for out in ("run", "unbroken"))
    assert found == expected and found[-1] < 0.8 * found[0]
    for out in ("run", "unbroken"):
        command("export", out, "--to", f"{out}-export")
    exports = (load_file(f"{out}-export/model.safetensors") for out in ("run", "unbroken"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)
    model = transformers.AutoModelForCausalLM.from_pretrained("run-export")
    text = "def wrap(self, text):" if name == "lm" else "Lock."
    tokens = torch.tensor([list(text.encode())[:16]])
    assert model(tokens, labels=tokens).loss < found[0]
