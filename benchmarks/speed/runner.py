"""Runs contenders in turn, each time in new processes that meet through a file, on loopback."""

import contextlib
import fnmatch
import functools
import multiprocessing
import os
import re
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.speed import rank
from oarlock.launch.local import run_on_ranks

_MOST_SECONDS = 1800


@dataclass
class Contender:
    name: str
    work: Callable[[], dict]
    """Every rank calls it, so it has to pickle. It returns figures, such as a `rank.Meter`'s."""
    ranks: int = 1
    """With 0 it is called in this process, and starts processes of its own."""
    once: bool = False
    """It is so slow that it runs in the first round only."""


@dataclass
class Result:
    rounds: list[dict] = field(default_factory=list)
    error: str | None = None

    def __getitem__(self, figure):
        """Its value in each round."""
        return [figures[figure] for figures in self.rounds]

    def median(self, figure="seconds"):
        return statistics.median(self[figure])


def prepare(options, imports):
    """Ranks will find the peers. On a CPU they fork from a server that has made the imports."""
    # Under another name, Oarlock would record them with each run as the user's own source.
    peers = options.peers.resolve() / "site-packages"
    sys.path.insert(0, str(peers))
    for name, folder in {"PYTHONPATH": peers, "PATH": peers / "bin"}.items():
        os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(peers.parent / "kernels"))
    os.environ |= {"DS_ACCELERATOR": options.device, "BENCHMARK_IMPORTS": " ".join(imports)}
    common = ["torch._dynamo", "torch.distributed.fsdp", "oarlock.engine.run", __name__]
    multiprocessing.set_forkserver_preload([*common, "benchmarks.speed.ahead"])


def on_ranks(work, ranks, device, log=None):
    """Every rank's result."""
    # Some libraries start CUDA as they are imported, and a fork cannot use it after that.
    method = "forkserver" if device == "cpu" else "spawn"
    return run_on_ranks(functools.partial(_as_rank, work, dict(os.environ), log), ranks, method)


def _as_rank(work, environment, log):
    os.environ.update(environment | dict(os.environ))
    signal.alarm(_MOST_SECONDS)  # Ends a contender that hangs.
    if log:
        file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(file, 1)
        os.dup2(file, 2)
    rank.note_memory_at_start()
    try:
        return work()
    except Exception:
        traceback.print_exc()
        raise


def _of_all_ranks(figures):
    """The largest of each figure. A step's loss is the mean over the ranks that know it."""
    merged = {name: max(f[name] for f in figures) for name in figures[0] if name != "losses"}
    if "losses" in figures[0]:
        steps = zip(*(f["losses"] for f in figures), strict=True)
        merged["losses"] = [statistics.fmean(x for x in step if x is not None) for step in steps]
    return merged


def is_chosen(name, options):
    return any(fnmatch.fnmatchcase(name.lower(), p.lower()) for p in options.only or ["*"])


def take_turns(contenders, options, logs):
    """The `Result` of each contender that `--only` allows. One that fails sits out the rest."""
    chosen = [contender for contender in contenders if is_chosen(contender.name, options)]
    results = {contender.name: Result() for contender in chosen}
    logs.mkdir(parents=True, exist_ok=True)
    for number in range(options.rounds):
        # Back and forth, so that a drift in the machine's speed favours nobody.
        for contender in chosen[:: -1 if number % 2 else 1]:
            result = results[contender.name]
            started = time.monotonic()
            if result.error or (contender.once and number):
                continue
            log = logs / (re.sub(r"\W+", "-", contender.name) + ".log")
            try:
                result.rounds.append(figures := _turn(contender, options.device, log))
                news = ", ".join(f"{n} {v:,.4g}" for n, v in figures.items() if type(v) is float)
            except Exception as error:
                with open(log, "a") as file:
                    traceback.print_exc(file=file)
                last_line = (str(error).strip() or repr(error)).splitlines()[-1]
                result.rounds = []
                result.error = f"{last_line[:300]} (see {log})"
                news = f"failed: {result.error}"
            took = time.monotonic() - started
            with contextlib.suppress(OSError):
                print(
                    f"round {number + 1}, {contender.name} ({took:.0f} s): {news}", file=sys.stderr
                )
    return results


def _turn(contender, device, log):
    if not contender.ranks:
        return contender.work()
    for _ in range(2):
        figures = _of_all_ranks(on_ranks(contender.work, contender.ranks, device, log))
        # Compiling takes the host's memory, which whoever finds the cache filled is spared.
        if not figures.pop("filled the cache", False) or device != "cpu":
            break
    return figures
