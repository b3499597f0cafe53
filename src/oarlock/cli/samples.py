"""Print the samples of a step, without training up to it."""

import argparse
import json

from oarlock.cli import values
from oarlock.cli.arguments import add_data_target, load_data_settings
from oarlock.cli.output import results_printer, show_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock samples`."""
    add_data_target(parser)
    parser.add_argument(
        "--step", type=values.positive_int, default=1, metavar="N", help="which step (default: 1)"
    )
    parser.add_argument("--json", action="store_true", help="print only the samples, as JSON")


def run(arguments: argparse.Namespace) -> None:
    """Prints each sample of the step, under a line that says where in the data it is."""
    settings = load_data_settings(arguments)

    from oarlock.engine.building.data_only import open_data, samples_of_step
    from oarlock.tracking.terminal import replace_control_characters

    with results_printer() as print_result, show_logs(stderr=True):
        samples = samples_of_step(open_data(settings), arguments.step)
        if arguments.json:
            print_result(json.dumps({"step": arguments.step, "samples": list(samples)}))
            return
        for sample in samples:
            fields = [f"{name} {value}" for name, value in sample.items() if name != "text"]
            heading = f"--- step {arguments.step}, {', '.join(fields)}"
            print_result(replace_control_characters(f"{heading}\n{sample['text']}"))
