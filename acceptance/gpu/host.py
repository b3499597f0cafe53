"""The devices that the checks run on: this host's GPUs, or those of a rehearsal."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import torch

from oarlock.launch.local import run_on_ranks

_DEVICES_IN_REHEARSAL = 8
_SECONDS_TO_OPEN = 120
# For a CUDA context, the libraries' kernels and a small model.
_BYTES_FOR_A_PROCESS = 3 * 2**30
_DESCRIBE = """
import json, torch
cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
print(json.dumps([(card.name, card.total_memory) for card in cards]))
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
        names = given.split(",") if given else range(self.devices)
        return {"CUDA_VISIBLE_DEVICES": ",".join(str(names[index]) for index in indices)}


def find_host(target):
    """Counts the devices in another process, since a process that has used CUDA cannot fork."""
    if target == "cpu":
        description = "the CPU. This is a rehearsal at tiny sizes, and shows nothing about a GPU"
        return Host(target, _DEVICES_IN_REHEARSAL, description)
    if not torch.backends.cuda.is_built():
        raise NoDevice(f"This needs a GPU, and PyTorch {torch.__version__} is built without CUDA.")
    command = [sys.executable, "-c", _DESCRIBE]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_OPEN)
    except subprocess.TimeoutExpired:
        raise NoDevice(f"The GPUs did not answer within {_SECONDS_TO_OPEN} s.") from None
    if done.returncode:
        raise NoDevice(f"The GPUs cannot be opened:\n{done.stderr.strip()}")
    cards = json.loads(done.stdout.splitlines()[-1])
    if not cards:
        raise NoDevice(f"This needs a GPU, and PyTorch {torch.__version__} sees no GPU.")
    names, sizes = zip(*cards, strict=True)
    description = f"{len(cards)} x {' or '.join(sorted(set(names)))}, CUDA {torch.version.cuda}"
    return Host(target, len(cards), description, max(1, min(sizes) // _BYTES_FOR_A_PROCESS))


def count_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def on_ranks(work, ranks, kind):
    """Runs the work in new processes, and returns every rank's result."""
    # Some libraries start CUDA as they are imported, and a fork cannot use it after that.
    return run_on_ranks(work, ranks, "fork" if kind == "cpu" else "spawn")
