"""Arguments that several commands take."""

import argparse
from pathlib import Path

from oarlock.errors import InputError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def add_subject(parser: argparse.ArgumentParser, name: str, meaning: str) -> None:
    parser.add_argument("subject", metavar=name, help=meaning)
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="settings, as in optimizer.lr=1e-4",
    )


def subject_and_overrides(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """Overrides may come before the file or folder too."""
    words = [arguments.subject, *arguments.overrides]
    subject = next((word for word in words if "=" not in word or Path(word).exists()), None)
    if subject is None:
        raise InputError(f"'{words[0]}' is an override. Name what it applies to as well.")
    words.remove(subject)
    return subject, words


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
