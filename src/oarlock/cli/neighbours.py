"""List entities' nearest neighbours under a relation, from a run of graph embeddings."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.cli import values
from oarlock.cli.arguments import add_step
from oarlock.cli.output import echo, results_printer
from oarlock.errors import InputError

if TYPE_CHECKING:
    from oarlock.graph import Edges
    from oarlock.graph.retrieval.retriever import Neighbour


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock neighbours`."""
    parser.add_argument(
        "folder", type=values.path_or_url, metavar="RUN", help="a run folder, or its checkpoints"
    )
    parser.add_argument(
        "entity",
        type=values.utf8_text,
        nargs="?",
        metavar="ENTITY",
        help="an id, as in the edges' files",
    )
    parser.add_argument(
        "--from",
        dest="file",
        type=values.existing_file,
        metavar="FILE",
        help="take the entities from a file with one id on each line",
    )
    parser.add_argument("--all", action="store_true", help="take every entity")
    parser.add_argument(
        "--recall",
        choices=["validation", "test"],
        help="print the recall at 10, 20 and 50 on the run's held-out edges",
    )
    parser.add_argument(
        "--relation", type=values.utf8_text, metavar="NAME", help="needed if the graph has several"
    )
    parser.add_argument(
        "--top", type=values.positive_int, metavar="K", help="how many to list (default: 10)"
    )
    parser.add_argument(
        "--reverse", action="store_true", help="take the entity as a target, and list sources"
    )
    parser.add_argument(
        "--similar", action="store_true", help="list entities of the same type, by their cosine"
    )
    parser.add_argument(
        "--type",
        type=values.utf8_text,
        metavar="NAME",
        help="the type for --similar, if the graph has several",
    )
    parser.add_argument("--new", action="store_true", help="leave out the known edges")
    parser.add_argument(
        "--edges",
        type=values.path_or_url,
        metavar="PATH",
        help="the known edges to leave out, if they are not the run's training edges",
    )
    parser.add_argument(
        "--index", metavar="SPEC", help="search a FAISS index, such as Flat, PQ16 or IVF1024,PQ16"
    )
    parser.add_argument(
        "--probes",
        type=values.positive_int,
        metavar="N",
        help="how many lists of an IVF index to look at (default: 32)",
    )
    parser.add_argument(
        "--clusters",
        type=values.positive_int,
        metavar="N",
        help="retrieve by mixture embeddings over this many clusters",
    )
    parser.add_argument(
        "--components",
        type=values.positive_int,
        metavar="N",
        help="the most clusters in one entity's mixture (default: 5)",
    )
    add_step(parser)
    parser.add_argument("--json", action="store_true", help="print only the results, as JSON")


def run(arguments: argparse.Namespace) -> None:
    """Prints each entity's neighbours with their scores, the best first, or else the recall."""
    _check_arguments(arguments)
    entities = _read_ids(arguments.file) if arguments.file else [arguments.entity]

    from oarlock.graph import HeldOut, Retriever

    known = None
    if arguments.new or arguments.edges or arguments.clusters or arguments.recall:
        known = _open_edges(arguments.folder, arguments.edges)
    held_out = None
    if arguments.recall:
        own = _open_edges(arguments.folder, None) if arguments.edges or known is None else known
        held_out = HeldOut(own.graph, arguments.recall, filtered=False)
    retriever = Retriever(
        arguments.folder,
        arguments.relation,
        reverse=arguments.reverse,
        similar=arguments.type or arguments.similar,
        step=arguments.step,
        index=arguments.index,
        probes=arguments.probes,
        known=known,
        clusters=arguments.clusters,
        components=arguments.components,
    )
    top = arguments.top or 10
    if held_out is not None:
        _print_recall(retriever.recall(held_out), arguments.json)
    elif arguments.all:
        _print_lists(retriever.search_all(top), arguments.json)
    elif arguments.entity is not None:
        _print_one_list(retriever.search(entities, top)[0], arguments.json)
    else:
        _print_lists(zip(entities, retriever.search(entities, top), strict=True), arguments.json)


def _check_arguments(arguments: argparse.Namespace) -> None:
    choices = (arguments.entity is not None, arguments.file, arguments.all, arguments.recall)
    if sum(map(bool, choices)) != 1:
        raise InputError("Give either ENTITY, or one of --from FILE, --all and --recall SPLIT.")
    if arguments.type and not arguments.similar:
        raise InputError("--type has no effect without --similar. A relation has its own types.")
    if arguments.top and arguments.recall:
        raise InputError("--top has no effect with --recall, which measures at 10, 20 and 50.")


def _read_ids(file: Path) -> list[str]:
    """Returns the lines of a file that are not empty, without the spaces around them."""
    from oarlock.io.records.streams import read_lines

    ids = [line.strip() for line in read_lines(file) if line.strip()]
    if not ids:
        raise InputError(f"{file} has no ids.")
    return ids


def _open_edges(run: str, path: str | None) -> "Edges":
    """Opens the run's training edges, or else the edges at `path`, which are read as those were."""
    from oarlock.checkpoint.saved_run import SavedRun
    from oarlock.graph import Edges

    data = SavedRun(run).settings([]).data
    block = data.train
    if block is None or block.target() is not Edges:
        raise InputError(f"{run} has no known edges: its data.train is not oarlock.graph:Edges.")
    block.arguments.pop("k_vs_all", None)
    if path is not None:
        block.arguments |= {"path": path, "held_out": 0, "planted": None}
    elif block.arguments.get("path") is None:
        block.arguments["path"] = data.path
    block.check()
    return Edges(**block.resolve_arguments())


def _print_one_list(found: "list[Neighbour]", as_json: bool) -> None:
    if as_json:
        echo(json.dumps({"neighbours": [neighbour._asdict() for neighbour in found]}))
        return
    for neighbour in found:
        echo(f"{neighbour.id}\t{neighbour.score:.4f}")


def _print_lists(lists: "Iterable[tuple[str | int, list[Neighbour]]]", as_json: bool) -> None:
    """Prints a line of JSON for each entity, or a line of text for each of its neighbours."""
    from oarlock.tracking.terminal import replace_control_characters

    with results_printer() as print_result:
        for entity, found in lists:
            if as_json:
                neighbours = [neighbour._asdict() for neighbour in found]
                print_result(json.dumps({"entity": entity, "neighbours": neighbours}))
            elif found:
                lines = (f"{entity}\t{each.id}\t{each.score:.4f}" for each in found)
                print_result(replace_control_characters("\n".join(lines)))


def _print_recall(results: dict[str, dict[str, float]], as_json: bool) -> None:
    if as_json:
        echo(json.dumps(results))
        return
    for kind, figures in results.items():
        recalls = [f"{name} {value:.4f}" for name, value in figures.items() if name != "entities"]
        echo(f"{kind:8} {'  '.join(recalls)}  over {figures['entities']:,} entities")
