"""Print the samples of a step, without training up to it."""

import argparse
import json
from pathlib import Path

from oarlock.cli.arguments import add_subject, positive, subject_and_overrides
from oarlock.settings import load_settings


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "TARGET", "a settings file, a recipe or a run folder")
    parser.add_argument("--step", type=positive, default=1, metavar="N", help="(default: 1)")
    parser.add_argument("--json", action="store_true", help="print only the samples, as JSON")


def run(arguments: argparse.Namespace) -> None:
    target, overrides = subject_and_overrides(arguments)
    saved = Path(target, "config.yaml")
    settings = load_settings(saved if saved.is_file() else target, overrides)

    from oarlock.engine.building.data_only import open_data, samples_of_step
    from oarlock.tracking.recorder import messages_to
    from oarlock.tracking.terminal import Terminal, printable, results_only

    with results_only() as show, messages_to(Terminal(stderr=True)):
        samples = samples_of_step(open_data(settings), arguments.step)
        if arguments.json:
            show(json.dumps({"step": arguments.step, "samples": list(samples)}))
            return
        for sample in samples:
            place = ", ".join(f"{name} {value}" for name, value in sample.items() if name != "text")
            show(printable(f"--- step {arguments.step}, {place}\n{sample['text']}"))
