"""Print the samples of a step, without training up to it."""

import argparse
import json

from oarlock.cli import values
from oarlock.cli.arguments import add_data_target, data_settings
from oarlock.cli.output import messages, results


def configure(parser: argparse.ArgumentParser) -> None:
    add_data_target(parser)
    parser.add_argument(
        "--step", type=values.positive, default=1, metavar="N", help="which step (default: 1)"
    )
    parser.add_argument("--json", action="store_true", help="print only the samples, as JSON")


def run(arguments: argparse.Namespace) -> None:
    settings = data_settings(arguments)

    from oarlock.engine.building.data_only import open_data, samples_of_step
    from oarlock.tracking.terminal import replace_control_characters

    with results() as show, messages(stderr=True):
        samples = samples_of_step(open_data(settings), arguments.step)
        if arguments.json:
            show(json.dumps({"step": arguments.step, "samples": list(samples)}))
            return
        for sample in samples:
            place = ", ".join(f"{name} {value}" for name, value in sample.items() if name != "text")
            show(
                replace_control_characters(f"--- step {arguments.step}, {place}\n{sample['text']}")
            )
