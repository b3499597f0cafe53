"""Write one offline page about a run, or about several side by side."""

import argparse
import os
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.output import say
from oarlock.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=values.location,
        metavar="RUN",
        help="a run folder, finished or not, or a folder of them",
    )
    parser.add_argument(
        "--to",
        type=values.location,
        metavar="FILE",
        help="the page to write (default: report.html, in the folder if one is named and can be "
        "written to, else in the working directory)",
    )


def run(arguments: argparse.Namespace) -> None:
    from oarlock.report.page import destination
    from oarlock.report.plots import plot_runs
    from oarlock.report.runs import find_runs

    find_runs(arguments.runs)  # Mistakes in both are refused before the long read.
    file = destination(arguments.to or _default_folder(arguments.runs))
    page = plot_runs(*arguments.runs)
    for note in page.notes:
        say(f"Warning: {note}", stderr=True)
    try:
        page.save(file)
    except InputError as error:
        raise InputError(f"{error} Name another place with --to.") from None
    say(os.fsencode(file).decode(errors="replace"))


def _default_folder(runs: list[str]) -> Path:
    first = Path(runs[0])
    folder = first if first.is_dir() else first.parent
    return folder if len(runs) == 1 and os.access(folder, os.W_OK) else Path()
