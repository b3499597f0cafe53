"""List an entity's nearest neighbours under a relation, from a run of graph embeddings."""

import argparse
import json

from oarlock.cli import values
from oarlock.cli.arguments import add_step
from oarlock.cli.output import echo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock neighbours`."""
    parser.add_argument(
        "folder", type=values.path_or_url, metavar="RUN", help="a run folder, or its checkpoints"
    )
    parser.add_argument(
        "entity", type=values.utf8_text, metavar="ENTITY", help="its id, as in the edges' files"
    )
    parser.add_argument(
        "--relation", type=values.utf8_text, metavar="NAME", help="needed if the graph has several"
    )
    parser.add_argument(
        "--top",
        type=values.positive_int,
        default=10,
        metavar="K",
        help="how many to list (default: 10)",
    )
    parser.add_argument(
        "--reverse", action="store_true", help="take the entity as a target, and list sources"
    )
    add_step(parser)
    parser.add_argument("--json", action="store_true", help="print only the neighbours, as JSON")


def run(arguments: argparse.Namespace) -> None:
    """Prints each neighbour with its score, the best first."""
    from oarlock.graph import neighbours

    nearest = neighbours(
        arguments.folder,
        arguments.entity,
        arguments.relation,
        arguments.top,
        arguments.reverse,
        arguments.step,
    )
    if arguments.json:
        echo(json.dumps({"neighbours": [neighbour._asdict() for neighbour in nearest]}))
    else:
        for neighbour in nearest:
            echo(f"{neighbour.id}\t{neighbour.score:.4f}")
