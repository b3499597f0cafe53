"""Download, tokenise and check a run's data ahead of time."""

import argparse

from oarlock.cli.arguments import add_data_target, load_data_settings
from oarlock.cli.output import echo, show_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock prepare`."""
    add_data_target(parser)


def run(arguments: argparse.Namespace) -> None:
    """Builds the datasets, which fills the cache, and verifies the training data."""
    settings = load_data_settings(arguments)

    from oarlock.data.fingerprint import compute_fingerprint
    from oarlock.engine.building.data_only import open_data

    with show_logs():
        source = open_data(settings).train_loader.source
        verify = getattr(source.dataset, "verify", None)
        if verify:
            verify()
        compute_fingerprint(source)  # This caches the checksums of the files for the run.
    epoch = "" if source.size is None else f": {source.size:,} samples in an epoch"
    echo(f"The data is ready{epoch}.")
