"""Compares `oarlock plan` with the memory of real runs, and times it on the 8B model."""

import argparse
import bisect
import functools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

MiB = 1 << 20
GiB = 1 << 30
HERE = Path(__file__).parent
MODELS = {
    "lm": ["lm", "model.width=256", "vars.length=64", "task.sample_tokens=0", "evaluate.samples=8"],
    "encoder": [str(HERE / "encoder.yaml")],
    "convolutions": [str(HERE / "convolutions.yaml")],
}
# The model, the ranks and the overrides.
CASES = [
    ("lm", 1, ""),
    ("lm", 1, "precision=bf16 recompute=true"),
    ("lm", 2, "batch.micro=2"),
    ("lm", 2, "mesh.shard=2 lora.rank=8"),
    ("lm", 2, "mesh.tensor=2 plan.sequence_parallel=true"),
    ("lm", 2, "mesh.context=2"),
    ("lm", 2, "mesh.pipeline=2 pipeline.schedule=zbv"),
    ("lm", 4, "mesh.shard=4 precision=bf16 batch.micro=2"),
    ("lm", 4, "mesh.shard=2 mesh.pipeline=2 pipeline.schedule=interleaved_1f1b"),
    ("encoder", 1, "ema.decay=0.99"),
    ("encoder", 1, "recompute=selective"),
    ("encoder", 2, "mesh.tensor=2"),
    ("encoder", 2, "mesh.pipeline=2"),
    ("encoder", 2, "mesh.pipeline=2 pipeline.schedule=gpipe recompute=true"),
    ("encoder", 2, "mesh.shard=2 sharding.keep_gathered=true batch.micro=2"),
    ("encoder", 4, "mesh.shard=2 batch.micro=2"),
    ("encoder", 4, "mesh.shard=2 mesh.tensor=2"),
    ("convolutions", 1, ""),
    ("convolutions", 2, "mesh.shard=2"),
]
LARGE = ["lm-8b", "model.vocabulary=128256", "--devices", "512", "--memory", "80GiB"]


def measured_peak(out, target, *overrides):
    """Bytes on this rank in a real run's second step, by the count of PyTorch's allocator."""
    from torch.profiler import ProfilerActivity, profile, record_function

    import oarlock

    def within(events):
        for event in events:
            yield event
            yield from within(event.children)

    watch = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    # The count would miss what the watchdog's thread frees, when it lets go of a frame.
    with watch, mock.patch("sys._current_frames", dict):
        steps = iter(oarlock.train(target, *overrides, "steps=2", out=out, overwrite=True))
        next(steps)
        with record_function("second step"):
            next(steps)
        steps.close()
    events = list(within(watch.profiler.kineto_results.experimental_event_tree()))
    (step,) = (event for event in events if event.name == "second step")
    changes = sorted((e for e in events if e.name == "[memory]"), key=lambda e: e.start_time_ns)
    pairs = zip(changes, levels(change.extra_fields for change in changes), strict=True)
    return max(n for e, n in pairs if step.start_time_ns <= e.start_time_ns <= step.end_time_ns)


def levels(changes):
    """The profiler misses what gloo's threads free. That is gone once its memory is used again."""
    blocks = []
    level = 0
    for change in changes:
        start = change.ptr
        stop = change.ptr + abs(change.alloc_size)
        first = bisect.bisect_right(blocks, start, key=lambda block: block.stop)
        gone = slice(first, bisect.bisect_left(blocks, stop, key=lambda block: block.start))
        new = [range(start, stop)] * (change.alloc_size > 0)
        level += sum(map(len, new)) - sum(map(len, blocks[gone]))
        blocks[gone] = new
        yield level


def errors(plan, peaks):
    """For each rank, by how much the plan for its stage is too high."""
    stages = plan["as_set"]["memory"]
    return [
        stages[n * len(stages) // len(peaks)]["peak"] / peak - 1 for n, peak in enumerate(peaks)
    ]


def replicated(ranks, overrides):
    """With the replicas named, so that the plan is for these ranks and ranks no layouts."""
    degrees = [int(word.partition("=")[2]) for word in overrides if word.startswith("mesh.")]
    return [*overrides, f"mesh.replicate={ranks // math.prod(degrees)}"]


def planned(*words):
    """The plan, with the seconds and the peak resident bytes that the command took."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "oarlock", "plan", *words, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        plan = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    return plan, time.perf_counter() - started, usage.ru_maxrss << 10


def compare_memory():
    from oarlock.launch.local import run_on_ranks

    rows = []
    worst = 0
    for model, ranks, given in CASES:
        words = [*MODELS[model], *replicated(ranks, given.split()), "runtime.device=cpu"]
        with tempfile.TemporaryDirectory() as out:
            peaks = run_on_ranks(functools.partial(measured_peak, out, *words), ranks)
        plan = planned(*words)[0]
        error = max(errors(plan, peaks), key=abs)
        sizes = f"{plan['as_set']['peak'] / MiB:.1f} | {max(peaks) / MiB:.1f}"
        rows.append(f"| {model} | {ranks} | {given and f'`{given}`'} | {sizes} | {error:+.1%} |")
        worst = max(worst, abs(error))
    print(
        "| Model | Ranks | Overrides | Planned MiB | Measured MiB | Worst rank |", *rows, sep="\n"
    )
    print(f"The largest error is {worst:.1%}, for a target of at most 10%")
    return worst <= 0.1


def plan_large():
    plan, seconds, resident = planned(*LARGE)
    best = plan["ranking"]["layouts"][0]
    count = plan["parameters"]["total"]
    parts = ("weights", "gradients", "optimizer")
    found = sum(stage[part] for stage in best["memory"] for part in parts)
    expected = 16 * count / (best["mesh"]["shard"] * best["mesh"]["tensor"])
    print(f"oarlock plan {' '.join(LARGE)}: {' '.join(best['overrides'])}")
    print(f"{seconds:.1f} s and {resident / 1e9:.2f} GB, for targets of 30 s and 2 GB")
    print(f"State is {found / GiB:.3f} GiB, and 16 bytes a parameter make {expected / GiB:.3f}")
    return seconds < 30 and resident < 2e9 and abs(found / expected - 1) < 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "large"])
    only = parser.parse_args().only
    # The large one first, because a child's peak resident size starts at its parent's.
    checks = {"large": plan_large, "memory": compare_memory}
    passed = [check() for name, check in checks.items() if only in (None, name)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
