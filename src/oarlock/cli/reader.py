"""Serve a job's data to trainers on other machines."""

import argparse
import os
import signal
import sys
from pathlib import Path

from oarlock.cli.arguments import add_subject, positive, subject_and_overrides
from oarlock.settings import load_settings
from oarlock.settings.readers import PORT, TOKEN


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "TARGET", "a settings file, a recipe or a run folder")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help=f"where to listen (default: 127.0.0.1). Any but loopback needs ${TOKEN}",
    )
    parser.add_argument(
        "--port", type=int, default=PORT, metavar="N", help=f"0 takes a free one (default: {PORT})"
    )
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="processes that load (default: one per core)"
    )
    parser.add_argument("--certificate", type=Path, metavar="FILE", help="for TLS, as PEM")
    parser.add_argument("--key", type=Path, metavar="FILE", help="the certificate's private key")


def run(arguments: argparse.Namespace) -> None:
    target, overrides = subject_and_overrides(arguments)
    saved = Path(target, "config.yaml")
    settings = load_settings(saved if saved.is_file() else target, overrides)

    from oarlock.data.remote.listening import Listening

    listening = Listening(arguments.host, arguments.port, arguments.certificate, arguments.key)

    from oarlock.launch.serving import serve
    from oarlock.tracking.recorder import messages_to
    from oarlock.tracking.terminal import Terminal

    os.environ.update(RANK="0", WORLD_SIZE="1")  # Under srun, each task is a reader of its own.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    with messages_to(Terminal()):
        serve(settings, listening, arguments.workers)


def _stop(number: int, _: object) -> None:
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_DFL)  # A second one ends it at once.
    sys.exit(128 + number)
