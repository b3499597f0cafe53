"""The text form of star graphs: its parser and its tokenizer.

A graph is one line, such as `7,2|4,9|4,7|9,1/4,2=4,7,2`. The edges come first, separated by `|`.
After the `/` stand the source and the goal, and after the `=` the path between them.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import oarlock
from oarlock.recipes.stargraph.graphs import IntArray
from oarlock.text.tokenizers import END_OF_TEXT, Tokenizer

EXAMPLE = "7,2|4,9|4,7|9,1/4,2=4,7,2"
LABEL_DIGITS = 18
"""The most digits that a label may have, so that it fits in 64 bits."""

_SEPARATORS = ("|", "/", "=", END_OF_TEXT)
_NODE = re.compile(rf"\s*[0-9]{{1,{LABEL_DIGITS}}}\s*")


def parse_nodes(text: str, what: str, count: int | None = None) -> list[int]:
    """Parses labels that are separated by commas.

    Args:
        what: What to call the text in an error message.
        count: 2 to demand a pair of labels, or None for any number.
    """
    parts = text.split(",") if text.strip() else []
    if not all(map(_NODE.fullmatch, parts)) or count not in (None, len(parts)):
        wanted = "two whole numbers with a comma" if count else "whole numbers with commas"
        raise oarlock.InputError(f"{what} is {text.strip()!r:.60}, but should be {wanted} between")
    return [int(part) for part in parts]


def format_nodes(nodes: Iterable[int]) -> str:
    """Returns the labels with commas between them, as a line has them."""
    return ",".join(map(str, nodes))


@dataclass(frozen=True)
class GraphLine:
    """A parsed line.

    Attributes:
        edges: Each edge as `[parent, child]`.
        path: The right path from the source to the goal, as worked out from the edges.
        answer: The nodes that the line itself has after its `=`. They may be wrong or incomplete.
    """

    edges: list[list[int]]
    path: list[int]
    answer: list[int]

    @classmethod
    def parse(cls, text: str) -> "GraphLine":
        """Parses a line. The answer may be left out, with or without its `=`."""
        question, _, answer = text.partition("=")
        edge_list, slash, source_and_goal = question.partition("/")
        if not slash:
            raise oarlock.InputError(f"it has no '/' after its edges. A line is like {EXAMPLE}")
        edges = [parse_nodes(edge, "an edge", 2) for edge in edge_list.split("|")]
        source, goal = parse_nodes(source_and_goal, "the source and goal", 2)
        parents = {child: parent for parent, child in edges}
        if len(parents) < len(edges):
            repeated = Counter(child for _, child in edges).most_common(1)[0][0]
            raise oarlock.InputError(f"two edges lead to {repeated}, so it is not a star graph")
        # Walk back from the goal. Each edge is removed once it is used, so a cycle ends the walk.
        path = [goal]
        while path[-1] != source:
            if path[-1] not in parents:
                raise oarlock.InputError(
                    f"no edges lead from the source {source} to the goal {goal}"
                )
            path.append(parents.pop(path[-1]))
        return cls(edges, path[::-1], parse_nodes(answer, "the path"))


class Notation(Tokenizer):
    """A tokenizer with a token for each node label, and for `|`, `/`, `=` and end-of-text.

    Commas have no token. They are dropped when encoding, and put back when decoding.
    """

    def __init__(self, labels: Sequence[int]) -> None:
        self.labels = np.array(labels, np.int64)
        self._words = [*map(str, labels), *_SEPARATORS]
        self._ids = {word: token for token, word in enumerate(self._words)}
        self.size = len(self._words)
        self.end_of_text = len(self._words) - 1

    @classmethod
    def load(cls, folder: Path) -> "Notation":
        """Loads the tokenizer from the `tokenizer.json` in a folder."""
        words = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        return cls([int(word) for word in words if word not in _SEPARATORS])

    def encode(self, text: str) -> IntArray:
        """Returns the token ids of a line, or of a part of one."""
        words = re.findall(r"[0-9]+|[^\s,]", text)
        words = [str(int(word)) if word.isdecimal() else word for word in words]  # 07 is 7.
        for word in words:
            if word not in self._ids:
                raise oarlock.InputError(
                    f"{word} is none of the data's {len(self.labels)} labels, "
                    f"which are from {self.labels[0]} to {self.labels[-1]}."
                )
        return np.array([self._ids[word] for word in words], np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of these tokens, with a comma between neighbouring labels."""
        spaced = " ".join(self._words[token] for token in ids)
        return re.sub(r"(?<=\d) (?=\d)", ",", spaced).replace(" ", "")

    def definition(self) -> str:
        """Returns the tokenizer as the content of a Hugging Face `tokenizer.json`."""
        model = {"type": "WordLevel", "vocab": self._ids, "unk_token": "?"}
        pre_tokenizer = {
            "type": "Split",
            "pattern": {"Regex": "[0-9]+|[|/=]"},
            "behavior": "Removed",
            "invert": True,
        }
        return json.dumps({"version": "1.0", "model": model, "pre_tokenizer": pre_tokenizer})

    def encode_graphs(self, edges: IntArray, paths: IntArray) -> IntArray:
        """Returns the tokens of each graph's whole line, with an end-of-text on either side.

        Args:
            edges: The token ids of the edges' nodes, as `[graphs, edges, 2]`.
            paths: The token ids of the paths' nodes, as `[graphs, nodes]`.
        """
        graphs = len(paths)
        bar, slash, equals, end = (np.full((graphs, 1), self._ids[word]) for word in _SEPARATORS)
        bars = np.broadcast_to(bar[:, None], edges[..., :1].shape)
        edge_list = np.concatenate([edges, bars], 2).reshape(graphs, -1)
        edge_list = edge_list[:, :-1]  # No bar follows the last edge.
        source_and_goal = paths[:, [0, -1]]
        return np.concatenate([end, edge_list, slash, source_and_goal, equals, paths, end], 1)
