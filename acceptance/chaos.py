"""Kills a 2-rank run with SIGKILL at random moments, and compares it with an unbroken run."""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import oarlock
from oarlock.cli import main as oarlock_main

SETTINGS = [
    *("mesh.shard=2", "model.width=64", "model.depth=2", "model.dropout=0.1", "vars.length=16"),
    *("batch.size=6", "batch.micro=2", "task.sample_tokens=0", "runtime.device=cpu"),
    *(
        "log.every=1",
        "evaluate.every=5",
        "evaluate.samples=3",
        "checkpoint.every=2",
        "checkpoint.keep=2",
    ),
]
STEPS_FOR_A_KILL = 8


@dataclass
class Outcome:
    kills: int = 0
    during_a_save: int = 0
    problems: list = field(default_factory=list)


def _train(arguments, log):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(oarlock_main(["train", "lm", *arguments]))


def _wait(condition, job):
    while job.is_alive() and not condition():
        time.sleep(0.001)


def _kill_at_some_moment(job, out, generator):
    """A tenth of the kills come during the start, and half of the rest are aimed at a save."""
    log = out / "train.log"
    partial = out / "checkpoints/.partial"

    def steps_logged():
        return log.read_text().count(" INFO step ") if log.exists() else 0

    before = steps_logged()
    draw = generator.random()
    if draw < 0.1:
        time.sleep(generator.uniform(0, 1))
    else:
        steps = generator.randint(1, 4)
        _wait(lambda: steps_logged() >= before + steps, job)
        if draw < 0.55:
            _wait(partial.exists, job)
        time.sleep(generator.uniform(0, 0.01 if draw < 0.55 else 0.05))
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(job.pid)
        ranks = [child for child in launcher.children() if child.name() != "sh"]
        generator.choice([launcher, *ranks]).send_signal(signal.SIGKILL)
    job.join()
    return partial.exists()


def _records(out):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    measured = re.compile("_per_second$|^seconds/|^peak_")
    return [{k: v for k, v in record.items() if not measured.search(k)} for record in records]


def run(folder, kills, seed, context):
    generator = random.Random(seed)
    outcome = Outcome()
    (folder / "text.txt").write_text("".join(generator.choices("ab cd\n", k=5000)))
    steps = STEPS_FOR_A_KILL * kills
    broken = folder / "broken"
    unbroken = folder / "unbroken"

    def start(out):
        arguments = [
            *SETTINGS,
            f"steps={steps}",
            f"data.path={folder / 'text.txt'}",
            f"--out={out}",
        ]
        job = context.Process(target=_train, args=(arguments, folder / "output.txt"))
        job.start()
        return job

    for _ in range(kills):
        job = start(broken)
        outcome.during_a_save += _kill_at_some_moment(job, broken, generator)
        outcome.kills += job.exitcode != 0
    for out in (broken, unbroken):
        (job := start(out)).join()
        if job.exitcode:
            outcome.problems.append((folder / "output.txt").read_text()[-2000:])
            return outcome
        oarlock.export(out, out / "export")
    first, second = (out / "export/model.safetensors" for out in (broken, unbroken))
    if _tensor_bytes(first) != _tensor_bytes(second):
        outcome.problems.append("The final weights differ.")
    if _records(broken) != _records(unbroken):
        outcome.problems.append("The records differ.")
    if [r["step"] for r in _records(broken) if r["split"] == "train"] != list(range(1, steps + 1)):
        outcome.problems.append("Not every step is recorded once.")
    if "damaged" in (folder / "output.txt").read_text():
        outcome.problems.append("A kill damaged a checkpoint.")
    return outcome


def _tensor_bytes(file):
    from safetensors.torch import load_file

    return {name: tensor.numpy().tobytes() for name, tensor in load_file(file).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "oarlock.engine.run"]
    )
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(Path(folder), given.kills, given.seed, context)
    print(f"{outcome.kills} kills, of which {outcome.during_a_save} left a save unfinished.")
    print(
        *outcome.problems or ["Weights and records are bit-identical to an unbroken run's."],
        sep="\n",
    )
    return 1 if outcome.problems or outcome.kills < given.kills else 0


if __name__ == "__main__":
    sys.exit(main())
