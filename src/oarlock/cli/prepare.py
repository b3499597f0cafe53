"""Download, tokenise and check a run's data ahead of time."""

import argparse

from oarlock.cli.arguments import add_subject, subject_and_overrides
from oarlock.settings import load_settings


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "TARGET", "a settings file or a recipe, as for train")


def run(arguments: argparse.Namespace) -> None:
    settings = load_settings(*subject_and_overrides(arguments))

    from oarlock.engine.building.data_only import open_data
    from oarlock.tracking.recorder import messages_to
    from oarlock.tracking.terminal import Terminal

    with messages_to(Terminal()):
        source = open_data(settings).train.source
        if verify := getattr(source.dataset, "verify", None):
            verify()
    epoch = "" if source.size is None else f": {source.size:,} samples in an epoch"
    print(f"The data is ready{epoch}.")
