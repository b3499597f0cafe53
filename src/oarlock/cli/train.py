"""Train from a settings file or a built-in recipe."""

import argparse
import functools
from pathlib import Path

from oarlock.cli.arguments import add_nproc, add_subject, subject_and_overrides
from oarlock.settings import Settings, load_settings
from oarlock.settings.layers import default_folder, recipe_names


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "TARGET", f"a YAML or JSON file, or a recipe: {', '.join(recipe_names())}")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: runs/<target's name>)"
    )
    add_nproc(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="delete the run in the folder, and start anew"
    )


def run(arguments: argparse.Namespace) -> None:
    target, overrides = subject_and_overrides(arguments)
    settings = load_settings(target, overrides)
    out = arguments.out or default_folder(target)

    from oarlock.launch.job import launch

    launch(functools.partial(_train, settings, out, arguments.overwrite), settings, arguments.nproc)


def _train(settings: Settings, out: Path, overwrite: bool) -> None:
    from oarlock.engine.run import Run

    Run(settings, out, overwrite).finish()
