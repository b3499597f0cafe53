"""A Belief State Transformer's step: the `bst` recipe against a straightforward loop."""

import argparse
import contextlib
import functools
import logging
import os
import statistics
import time
from pathlib import Path

import torch

import oarlock
from benchmarks import plain_bst
from benchmarks.harness import Stopwatch, interleaved, peak_megabytes, ratio
from oarlock import compat
from oarlock.cpu.upcast import upcast_matmuls
from oarlock.distributed.launchers import STORE_FILE
from oarlock.recipes.bst import network

BATCH = 4
END = 0
RATE = 0.01


def documents(length, vocabulary):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(1, vocabulary, (BATCH, length + 1), generator=generator)
    return rows.index_fill(1, torch.tensor([0, length]), END)


def model_of(length, vocabulary):
    return network(vocabulary, end_of_text=END, length=length, width=128, depth=2)


def plain_steps(given, length, steps):
    torch.manual_seed(0)
    model = model_of(length, given.vocabulary)
    rows = documents(length, given.vocabulary)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    is_mixed = given.precision == "bf16"
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16, enabled=is_mixed)
    # PyTorch's fallback would slow this loop many times over, and say nothing of the method.
    needs_help = is_mixed and not compat.cpu_has_fast_matmul(torch.bfloat16)
    with upcast_matmuls(torch.bfloat16) if needs_help else contextlib.nullcontext():
        for _ in range(steps):
            optimizer.zero_grad()
            loss = plain_bst.backward(model, rows, autocast)
            optimizer.step()
            yield loss.item()


def recipe_steps(given, length, steps):
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    rows = documents(length, given.vocabulary)
    settings = {
        "model": functools.partial(model_of, length, given.vocabulary),
        "task": "oarlock.recipes.bst:FillTheGap",
        "data": {"train": [{"tokens": row[:-1], "labels": row[1:]} for row in rows]},
        "batch": {"size": BATCH},
        "steps": steps,
        "optimizer": {"type": "sgd", "lr": RATE},
        "precision": given.precision,
        "runtime": {"device": "cpu"},
    }
    out = Path(os.environ[STORE_FILE]).with_name(f"run-{length}")  # A temporary folder.
    for step in oarlock.train(None, *given.overrides, out=out, **settings):
        yield step.loss


def measured(contender, length, steps, given):
    """Memory is what the peak gains over that of a step on 2 tokens, which has the weights too."""
    list(contender(given, 2, 1))
    before = peak_megabytes()
    watch = Stopwatch(1)
    cpu = []
    for loss in contender(given, length, 1 + steps):
        watch.tick()
        cpu.append(time.process_time())
        figures = {"MiB": peak_megabytes() - before, "loss": loss}
    if steps:
        figures |= {"seconds": watch.seconds_per_step(), "CPU seconds": (cpu[-1] - cpu[0]) / steps}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for Oarlock's run, such as compile=true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    given = parser.parse_args()
    contenders = {
        name: functools.partial(measured, contender, given.length, given.steps)
        for name, contender in (("straightforward", plain_steps), ("Oarlock", recipe_steps))
    }
    figures = interleaved(contenders, 1, given.rounds, given)
    plain, ours = figures.values()
    assert abs(plain["loss"][0] - ours["loss"][0]) < 0.01, "The losses differ."
    longer = {"twice the length": functools.partial(measured, recipe_steps, 2 * given.length, 0)}
    (doubled,) = interleaved(longer, 1, 1, given).values()
    for name, found in figures.items():
        seconds, memory = (statistics.median(found[figure]) for figure in ("seconds", "MiB"))
        print(f"{name}: {seconds:.2f} s a step, {memory:,.0f} MiB")
    print("Speed:", ratio(plain["seconds"], ours["seconds"]))
    print("Speed by CPU time:", ratio(plain["CPU seconds"], ours["CPU seconds"]))
    print("Peak memory:", ratio(ours["MiB"], plain["MiB"]))
    growth = doubled["MiB"][0] / statistics.median(ours["MiB"])
    print(f"At twice the length: {doubled['MiB'][0]:,.0f} MiB, or {growth:.2f}x")


if __name__ == "__main__":
    main()
