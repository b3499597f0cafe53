"""Serve a job's data to trainers on other machines."""

import argparse
import os
import signal
import sys

from oarlock.cli import values
from oarlock.cli.arguments import add_data_target, data_settings
from oarlock.cli.output import messages
from oarlock.settings.schema.readers import DEFAULT_PORT, TOKEN_VARIABLE


def configure(parser: argparse.ArgumentParser) -> None:
    add_data_target(parser)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help=f"where to listen (default: 127.0.0.1). Any but loopback needs ${TOKEN_VARIABLE}",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        metavar="N",
        help=f"the port. 0 takes a free one (default: {DEFAULT_PORT})",
    )
    parser.add_argument(
        "--workers",
        type=values.processes,
        metavar="N",
        help="processes that load (default: one per core)",
    )
    parser.add_argument(
        "--certificate",
        type=values.existing_file,
        metavar="FILE",
        help="turns on TLS, with this certificate as PEM",
    )
    parser.add_argument(
        "--key", type=values.existing_file, metavar="FILE", help="the certificate's private key"
    )


def run(arguments: argparse.Namespace) -> None:
    settings = data_settings(arguments)

    from oarlock.readers.endpoint import Endpoint

    listening = Endpoint(arguments.host, arguments.port, arguments.certificate, arguments.key)

    from oarlock.launch.reader import serve_reader

    os.environ.update(RANK="0", WORLD_SIZE="1")  # Under srun, each task is a reader of its own.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    with messages():
        serve_reader(settings, listening, arguments.workers)


def _stop(number: int, _: object) -> None:
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_DFL)  # A second one ends it at once.
    sys.exit(128 + number)
