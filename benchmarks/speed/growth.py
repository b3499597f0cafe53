"""Whether ten times the steps, samples or checkpoints cost any more for each step, or to resume.

The model is tiny, so that what Oarlock does around it is all that shows.
"""

import collections
import statistics
import time
from functools import partial

import torch
from torch import nn

import oarlock
from benchmarks.harness import peak_megabytes
from benchmarks.speed import rank
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender

_WIDTH = 32
_CLASSES = 10
_ROWS = 4096
_RESUMES = 5
_LOSSES = 20
# Anything less is a tie.
_SAME_TIME = 1.15
_SAME_MEMORY = 1.01
_Lap = collections.namedtuple("_Lap", "seconds cpu_seconds loss")


def _mlp():
    return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _CLASSES))


class _Samples:
    """Any number, made from a few rows, so that they take no memory of their own."""

    def __init__(self, count):
        self._count = count
        generator = torch.Generator().manual_seed(0)
        self._rows = torch.randn(_ROWS, _WIDTH, generator=generator)

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        return self._rows[index % _ROWS], index % _CLASSES


def _clocks():
    return time.perf_counter(), time.process_time()


def _run(options, timed, steps, samples=10**8, **more):
    """The step's time is the median of the last `timed`, with their records and saves."""
    settings = {
        "model": _mlp,
        "task": lambda logits, batch: nn.functional.cross_entropy(logits, batch[1]),
        "data": {"train": _Samples(samples)},
        "batch": {"size": 16},
        "log": {"every": 1},
        "runtime": {"device": options.device, "threads": 1},
        **more,
    }

    def laps(steps):
        before = _clocks()
        out = rank.scratch() / "run"
        for step in oarlock.train(None, *options.overrides, out=out, steps=steps, **settings):
            loss = step.loss
            now = _clocks()
            yield _Lap(now[0] - before[0], now[1] - before[1], loss)
            before = now

    last = collections.deque(maxlen=timed)
    first = []
    for lap in laps(steps):
        last.append(lap)
        first += [lap] * (len(first) < _LOSSES)
    resumes = [lap.seconds for n in range(_RESUMES) for lap in laps(steps + n + 1)]
    return {
        "seconds": statistics.median(lap.seconds for lap in last),
        "CPU seconds": statistics.fmean(lap.cpu_seconds for lap in last),
        "start": first[0].seconds,
        "resume": statistics.median(resumes),
        "MiB": peak_megabytes(),
        "losses": [lap.loss for lap in first],
    }


def measure(options, section):
    steps = options.steps or 1000
    saves = max(2, steps // 20)
    run = partial(_run, options)
    kinds = {
        "steps": (steps, lambda n: partial(run, steps // 2 + 1, n)),
        "samples": (10**8, lambda n: partial(run, steps // 2 + 1, steps, n)),
        "checkpoints, kept": (
            saves,
            lambda n: partial(run, saves // 2, n, checkpoint={"every": 1, "keep": 100 * saves}),
        ),
        "checkpoints, pruned": (
            saves,
            lambda n: partial(run, saves // 2, n, checkpoint={"every": 1}),
        ),
    }
    works = {f"{n:,} {kind}": at(n) for kind, (one, at) in kinds.items() for n in (one, 10 * one)}
    section.run([Contender(name, work) for name, work in works.items()])
    columns = {
        "A step, ms": ("{:.2f}", lambda figures: 1000 * figures["seconds"]),
        "Its mean CPU ms": ("{:.2f}", lambda figures: 1000 * figures["CPU seconds"]),
        "To the first step's end, ms": ("{:.0f}", lambda figures: 1000 * figures["start"]),
        "The same on resuming, ms": ("{:.0f}", lambda figures: 1000 * figures["resume"]),
        "Whole MiB": ("{:,.1f}", lambda figures: figures["MiB"]),
    }
    section.figures(works, columns)
    # More samples come in another order.
    section.check_losses([n for n in works if n != f"{10**9:,} samples"], TOLERANCE["fp32"])
    for kind, (one, _) in kinds.items():
        growth = partial(section.ratios, f"{10 * one:,} {kind}", f"{one:,} {kind}")
        section.target(f"10x the {kind}: a step", growth("seconds"), most=_SAME_TIME)
        section.target(f"10x the {kind}: memory", growth("MiB"), most=_SAME_MEMORY, form="{:.3f}x")
        section.target(f"10x the {kind}: the start", growth("start"))
        section.target(f"10x the {kind}: a resume", growth("resume"))
