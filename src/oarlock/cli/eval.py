"""Evaluate a run's checkpoint, on any layout."""

import argparse
import functools
from typing import TYPE_CHECKING

from oarlock.cli.arguments import add_nproc, add_run_folder, add_step, split_target_and_overrides
from oarlock.cli.output import results_printer, show_logs
from oarlock.errors import InputError
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.checkpoint.saved_run import StepChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock eval`."""
    add_run_folder(parser)
    add_nproc(parser)
    add_step(parser)
    parser.add_argument(
        "--follow", action="store_true", help="go on to each new checkpoint, until the run's last"
    )
    parser.add_argument("--json", action="store_true", help="print only the record, as JSON")


def run(arguments: argparse.Namespace) -> None:
    """Loads the run's settings, and starts the ranks that evaluate it."""
    folder, overrides = split_target_and_overrides(arguments)

    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.launch.job import launch

    settings = SavedRun(folder).settings(overrides)
    if settings.data.validation is None:
        raise InputError(f"{folder} has no data.validation. Give one in an override.")
    work = functools.partial(
        _evaluate, folder, settings, arguments.step, arguments.follow, arguments.json
    )
    launch(work, settings, arguments.nproc)


def _evaluate(
    folder: str, settings: Settings, step: "StepChoice", follow: bool, as_json: bool
) -> None:
    """Runs on every rank. Rank 0 prints the metrics of each checkpoint that is evaluated."""
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.inference.evaluate import evaluate_checkpoints
    from oarlock.tracking.metrics_file import to_json
    from oarlock.tracking.terminal import format_record

    with results_printer() as print_result, show_logs(stderr=True):
        for record in evaluate_checkpoints(SavedRun(folder), settings, step, follow):
            if as_json:
                print_result(to_json(record))
            else:
                name = record["split"].partition("/")[2]
                parts = [f"step {record['step']}", name, format_record(record)]
                print_result("  ".join(filter(None, parts)))
