"""Random star graphs, each a function of its number, made many at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import oarlock

Nodes = NDArray[np.int64]

_MOST_ATTEMPTS = 2000
_MOST_LABELS = 1_000_000


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's hash. Unlike a generator's stream, it can be read at any place."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _permutations(keys: NDArray[np.uint64], size: int) -> Nodes:
    return _mixed(np.add.outer(_mixed(keys), np.arange(size, dtype=np.uint64))).argsort(1)


def is_held_out(edges: Nodes, share: float) -> NDArray[np.bool_]:
    """Decided by the set of edges alone, so no order of them and no goal is in both splits."""
    ends = edges.astype(np.uint64)
    digests = _mixed(_mixed(_mixed(ends[..., 0]) + ends[..., 1]).sum(1))
    return digests / 2.0**64 < share


@dataclass(frozen=True)
class Stars:
    """G(arms, path_length), with nodes that have distinct labels from 0 to below `labels`."""

    arms: int
    path_length: int
    labels: int

    def __post_init__(self) -> None:
        if self.arms < 1 or self.path_length < 2:
            raise oarlock.InputError(
                "A star graph needs 1 arm or more, and paths of 2 nodes or more."
            )
        if self.labels > _MOST_LABELS:
            raise oarlock.InputError(f"labels is {self.labels:,}. The limit is {_MOST_LABELS:,}.")
        if self.labels < 1 + self.edges:
            raise oarlock.InputError(
                f"G({self.arms},{self.path_length}) has {1 + self.edges} nodes, "
                f"so {self.labels} labels are too few."
            )

    @property
    def edges(self) -> int:
        return self.arms * (self.path_length - 1)

    def _any(self, keys: NDArray[np.uint64]) -> tuple[Nodes, Nodes]:
        nodes = _permutations(keys, self.labels)[:, : 1 + self.edges]
        beyond = np.arange(1, 1 + self.edges).reshape(self.arms, -1)
        paths = np.pad(beyond, ((0, 0), (1, 0)))
        edges = np.stack([paths[:, :-1], beyond], -1).reshape(-1, 2)
        shuffled = edges[_permutations(~keys, self.edges)]
        # The labels are random, so the first arm is as good a goal as any.
        return np.take_along_axis(nodes[:, None], shuffled, 2), nodes[:, paths[0]]

    def draw(self, numbers: Nodes, seed: int, held_out: bool, share: float) -> tuple[Nodes, Nodes]:
        """`[graphs, edges, 2]` and `[graphs, path_length]`: of the held `share`, or the rest."""
        keys = _mixed(numbers.astype(np.uint64) + _mixed(np.array([seed], np.uint64)))
        edges, paths = self._any(keys)
        wrong = np.arange(len(keys))
        for _ in range(_MOST_ATTEMPTS):
            wrong = wrong[is_held_out(edges[wrong], share) != held_out]
            if not len(wrong):
                return edges, paths
            keys[wrong] = _mixed(keys[wrong])
            edges[wrong], paths[wrong] = self._any(keys[wrong])
        raise oarlock.InputError(
            f"There are too few graphs on {self.labels} labels to hold out {share:g} of them. "
            "Raise labels, or move held_out towards 0.5."
        )
