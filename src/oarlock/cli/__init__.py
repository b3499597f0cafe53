"""The `oarlock` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from oarlock.cli import (
    check,
    eval,
    export,
    generate,
    neighbours,
    plan,
    predict,
    prepare,
    reader,
    report,
    samples,
    train,
)
from oarlock.errors import InputError, OarlockError, suggest

_COMMANDS = {
    "train": train,
    "check": check,
    "plan": plan,
    "report": report,
    "eval": eval,
    "predict": predict,
    "generate": generate,
    "neighbours": neighbours,
    "export": export,
    "prepare": prepare,
    "samples": samples,
    "reader": reader,
}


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
    parser = argparse.ArgumentParser(
        prog="oarlock", description="Train any PyTorch model, from a laptop to a cluster."
    )
    parser.add_argument("--version", action="version", version=f"oarlock {version('oarlock')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.configure(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    if not arguments or arguments[0].startswith("-"):
        parser.parse_args(arguments or ["--help"])
    if arguments[0] not in _COMMANDS:
        raise InputError(f"'{arguments[0]}' is not a command. {suggest(arguments[0], _COMMANDS)}")
    # A parser with subcommands cannot take flags among its positional arguments.
    parsed = commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return _COMMANDS[arguments[0]].run(parsed) or 0
