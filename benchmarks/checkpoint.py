"""How long a save blocks the loop, against a plain copy of the state; and an export's memory."""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import oarlock
from benchmarks.harness import interleaved, peak_megabytes, ratio

# With AdamW's two moments, 1 GiB.
WIDTH = 1024
LAYERS = 85


def network():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def blocked(out, rounds):
    """From the end of a body that asks for a save to the start of the next forward pass."""
    settings = {"model": network, "task": lambda output, batch: output.mean(), "batch": {"size": 1}}
    settings |= {"data": {"train": [torch.ones(WIDTH)]}, "checkpoint": {"keep": 1}}
    settings |= {"optimizer": {"type": "adamw", "lr": 1e-6}}
    steps = rounds + 3
    left_at = None
    saves = []
    copies = []
    state = None
    buffer = None

    def stamp(*_):
        if left_at is not None:
            saves.append(time.perf_counter() - left_at)

    for step in oarlock.train(out=out, steps=steps, **settings):
        if state is None:
            step.model.register_forward_pre_hook(stamp)
            state = [p.detach().clone() for p in step.model.parameters() for _ in range(3)]
            buffer = [torch.zeros_like(t, device="cpu", pin_memory=not t.is_cpu) for t in state]
        while step.number > 1 and not Path(out, f"checkpoints/step-{step.number - 1:08d}").exists():
            time.sleep(0.1)
        time.sleep(1)  # For the pruning.
        started = time.perf_counter()
        for source, target in zip(state, buffer, strict=True):
            target.copy_(source)
        copies.append(time.perf_counter() - started)
        step.model.zero_grad()
        step.save()
        left_at = time.perf_counter()
    return saves, copies, sum(tensor.nbytes for tensor in state)


def export_memory(out, shard_megabytes):
    export = oarlock.export
    before = peak_megabytes()
    export(out, Path(out, "export"), shard_bytes=shard_megabytes << 20)
    return {"MiB": peak_megabytes() - before}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as out:
        saves, copies, size = blocked(out, rounds)
        # The first save makes the buffer, and the loop collects garbage after the first step.
        first = saves[0]
        saves = saves[2:]
        copies = copies[2:-1]
        print(f"State: {size / 2**30:.2f} GiB. The first save blocks for {first * 1000:.0f} ms.")
        print(f"A later save blocks for {statistics.median(saves) * 1000:.0f} ms.")
        print(f"A plain copy takes {statistics.median(copies) * 1000:.0f} ms.")
        print("Blocked:", ratio(saves, copies))
        for shard in (32, 128):
            (grown,) = interleaved({"export": export_memory}, 1, 1, out, shard)["export"]["MiB"]
            print(
                f"Exporting {size / 3 / 2**20:.0f} MiB in {shard} MiB shards takes {grown:.0f} MiB."
            )


if __name__ == "__main__":
    main()
