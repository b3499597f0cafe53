"""What faults cost: a run whose ranks are killed now and then, and how soon a fault is noticed."""

import argparse
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import ratio

SETTINGS = ["lm", "--nproc=2", "task.sample_tokens=0", "evaluate.every=null", "evaluate.samples=2"]
STEP_TIMEOUT = 3


class Job:
    def __init__(self, folder, *words):
        self._out = Path(tempfile.mkdtemp(dir=folder))
        command = [
            sys.executable,
            "-m",
            "oarlock",
            "train",
            *SETTINGS,
            f"--out={self._out}",
            *words,
        ]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        while not self.events("start"):
            assert self.process.poll() is None, self.process.stderr.read().decode()
            time.sleep(0.05)

    def events(self, kind):
        file = self._out / "events.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def ranks(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if child.name() != "sh"]


def steps_per_second(folder, given, generator, kills):
    """Up to the step that a signal then saves, so that all lost work and all restarts count."""
    job = Job(
        folder, "steps=1000000", f"checkpoint.minutes={given.save_every / 60}", "--restarts=3"
    )
    start = time.monotonic()
    for number in range(given.kills if kills else 0):
        moment = start + (number + generator.uniform(0.3, 0.7)) * given.period
        time.sleep(max(0, moment - time.monotonic()))
        generator.choice(job.ranks()).kill()
    time.sleep(max(0, start + given.kills * given.period - time.monotonic()))
    job.process.terminate()
    job.process.communicate()
    starts = job.events("start")
    (stop,) = job.events("stop")
    assert len(starts) == 1 + given.kills * kills
    return stop["step"] / (stop["time"] - starts[0]["time"])


def seconds_to_end(folder, number, rank):
    """From a signal to one rank, until the launcher has said so and exited."""
    job = Job(folder, "steps=1000000", f"timeout.step={STEP_TIMEOUT}")
    time.sleep(3)
    job.ranks()[rank].send_signal(number)
    start = time.monotonic()
    said = job.process.communicate()[1].decode()
    assert job.process.returncode == 1 and f"rank {rank} " in said.splitlines()[0], said
    return time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--kills", type=int, default=2)
    parser.add_argument("--period", type=float, default=60, help="seconds for each kill")
    parser.add_argument("--save-every", type=float, default=5, help="seconds")
    given = parser.parse_args()
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        speeds = {False: [], True: []}
        for _, kills in itertools.product(range(given.rounds), speeds):
            speeds[kills].append(steps_per_second(folder, given, generator, kills))
            print(
                f"{'killed' if kills else 'unbroken'}: {speeds[kills][-1]:.2f} steps/s", flush=True
            )
        print("Speed with kills:", ratio(speeds[True], speeds[False]))
        for name, number in (("dead", signal.SIGKILL), ("stopped", signal.SIGSTOP)):
            seconds = [f"{seconds_to_end(folder, number, rank):.1f}" for rank in range(2)]
            print(f"A {name} rank ends the job in {' and '.join(seconds)} s.")
        print(f"The step timeout is {STEP_TIMEOUT} s.")


if __name__ == "__main__":
    main()
