"""Evaluate a run's checkpoint, on any layout."""

import argparse
import functools
from typing import TYPE_CHECKING

from oarlock.cli.arguments import add_nproc, add_run, add_step, split_target_and_overrides
from oarlock.cli.output import messages, results
from oarlock.errors import InputError
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.checkpoint.saved_run import StepChoice


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_nproc(parser)
    add_step(parser)
    parser.add_argument(
        "--follow", action="store_true", help="go on to each new checkpoint, until the run's last"
    )
    parser.add_argument("--json", action="store_true", help="print only the record, as JSON")


def run(arguments: argparse.Namespace) -> None:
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
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.inference.evaluate import evaluate_checkpoints
    from oarlock.tracking.run_logger import to_json
    from oarlock.tracking.terminal import format_record

    with results() as show, messages(stderr=True):
        for record in evaluate_checkpoints(SavedRun(folder), settings, step, follow):
            show(to_json(record) if as_json else f"step {record['step']}  {format_record(record)}")
