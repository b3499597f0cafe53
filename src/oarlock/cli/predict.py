"""Run a checkpoint over a dataset, on any layout, and write each sample's output."""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.cli import values
from oarlock.cli.arguments import add_nproc, add_run, add_step, split_target_and_overrides
from oarlock.cli.output import messages
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.checkpoint.saved_run import StepChoice


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--to", type=values.path, required=True, metavar="PATH", help="a .parquet or .jsonl file"
    )
    add_nproc(parser)
    add_step(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file, and resume nothing"
    )


def run(arguments: argparse.Namespace) -> None:
    folder, overrides = split_target_and_overrides(arguments)

    from oarlock.checkpoint.saved_run import SavedRun, prepare_to_predict
    from oarlock.launch.job import launch

    settings = SavedRun(folder).settings(["evaluate.samples=null", "data.share=false", *overrides])
    prepare_to_predict(settings)
    to = arguments.to.absolute()
    work = functools.partial(_predict, folder, settings, arguments.step, to, arguments.overwrite)
    launch(work, settings, arguments.nproc)


def _predict(
    folder: str, settings: Settings, step: "StepChoice", to: Path, overwrite: bool
) -> None:
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.inference.predict import predict

    with messages():
        predict(SavedRun(folder), settings, step, to, overwrite)
