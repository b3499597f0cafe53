"""Groups the training edges into questions with all of their answers, for K-vs-all training.

Every edge answers two questions: which target goes with its source and relation, and which source
goes with its target and relation. Many edges share a question, and one softmax over all entities
then serves them all.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.graph.datasets import preparation
from oarlock.graph.datasets.columns import FIELDS
from oarlock.graph.datasets.ranges import expand_ranges


class QuestionIndex:
    """The questions that a graph's training edges answer. They are found once, into the cache."""

    def __init__(self, edges_folder: Path) -> None:
        self._edges_folder = edges_folder
        key = ["questions 1", edges_folder.name]
        self._folder = oarlock.cached("Grouping the edges", key, [], self._build)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the arrays, so that a data worker maps the files itself."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def __len__(self) -> int:
        return len(self._arrays["questions"])

    def batch(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """Returns the questions at these indices.

        `lhs`, `rel` and `rhs` are as for edges, with -1 at the end that is asked for. `answers`
        is a sparse matrix with a row for each question, whose values are the answers' table rows.
        """
        chosen = np.asarray(indices, np.int64)
        columns = torch.from_numpy(self._arrays["questions"].take(chosen, axis=0).T.copy())
        bounds = self._arrays["bounds"]
        owners, positions = expand_ranges(bounds[chosen], bounds[chosen + 1])
        answers = torch.sparse_coo_tensor(
            torch.from_numpy(np.stack([owners, positions])),
            torch.from_numpy(self._arrays["answers"][positions]),
            (len(chosen), len(self._arrays["answers"])),
            device="cpu",
            check_invariants=False,
            is_coalesced=True,
        )
        return {**dict(zip(FIELDS, columns, strict=True)), "answers": answers}

    @functools.cached_property
    def _arrays(self) -> dict[str, NDArray[np.int64]]:
        return {file.stem: np.asarray(np.load(file, "r")) for file in self._folder.glob("*.npy")}

    def _build(self, folder: Path, advance: Callable[[int], None]) -> None:
        """Saves the questions, and their answers. Those of question `n` start at `bounds[n]`."""
        edges = preparation.map_edges(self._edges_folder, "train")
        asked = np.concatenate([edges, edges])
        asked[: len(edges), 0] = -1
        asked[len(edges) :, 2] = -1
        order = np.lexsort(asked.T[::-1])
        asked = asked[order]
        starts = np.flatnonzero(np.r_[True, (asked[1:] != asked[:-1]).any(1)])
        np.save(folder / "questions.npy", asked[starts])
        np.save(folder / "bounds.npy", np.r_[starts, len(asked)])
        np.save(folder / "answers.npy", np.concatenate([edges[:, 0], edges[:, 2]])[order])
