"""The arguments that several commands take, and the functions that interpret them.

Most commands take a *target*, which is a settings file, a recipe or a run folder, and any number of
*overrides* of its settings, such as `optimizer.lr=1e-4`.
"""

import argparse
import os
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.output import echo
from oarlock.errors import InputError
from oarlock.settings import Settings, load_settings
from oarlock.settings.ds_config import fit_batch_to_ranks
from oarlock.settings.paths import check_reachable
from oarlock.settings.reading.sources import recipe_names


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    """Adds the `key=value` arguments."""
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="settings, as in optimizer.lr=1e-4",
    )
    # `-M` is accepted in front of overrides, and does nothing. It takes no values itself, so that
    # all overrides stay in the order in which they were typed.
    parser.add_argument("-M", action="store_true", help="optional, before overrides")


def add_run_folder(parser: argparse.ArgumentParser, help_text: str = "a run folder") -> None:
    """Adds a target that is a run folder, and the overrides."""
    parser.add_argument("target", metavar="RUN", help=help_text)
    _add_overrides(parser)


def _add_target(parser: argparse.ArgumentParser, help_text: str) -> None:
    """Adds a target that may also be given with `-c`, and the overrides."""
    parser.add_argument("target", metavar="TARGET", nargs="?", help=help_text)
    parser.add_argument(
        "-c", "--config", action="append", metavar="FILE", help="another way to give TARGET"
    )
    _add_overrides(parser)


def add_data_target(parser: argparse.ArgumentParser) -> None:
    """Adds the target and the overrides of a command that needs only a run's data."""
    _add_target(parser, "a settings file, a recipe or a run folder")


def add_training_target(parser: argparse.ArgumentParser, trains: bool = False) -> None:
    """Adds the target, the overrides and the output flags of `train`.

    `check` and `plan` write no folder and have no progress bar. They accept the flags all the same,
    so that a command line for `train` works for them too. Only `train` passes `trains=True`, and
    without it the help says that the flags have no effect.
    """
    _add_target(parser, f"a YAML, JSON or HOCON file, or a recipe: {', '.join(recipe_names())}")
    ignored = "accepted as for train, with no effect"
    parser.add_argument(
        "-o",
        "--out",
        type=values.local_path,
        metavar="DIR",
        help="the run folder (default: runs/<target's name>)" if trains else ignored,
    )
    parser.add_argument(
        "--no-progress-bar",
        "--no_pbar",
        action="store_true",
        help="short for log.progress_bar=false" if trains else ignored,
    )


def add_nproc(
    parser: argparse.ArgumentParser, default: str = "what the mesh needs, else every GPU, else 1"
) -> None:
    """Adds `--nproc`. `default` is how the help describes its default."""
    parser.add_argument(
        "--nproc",
        type=values.process_count,
        metavar="N",
        help=f"ranks to start here (default: {default})",
    )


def add_step(parser: argparse.ArgumentParser) -> None:
    """Adds `--step`, which chooses one of a run's checkpoints."""
    parser.add_argument(
        "--step",
        type=values.step_choice,
        metavar="N",
        help="which checkpoint: its step, best or last (default: last)",
    )


def split_target_and_overrides(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """Returns the target and the overrides, which may come both before and after the target."""
    words = [word for word in (arguments.target, *arguments.overrides) if word is not None]
    config_files = getattr(arguments, "config", None)
    if config_files:
        if len(config_files) > 1:
            raise InputError("-c is given twice. To stack files, name one in the other's extends.")
        target = config_files[0]
    else:
        target = _find_target(words)
        words.remove(target)
    check_reachable(target)
    if getattr(arguments, "no_progress_bar", False):
        words.append("log.progress_bar=false")
    return target, words


def _find_target(words: list[str]) -> str:
    """Returns the first word that is not an override. A path that exists may contain a `=`."""
    for word in words:
        if "=" not in word or os.path.exists(word):  # noqa: PTH110
            return word
    if words:
        raise InputError(f"'{words[0]}' is an override. Name what it applies to as well.")
    raise InputError(f"Name a settings file, or a recipe: {', '.join(recipe_names())}.")


def load_data_settings(arguments: argparse.Namespace) -> Settings:
    """Loads the settings that the arguments of `add_data_target` name."""
    target, overrides = split_target_and_overrides(arguments)
    saved = Path(target, "config.yaml")
    return load_settings(saved if os.path.isfile(saved) else target, overrides)  # noqa: PTH113


def translate_ds_config(settings: Settings, ranks: int, as_json: bool) -> list[str]:
    """Prints the translation of a DeepSpeed config, and returns its batch sizes as overrides.

    DeepSpeed's batch size may depend on the number of ranks, so it is worked out for `ranks` ranks.
    A command that tries several layouts adds the returned overrides, so that every layout has the
    same batch. With `as_json`, the translation is printed to standard error.
    """
    if settings.ds_config is None:
        return []
    from oarlock.distributed.layout import Layout

    fit_batch_to_ranks(settings, Layout.fit(settings.mesh, ranks).data_ranks)
    echo(f"{settings.ds_config}\n", stderr=as_json)
    overrides = [f"batch.size={settings.batch.size}"]
    if settings.batch.micro:
        overrides.append(f"batch.micro={settings.batch.micro}")
    return overrides
