"""A Llama-style decoder: Oarlock's `lm` recipe against a hand-written eager DDP loop."""

import argparse
import functools
import logging
import os
import statistics
from pathlib import Path

import oarlock
from benchmarks import plain_lm as workload
from benchmarks.harness import Stopwatch, interleaved, ratio
from oarlock.launchers import STORE_FILE
from oarlock.mesh.devices import device_type


def recipe(steps, precision, kind, overrides, after_step=lambda: None):
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    shape = {"depth": workload.DEPTH, "width": workload.WIDTH, "heads": workload.HEADS}
    shape |= {"hidden": workload.HIDDEN, "vocabulary": workload.VOCABULARY}
    settings = {
        "model": {"type": "oarlock.recipes.lm.model:Decoder", "length": workload.LENGTH, **shape},
        "task": "oarlock.recipes.lm.task:NextToken",
        "data": {"train": workload.Tokens},
        "batch": {"size": workload.BATCH},
        "steps": workload.WARMUP + steps,
        "clip": 1.0,
        "precision": precision,
        "compile": True,
        "runtime": {"device": kind},
    }
    watch = Stopwatch(workload.WARMUP)
    out = Path(os.environ[STORE_FILE]).with_name("run")  # The ranks' own temporary folder.
    for step in oarlock.train(None, *overrides, out=out, **settings):
        if step.number in (workload.WARMUP, step.steps):
            _ = step.loss  # Waits for the device.
        watch.tick()
        after_step()
        measured = workload.figures(watch, step.model, kind) if step.every(None) else None
    return measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for Oarlock's run, such as compile=false")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    ours = functools.partial(recipe, overrides=given.overrides)
    run = given.precision, device_type(given.device)
    interleaved({"filling the compiler's cache": ours}, given.ranks, 1, 1, *run)
    contenders = {"eager DDP": workload.eager_ddp, "Oarlock": ours}
    figures = interleaved(contenders, given.ranks, given.rounds, given.steps, *run)
    plain, oars = figures.values()
    assert plain["parameters"] == oars["parameters"], "The models differ."
    for name, found in figures.items():
        speed = workload.BATCH * workload.LENGTH / statistics.median(found["seconds"])
        print(f"{name}: {speed:,.0f} tokens/s, {statistics.median(found['MiB']):,.0f} MiB a rank")
    print("Speed:", ratio(plain["seconds"], oars["seconds"]))
    print("Peak memory:", ratio(oars["MiB"], plain["MiB"]))


if __name__ == "__main__":
    main()
