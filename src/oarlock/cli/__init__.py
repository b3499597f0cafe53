"""The `oarlock` command.

Each subcommand is a module of this package, with three parts:

- Its docstring is the command's help, word for word. So it is one sentence, written for users.
- `add_arguments(parser)` declares its arguments.
- `run(arguments)` does the work, and may return an exit status.

Only the module of the command that runs is imported. It imports PyTorch late, inside `run`, so that
`--help` and mistakes in the settings are answered at once.

`arguments.py` has the arguments that commands share, `values.py` parses the values of flags, and
`output.py` prints.
"""

import argparse
import ast
import gc
import importlib
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, TracebackType
from typing import NoReturn

from oarlock.cli.output import echo, reopen_closed_streams
from oarlock.engine.garbage import pause_gc_for_imports
from oarlock.errors import InputError, OarlockError, closest_name, is_users_code, suggest
from oarlock.secrets import redact

COMMANDS = (
    "train",
    "check",
    "plan",
    "report",
    "eval",
    "predict",
    "generate",
    "neighbours",
    "export",
    "prepare",
    "samples",
    "reader",
    "convert",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default that of this process, and returns its exit status.

    Oarlock's own errors are printed as one message. Any other exception keeps its traceback, from
    the first frame in the user's code on.
    """
    reopen_closed_streams()
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        return _run_command(_extract_local_rank(arguments))
    except OarlockError as error:
        echo(f"Error: {error}", stderr=True)
        return error.exit_status
    except KeyboardInterrupt:
        echo("Interrupted.", stderr=True)
        return 128 + signal.SIGINT
    except Exception as error:
        error.__traceback__ = _first_user_frame(error.__traceback__) or error.__traceback__
        formatted = "".join(traceback.format_exception(error))
        redacted = redact(formatted)
        if redacted == formatted:
            raise
        echo(redacted, end="", stderr=True)  # Python itself would print the secrets.
        return 1
    finally:
        # `pause_gc_for_imports` has frozen objects, which hides them from the garbage collector.
        # They may hold on to the user's objects, such as files that have yet to be flushed.
        gc.unfreeze()


def build_parser(name: str) -> argparse.ArgumentParser:
    """Imports a command, and returns the parser of its arguments."""
    command = _import_command(name)
    parser = _Parser(f"oarlock {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    return parser


class _Parser(argparse.ArgumentParser):
    """A parser that raises `InputError`, so that its errors are reported like all others."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        echo("", end="")  # This flushes the help, and copes with a pipe that has been closed.
        super().exit(status, message)


def _run_command(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        _handle_top_level_flag(arguments[0] if arguments else "--help")
    name, *rest = arguments
    parser = build_parser(name)
    parsed, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        _reject_unknown_arguments(parser, unknown, takes_overrides="overrides" in parsed)
    try:
        Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder has been deleted. Change to another.") from None
    return _import_command(name).run(parsed) or 0


def _import_command(name: str) -> ModuleType:
    if name not in COMMANDS:
        raise InputError(f"'{name}' is not a command. {suggest(name, COMMANDS)}")
    with pause_gc_for_imports():
        return importlib.import_module(f"{__name__}.{name}")


def _handle_top_level_flag(flag: str) -> NoReturn:
    """Prints the help or the version, or refuses any other flag that stands before the command."""
    from importlib.metadata import version

    parser = _Parser("oarlock", description="Train any PyTorch model, from a laptop to a cluster.")
    parser.add_argument("--version", action="version", version=f"oarlock {version('oarlock')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        # Parsing a module for its docstring is much faster than importing it.
        source = Path(__file__).with_name(f"{name}.py").read_bytes()
        commands.add_parser(name, help=ast.get_docstring(ast.parse(source)))
    parser.parse_known_args([flag])
    parser.error(f"The command comes first, before {flag}")


def _reject_unknown_arguments(
    parser: argparse.ArgumentParser, unknown: list[str], takes_overrides: bool
) -> NoReturn:
    """Raises an error about the first unknown flag, or if there is none, the first extra word."""
    flags = [word for word in unknown if word.startswith("-")]
    if not flags:
        parser.error(f"'{unknown[0]}' is one argument too many")
    flag, _, _ = flags[0].partition("=")
    # argparse has no public list of a parser's flags, but its help shows them all.
    known_flags = re.findall(r"(?<=[ \[])--[\w-]+", parser.format_help())
    similar_flag = closest_name(flag, known_flags, cutoff=0.8)
    if similar_flag:
        raise InputError(f"{flag} is not a flag of {parser.prog}. Did you mean {similar_flag}?")
    if takes_overrides:
        parser.error(f"{flag} is not a flag. A setting is written {flag.lstrip('-')}=VALUE")
    parser.error(f"{flag} is not a flag")


def _extract_local_rank(arguments: Sequence[str]) -> list[str]:
    """Moves a `--local_rank` flag into the variable `LOCAL_RANK`, and returns the other arguments.

    DeepSpeed's launcher and `torch.distributed.launch` add that flag, even before the command.
    """
    others = []
    words = iter(arguments)
    for word in words:
        match = re.fullmatch(r"--local[-_]rank(?:=(.*))?", word)
        if match is None:
            others.append(word)
            continue
        value = next(words, "") if match[1] is None else match[1]
        if value.isdecimal():  # -1 means that there is no launcher.
            os.environ.setdefault("LOCAL_RANK", value)
    return others


def _first_user_frame(trace: TracebackType | None) -> TracebackType | None:
    """Skips the frames that lead up to the user's code, since they say nothing about the fault."""
    while trace and not is_users_code(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace
