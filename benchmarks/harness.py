"""Runs contenders in turn, each time in new processes, and reports medians."""

import functools
import resource
import statistics
import sys
import time

from oarlock.launch.local import run_on_ranks


class Stopwatch:
    """Call `tick` after each step. The first steps, which compile and warm up, are left out."""

    def __init__(self, warmup):
        self._warmup = warmup
        self._times = []

    def tick(self):
        self._times.append(time.perf_counter())

    def seconds_per_step(self):
        timed = self._times[self._warmup - 1 :]
        return (timed[-1] - timed[0]) / (len(timed) - 1)


def peak_megabytes():
    """This process's resident memory at its highest, libraries and compiler included."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Linux carries ru_maxrss over from the parent process.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10


def interleaved(contenders, ranks, rounds, *arguments):
    """For each contender and figure, its value in each round: that of the rank with the largest."""
    figures = {name: {} for name in contenders}
    for number in range(rounds):
        for name, contender in contenders.items():
            results = run_on_ranks(functools.partial(contender, *arguments), ranks, "spawn")
            for figure in results[0]:
                figures[name].setdefault(figure, []).append(max(r[figure] for r in results))
            latest = ", ".join(f"{f} {values[-1]:,.5g}" for f, values in figures[name].items())
            print(f"round {number + 1}, {name}: {latest}", file=sys.stderr)
    return figures


def spread(values, form):
    """The median and the range, over the rounds."""
    values = list(values)
    median, least, most = (form.format(f(values)) for f in (statistics.median, min, max))
    return median if least == most else f"{median} ({least.rstrip('x')} to {most.rstrip('x')})"


def ratio(numerators, denominators):
    return spread((a / b for a, b in zip(numerators, denominators, strict=True)), "{:.2f}x")
