"""Tries Oarlock on this host's GPUs. It goes on past failures, and ends with a table of findings.

The exit status is 1 if a check has failed or a target is missed.
"""

import argparse
import collections
import fnmatch
import multiprocessing
import platform
import re
import shlex
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from acceptance.gpu import attention, suites, training
from acceptance.gpu.findings import TOLERANCE, Finding, Trial
from benchmarks.speed.runner import on_ranks
from oarlock.errors import InputError, Stopped
from oarlock.settings import load_settings

_RANKS_IN_REHEARSAL = 8
_OF_A_CASE = {
    "check": training.checked_on_the_host,
    "train": training.against_the_host,
    "resume": training.resumed,
}


class Check(NamedTuple):
    name: str
    findings: Callable
    """A generator, of a `Trial`."""
    ranks: int = 1


def _checks():
    for name in suites.TESTS:
        yield Check(f"tests/{name}", partial(suites.tests, name=name))
    for case in training.CASES:
        for name, function in _OF_A_CASE.items():
            if name != "check" or case.ranks > 1:
                yield Check(f"{name}/{case.name}", partial(function, case=case), case.ranks)
    for precision in TOLERANCE:
        for how in ("eager", "compiled"):
            given = {"precision": precision, "is_compiled": how == "compiled"}
            yield Check(
                f"attention/{precision} {how}", partial(attention.packed_documents, **given)
            )
    yield Check("speed/lm", partial(suites.benchmark, workload="lm"))
    yield Check("speed/layouts", partial(suites.benchmark, workload="layouts"), 2)


def parse(arguments):
    parser = argparse.ArgumentParser("python -m acceptance.gpu", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="for the check, train and resume parts")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a tiny rehearsal")
    add("--only", default="*", metavar="NAMES", help="such as 'train/*,resume/tensor'")
    add("--list", action="store_true", help="show the names of the checks, and run none")
    add("--out", type=Path, default=Path("build/gpu"), help="the folder for reports and logs")
    options = parser.parse_intermixed_args(arguments)
    patterns, every = [pattern.strip() for pattern in options.only.split(",")], list(_checks())
    chosen = {p: fnmatch.filter([check.name for check in every], p) for p in patterns}
    if unknown := [pattern for pattern, names in chosen.items() if not names]:
        parser.error(f"--only: no check is named '{unknown[0]}'. --list shows their names.")
    options.checks = [check for check in every if any(check.name in n for n in chosen.values())]
    try:
        load_settings(training.SETTINGS, options.overrides)
    except InputError as error:
        parser.error(str(error))
    options.devices = _RANKS_IN_REHEARSAL if options.device == "cpu" else torch.cuda.device_count()
    if not (options.devices or options.list):
        cause = "sees no GPU" if torch.backends.cuda.is_built() else "is built without CUDA"
        parser.exit(
            2,
            f"This needs a GPU, and PyTorch {torch.__version__} {cause}. "
            "To rehearse on the CPU, run: make gpu ARGS='--device cpu'\n",
        )
    return options


def _hardware(options):
    if options.device == "cpu":
        return "the CPU. This is a rehearsal at tiny sizes, and shows nothing about a GPU"
    try:  # In another process, so that this one takes none of the device's memory.
        (name,) = on_ranks(torch.cuda.get_device_name, 1, options.device)
    except Exception as error:
        name = f"GPU that cannot be opened ({str(error).splitlines()[-1]})"
    return f"{options.devices} x {name}, with CUDA {torch.version.cuda}"


def findings_of(check, trial):
    if check.ranks > trial.devices:
        yield Finding("", "skipped", f"it needs {check.ranks} devices")
        return
    try:
        yield from check.findings(trial)
    except Exception as error:
        with open(trial.log, "a") as log:
            traceback.print_exc(file=log)
        lines = str(error).strip().splitlines() or [repr(error)]
        # PyTorch follows a CUDA error with lines of advice.
        named = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
        yield Finding("", "failed", named[-1] if named else lines[0])


def _table(rows):
    head = ("Check", "", "Verdict", "Detail")
    rows = [[cell[:200].replace("|", "\\|") for cell in row] for row in (head, *rows)]
    widths = [max(3, *(len(row[n]) for row in rows)) for n in range(3)] + [6]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main(arguments=None):
    options = parse(arguments)
    if options.list:
        print(*(check.name for check in options.checks), sep="\n")
        return 0
    folder = options.out.resolve() / time.strftime("%Y%m%d-%H%M%S")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        print(f"--out: {error}", file=sys.stderr)
        return 2
    words = sys.argv[1:] if arguments is None else arguments
    head = (
        f"# Oarlock on a GPU\n\n- Command: python -m acceptance.gpu {shlex.join(words)}\n"
        f"- Hardware: {_hardware(options)}\n"
        f"- Versions: Python {platform.python_version()}, torch {torch.__version__}\n"
    )
    rows, finished = [], 0

    def save():
        counts = collections.Counter(row[2] for row in rows)
        totals = [f"{count} {verdict}" for verdict, count in counts.items()]
        if left := len(options.checks) - finished:
            totals.append(f"{left} checks not run")
        report = f"{head}\n{_table(rows)}\n\n{', '.join(totals)}.\n"
        (folder / "report.md").write_text(report)
        return report

    try:
        for number, check in enumerate(options.checks, 1):
            print(f"[{number}/{len(options.checks)}] {check.name}", end=": ", flush=True)
            log = folder / (re.sub(r"\W+", "-", check.name) + ".log")
            trial = Trial(options.device, options.devices, options.overrides, log)
            found, finished = list(findings_of(check, trial)), number
            print(", ".join(finding.verdict for finding in found), flush=True)
            rows += [(check.name, *finding) for finding in found]
            save()
    except (KeyboardInterrupt, Stopped):
        print("interrupted")
    print(f"\n{save()}\nThe report, and a log for each check, are in {folder}.")
    is_whole = finished == len(options.checks)
    return 0 if is_whole and not any(row[2] in ("failed", "missed") for row in rows) else 1


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch._dynamo", "oarlock.engine.run"])
    sys.exit(main())
