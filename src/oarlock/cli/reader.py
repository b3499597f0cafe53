"""Serve a job's data to trainers on other machines."""

import argparse
import os
import signal
import sys

from oarlock.cli import values
from oarlock.cli.arguments import add_data_target, load_data_settings
from oarlock.cli.output import show_logs
from oarlock.settings.schema.readers import DEFAULT_PORT, TOKEN_VARIABLE

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock reader`."""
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
        type=values.process_count,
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
    """Serves batches until the process is stopped by a signal."""
    settings = load_data_settings(arguments)

    from oarlock.readers.endpoint import Endpoint

    endpoint = Endpoint(arguments.host, arguments.port, arguments.certificate, arguments.key)

    from oarlock.launch.reader import serve_reader

    # Under srun, each task is a reader of its own, and not one rank of a job.
    os.environ.update(RANK="0", WORLD_SIZE="1")
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, _exit_on_signal)
    with show_logs():
        serve_reader(settings, endpoint, arguments.workers)


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    """Exits in good order. A second signal ends the process at once."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    sys.exit(128 + signal_number)
