"""Continue a prompt, with a run's model or a pretrained one."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.cli import values
from oarlock.cli.arguments import add_nproc, add_run, add_step, split_target_and_overrides
from oarlock.cli.output import is_first_rank, messages, results
from oarlock.errors import InputError
from oarlock.settings import Settings, load_settings
from oarlock.settings.paths import is_hub_name
from oarlock.settings.reading.sources import recipe_names

if TYPE_CHECKING:
    from oarlock.checkpoint.saved_run import StepChoice

# A piece of a sample's text, or the record that ends the sample.
_Item = str | Mapping[str, Any]

_OPTIONS: dict[str, dict[str, Any]] = {
    "tokens": {"type": values.positive, "metavar": "N", "help": "the most tokens in a sample"},
    "temperature": {"type": float, "metavar": "T", "help": "divides the logits. 0 is greedy"},
    "top_k": {
        "type": values.positive,
        "metavar": "K",
        "help": "choose among the K likeliest tokens",
    },
    "top_p": {"type": float, "metavar": "P", "help": "choose among the likeliest that sum to P"},
    "seed": {"type": values.between(0, 2**63 - 1), "metavar": "N", "help": "decides the draws"},
    "samples": {"type": values.positive, "metavar": "N", "help": "how many to generate"},
    "chat": {"action": argparse.BooleanOptionalAction, "help": "use the chat template"},
    "system": {"type": values.utf8, "metavar": "TEXT", "help": "a chat's system message"},
    "goal": {"type": values.utf8, "metavar": "TEXT", "help": "the text to end with"},
    "mode": {"metavar": "NAME", "help": "one of the task's ways to generate"},
    "reverse": {"action": "store_true", "help": "generate backwards"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser, "a run folder, a hub name, an export, or settings with init_from")
    parser.add_argument(
        "--prompt", type=values.utf8, default="", metavar="TEXT", help="the text to start from"
    )
    add_step(parser)
    add_nproc(parser, "what the mesh needs, else 1")
    parser.add_argument("--json", action="store_true", help="print each sample as a line of JSON")
    parser.add_argument(
        "--to", type=values.path, metavar="FILE", help="write those lines to a new file"
    )
    group = parser.add_argument_group("options, for a task whose generate method names them")
    for name, how in _OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), default=None, **how)
    group.add_argument(
        "--with",
        type=_other_option,
        action="append",
        dest="others",
        metavar="NAME=VALUE",
        help="any other option",
    )


def run(arguments: argparse.Namespace) -> None:
    subject, overrides = split_target_and_overrides(arguments)
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    options.update(arguments.others or ())
    if arguments.to and is_first_rank() and arguments.to.exists():
        raise InputError(f"{arguments.to} exists. Choose another name, or delete it.")

    from oarlock.distributed.layout import Layout
    from oarlock.launch.job import launch

    folder, settings = _run_and_settings(subject, overrides)
    if folder is None and arguments.step is not None:
        raise InputError(f"--step needs a run folder, and {subject} is none.")
    given = arguments.step, arguments.prompt, options, arguments.json, arguments.to
    ranks = arguments.nproc or ("RANK" not in os.environ and Layout.ranks_needed(settings.mesh))
    launch(functools.partial(_generate, folder, settings, *given), settings, ranks or None)


def _other_option(text: str) -> tuple[str, Any]:
    name, equals, value = values.utf8(text).partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not '{text}'")
    name = name.replace("-", "_")
    kind = _OPTIONS.get(name, {}).get("type", str)
    return name, value if kind is float else kind(value)


def _run_and_settings(subject: str, overrides: list[str]) -> tuple[str | None, Settings]:
    from oarlock.checkpoint.saved_run import SavedRun

    path = Path(subject)
    is_run = SavedRun.is_at(subject)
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
    step: "StepChoice",
    prompt: str,
    options: Mapping[str, Any],
    as_json: bool,
    to: Path | None,
) -> None:
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.inference.generate import generate
    from oarlock.tracking.run_logger import to_json
    from oarlock.tracking.terminal import replace_control_characters

    as_text = replace_control_characters if sys.stdout.isatty() else str
    with results() as show, messages(stderr=True):
        items = generate(SavedRun(folder) if folder else None, settings, step, prompt, options)
        if not as_json:
            items = _shown(items, lambda text: show(as_text(text), end=""))
        for line in (to_json(item) for item in items if not isinstance(item, str)):
            if as_json:
                show(line)
            if to is not None and is_first_rank():
                _append(to, line)


def _shown(items: Iterable[_Item], write: Callable[[str], None]) -> Iterator[_Item]:
    """Writes the text as it passes, with an empty line between samples."""
    gap = ""
    has_streamed = False
    for item in items:
        if isinstance(item, str):
            write(gap + item)
            gap = ""
            has_streamed = True
        else:
            write(gap + ("" if has_streamed else item["text"]) + "\n")
            gap = "\n"
            has_streamed = False
        yield item


def _append(file: Path, line: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8", errors="backslashreplace") as opened:
            print(line, file=opened)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error}") from None
