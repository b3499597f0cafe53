"""Reads files of star graphs, one on each line."""

import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import oarlock
from oarlock.recipes.stargraph.graphs import Nodes
from oarlock.recipes.stargraph.notation import Line
from oarlock.text import read_lines


def _checked(text: str, like: Line | None) -> Line:
    line = Line.parse(text)
    if line.written != line.path:
        written, right = (",".join(map(str, path)) for path in (line.written, line.path))
        found = f"the path is {written:.60}" if written else "it has no path after an '='"
        raise oarlock.InputError(f"{found}, but the edges give {right}")
    if like and (len(line.edges), len(line.path)) != (len(like.edges), len(like.path)):
        raise oarlock.InputError(
            f"it has {len(line.edges)} edges and a path of {len(line.path)} nodes, but the first "
            f"graph has {len(like.edges)} and {len(like.path)}. All must be of one size"
        )
    return line


def read_graphs(paths: Iterable[Path]) -> list[tuple[Nodes, Nodes]]:
    """For each file, its edges as `[graphs, edges, 2]` and its paths as `[graphs, nodes]`."""
    first, found = None, []
    for path in paths:
        nodes = array.array("q")
        for number, text in enumerate(read_lines(path), 1):
            if not text.strip():
                continue
            try:
                line = _checked(text, first)
            except oarlock.InputError as error:
                raise oarlock.InputError(f"{path}, line {number}: {error}.") from None
            first = first or line
            nodes.extend([*(node for edge in line.edges for node in edge), *line.path])
        if not nodes or first is None:
            raise oarlock.InputError(f"{path} holds no graphs.")
        rows = np.array(nodes, np.int64).reshape(-1, 2 * len(first.edges) + len(first.path))
        edges, answers = np.split(rows, [2 * len(first.edges)], 1)
        found.append((edges.reshape(len(rows), -1, 2), answers))
    return found
