"""Compares the native SmolLM2-135M with that of `transformers`, and trains distilgpt2 sharded."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import oarlock

NATIVE = "HuggingFaceTB/SmolLM2-135M"
OTHER = "distilbert/distilgpt2"
HOME = Path("runs/acceptance/pretrained")
TEXT = Path(__file__).parent.parent / "LICENSE"
PROMPTS = ("The capital of France is", "def fibonacci(n):", "Größe und Gewicht: 漢字")
DATA = f"data.path={TEXT}", "vars.length=64", "vars.held_out=0.2", "task.sample_tokens=8"


def command(*words):
    arguments = [sys.executable, "-m", "oarlock", *map(str, words)]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def library_model(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(source)


def generates_the_same(subject, model, tokenizer, prompt):
    greedy = "--temperature=0", "--tokens=48", "--json"
    ours = json.loads(command("generate", subject, "--prompt", prompt, *greedy))["text"]
    given = tokenizer(prompt, return_tensors="pt")
    theirs = model.generate(**given, max_new_tokens=48, do_sample=False)[0]
    return prompt + ours == tokenizer.decode(theirs, skip_special_tokens=True)


def native():
    theirs, tokenizer = library_model(NATIVE)
    tokens = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :512]
    at_rest = f"init_from={NATIVE}", "steps=1", "batch.size=1", "optimizer={type: sgd, lr: 0}"
    for step in oarlock.train(
        "lm-pretrained", *DATA, *at_rest, out=HOME / "native", overwrite=True
    ):
        with torch.no_grad():
            gap = (step.model(tokens) - theirs(tokens).logits).abs().max().item()
    yield f"fp32 logits of 512 tokens differ by {gap:.1e} at most, for a limit of 1e-3", gap < 1e-3
    same = [generates_the_same(NATIVE, theirs, tokenizer, prompt) for prompt in PROMPTS]
    yield f"{sum(same)} of {len(same)} greedy generations are identical", all(same)

    command("export", HOME / "native", "--to", HOME / "native-export", "--dtype=bf16")
    before = load_file(oarlock.model_folder(NATIVE, weights=True) / "model.safetensors")
    after = load_file(HOME / "native-export/model.safetensors")
    bits = [{n: t.view(torch.int16) for n, t in weights.items()} for weights in (before, after)]
    is_same = before.keys() == after.keys() and all(bits[0][n].equal(bits[1][n]) for n in before)
    yield f"the export has the source's {len(before)} tensors, bit for bit", is_same
    again, its_tokenizer = library_model(HOME / "native-export")
    its_tokens = its_tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :512]
    with torch.no_grad():
        is_same = again(its_tokens).logits.equal(theirs(tokens).logits)
    yield "transformers loads the export, and gives the source's logits", is_same


def sharded():
    out = HOME / "sharded"
    length = ("steps=8", "batch.size=4", "checkpoint.keep_steps=[0]")
    settings = f"init_from={OTHER}", *DATA, *length, "mesh.shard=2"
    command("train", "lm-pretrained", *settings, "--out", out, "--overwrite")
    start, end = (json.loads(command("eval", out, "--step", n, "--json"))["loss"] for n in (0, 8))
    yield f"on 2 shards, its held-out loss goes from {start:.3f} to {end:.3f}", end < start
    command("export", out, "--to", HOME / "sharded-export")
    is_same = generates_the_same(out, *library_model(HOME / "sharded-export"), "Licensed under")
    yield "transformers generates from its export what oarlock does from its run", is_same


def main():
    parts = {NATIVE: native, OTHER: sharded}
    all_hold = True
    for name in sys.argv[1:] or parts:
        for finding, holds in parts[name]():
            print(f"{'ok' if holds else 'FAILED'}  {name}: {finding}", flush=True)
            all_hold &= holds
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
