"""The devices that the checks run on: this host's GPUs, the tests' pretend ones, or the CPU."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from oarlock.launch.local import run_on_ranks

ROOT = Path(__file__).resolve().parents[2]
_DEVICES_IN_REHEARSAL = 8
_CAVEAT = "This is a rehearsal at tiny sizes, on no real GPU"
_SECONDS_TO_OPEN = 300
# For a CUDA context, the libraries' kernels and a small model.
_BYTES_FOR_A_PROCESS = 3 * 2**30
_DESCRIBE = """
import json, torch
cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
print(json.dumps([(card.name, card.total_memory) for card in cards]))
"""
_PLUG_IN = """
import json, os, pretend_gpu
before = dict(os.environ)
pretend_gpu.plug_in()
print(json.dumps(dict(os.environ.items() - before.items())))
"""


class NoDevice(Exception):
    """The checks have no device to run on."""


@dataclass(frozen=True)
class Host:
    target: str
    """The value of `--device`."""
    devices: int
    description: str
    processes_per_device: int = sys.maxsize
    """How many have room in one device's memory."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables without which a process does not have the devices."""

    @property
    def kind(self):
        """The type of a `torch.device`."""
        return "cpu" if self.target == "cpu" else "cuda"

    @property
    def is_rehearsal(self):
        return self.target != "cuda"

    def variables(self, indices):
        """Returns the environment variables that give a process these devices and no others."""
        if self.target == "cpu":
            return {"CUDA_VISIBLE_DEVICES": ""}
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = given.split(",") if given and self.target == "cuda" else range(self.devices)
        visible = ",".join(str(names[index]) for index in indices)
        return self.environment | {"CUDA_VISIBLE_DEVICES": visible}


def find_host(target):
    if target == "cpu":
        return Host(target, _DEVICES_IN_REHEARSAL, f"the CPU. {_CAVEAT}")
    if target == "cuda" and not torch.backends.cuda.is_built():
        raise NoDevice(f"This needs a GPU, and PyTorch {torch.__version__} is built without CUDA.")
    environment = _ask(_PLUG_IN, {}, ROOT / "tests") if target == "pretend" else {}
    cards = _ask(_DESCRIBE, environment, ROOT)
    if not cards:
        raise NoDevice(f"This needs a GPU, and PyTorch {torch.__version__} sees no GPU.")
    names, sizes = zip(*cards, strict=True)
    description = f"{len(cards)} x {' or '.join(sorted(set(names)))}"
    description += f". {_CAVEAT}" if target == "pretend" else f", with CUDA {torch.version.cuda}"
    processes = max(1, min(sizes) // _BYTES_FOR_A_PROCESS)
    return Host(target, len(cards), description, processes, environment)


def _ask(script, environment, folder):
    """Returns the JSON that a script prints. A process that used CUDA itself could not fork."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", script],
            cwd=folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=_SECONDS_TO_OPEN,
        )
    except subprocess.TimeoutExpired:
        raise NoDevice(f"The GPUs did not answer within {_SECONDS_TO_OPEN} s.") from None
    if done.returncode:
        raise NoDevice(f"The GPUs cannot be opened:\n{done.stderr.strip()}")
    return json.loads(done.stdout.splitlines()[-1])


def count_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def on_ranks(work, ranks, kind):
    """Runs the work in new processes, and returns every rank's result."""
    # Some libraries start CUDA as they are imported, and a fork cannot use it after that.
    return run_on_ranks(work, ranks, "fork" if kind == "cpu" else "spawn")
