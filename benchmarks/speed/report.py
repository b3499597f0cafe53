"""Tables, targets and the check of the losses: on the terminal, and in Markdown and JSON files."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.harness import spread
from benchmarks.speed import rank, runner

# The most by which a step's loss may differ, as a share of it.
TOLERANCE = {"fp32": 1e-4, "bf16": 2e-3}
_PACKAGES = ("oarlock", "torch", "lightning", "accelerate", "transformers", "deepspeed", "trl")


def loss_gap(losses, reference):
    """The largest relative difference, over the steps that both have. It is infinite for a NaN."""
    gaps = [abs(a - b) / abs(b) if b else abs(a) for a, b in zip(losses, reference, strict=False)]
    return max(gaps) if gaps and all(map(math.isfinite, gaps)) else math.inf


class Section:
    """What one workload reports. Its methods name contenders, and pass over those that did not
    run."""

    def __init__(self, name, options, logs, device_name):
        self.name = name
        self.device_name = device_name
        self._options = options
        self._logs = logs
        self.results = {}
        self.targets = []
        self.failures = []
        self._blocks = [f"## {name}"]
        self._names = []

    def run(self, contenders):
        """Has them take turns. Returns the `runner.Result` of each that ran to the end."""
        results = runner.take_turns(contenders, self._options, self._logs)
        self._names += [contender.name for contender in contenders]
        self.results |= results
        for name, result in results.items():
            if result.error:
                self.fail(f"{name}: {result.error}")
        return self._finished(results)

    def _finished(self, names):
        return {n: self.results[n] for n in names if n in self.results and self.results[n].rounds}

    def say(self, text):
        self._blocks.append(text)

    def fail(self, cause):
        self.failures.append(cause)

    def table(self, head, rows):
        self.say(_table(head, rows))

    def figures(self, names, columns):
        """A row for each. A column is `title: (format, function of a round's figures)`."""
        rows = [
            [name, *(spread(map(get, result.rounds), form) for form, get in columns.values())]
            for name, result in self._finished(names).items()
        ]
        if rows:
            self.table(["", *columns], rows)

    def best(self, names, figure="seconds"):
        """The contender with the lowest median."""
        found = self._finished(names)
        return min(found, key=lambda name: found[name].median(figure), default=None)

    def ratios(self, above, below, figure="seconds"):
        """Round by round. The figure of a contender that ran once stands for every round."""
        if len(self._finished([above, below])) < 2:
            return []
        tops = self.results[above][figure]
        bottoms = self.results[below][figure]
        rounds = range(max(len(tops), len(bottoms)))
        return [tops[n % len(tops)] / bottoms[n % len(bottoms)] for n in rounds]

    def target(self, title, values, least=None, most=None, form="{:.2f}x"):
        """The median of the values should be within the bound. Without one it is only shown."""
        median = statistics.median(values) if values else None
        if least is None and most is None:
            goal = ""
            verdict = ""
        else:
            goal = (
                f"{form.format(least)} or more" if most is None else f"{form.format(most)} or less"
            )
            is_met = values and (median >= least if most is None else median <= most)
            verdict = "met" if is_met else "missed" if values else ""
        shown = spread(values, form) if values else "not measured"
        entry = {"title": title, "shown": shown, "target": goal, "verdict": verdict}
        self.targets.append(entry | {"median": median, "values": values})

    def speedup(self, title, ours, peers, least=None):
        """A target for the speed of `ours`, against the fastest of the peers."""
        fastest = self.best(peers)
        title += f" ({fastest})" if fastest and len(peers) > 1 else ""
        self.target(title, self.ratios(fastest, ours), least)

    def memory(self, ours, peers, most=None):
        """A target for the peak memory of `ours`, against the leanest of the peers."""
        leanest = self.best(peers, "MiB")
        whose = "" if ours == "Oarlock" else f" of {ours}"
        title = f"Peak memory{whose}, against the leanest peer" + (
            f" ({leanest})" if leanest else ""
        )
        self.target(title, self.ratios(ours, leanest, "MiB"), most=most)

    def check_losses(self, names, tolerance, steps=None):
        """Fails unless every round's losses are those of the first contender with the most steps.

        Rounding errors grow as training goes on, so a long run has only its first `steps` compared.
        """
        runs = {n: [x[:steps] for x in r["losses"]] for n, r in self._finished(names).items()}
        if len(runs) < 2:
            self.say("There are no two contenders whose losses could be compared.")
            return
        first = max(runs, key=lambda name: len(runs[name][0]))
        reference = runs[first][0]
        gaps = {n: max(loss_gap(losses, reference) for losses in runs[n]) for n in runs}
        wrong = [name for name, gap in gaps.items() if gap > tolerance]
        for name in wrong:
            self.fail(f"The losses of {name} differ from those of {first} by {gaps[name]:.1e}.")
        if not wrong:
            self.say(
                f"The losses agree within {max(gaps.values()):.1e} (the limit is {tolerance:.0e}) "
                f"in each of {len(reference)} steps, "
                f"from {reference[0]:.3f} to {reference[-1]:.3f}."
            )

    def markdown(self):
        blocks = list(self._blocks)
        if self._names and not self.results:
            blocks.append(f"--only names none of: {', '.join(self._names)}.")
        elif self.targets:
            rows = [[t[n] for n in ("title", "shown", "target", "verdict")] for t in self.targets]
            blocks.append(_table(["", "Measured", "Target", ""], rows))
        return "\n\n".join([*blocks, *(f"**Failed.** {cause}" for cause in self.failures)])

    def record(self):
        results = {name: asdict(result) for name, result in self.results.items()}
        return {"contenders": results, "targets": self.targets, "failures": self.failures}


def _table(head, rows):
    rows = [[str(cell).replace("|", "\\|") for cell in row] for row in (head, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


class Report:
    """It is saved after each workload, so a run that is cut off keeps what it has."""

    def __init__(self, options):
        self._options = options
        self._sections = []
        self.folder = options.out / time.strftime("%Y%m%d-%H%M%S")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._device_name = _device_name(options.device)
        self._facts = {
            "Command": shlex.join(["python", "-m", "benchmarks.speed", *sys.argv[1:]]),
            "Hardware": _hardware(options, self._device_name),
            "Versions": _versions(),
            "Figures": f"medians and ranges over the interleaved rounds ({options.rounds})",
            "Memory": "what a rank's peak resident size gains after the libraries' imports"
            if options.device == "cpu"
            else "the most that a rank has allocated on its device",
        }
        self._head = "# Speed\n\n" + "\n".join(f"- {n}: {v}" for n, v in self._facts.items())
        print(self._head, end="\n\n", flush=True)

    @contextlib.contextmanager
    def section(self, name):
        section = Section(name, self._options, self.folder / name, self._device_name)
        yield section
        self._sections.append(section)
        blocks = [self._head, *(each.markdown() for each in self._sections)]
        record = self._facts | {"workloads": {each.name: each.record() for each in self._sections}}
        (self.folder / "results.md").write_text("\n\n".join(blocks) + "\n")
        (self.folder / "results.json").write_text(json.dumps(record, indent=1) + "\n")
        print(f"\n{blocks[-1]}\n", flush=True)

    def finish(self):
        """The exit status."""
        failed = [section.name for section in self._sections if section.failures]
        print(f"The results are in {self.folder}.")
        if failed:
            print(f"Failed: {', '.join(failed)}.", file=sys.stderr)
        elif self._options.only and not any(section.results for section in self._sections):
            print("--only names no contender.", file=sys.stderr)
            return 2
        return 1 if failed else 0


def _hardware(options, device_name):
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bf16 = "no bf16 instructions" if rank.lacks_bf16("cpu") else "bf16 instructions"
    host = f"{cores} cores of {name} ({torch.backends.cpu.get_cpu_capability()}, {bf16})"
    return host if options.device == "cpu" else f"{options.devices} x {device_name}; {host}"


def _device_name(kind):
    # In another process, so that this one takes none of the device's memory.
    return "CPU" if kind == "cpu" else runner.on_ranks(_name_of_own_device, 1, kind)[0]


def _name_of_own_device():
    return torch.get_device_module().get_device_name()


def _versions():
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
        found.append(f"commit {commit.strip()}")
    return ", ".join(found)
