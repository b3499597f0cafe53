"""The `lm` benchmark with CSV, TensorBoard and W&B, against the same without trackers."""

import argparse
import functools
import logging
import os
import statistics
import tempfile
import threading
import time

import psutil

from benchmarks.harness import interleaved
from benchmarks.speed import llama
from benchmarks.speed.problem import Problem, language_model, under_oarlock
from oarlock.distributed.devices import device_type
from tests.support.tracked import serving

_THREADS = ("csv", "tensorboard", "wandb")


def _trackers_seconds():
    """The CPU time of their threads, and of the process through which wandb sends."""
    threads = [t for t in threading.enumerate() if any(name in t.name for name in _THREADS)]
    senders = [p for p in psutil.Process().children(recursive=True) if "wandb" in p.name()]
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threads)
    return sum(map(time.clock_gettime, clocks)) + sum(sum(p.cpu_times()[:2]) for p in senders)


def measured(steps, precision, kind, overrides):
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    size = llama.SIZES["small"]
    marks = []

    def mark():
        is_edge = len(marks) + 1 in (Problem.warmup, Problem.warmup + steps)
        marks.append((_trackers_seconds(), time.process_time()) if is_edge else None)

    recipe = functools.partial(llama.recipe_settings, size)
    problem = language_model(size, precision, kind, steps)
    seconds = under_oarlock(problem, overrides, recipe, mark)["seconds"]
    theirs, whole = (end - start for start, end in zip(*filter(None, marks), strict=True))
    return {"seconds": seconds, "CPU seconds": whole / steps, "trackers' seconds": theirs / steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs, such as log.every=10")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    both = ["log.every=1", *given.overrides]
    contenders = {
        "without": functools.partial(measured, overrides=both),
        "with": functools.partial(
            measured, overrides=[*both, "log.trackers=[csv,tensorboard,wandb]"]
        ),
    }
    run = given.precision, device_type(given.device)
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        os.environ |= server.environment(folder)
        del os.environ["WANDB__FILE_STREAM_TRANSMIT_INTERVAL"]
        if "compile=false" not in both:
            warm = {"filling the compiler's cache": contenders["without"]}
            interleaved(warm, given.ranks, 1, 1, *run)
        plain, tracked = interleaved(
            contenders, given.ranks, given.rounds, given.steps, *run
        ).values()
    last = [stored["history"][-1]["_step"] for stored in server.runs.values()]
    assert last == [Problem.warmup + given.steps] * given.rounds, "W&B has not got every run."
    slowdowns = [a / b - 1 for a, b in zip(tracked["seconds"], plain["seconds"], strict=True)]
    median = statistics.median(slowdowns)
    least = min(slowdowns)
    most = max(slowdowns)
    print(f"Slowdown: {median:+.1%} ({least:+.1%} to {most:+.1%})")
    theirs, whole = (statistics.median(tracked[n]) for n in ("trackers' seconds", "CPU seconds"))
    print(f"Trackers' CPU time: {1000 * theirs:.2f} ms a step, {theirs / whole:.2%} of a rank's")


if __name__ == "__main__":
    main()
