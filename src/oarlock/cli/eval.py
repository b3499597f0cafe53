"""Evaluate a run's checkpoint, on any layout."""

import argparse
import functools
import os
from typing import TYPE_CHECKING

from oarlock.cli.arguments import add_nproc, add_step, add_subject, subject_and_overrides
from oarlock.errors import InputError
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.engine.stored.saved_run import Choice


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "RUN", "a run folder")
    add_nproc(parser)
    add_step(parser)
    parser.add_argument(
        "--follow", action="store_true", help="go on to each new checkpoint, until the run's last"
    )
    parser.add_argument("--json", action="store_true", help="print only the record, as JSON")


def run(arguments: argparse.Namespace) -> None:
    from oarlock.engine.stored.saved_run import SavedRun
    from oarlock.launch.job import launch

    folder, overrides = subject_and_overrides(arguments)
    saved = SavedRun(folder)
    settings = saved.settings(overrides)
    if settings.data.validation is None:
        raise InputError(f"{folder} has no data.validation. Give one in an override.")
    work = functools.partial(
        _evaluate, folder, settings, arguments.step, arguments.follow, arguments.json
    )
    launch(work, settings, arguments.nproc)


def _evaluate(folder: str, settings: Settings, step: "Choice", follow: bool, as_json: bool) -> None:
    import logging

    from oarlock.engine.inference.evaluation import evaluations
    from oarlock.engine.stored.saved_run import SavedRun
    from oarlock.tracking.recorder import messages_to, to_json
    from oarlock.tracking.terminal import Terminal, results_only, summary

    is_main = os.environ.get("RANK", "0") == "0"
    with (
        results_only() as show,
        messages_to(Terminal(stderr=True) if is_main else logging.NullHandler()),
    ):
        for record in evaluations(SavedRun(folder), settings, step, follow):
            if is_main:
                show(to_json(record) if as_json else f"step {record['step']}  {summary(record)}")
