"""The run that the hosts train. It dawdles until it is told to hurry, so that faults can hit it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

SETTINGS = f"""\
model: {{type: "{__file__}:network"}}
task: {{type: "{__file__}:fit"}}
data: {{train: {{type: "{__file__}:Points"}}}}
batch: {{size: 12}}
steps: 400
optimizer: {{type: adamw, lr: 1e-3}}
precision: fp64
log: {{every: 20}}
checkpoint: {{every: 8}}
runtime: {{device: cpu, threads: 1}}
"""


def network():
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2))


class Points:
    def __init__(self):
        self.inputs = torch.randn(101, 5, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.inputs[index, :2].sin()


def fit(output, batch, context, note: str = ""):
    if not Path("hurry").exists():
        time.sleep(0.5)
    if note and context.step == 1:
        seen = {"note": note, **{n: os.environ.get(n) for n in ("PASSED_ON", "KEPT_BACK")}}
        Path(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
    return nn.functional.mse_loss(output, batch[1])


def hurry():
    Path("hurry").touch()


def events(kind, folder="run"):
    file = Path(folder, "events.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def has_saved_on(*sizes):
    """Whether it has started on these numbers of ranks in turn, and got further on the last."""
    starts = events("start")
    if [event["ranks"] for event in starts] != list(sizes):
        return False
    return any(event["time"] > starts[-1]["time"] for event in events("checkpoint"))


def result_of(folder):
    """The last weights, and the training losses."""
    export = Path(f"{folder}-export")
    subprocess.run([sys.executable, "-m", "oarlock", "export", folder, "--to", export], check=True)
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    losses = torch.tensor([(r["step"], r["loss"]) for r in records], dtype=torch.float64)
    return load_file(export / "model.safetensors") | {"losses": losses}
