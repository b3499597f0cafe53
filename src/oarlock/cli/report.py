"""Write one offline page about a run, or about several side by side."""

import argparse
import os
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.output import echo
from oarlock.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock report`."""
    parser.add_argument(
        "runs",
        nargs="+",
        type=values.path_or_url,
        metavar="RUN",
        help="a run folder, finished or not, or a folder of them",
    )
    parser.add_argument(
        "--to",
        type=values.path_or_url,
        metavar="FILE",
        help="the page to write (default: report.html, in the folder if one is named and can be "
        "written to, else in the working directory)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes the report, and prints its path."""
    from oarlock.report.page import resolve_destination
    from oarlock.report.plots import plot_runs
    from oarlock.report.runs import find_runs

    # Reading the runs can take long, so first check that the runs exist and that the destination is
    # valid.
    find_runs(arguments.runs)
    file = resolve_destination(arguments.to or _default_folder(arguments.runs))
    page = plot_runs(*arguments.runs)
    for note in page.notes:
        echo(f"Warning: {note}", stderr=True)
    try:
        page.save(file)
    except InputError as error:
        raise InputError(f"{error} Name another place with --to.") from None
    echo(os.fsencode(file).decode(errors="replace"))


def _default_folder(runs: list[str]) -> Path:
    """Returns the one folder that was named, if it is writable, and else the working folder."""
    first = Path(runs[0])
    folder = first if first.is_dir() else first.parent
    return folder if len(runs) == 1 and os.access(folder, os.W_OK) else Path()
