"""Arguments that several commands take."""

import argparse
import os
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.output import say
from oarlock.errors import InputError
from oarlock.settings import Settings, load_settings
from oarlock.settings.ds_config import fit_batch_to_ranks
from oarlock.settings.paths import check_reachable
from oarlock.settings.reading.sources import recipe_names


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="settings, as in optimizer.lr=1e-4",
    )
    # It takes nothing itself, so that all overrides stay in the order in which they were typed.
    parser.add_argument("-M", action="store_true", help="optional, before overrides")


def add_run(parser: argparse.ArgumentParser, meaning: str = "a run folder") -> None:
    parser.add_argument("subject", metavar="RUN", help=meaning)
    _add_overrides(parser)


def _add_target(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("subject", metavar="TARGET", nargs="?", help=meaning)
    parser.add_argument(
        "-c", "--config", action="append", metavar="FILE", help="another way to give TARGET"
    )
    _add_overrides(parser)


def add_data_target(parser: argparse.ArgumentParser) -> None:
    _add_target(parser, "a settings file, a recipe or a run folder")


def add_training_target(parser: argparse.ArgumentParser, trains: bool = False) -> None:
    """Only `train` writes a folder or has a bar, but its command line should serve the others."""
    _add_target(parser, f"a YAML, JSON or HOCON file, or a recipe: {', '.join(recipe_names())}")
    idle = "accepted as for train, with no effect"
    parser.add_argument(
        *("-o", "--out"),
        type=values.path,
        metavar="DIR",
        help="the run folder (default: runs/<target's name>)" if trains else idle,
    )
    parser.add_argument(
        *("--no-progress-bar", "--no_pbar"),
        action="store_true",
        help="short for log.progress_bar=false" if trains else idle,
    )


def add_nproc(
    parser: argparse.ArgumentParser, default: str = "what the mesh needs, else every GPU, else 1"
) -> None:
    parser.add_argument(
        "--nproc",
        type=values.processes,
        metavar="N",
        help=f"ranks to start here (default: {default})",
    )


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        type=values.step,
        metavar="N",
        help="which checkpoint: its step, best or last (default: last)",
    )


def split_target_and_overrides(arguments: argparse.Namespace) -> tuple[str, list[str]]:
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
    check_reachable(subject)
    return subject, words + ["log.progress_bar=false"] * getattr(arguments, "no_progress_bar", 0)


def data_settings(arguments: argparse.Namespace) -> Settings:
    """Those that the arguments of `add_data_target` name."""
    target, overrides = split_target_and_overrides(arguments)
    saved = Path(target, "config.yaml")
    return load_settings(saved if os.path.isfile(saved) else target, overrides)  # noqa: PTH113


def translated_batch(settings: Settings, ranks: int, is_json: bool) -> list[str]:
    """Prints what a `ds_config` means on these ranks, and returns its batch as overrides.

    A command that tries several layouts adds those, so that each layout has the same batch.
    """
    if settings.ds_config is None:
        return []
    from oarlock.distributed.layout import Layout

    fit_batch_to_ranks(settings, Layout.fit(settings.mesh, ranks).data_ranks)
    say(f"{settings.ds_config}\n", stderr=is_json)
    micro = [f"batch.micro={settings.batch.micro}"] if settings.batch.micro else []
    return [f"batch.size={settings.batch.size}", *micro]
