"""The `oarlock` command."""

import argparse
import ast
import gc
import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from oarlock.engine.garbage import importing
from oarlock.errors import InputError, OarlockError, suggest

# Each is a module here. Only the one that runs is imported.
_COMMANDS = (
    *("train", "check", "plan", "report", "eval", "predict", "generate", "neighbours"),
    *("export", "prepare", "samples", "reader"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(_without_local_rank(sys.argv[1:] if arguments is None else arguments))
    except OarlockError as error:
        from oarlock.tracking.terminal import printable

        print(printable(f"Error: {error}"), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        gc.unfreeze()  # The imports may hold the user's objects, such as files yet to be flushed.


def _without_local_rank(arguments: Sequence[str]) -> list[str]:
    """DeepSpeed's launcher and torch.distributed.launch add that flag, even before the command."""
    kept, words = [], iter(arguments)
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
    if name not in _COMMANDS:
        raise InputError(f"'{name}' is not a command. {suggest(name, _COMMANDS)}")
    with importing():
        command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"oarlock {name}", None, command.__doc__, allow_abbrev=False)
    command.configure(parser)
    return command.run(parser.parse_intermixed_args(rest)) or 0


def _introduce(arguments: list[str]) -> NoReturn:
    """Prints the help or the version, or refuses a flag that stands before the command."""
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="oarlock", description="Train any PyTorch model, from a laptop to a cluster."
    )
    parser.add_argument("--version", action="version", version=f"oarlock {version('oarlock')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        source = Path(__file__).with_name(f"{name}.py").read_bytes()
        commands.add_parser(name, help=ast.get_docstring(ast.parse(source)))
    parser.parse_args(arguments[:1])
    parser.error("the command comes first")
