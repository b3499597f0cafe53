"""Graph embeddings: the `twhin` recipe against sparse `nn.Embedding`, and against torchrec."""

import argparse
import functools
import importlib.util
import logging
import os
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

import oarlock
from benchmarks import plain_graph as workload
from benchmarks.harness import interleaved, ratio
from oarlock.distributed.launchers import STORE_FILE

NODES = 1_000_000


def recipe(folder, overrides, nodes, steps):
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    relations = [{"name": n, "lhs": "node", "rhs": "node"} for n in range(workload.RELATIONS)]
    settings = {
        "model": {"negatives": "batch", "width": workload.WIDTH},
        "task": {"chunk": workload.CHUNK},
        "data": {
            "path": str(folder / f"{nodes}.parquet"),
            "train": {"entities": {"node": nodes}, "relations": relations, "held_out": 0},
            "validation": None,
        },
        "batch": {"size": workload.BATCH},
        "steps": 10**6,
        "runtime": {"device": "cpu"},
    }
    clocks = workload.Clocks()
    out = Path(os.environ[STORE_FILE]).with_name("run")  # The ranks' own temporary folder.
    # Left by an exception, because a `break` would save the table.
    try:
        for step in oarlock.train("twhin", *overrides, out=out, **settings):
            clocks.tick()
            if step.number == workload.WARMUP + steps:
                raise _Measured(clocks.figures())
    except _Measured as measured:
        return measured.args[0]


class _Measured(Exception):
    pass


def compare(peer_name, peer, ours, ranks, given):
    contenders = {peer_name: peer, "Oarlock": ours}
    figures = interleaved(contenders, ranks, given.rounds, NODES, given.steps)
    for name, found in figures.items():
        speed, memory = (statistics.median(found[figure]) for figure in (given.clock, "MiB"))
        print(f"{ranks} x {name}: {workload.BATCH / speed:,.0f} edges/s, {memory:,.0f} MiB a rank")
    print("Speed:", ratio(*(found[given.clock] for found in figures.values())))


def scale(ours, given):
    sizes = {nodes: functools.partial(ours, nodes) for nodes in (NODES, 10 * NODES)}
    small, large = interleaved(sizes, 1, given.rounds, given.steps).values()
    print("Step time, from 1M to 10M rows:", ratio(large[given.clock], small[given.clock]))
    halves = interleaved(sizes, 2, 1, given.steps)
    whole = statistics.median(large["MiB"]) - statistics.median(small["MiB"])
    half = halves[10 * NODES]["MiB"][0] - halves[NODES]["MiB"][0]
    print(f"The 9M more rows cost one rank {whole:,.0f} MiB, and each of two {half:,.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for Oarlock's runs, such as compile=true")
    parts = ["embedding", "torchrec", "scale"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--peers", help="a folder in which torchrec is installed")
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const="CPU seconds", default="seconds"
    )
    given = parser.parse_args()
    sys.path += [given.peers] if given.peers else []  # New ranks inherit it.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["OARLOCK_CACHE"] = str(folder / "cache")
        for nodes in (NODES, 10 * NODES):
            table = pyarrow.table(workload.edges(nodes))
            pyarrow.parquet.write_table(table, folder / f"{nodes}.parquet")
        ours = functools.partial(recipe, folder, given.overrides)
        if "embedding" in given.only:
            compare("nn.Embedding", workload.sparse_embedding, ours, 1, given)
        if "torchrec" in given.only and importlib.util.find_spec("torchrec"):
            compare("torchrec", workload.with_torchrec, ours, 2, given)
        elif "torchrec" in given.only:
            print("torchrec is not installed, and --peers names no folder that has it.")
        if "scale" in given.only:
            scale(ours, given)


if __name__ == "__main__":
    main()
