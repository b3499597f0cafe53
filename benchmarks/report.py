"""The time, memory and size of a report on a long run that has a record at every step."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from oarlock.tracking.run_folder import RunFolder


def write_run(path, steps, seed=0):
    """Records with the keys and the precision of the `lm` recipe's, noisy so that none compress."""
    folder = RunFolder(path)
    random = np.random.default_rng(seed)
    folder.outputs.mkdir(parents=True)
    folder.write_settings(f"steps: {steps}\nseed: {seed}\n")
    folder.append_event("start", 0)
    period = max(steps // 1000, 1)
    with folder.metrics.open("w") as file:
        for first in range(1, steps + 1, period):
            at = np.arange(first, min(first + period, steps + 1))
            levels = {"loss": 2 + 8 * at**-0.3, "grad_norm": 0.3 + at**-0.2}
            levels |= {"tokens_per_second": 4e5, "samples_per_second": 200, "peak_flops_share": 0.4}
            levels |= {"seconds/compute": 0.3, "seconds/data": 0.01, "seconds/body": 1e-5}
            levels |= {"seconds/save": 1e-3, "seconds/evaluate": 2e-3}
            columns = {n: level * random.lognormal(0, 0.03, len(at)) for n, level in levels.items()}
            columns["lr"] = 3e-4 * np.minimum(at / period / 20, 1 - at / (steps + 1))
            columns["loss"][random.random(len(at)) < 5 / steps] *= 3
            columns["grad_norm"][random.random(len(at)) < 5 / steps] = np.nan
            rows = zip(at.tolist(), *(column.tolist() for column in columns.values()), strict=True)
            for step, *values in rows:
                record = {"step": step, "split": "train", **dict(zip(columns, values, strict=True))}
                record |= {"tokens": 131072, "peak_memory": 61_234_567_890}
                file.write(json.dumps(record).replace("NaN", "null") + "\n")
            validation = {"step": step, "split": "validation", "loss": 2.05 + 8 * step**-0.3}
            file.write(json.dumps(validation) + "\n")
            folder.append_event("checkpoint", step)
            text = "".join(map(chr, random.integers(32, 127, 1000)))
            (folder.outputs / f"sample-{step:08d}.txt").write_text(text)
    folder.append_event("finish", steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        write_run(out, arguments.steps)
        records = Path(out, "metrics.jsonl")
        reports = []
        parses = []
        for _ in range(arguments.rounds):
            started = time.perf_counter()
            command = [sys.executable, "-m", "oarlock", "report", out]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            reports.append(time.perf_counter() - started)
            started = time.perf_counter()
            with records.open() as file:
                for line in file:
                    json.loads(line)
            parses.append(time.perf_counter() - started)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        size = Path(out, "report.html").stat().st_size
        print(f"{arguments.steps:,} steps are {records.stat().st_size / 1e6:.0f} MB of records.")
    print(f"The report takes {statistics.median(reports):.1f} s, and has {size / 1e6:.1f} MB.")
    print(
        f"CPU: {(used.ru_utime + used.ru_stime) / len(reports):.1f} s. Memory: {peak / 1e6:.0f} MB."
    )
    ratios = sorted(a / b for a, b in zip(reports, parses, strict=True))
    print(
        f"Against json.loads of each line alone: {statistics.median(ratios):.2f}x "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    main()
