"""The `oarlock` command."""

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

from oarlock.cli.output import open_closed_streams, say
from oarlock.engine.garbage import pause_gc_for_imports
from oarlock.errors import InputError, OarlockError, closest_name, is_users_code, suggest
from oarlock.secrets import redact

# Each is a module here. Only the one that runs is imported.
COMMANDS = (
    *("train", "check", "plan", "report", "eval", "predict", "generate", "neighbours"),
    *("export", "prepare", "samples", "reader"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    open_closed_streams()
    try:
        return _run(_without_local_rank(sys.argv[1:] if arguments is None else arguments))
    except OarlockError as error:
        say(f"Error: {error}", stderr=True)
        return error.exit_status
    except KeyboardInterrupt:
        say("Interrupted.", stderr=True)
        return 128 + signal.SIGINT
    except Exception as error:
        error.__traceback__ = _from_users_code(error.__traceback__) or error.__traceback__
        story = "".join(traceback.format_exception(error))
        if redact(story) == story:
            raise
        say(redact(story), end="", stderr=True)
        return 1
    finally:
        gc.unfreeze()  # The imports may hold the user's objects, such as files yet to be flushed.


def build_parser(name: str) -> argparse.ArgumentParser:
    command = _command(name)
    parser = _Parser(f"oarlock {name}", description=command.__doc__, allow_abbrev=False)
    command.configure(parser)
    return parser


def _command(name: str) -> ModuleType:
    if name not in COMMANDS:
        raise InputError(f"'{name}' is not a command. {suggest(name, COMMANDS)}")
    with pause_gc_for_imports():
        return importlib.import_module(f"{__name__}.{name}")


class _Parser(argparse.ArgumentParser):
    """Its mistakes are reported as all others are."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        say("", end="")  # The help may be left in the buffer of a closed pipe.
        super().exit(status, message)


def _from_users_code(trace: TracebackType | None) -> TracebackType | None:
    """The engine's frames above the user's own say nothing about the fault."""
    while trace and not is_users_code(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace


def _without_local_rank(arguments: Sequence[str]) -> list[str]:
    """DeepSpeed's launcher and torch.distributed.launch add that flag, even before the command."""
    kept = []
    words = iter(arguments)
    for word in words:
        if found := re.fullmatch(r"--local[-_]rank(?:=(.*))?", word):
            number = next(words, "") if found[1] is None else found[1]
            if number.isdecimal():  # -1 stands for no launcher.
                os.environ.setdefault("LOCAL_RANK", number)
        else:
            kept.append(word)
    return kept


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        _introduce(arguments or ["--help"])
    name, *rest = arguments
    parser = build_parser(name)
    given, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        _refuse(parser, next((word for word in unknown if word.startswith("-")), unknown[0]))
    try:
        Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder has been deleted. Change to another.") from None
    return _command(name).run(given) or 0


def _refuse(parser: argparse.ArgumentParser, word: str) -> NoReturn:
    if not word.startswith("-"):
        parser.error(f"'{word}' is one argument too many")
    flag = word.partition("=")[0]
    usage = parser.format_help()
    hint = closest_name(flag, re.findall(r"(?<=[ \[])--[\w-]+", usage), cutoff=0.8)
    if hint:
        raise InputError(f"{flag} is not a flag of {parser.prog}. Did you mean {hint}?")
    advice = f". A setting is written {flag.lstrip('-')}=VALUE" * ("key=value" in usage)
    parser.error(f"{flag} is not a flag{advice}")


def _introduce(arguments: list[str]) -> NoReturn:
    """Prints the help or the version, or refuses a flag that stands before the command."""
    from importlib.metadata import version

    parser = _Parser("oarlock", description="Train any PyTorch model, from a laptop to a cluster.")
    parser.add_argument("--version", action="version", version=f"oarlock {version('oarlock')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        source = Path(__file__).with_name(f"{name}.py").read_bytes()
        commands.add_parser(name, help=ast.get_docstring(ast.parse(source)))
    parser.parse_known_args(arguments[:1])
    parser.error(f"The command comes first, before {arguments[0]}")
