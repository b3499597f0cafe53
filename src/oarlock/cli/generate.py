"""Continue a prompt, with a run's model or a pretrained one."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.cli import values
from oarlock.cli.arguments import add_nproc, add_run_folder, add_step, split_target_and_overrides
from oarlock.cli.output import is_first_rank, results_printer, show_logs
from oarlock.errors import InputError
from oarlock.settings import Settings, load_settings
from oarlock.settings.paths import is_hub_name
from oarlock.settings.reading.sources import recipe_names

if TYPE_CHECKING:
    from oarlock.checkpoint.saved_run import StepChoice

# What a task generates: a piece of a sample's text, or the sample's *record*. That is a dict with
# the full `text` and any other fields, and it marks the end of the sample.
_Item = str | Mapping[str, Any]

# The flags that are passed on to the task's `generate` method, with their `add_argument` keywords.
_OPTIONS: dict[str, dict[str, Any]] = {
    "tokens": {"type": values.positive_int, "metavar": "N", "help": "the most tokens in a sample"},
    "temperature": {"type": float, "metavar": "T", "help": "divides the logits. 0 is greedy"},
    "top_k": {
        "type": values.positive_int,
        "metavar": "K",
        "help": "choose among the K likeliest tokens",
    },
    "top_p": {"type": float, "metavar": "P", "help": "choose among the likeliest that sum to P"},
    "seed": {"type": values.int_between(0, 2**63 - 1), "metavar": "N", "help": "decides the draws"},
    "samples": {"type": values.positive_int, "metavar": "N", "help": "how many to generate"},
    "chat": {"action": argparse.BooleanOptionalAction, "help": "use the chat template"},
    "system": {"type": values.utf8_text, "metavar": "TEXT", "help": "a chat's system message"},
    "goal": {"type": values.utf8_text, "metavar": "TEXT", "help": "the text to end with"},
    "mode": {"metavar": "NAME", "help": "one of the task's ways to generate"},
    "reverse": {"action": "store_true", "help": "generate backwards"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock generate`."""
    add_run_folder(parser, "a run folder, a hub name, an export, or settings with init_from")
    parser.add_argument(
        "--prompt", type=values.utf8_text, default="", metavar="TEXT", help="the text to start from"
    )
    add_step(parser)
    add_nproc(parser, "what the mesh needs, else 1")
    parser.add_argument("--json", action="store_true", help="print each sample as a line of JSON")
    parser.add_argument(
        "--to", type=values.local_path, metavar="FILE", help="write those lines to a new file"
    )
    group = parser.add_argument_group("options, for a task whose generate method names them")
    for name, keywords in _OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), default=None, **keywords)
    group.add_argument(
        "--with",
        type=_parse_extra_option,
        action="append",
        dest="others",
        metavar="NAME=VALUE",
        help="any other option",
    )


def run(arguments: argparse.Namespace) -> None:
    """Finds the model's settings, and starts the ranks that generate."""
    target, overrides = split_target_and_overrides(arguments)
    flags = {name: getattr(arguments, name) for name in _OPTIONS}
    options = {name: value for name, value in flags.items() if value is not None}
    options.update(arguments.others or ())
    if arguments.to and is_first_rank() and arguments.to.exists():
        raise InputError(f"{arguments.to} exists. Choose another name, or delete it.")

    from oarlock.distributed.layout import Layout
    from oarlock.launch.job import launch

    folder, settings = _resolve_target(target, overrides)
    if folder is None and arguments.step is not None:
        raise InputError(f"--step needs a run folder, and {target} is none.")
    ranks = arguments.nproc
    if ranks is None and "RANK" not in os.environ:  # With RANK set, a launcher started the ranks.
        ranks = Layout.ranks_needed(settings.mesh)
    work = functools.partial(
        _generate,
        folder,
        settings,
        arguments.step,
        arguments.prompt,
        options,
        arguments.json,
        arguments.to,
    )
    launch(work, settings, ranks)


def _parse_extra_option(text: str) -> tuple[str, object]:
    """Parses `--with NAME=VALUE`. If there is also a flag `--NAME`, its parser checks the value."""
    name, equals, value = values.utf8_text(text).partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not '{text}'")
    name = name.replace("-", "_")
    parse = _OPTIONS.get(name, {}).get("type", str)
    # A float stays text here. It is converted later, by the annotation in the task's `generate`.
    return name, value if parse is float else parse(value)


def _resolve_target(target: str, overrides: list[str]) -> tuple[str | None, Settings]:
    """Returns the run folder, or None if the weights are pretrained ones, and the settings.

    The target is a run, a Hugging Face model by its name or its folder, or else a settings file or
    a recipe that has `init_from`.
    """
    from oarlock.checkpoint.saved_run import SavedRun

    path = Path(target)
    is_run = SavedRun.exists_at(target)
    if not is_run and (is_hub_name(target, Path.cwd()) or (path / "config.json").is_file()):
        pretrained = {"init_from": target, "model.length": None}
        return None, load_settings("lm-pretrained", overrides, pretrained)
    # A target that is neither a file nor a recipe is taken for a run. If it is not one, `SavedRun`
    # raises the error.
    if is_run or not (path.is_file() or target in recipe_names()):
        return target, SavedRun(target).settings(overrides)
    settings = load_settings(target, overrides)
    if settings.init_from is None:
        raise InputError(f"{target} has no weights. Name a run folder, or add init_from=...")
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
    """Runs on every rank. The first rank prints the samples, and writes their records to `to`."""
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.inference.generate import generate
    from oarlock.tracking.metrics_file import to_json
    from oarlock.tracking.terminal import replace_control_characters

    # Generated text must not be able to control a terminal. A pipe or a file gets it unchanged.
    as_text = replace_control_characters if sys.stdout.isatty() else str
    with results_printer() as print_result, show_logs(stderr=True):
        items = generate(SavedRun(folder) if folder else None, settings, step, prompt, options)
        if not as_json:
            items = _write_while_iterating(items, lambda text: print_result(as_text(text), end=""))
        for item in items:
            if isinstance(item, str):
                continue
            line = to_json(item)
            if as_json:
                print_result(line)
            if to is not None and is_first_rank():
                _append_line(to, line)


def _write_while_iterating(items: Iterable[_Item], write: Callable[[str], None]) -> Iterator[_Item]:
    """Yields the items, and writes their text meanwhile, with an empty line between samples.

    If a task streams no pieces for a sample, the `text` of its record is written.
    """
    separator = ""
    has_streamed = False
    for item in items:
        if isinstance(item, str):
            write(separator + item)
            separator = ""
            has_streamed = True
        else:
            text = "" if has_streamed else item["text"]
            write(separator + text + "\n")
            separator = "\n"
            has_streamed = False
        yield item


def _append_line(file: Path, line: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8", errors="backslashreplace") as opened:
            print(line, file=opened)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error}") from None
