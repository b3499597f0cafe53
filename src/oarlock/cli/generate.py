"""Continue a prompt, with a run's model or a pretrained one."""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.cli.arguments import add_nproc, add_step, add_subject, positive, subject_and_overrides
from oarlock.errors import InputError
from oarlock.settings import Settings, load_settings
from oarlock.settings.layers import recipe_names
from oarlock.settings.paths import is_hub_name

if TYPE_CHECKING:
    from oarlock.engine.stored.saved_run import Choice

_OPTIONS: dict[str, dict[str, Any]] = {
    "tokens": {"type": positive, "metavar": "N", "help": "the most tokens in a sample"},
    "temperature": {"type": float, "metavar": "T", "help": "0 is greedy"},
    "top_k": {"type": positive, "metavar": "K", "help": "choose among the K likeliest tokens"},
    "top_p": {"type": float, "metavar": "P", "help": "choose among the likeliest that sum to P"},
    "seed": {"type": int, "metavar": "N", "help": "decides the draws"},
    "samples": {"type": positive, "metavar": "N", "help": "how many to generate"},
    "chat": {"action": argparse.BooleanOptionalAction, "help": "use the chat template"},
    "system": {"metavar": "TEXT", "help": "a chat's system message"},
    "goal": {"metavar": "TEXT", "help": "the text to end with"},
    "mode": {"metavar": "NAME", "help": "one of the task's ways to generate"},
    "reverse": {"action": "store_true", "help": "generate backwards"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "RUN", "a run folder, a hub name, an export, or settings with init_from")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to start from")
    add_step(parser)
    add_nproc(parser, "what the mesh needs, else 1")
    parser.add_argument("--json", action="store_true", help="print each sample as a line of JSON")
    parser.add_argument("--to", type=Path, metavar="FILE", help="write those lines to a new file")
    group = parser.add_argument_group("options, for a task whose generate method names them")
    for name, how in _OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), default=None, **how)
    group.add_argument(
        "--with", action="append", dest="others", metavar="NAME=VALUE", help="any other option"
    )


def run(arguments: argparse.Namespace) -> None:
    from oarlock.launch.job import launch
    from oarlock.mesh import Layout

    subject, overrides = subject_and_overrides(arguments)
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    for other in arguments.others or ():
        name, equals, value = other.partition("=")
        if not equals:
            raise InputError(f"--with {other}: write NAME=VALUE.")
        options[name.replace("-", "_")] = value
    if arguments.to and os.environ.get("RANK", "0") == "0" and arguments.to.exists():
        raise InputError(f"{arguments.to} exists. Choose another name, or delete it.")
    folder, settings = _run_and_settings(subject, overrides)
    if folder is None and arguments.step is not None:
        raise InputError(f"--step needs a run folder, and {subject} is none.")
    given = arguments.step, arguments.prompt, options, arguments.json, arguments.to
    ranks = arguments.nproc or ("RANK" not in os.environ and Layout.ranks_needed(settings.mesh))
    launch(functools.partial(_generate, folder, settings, *given), settings, ranks or None)


def _run_and_settings(subject: str, overrides: list[str]) -> tuple[str | None, Settings]:
    from oarlock.engine.stored.saved_run import SavedRun

    path, is_run = Path(subject), SavedRun.is_at(subject)
    if not is_run and (is_hub_name(subject, Path.cwd()) or (path / "config.json").is_file()):
        return None, load_settings(
            "lm-pretrained", overrides, {"init_from": subject, "model.length": None}
        )
    if is_run or not (path.is_file() or subject in recipe_names()):
        return subject, SavedRun(subject).settings(overrides)
    settings = load_settings(subject, overrides)
    if settings.init_from is None:
        raise InputError(f"{subject} has no weights. Name a run folder, or add init_from=...")
    return None, settings


def _generate(
    folder: str | None,
    settings: Settings,
    step: "Choice",
    prompt: str,
    options: Mapping[str, Any],
    as_json: bool,
    to: Path | None,
) -> None:
    import logging

    from oarlock.engine.inference.generating import generations
    from oarlock.engine.stored.saved_run import SavedRun
    from oarlock.tracking.recorder import messages_to, to_json
    from oarlock.tracking.terminal import Terminal, printable, results_only

    is_main, on_terminal = os.environ.get("RANK", "0") == "0", sys.stdout.isatty()
    with (
        contextlib.suppress(BrokenPipeError),  # The reader has had enough.
        results_only() as show,
        messages_to(Terminal(stderr=True) if is_main else logging.NullHandler()),
    ):
        gap, has_streamed = "", False
        for item in generations(
            SavedRun(folder) if folder else None, settings, step, prompt, options
        ):
            is_piece = isinstance(item, str)
            if is_main and not as_json:
                text = item if isinstance(item, str) else "" if has_streamed else item["text"]
                show(gap + (printable(text) if on_terminal else text), end="" if is_piece else "\n")
                gap, has_streamed = "" if is_piece else "\n", is_piece
            if is_main and not isinstance(item, str):
                if as_json:
                    show(to_json(item))
                if to is not None:
                    _append(to, to_json(item))


def _append(file: Path, line: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8") as opened:
            print(line, file=opened)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error}") from None
