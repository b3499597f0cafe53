"""Batches from a reader on loopback, against those from one of the trainer's own workers."""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness import interleaved, ratio
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.settings_checks import check_settings
from oarlock.settings import load_settings

WARMUP = 10
SETTINGS = f"""
model: torch.nn:Identity
task: torch.nn:MSELoss
data: {{train: "{__file__}:Ready"}}
batch: {{size: 1}}
steps: 1
runtime: {{device: cpu}}
"""
# Megabytes in a batch, steps, and seconds that each of loading and the step then waits.
CASES = {
    "0.25 MB": (0.25, 1000, 0),
    "10 MB": (10, 100, 0),
    "10 MB, 50 ms to load and to step": (10, 60, 0.05),
}


class Ready:
    """It makes a batch at almost no cost, so that what is timed is the way to the trainer."""

    fingerprint = "ready"

    def __init__(self, megabytes: float, seconds: float):
        self._batch = torch.ones(int(megabytes * 1e6), dtype=torch.uint8)
        self._seconds = seconds

    def __len__(self):
        return 1

    def __getitems__(self, indices):
        time.sleep(self._seconds)
        return self._batch.clone()


def fetch(overrides, file, steps, seconds):
    settings = load_settings(file, overrides)
    check_settings(settings, 1)
    for number, (micro,) in enumerate(
        Datasets(settings, Mesh(settings)).train_batches(0, WARMUP + steps)
    ):
        micro.batch[::4096].sum()  # A worker's shared memory is mapped only when it is touched.
        time.sleep(seconds)
        if number == WARMUP - 1:
            started = time.perf_counter(), time.process_time()
        ended = time.perf_counter(), time.process_time()
    wall, own = (1000 * (end - start) / steps for start, end in zip(started, ended, strict=True))
    return {"ms": wall, "trainer's CPU ms": own}


@contextlib.contextmanager
def reader(file, overrides):
    words = [sys.executable, "-m", "oarlock", "reader", file, *overrides, "--port=0", "--workers=1"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "run.yaml")).write_text(SETTINGS)
        for name, (megabytes, steps, seconds) in CASES.items():
            data = [f"data.train.megabytes={megabytes}", f"data.train.seconds={seconds}"]
            with reader(file, data) as address:
                contenders = {
                    "reader": functools.partial(fetch, [*data, f"data.readers={address}"]),
                    "worker": functools.partial(fetch, [*data, "data.workers=1"]),
                }
                found = interleaved(contenders, 1, rounds, file, steps, seconds)
            for figure in found["reader"]:
                theirs, ours = (found[contender][figure] for contender in contenders)
                print(
                    f"{name}, {figure} a step: reader {statistics.median(theirs):.2f}, "
                    f"worker {statistics.median(ours):.2f}, {ratio(theirs, ours)}"
                )


if __name__ == "__main__":
    main()
