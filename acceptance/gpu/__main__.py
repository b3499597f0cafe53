"""Tries Oarlock on this host's GPUs. It goes on past failures, and ends with a table of findings.

The exit status is 1 if a check has failed or is unfinished, or if a target is missed.
"""

import argparse
import fnmatch
import math
import shlex
import sys
import time
from pathlib import Path

from acceptance.gpu import training
from acceptance.gpu.checks import PARTS, checks_of
from acceptance.gpu.host import NoDevice, count_cores, find_host
from acceptance.gpu.report import Report
from acceptance.gpu.scheduler import Scheduler
from oarlock.errors import InputError
from oarlock.settings import load_settings


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _parser():
    parser = argparse.ArgumentParser("python -m acceptance.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="PART or key=value",
        help=f"of: {', '.join(PARTS)} (all by default); and overrides for check, train and resume",
    )
    add("--device", choices=["cuda", "pretend", "cpu"], default="cuda", help="or a tiny rehearsal")
    add("--only", default="*", metavar="NAMES", help="such as 'train/*,resume/tensor'")
    add("--list", action="store_true", help="show the names of the checks, and run none")
    add("--out", type=Path, default=Path("build/gpu"), help="the folder for the report and logs")
    add("--jobs", type=_positive, default=count_cores(), help="busy processes; one for each core")
    seconds = {"type": _positive, "metavar": "SECONDS"}
    add("--time-limit", **seconds, default=1800, help="for each check")
    add("--deadline", **seconds, default=math.inf, help="for all checks together")
    return parser


def parse(arguments):
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    options.overrides = [word for word in options.words if "=" in word]
    options.parts = list(dict.fromkeys(word for word in options.words if "=" not in word))
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from: {', '.join(PARTS)}.")
    try:
        load_settings(training.SETTINGS, options.overrides)
    except InputError as error:
        parser.error(str(error))
    # The names are the same on every host.
    names = [check.name for check in checks_of(options.parts or PARTS, find_host("cpu"))]
    chosen = set()
    for pattern in map(str.strip, options.only.split(",")):
        if not (matches := fnmatch.filter(names, pattern)):
            where = f" in {' or '.join(options.parts)}" if options.parts else ""
            parser.error(f"--only: no check is named '{pattern}'{where}. --list shows their names.")
        chosen.update(matches)
    options.names = [name for name in names if name in chosen]
    if not options.list:
        try:
            options.host = find_host(options.device)
        except NoDevice as error:
            parser.exit(2, f"{error}\nTo rehearse on the CPU, add: --device cpu\n")
    return options


def main(arguments, started=None):
    """Returns the exit status. The deadline counts from `started`, a value of `time.monotonic`."""
    started = started or time.monotonic()
    options = parse(arguments)
    if options.list:
        print(*options.names, sep="\n")
        return 0
    host = options.host
    checks = [check for check in checks_of(PARTS, host) if check.name in options.names]
    name = "-".join(options.parts) or "all"
    command = f"python -m acceptance.gpu {shlex.join(arguments)}"
    try:
        report = Report(options.out.resolve(), name, checks, host, command, started)
    except OSError as error:
        print(f"--out: {error}", file=sys.stderr)
        return 2
    scheduler = Scheduler(host, report, options.overrides, options.jobs, options.time_limit)
    try:
        scheduler.run(checks, started + options.deadline)
    finally:
        text = report.close()
    print(f"\n{text}\nThe report is {report.file}, and the logs are in {report.archive.name}.")
    return 0 if report.has_passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
