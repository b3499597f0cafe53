"""Download, tokenise and check a run's data ahead of time."""

import argparse

from oarlock.cli.arguments import add_data_target, data_settings
from oarlock.cli.output import messages, say


def configure(parser: argparse.ArgumentParser) -> None:
    add_data_target(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = data_settings(arguments)

    from oarlock.data.fingerprint import compute_fingerprint
    from oarlock.engine.building.data_only import open_data

    with messages():
        source = open_data(settings).train_loader.source
        if verify := getattr(source.dataset, "verify", None):
            verify()
        compute_fingerprint(source)  # It notes the checksums of the files.
    epoch = "" if source.size is None else f": {source.size:,} samples in an epoch"
    say(f"The data is ready{epoch}.")
