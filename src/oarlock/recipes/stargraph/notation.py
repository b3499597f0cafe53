"""Lines such as `7,2|4,9|4,7|9,1/4,2=4,7,2`: edges, then a source and a goal, then the path.

Reads files of star graphs, one on each line.
"""

import array
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import oarlock
from oarlock.recipes.stargraph.graphs import Nodes
from oarlock.text import read_lines
from oarlock.text.tokenizers import END_OF_TEXT, Tokenizer

EXAMPLE = "7,2|4,9|4,7|9,1/4,2=4,7,2"
_MARKS = ("|", "/", "=", END_OF_TEXT)
_NODE = re.compile(r"\s*[0-9]{1,18}\s*")


def parse_nodes(text: str, what: str, count: int | None = None) -> list[int]:
    parts = text.split(",") if text.strip() else []
    if not all(map(_NODE.fullmatch, parts)) or count not in (None, len(parts)):
        wanted = "two whole numbers with a comma" if count else "whole numbers with commas"
        raise oarlock.InputError(f"{what} is {text.strip()!r:.60}, but should be {wanted} between")
    return [int(part) for part in parts]


@dataclass(frozen=True)
class GraphLine:
    edges: list[list[int]]
    path: list[int]
    """From the source to the goal, along the edges."""
    answer: list[int]
    """What stands after the `=`."""

    @classmethod
    def parse(cls, text: str) -> "GraphLine":
        """The answer may be left out, with or without its `=`."""
        question, _, answer = text.partition("=")
        listed, slash, ends = question.partition("/")
        if not slash:
            raise oarlock.InputError(f"it has no '/' after its edges. A line is like {EXAMPLE}")
        edges = [parse_nodes(edge, "an edge", 2) for edge in listed.split("|")]
        source, goal = parse_nodes(ends, "the source and goal", 2)
        parents = {child: parent for parent, child in edges}
        if len(parents) < len(edges):
            twice = Counter(child for _, child in edges).most_common(1)[0][0]
            raise oarlock.InputError(f"two edges lead to {twice}, so it is not a star graph")
        path = [goal]
        while path[-1] != source:
            if path[-1] not in parents:
                raise oarlock.InputError(
                    f"no edges lead from the source {source} to the goal {goal}"
                )
            path.append(parents.pop(path[-1]))
        return cls(edges, path[::-1], parse_nodes(answer, "the path"))


class Notation(Tokenizer):
    """A token for each label, and for `|`, `/` and `=`. Commas have none."""

    def __init__(self, labels: Sequence[int]) -> None:
        self.labels = np.array(labels, np.int64)
        self._words = [*map(str, labels), *_MARKS]
        self._ids = {word: number for number, word in enumerate(self._words)}
        self.size = len(self._words)
        self.end_of_text = len(self._words) - 1

    @classmethod
    def load(cls, folder: Path) -> "Notation":
        words = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        return cls([int(word) for word in words if word not in _MARKS])

    def encode(self, text: str) -> Nodes:
        words = [str(int(w)) if w.isdecimal() else w for w in re.findall(r"[0-9]+|[^\s,]", text)]
        if unknown := [word for word in words if word not in self._ids]:
            raise oarlock.InputError(
                f"{unknown[0]} is none of the data's {len(self.labels)} labels, "
                f"which are from {self.labels[0]} to {self.labels[-1]}."
            )
        return np.array([self._ids[word] for word in words], np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        return re.sub(r"(?<=\d) (?=\d)", ",", " ".join(self._words[n] for n in ids)).replace(
            " ", ""
        )

    def definition(self) -> str:
        model = {"type": "WordLevel", "vocab": self._ids, "unk_token": "?"}
        words = {"type": "Split", "pattern": {"Regex": "[0-9]+|[|/=]"}, "behavior": "Removed"}
        return json.dumps(
            {"version": "1.0", "model": model, "pre_tokenizer": words | {"invert": True}}
        )

    def samples(self, edges: Nodes, paths: Nodes) -> Nodes:
        """Whole lines between two end-of-texts, from the ids of their nodes."""
        bar, slash, equals, end = (np.full((len(paths), 1), self._ids[mark]) for mark in _MARKS)
        listed = np.concatenate([edges, np.broadcast_to(bar[:, None], edges[..., :1].shape)], 2)
        listed = listed.reshape(len(paths), -1)[:, :-1]
        return np.concatenate([end, listed, slash, paths[:, [0, -1]], equals, paths, end], 1)


def _checked(text: str, like: GraphLine | None) -> GraphLine:
    line = GraphLine.parse(text)
    if line.answer != line.path:
        written, right = (",".join(map(str, path)) for path in (line.answer, line.path))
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
    first = None
    found = []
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
