"""Write one offline page about a run, or about several side by side."""

import argparse
import os
import sys
from pathlib import Path

from oarlock.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, finished or not, or a folder of them"
    )
    parser.add_argument(
        "--to",
        "--out",
        "-o",
        metavar="FILE",
        help="(default: report.html in the folder if one is named, else in the working directory)",
    )


def run(arguments: argparse.Namespace) -> None:
    from oarlock.report.of_runs import plot_runs
    from oarlock.report.page import destination
    from oarlock.report.runs import find_runs
    from oarlock.tracking.terminal import printable

    find_runs(arguments.runs)  # Mistakes in both are refused before the long read.
    only = Path(arguments.runs[0]).expanduser()
    folder = Path() if len(arguments.runs) > 1 else only if only.is_dir() else only.parent
    file = destination(arguments.to or folder)
    page = plot_runs(*arguments.runs)
    for note in page.notes:
        print(printable(f"Warning: {note}"), file=sys.stderr)
    try:
        page.save(file)
    except InputError as error:
        raise InputError(f"{error} Name another place with --to.") from None
    print(printable(os.fsencode(file).decode(errors="replace")))
