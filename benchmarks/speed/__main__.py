"""Runs Oarlock and its peers in turn, and gives each ratio beside its target.

It fails if a contender does, or if their losses disagree. A missed target is only reported.
"""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.speed import runner
from benchmarks.speed.llama import GPU_SIZES, SIZES
from benchmarks.speed.report import Report
from oarlock.distributed.devices import device_count, device_type
from oarlock.errors import InputError, OarlockError, suggest

# Each is a module here and its function, which takes the options and a `report.Section`.
# Its CPU ranks find a module's `IMPORTS` made already: a list, or a function of the options.
WORKLOADS = {
    "lm": "lm:in_bf16",
    "lm-fp32": "lm:in_fp32",
    "lm-sharded": "lm:sharded",
    "ragged": "ragged:on_gsm8k",
    "ragged-c4": "ragged:on_c4",
    "lora": "lora:against_trl",
    "overhead": "overhead:on_one_rank",
    "overhead-2": "overhead:on_two_ranks",
    "layouts": "layouts:against_hand_written",
    "start": "start:measure",
    "growth": "growth:measure",
    "shakespeare": "shakespeare:time_to_loss",
}


def _count(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="WORKLOAD or key=value",
        help=f"of: {', '.join(WORKLOADS)} (all by default); and overrides of Oarlock's settings",
    )
    add("--rounds", type=_count, default=3)
    add("--device", default="auto", help="cpu or cuda; an accelerator if there is one")
    add("--ranks", type=_count, help="where the workload leaves it open: 2 on a CPU, or each GPU")
    add("--size", choices=SIZES, default="small", help="of the language model")
    add("--steps", type=_count, help="timed steps in a run; a few seconds' worth by default")
    add(
        "--only",
        type=lambda text: [name.strip() for name in text.split(",")],
        action="extend",
        metavar="NAMES",
        help="of contenders, with commas and wildcards, such as 'oarlock,tuned*'",
    )
    add("--out", type=Path, default=Path("build/bench"), help="the folder for results and logs")
    add("--peers", type=Path, default=Path("build/peers"), help="where `make bench` installs them")
    options = parser.parse_intermixed_args(arguments)
    options.overrides = [word for word in options.words if "=" in word]
    options.workloads = [word for word in options.words if "=" not in word] or list(WORKLOADS)
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload '{name}'. {suggest(name, WORKLOADS)}")
    try:
        options.device = device_type(options.device)
    except InputError as error:
        parser.error(str(error).replace("runtime.device", "--device"))
    options.devices = device_count(options.device)
    options.ranks = options.ranks or (2 if options.device == "cpu" else options.devices)
    if options.device == "cpu" and options.size in GPU_SIZES:
        parser.error(f"--size {options.size} is for GPUs.")
    if options.device != "cpu" and options.ranks > options.devices:
        parser.error(f"--ranks: there are only {options.devices} devices.")
    return options


def main(arguments=None):
    options = parse(arguments)
    places = {name: WORKLOADS[name].split(":") for name in options.workloads}
    modules = {n: importlib.import_module(f"benchmarks.speed.{m}") for n, (m, _) in places.items()}
    asked = [getattr(module, "IMPORTS", []) for module in modules.values()]
    runner.prepare(options, [n for a in asked for n in (a(options) if callable(a) else a)])
    report = Report(options)
    for name, (_, function) in places.items():
        with report.section(name) as section:
            try:
                getattr(modules[name], function)(options, section)
            except OarlockError as error:
                section.fail(str(error))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
