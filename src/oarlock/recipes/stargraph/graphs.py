"""Generates random star graphs, many at a time.

A graph is a pure function of its index and a seed: all of its randomness comes from hashing those.
So the dataset needs no storage and no state, and any rank can make any sample.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import oarlock

IntArray = NDArray[np.int64]

_MAX_ATTEMPTS = 2000
_MAX_LABELS = 1_000_000


def _splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hashes each value. Unlike a random generator's stream, a hash can be read at any index."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _permutations(keys: NDArray[np.uint64], size: int) -> IntArray:
    """Returns a random permutation of `range(size)` for each key, as `[keys, size]`."""
    counters = np.add.outer(_splitmix64(keys), np.arange(size, dtype=np.uint64))
    return _splitmix64(counters).argsort(1)


def is_held_out(edges: IntArray, share: float) -> NDArray[np.bool_]:
    """Returns whether each graph is for validation, as a fraction `share` of all graphs are.

    `edges` is `[graphs, edges, 2]`. A hash of a graph's set of edges decides, so a training graph
    never turns up in validation with its edges in another order, or with another goal.
    """
    nodes = edges.astype(np.uint64)
    edge_hashes = _splitmix64(_splitmix64(nodes[..., 0]) + nodes[..., 1])
    graph_hashes = _splitmix64(edge_hashes.sum(1))
    return graph_hashes / 2.0**64 < share


@dataclass(frozen=True)
class StarGraphGenerator:
    """Generates graphs G(arms, path_length), whose nodes have distinct labels below `labels`."""

    arms: int
    path_length: int
    labels: int

    def __post_init__(self) -> None:
        if self.arms < 1 or self.path_length < 2:
            raise oarlock.InputError(
                "A star graph needs 1 arm or more, and paths of 2 nodes or more."
            )
        if self.labels > _MAX_LABELS:
            raise oarlock.InputError(f"labels is {self.labels:,}. The limit is {_MAX_LABELS:,}.")
        if self.labels < 1 + self.edge_count:
            raise oarlock.InputError(
                f"G({self.arms},{self.path_length}) has {1 + self.edge_count} nodes, "
                f"so {self.labels} labels are too few."
            )

    @property
    def edge_count(self) -> int:
        """The number of edges in each graph, which is one less than its number of nodes."""
        return self.arms * (self.path_length - 1)

    def generate(
        self, indices: IntArray, seed: int, is_validation: bool, held_out: float
    ) -> tuple[IntArray, IntArray]:
        """Returns the edges as `[graphs, edges, 2]` and the paths as `[graphs, path_length]`.

        A share `held_out` of all possible graphs is for validation. A graph that falls in the wrong
        split is drawn again.
        """
        keys = _splitmix64(indices.astype(np.uint64) + _splitmix64(np.array([seed], np.uint64)))
        edges, paths = self._graphs_for_keys(keys)
        rejected = np.arange(len(keys))
        for _ in range(_MAX_ATTEMPTS):
            rejected = rejected[is_held_out(edges[rejected], held_out) != is_validation]
            if not len(rejected):
                return edges, paths
            keys[rejected] = _splitmix64(keys[rejected])
            edges[rejected], paths[rejected] = self._graphs_for_keys(keys[rejected])
        raise oarlock.InputError(
            f"There are too few graphs on {self.labels} labels to hold out {held_out:g} of them. "
            "Raise labels, or move held_out towards 0.5."
        )

    def _graphs_for_keys(self, keys: NDArray[np.uint64]) -> tuple[IntArray, IntArray]:
        """Returns the edges and the path of one graph for each key, of either split."""
        labels = _permutations(keys, self.labels)[:, : 1 + self.edge_count]
        # Before labelling, node 0 is the source, and the other nodes are numbered arm by arm.
        arm_nodes = np.arange(1, 1 + self.edge_count).reshape(self.arms, -1)
        paths = np.pad(arm_nodes, ((0, 0), (1, 0)))
        edges = np.stack([paths[:, :-1], arm_nodes], -1).reshape(-1, 2)
        shuffled_edges = edges[_permutations(~keys, self.edge_count)]
        # The labels are random, so the first arm is as good a goal as any.
        return np.take_along_axis(labels[:, None], shuffled_edges, 2), labels[:, paths[0]]
