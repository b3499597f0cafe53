"""Run a checkpoint over a dataset, on any layout, and write each sample's output."""

import argparse
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.cli.arguments import add_nproc, add_step, add_subject, subject_and_overrides
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.engine.stored.saved_run import Choice


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "RUN", "a run folder")
    parser.add_argument(
        "--to", type=Path, required=True, metavar="PATH", help="a .parquet or .jsonl file"
    )
    add_nproc(parser)
    add_step(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file, and resume nothing"
    )


def run(arguments: argparse.Namespace) -> None:
    from oarlock.engine.stored.saved_run import SavedRun, prepare_to_predict
    from oarlock.launch.job import launch

    folder, overrides = subject_and_overrides(arguments)
    settings = SavedRun(folder).settings(["evaluate.samples=null", "data.share=false", *overrides])
    prepare_to_predict(settings)
    to = arguments.to.expanduser().absolute()
    work = functools.partial(_predict, folder, settings, arguments.step, to, arguments.overwrite)
    launch(work, settings, arguments.nproc)


def _predict(folder: str, settings: Settings, step: "Choice", to: Path, overwrite: bool) -> None:
    import logging

    from oarlock.engine.inference.predicting import predict
    from oarlock.engine.stored.saved_run import SavedRun
    from oarlock.tracking.recorder import messages_to
    from oarlock.tracking.terminal import Terminal

    is_main = os.environ.get("RANK", "0") == "0"
    with messages_to(Terminal() if is_main else logging.NullHandler()):
        predict(SavedRun(folder), settings, step, to, overwrite)
