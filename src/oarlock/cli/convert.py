"""Turn a config of BST, TwHIN, scaling or torch4x into a settings file."""

import argparse
import shlex
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.output import echo
from oarlock.errors import InputError
from oarlock.io.atomic import write_and_sync
from oarlock.settings import load_settings
from oarlock.settings.conversion import convert
from oarlock.settings.paths import absolute_path, check_reachable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock convert`."""
    parser.add_argument(
        "file", type=values.local_path, metavar="FILE", help="the other trainer's config"
    )
    parser.add_argument(
        "changes",
        nargs="*",
        default=[],
        metavar="THEIR_KEY=value",
        help="changes to that config, under its own keys",
    )
    parser.add_argument(
        "--to",
        type=values.local_path,
        required=True,
        metavar="SETTINGS",
        help="the YAML file to write, which must not exist",
    )
    parser.add_argument(
        "--ranks",
        type=values.int_between(1),
        default=1,
        metavar="N",
        help="the other trainer's number of ranks, on which its batch may depend (default: 1)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes the settings file, and prints what has not carried over."""
    destination: Path = arguments.to
    if destination.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--to: the settings are written as YAML, so end {destination} in .yaml.")
    check_reachable(arguments.file)
    folder = Path(absolute_path(str(destination), Path.cwd())).parent
    result = convert(arguments.file, folder, arguments.changes, arguments.ranks)
    try:
        load_settings(keywords=result.settings)
    except InputError as error:
        raise InputError(f"{arguments.file} gives settings that are not valid.\n{error}") from None
    _write_new_file(destination, result.as_yaml())
    recipe = result.settings["extends"]
    echo(f"{destination} has this config of {result.trainer}, on the recipe {recipe}.\n")
    echo(result.report())
    echo(f"\nTo train it: oarlock train {shlex.quote(str(destination))}")


def _write_new_file(path: Path, text: str) -> None:
    """Writes a file that does not exist yet, and leaves none behind if that fails."""
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        path.touch(exist_ok=False)
        try:
            write_and_sync(path, [text.encode(errors="backslashreplace")])
        except OSError:
            path.unlink()
            raise
    except FileExistsError:
        raise InputError(f"{path} exists already. Name another file, or delete it.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
