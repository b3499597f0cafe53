"""Run a checkpoint over a dataset, on any layout, and write each sample's output."""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.cli import values
from oarlock.cli.arguments import add_nproc, add_run_folder, add_step, split_target_and_overrides
from oarlock.cli.output import show_logs
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.checkpoint.saved_run import StepChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock predict`."""
    add_run_folder(parser)
    parser.add_argument(
        "--to",
        type=values.local_path,
        required=True,
        metavar="PATH",
        help="a .parquet or .jsonl file",
    )
    add_nproc(parser)
    add_step(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file, and resume nothing"
    )


def run(arguments: argparse.Namespace) -> None:
    """Loads the run's settings, and starts the ranks that predict."""
    folder, overrides = split_target_and_overrides(arguments)

    from oarlock.checkpoint.saved_run import SavedRun, prepare_to_predict
    from oarlock.launch.job import launch

    # These come first, so that the user's own overrides win.
    defaults = ["evaluate.samples=null", "data.share=false"]
    settings = SavedRun(folder).settings([*defaults, *overrides])
    prepare_to_predict(settings)
    to = arguments.to.absolute()
    work = functools.partial(_predict, folder, settings, arguments.step, to, arguments.overwrite)
    launch(work, settings, arguments.nproc)


def _predict(
    folder: str, settings: Settings, step: "StepChoice", to: Path, overwrite: bool
) -> None:
    """Runs on every rank."""
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.inference.predict import predict

    with show_logs():
        predict(SavedRun(folder), settings, step, to, overwrite)
