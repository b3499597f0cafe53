"""Readers in processes of their own, and a job whose data is drawn at random from a file."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import psutil

from support.processes import Command, wait_until

CODE = """
import os, random, time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import oarlock


class Pair(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def save(self, folder):
        (folder / "inner").mkdir()
        (folder / "inner/factor").write_text(repr(self.factor))

    @classmethod
    def load(cls, folder):
        return cls(float((folder / "inner/factor").read_text()))


class Noisy:
    def __init__(self, path: Path, size: int = 37):
        self.rows = torch.from_numpy(np.load(path))[:size]
        self.facts = {
            "width": self.rows.shape[1],
            "scale": Scale(float(self.rows.std())),
            "weights": self.rows[0, :2].abs(),
            "itself": self,
        }

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if (fault := Path(os.environ.get("FAULT", "/nowhere"))).exists():
            exec(fault.read_text())
        row = self.rows[index] + (torch.rand(5) + np.random.rand() + random.random()) / 10
        return Pair(row, row[:2].sin())


class AtOnce(Noisy):
    def __getitems__(self, indices):
        rows = self.rows[indices] + torch.rand(len(indices), 5)
        return rows, rows[:, :2].sin()


def mixed(path: Path, weights=None):
    parts = {"few": Noisy(path, 5), "many": Noisy(path, 22)}
    mixture = oarlock.Mixture(parts, weights)
    mixture.facts = parts["few"].facts
    return mixture


def doubled(samples):
    return Pair(*(2 * torch.stack(field) for field in zip(*samples)))


class Net(nn.Sequential):
    plan = {"columns": ["0"], "rows": ["2"], "chain": ["0", "1", "2", "3", "4"]}

    def __init__(self, width):
        super().__init__(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        self.append(nn.Linear(8, 2))


def error(output, batch, scale, weights):
    return ((output - batch[1]).square() * weights).mean() * scale.factor
"""

SETTINGS = """
model: {type: job.py:Net, width: "${facts.width}"}
task: {type: job.py:error, scale: "${facts.scale}", weights: "${facts.weights}"}
data:
  path: rows.npy
  train: {type: job.py:Noisy}
  validation: {type: job.py:Noisy, size: 9}
batch: {size: 8, micro: 2}
steps: 6
optimizer: {type: sgd, lr: 0.05}
log: {every: 1}
evaluate: {every: 3}
runtime: {device: cpu}
"""


def write_job(folder, seed=0, has_data=True):
    """Its settings file."""
    folder = Path(folder).absolute()
    folder.mkdir(exist_ok=True)
    (folder / "job.py").write_text(CODE)
    (folder / "run.yaml").write_text(SETTINGS)
    if has_data:
        np.save(folder / "rows.npy", np.random.default_rng(seed).normal(size=(40, 5)).astype("f4"))
    return folder / "run.yaml"


class Reader(Command):
    def __init__(self, *arguments, port=0, workers=2, environment=None):
        flags = "--port", port, "--workers", workers
        super().__init__("reader", *arguments, *flags, environment=environment)

    @property
    def address(self):
        """Waits until it serves."""
        wait_until(lambda: "Serving" in self.stdout or self.status is not None)
        assert "Serving" in self.stdout, self.stdout + self.stderr
        return re.search(r"Serving .* at (\S+)", self.stdout)[1]

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)

    def send(self, number):
        os.kill(self.pid, number)

    def end(self):
        if self.status is None:
            self.send(signal.SIGKILL)
        self.wait()


def using(*readers):
    return f"data.readers=[{','.join(reader.address for reader in readers)}]"
