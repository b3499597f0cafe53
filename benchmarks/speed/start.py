"""The time from a command to the end of its first step, and to the answer that needs no step."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import oarlock
from benchmarks.speed import first_step
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender

_RANKS = 4
_MOST_SECONDS = 600
_SCRIPT = first_step.__file__
_OARLOCK = ["-m", "oarlock"]
# It meets through a file, because its usual store listens on every interface.
_TORCHRUN = [
    *("-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"),
    *("--rdzv-conf=store_type=file", "--rdzv-endpoint=./rendezvous"),
]
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_ON_LOOPBACK = {
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _LOOPBACK),
}


def _settings(kind):
    return {
        "model": f"{_SCRIPT}:mlp",
        "task": f"{_SCRIPT}:noted_loss",
        "data": {"train": f"{_SCRIPT}:digits", "shuffle": False},
        "batch": {"size": first_step.BATCH},
        "steps": first_step.STEPS,
        "runtime": {"device": kind},
    }


def _figures(words, kind, status=0):
    """Of one command, in an empty folder."""
    environment = os.environ | _ON_LOOPBACK
    with tempfile.TemporaryDirectory(prefix="oarlock-start-") as folder:
        Path(folder, "mlp.json").write_text(json.dumps(_settings(kind)))
        before = os.times()
        started = time.time()
        done = subprocess.run(
            [sys.executable, *words],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=_MOST_SECONDS,
        )
        whole = time.time() - started
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        if done.returncode != status:
            raise RuntimeError(f"The status is {done.returncode}.\n{done.stderr}")
        figures = {"seconds": whole, "whole seconds": whole, "CPU seconds": cpu}
        notes = Path(folder, "notes.jsonl")
        return figures | (_noted(notes, started) if notes.exists() else {})


def _noted(file, started):
    ranks = {}
    for note in map(json.loads, file.read_text().splitlines()):
        ranks.setdefault(note["rank"], []).append(note)
    steps = list(zip(*ranks.values(), strict=True))
    return {
        "seconds": max(note["time"] for note in steps[1]) - started,
        "MiB": max(note["MiB"] for note in steps[1]),
        "losses": [statistics.fmean(note["loss"] for note in step) for step in steps],
    }


def measure(options, section):
    # As pip has done for PyTorch. An editable install may have no bytecode yet.
    compileall.compile_dir(Path(oarlock.__file__).parent, quiet=2)
    kind = options.device
    train = [*_OARLOCK, "train", "mlp.json", *options.overrides]
    many = kind if options.devices >= _RANKS else "cpu"
    if many != kind:
        section.say(f"The {_RANKS} ranks are on the CPU, for lack of as many devices.")
    torchrun = [*_TORCHRUN, f"--nproc-per-node={_RANKS}", _SCRIPT, many]
    runs = {
        "bare script": partial(_figures, [_SCRIPT, kind], kind),
        "Oarlock": partial(_figures, [*train, "--nproc=1"], kind),
        "torchrun, 4 ranks": partial(_figures, torchrun, many),
        "Oarlock, 4 ranks": partial(_figures, [*train, f"--nproc={_RANKS}"], many),
    }
    answers = {
        "oarlock --help": partial(_figures, [*_OARLOCK, "--help"], kind),
        "a misspelt key": partial(_figures, [*train, "stpes=3"], kind, status=2),
    }
    results = section.run([Contender(name, work, 0) for name, work in (runs | answers).items()])
    columns = {
        "To the first step's end, s": ("{:.2f}", lambda figures: figures["seconds"]),
        "To the exit, s": ("{:.2f}", lambda figures: figures["whole seconds"]),
        "CPU s in all": ("{:.2f}", lambda figures: figures["CPU seconds"]),
        "A rank's whole MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
    }
    section.figures(runs, columns)
    section.check_losses(runs, TOLERANCE["fp32"])
    alone = section.ratios("Oarlock", "bare script")
    section.target("Time to the first step, against a bare script", alone, most=1.2)
    together = section.ratios("Oarlock, 4 ranks", "torchrun, 4 ranks")
    section.target("On 4 ranks, against torchrun", together, most=0.5)
    for name in answers:
        seconds = results[name]["seconds"] if name in results else []
        section.target(f"Time for {name}", seconds, most=0.5, form="{:.2f} s")
