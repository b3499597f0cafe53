"""Arguments that several commands take."""

import argparse
import os
import sys
from pathlib import Path

from oarlock.errors import InputError
from oarlock.settings import Settings
from oarlock.settings.ds_config import fit_batch
from oarlock.settings.layers import recipe_names


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def add_subject(parser: argparse.ArgumentParser, name: str, meaning: str) -> None:
    is_target = name == "TARGET"
    parser.add_argument("subject", metavar=name, nargs="?" if is_target else None, help=meaning)
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="settings, as in optimizer.lr=1e-4",
    )
    if is_target:
        parser.add_argument("-c", "--config", action="append", metavar="FILE", help="the TARGET")
    # It takes nothing itself, so that all overrides stay in the order in which they were typed.
    parser.add_argument("-M", action="store_true", help="may stand before overrides")


def add_target(parser: argparse.ArgumentParser, trains: bool = False) -> None:
    """Only `train` writes a folder or has a bar, but its command line should serve the others."""
    recipes = ", ".join(recipe_names())
    add_subject(parser, "TARGET", f"a YAML, JSON or HOCON file, or a recipe: {recipes}")
    parser.add_argument(
        *("-o", "--out"),
        type=Path,
        metavar="DIR",
        help="the run folder (default: runs/<target's name>)" if trains else "only train uses it",
    )
    parser.add_argument(
        *("--no-progress-bar", "--no-progress", "--no_pbar"),
        action="store_true",
        help="short for log.progress_bar=false",
    )


def subject_and_overrides(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """Overrides may come before the file or folder too."""
    words = [word for word in (arguments.subject, *arguments.overrides) if word is not None]
    if files := getattr(arguments, "config", None):
        if len(files) > 1:
            raise InputError("-c is given twice. To stack files, name one in the other's extends.")
        subject = files[0]
    else:
        subject = next((word for word in words if "=" not in word or os.path.exists(word)), None)  # noqa: PTH110
        if subject is None and words:
            raise InputError(f"'{words[0]}' is an override. Name what it applies to as well.")
        if subject is None:
            raise InputError(f"Name a settings file, or a recipe: {', '.join(recipe_names())}.")
        words.remove(subject)
    return subject, words + ["log.progress_bar=false"] * getattr(arguments, "no_progress_bar", 0)


def translated_batch(settings: Settings, data_ranks: int, is_json: bool) -> list[str]:
    """Prints what a `ds_config` means on these ranks, and returns its batch as overrides.

    A command that tries several layouts adds those, so that each layout has the same batch.
    """
    if settings.ds_config is None:
        return []
    from oarlock.tracking.terminal import printable

    fit_batch(settings, data_ranks)
    print(printable(f"{settings.ds_config}\n"), file=sys.stderr if is_json else sys.stdout)
    micro = [f"batch.micro={settings.batch.micro}"] if settings.batch.micro else []
    return [f"batch.size={settings.batch.size}", *micro]


def add_nproc(
    parser: argparse.ArgumentParser, default: str = "what the mesh needs, else every GPU, else 1"
) -> None:
    parser.add_argument(
        "--nproc",
        type=positive,
        metavar="N",
        help=f"ranks to start here (default: {default})",
    )


def add_step(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        return text if text in ("last", "best") else int(text)

    parser.add_argument("--step", type=step, metavar="N", help="a step, 'best' or 'last' (default)")
