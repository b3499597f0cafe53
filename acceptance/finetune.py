"""`finetune-lora` on GSM8K and two ranks: the held-out loss falls, and peft computes the same."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import oarlock

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = (
    "steps=30",
    "batch.size=4",
    "batch.micro=2",
    "evaluate.samples=32",
    "task.sample_tokens=0",
)


def command(*arguments):
    subprocess.run([sys.executable, "-m", "oarlock", *map(str, arguments)], check=True)


def held_out_loss(run, step):
    arguments = "-m", "oarlock", "eval", str(run), "--step", str(step), "--nproc", "2", "--json"
    done = subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)["loss"]


def main(data, folder):
    run = folder / "run"
    settings = (f"data.path={data}", *SETTINGS, "checkpoint.keep_steps=0")
    command("train", "finetune-lora", *settings, "--nproc", 2, "--out", run)
    before = held_out_loss(run, 0)
    after = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
    oarlock.export(run, folder / "adapter", adapter=True)

    finished = oarlock.train("finetune-lora", *settings, out=run)
    finished.finish()
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "adapter")
    question = [
        {"role": "user", "content": "Ann has 3 boxes of 12 eggs, and eats 5. How many are left?"}
    ]
    tokens = tokenizer.apply_chat_template(question, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        ours = finished.model.eval()(tokens)
        untrained = base(tokens).logits
        theirs = peft.PeftModel.from_pretrained(base, folder / "adapter")(tokens).logits
    gap, change = ((ours - other).abs().max().item() for other in (theirs, untrained))
    print(f"Held-out loss {before:.4f} -> {after:.4f}")
    print(f"Logits differ from peft's by {gap:.1e}, and from the base model's by {change:.1f}")
    return 0 if after < before and gap < 1e-3 < change else 1


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1]:
        sys.exit("Give the folder of GSM8K's files: make finetune GSM8K=path")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(scratch)))
