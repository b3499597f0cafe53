"""The datasets of a graph: `Edges` for training, and `HeldOut` for evaluation.

Both memory-map the files that `preparation` writes, and return a whole batch of edges at a time.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.graph.datasets import preparation
from oarlock.graph.datasets.columns import FIELDS, EdgeFileOptions
from oarlock.graph.datasets.numbering import EdgeArray
from oarlock.graph.datasets.planted import PlantedGraph
from oarlock.graph.datasets.questions import QuestionIndex
from oarlock.graph.datasets.ranges import expand_ranges
from oarlock.graph.schema import DeclaredSchema, Graph

log = logging.getLogger(__name__)

_END_COLUMNS = {"lhs": 0, "rhs": 2}  # Where each end is in an `EdgeArray`.


class EdgeSplit:
    """One split of a prepared graph, as a dataset whose batches have `lhs`, `rel` and `rhs`."""

    def __init__(self, graph: Graph, split: str) -> None:
        if graph.folder is None:
            raise oarlock.InputError("graph has no edges. Give ${facts.graph}.")
        self.graph = graph
        self._folder = graph.folder
        self._split = split

    @functools.cached_property
    def _edges(self) -> EdgeArray:
        return preparation.map_edges(self._folder, self._split)

    def blocks(self) -> Iterator[EdgeArray]:
        """Yields all the edges, as arrays with the columns `lhs`, `rel` and `rhs`.

        An entity that has no row is -1, which happens only in held-out edges.
        """
        return preparation.read_edge_blocks(self._folder, self._split)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the cached properties, so that a data worker maps the files itself."""
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    def __len__(self) -> int:
        return len(self._edges)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """Returns the batch of the edges at these indices."""
        edges = self._edges.take(np.asarray(indices, np.int64), axis=0)
        return dict(zip(FIELDS, torch.from_numpy(edges.T.copy()), strict=True))

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """Returns an edge as a line of text. `oarlock samples` prints this."""
        relation = self.graph.relations[int(sample["rel"])]
        ids = self.graph.ids()

        def describe_entity(entity_type: str, row: int) -> str:
            if row < 0:
                return f"{entity_type} ?"
            return f"{entity_type} {ids[entity_type].at(row) if ids else row}"

        lhs = describe_entity(relation.lhs, int(sample["lhs"]))
        rhs = describe_entity(relation.rhs, int(sample["rhs"]))
        return f"{lhs}\t{relation.name}\t{rhs}"


class Edges(EdgeSplit):
    """The dataset of a graph's training edges.

    Args:
        path: A file, a folder or a glob of edges, which may be an fsspec URL. Without it, a graph
            is generated.
        entities: The entity types, or the number of rows of each. By default they are the types
            that `relations` names, or else there is a single type.
        relations: Each relation as `{name, lhs, rhs}`. By default the files name the relations.
        columns: The header's names for the source, any relation, and the target. With
            `header=False`, it lists what every column is, as in `[lhs, rhs, rel, time]`.
        header: Whether text files have a header. By default that is worked out from the file.
        ids: `rows` if the files give each entity as its row in the embedding table, or `text` if
            they give names. By default, numbers in Parquet are rows, and everything else is text.
        encoding: The encoding of text files that are not UTF-8.
        held_out: The fraction of the edges that is set aside for validation, up to 10,000 edges.
            It is used only if the files have no validation or test edges.
        planted: The fields of `PlantedGraph`, for a generated graph.
        k_vs_all: Whether a sample is a question, such as which targets go with a source and a
            relation, together with all of its answers. Otherwise a sample is one edge.

    Attributes:
        facts: Publishes the `Graph`, which the model and `HeldOut` take as `${facts.graph}`.
        fingerprint: A hash of the edges, by which a resumed run can tell that they changed.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        entities: dict[str, int | None] | list[str] | None = None,
        relations: list[dict[str, Any]] | None = None,
        columns: list[str] | None = None,
        header: bool | None = None,
        ids: Literal["rows", "text"] | None = None,
        encoding: str | None = None,
        held_out: float = 0.02,
        planted: dict[str, int | float] | None = None,
        k_vs_all: bool = False,
    ) -> None:
        if not 0 <= held_out < 1:
            raise oarlock.InputError(f"held_out is {held_out}. Give a share from 0 to below 1.")
        if path is None:
            file_arguments = (entities, relations, columns, header, ids, encoding)
            if any(argument is not None for argument in file_arguments):
                raise oarlock.InputError("data.path is missing: say where the edges are.")
            graph = preparation.prepare_planted(_parse_planted(planted or {}), held_out)
        elif planted:
            raise oarlock.InputError("planted has no effect, because data.path gives the edges.")
        else:
            declared = DeclaredSchema.from_settings(entities, relations)
            options = EdgeFileOptions(columns, header, ids, encoding)
            options.check()
            graph = preparation.prepare_files(path, declared, options, held_out)
        super().__init__(graph, "train")
        sizes = ", ".join(f"{name} {rows:,}" for name, rows in graph.entities.items())
        edge_count = f"{len(self._edges):,}"
        log.info("Graph   edges %s; relations %d; %s", edge_count, len(graph.relations), sizes)
        self._questions = QuestionIndex(self._folder) if k_vs_all else None
        self.facts = {"graph": graph}
        self.fingerprint = preparation.read_training_digest(self._folder)
        if k_vs_all:
            self.fingerprint += " as questions"

    def __len__(self) -> int:
        return len(self._edges if self._questions is None else self._questions)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """Returns the batch of the edges at these indices, or with `k_vs_all` of the questions."""
        if self._questions is None:
            return super().__getitems__(indices)
        return self._questions.batch(indices)


def _parse_planted(settings: Mapping[str, Any]) -> PlantedGraph:
    for name, value in settings.items():
        if name not in PlantedGraph._fields:
            known = ", ".join(PlantedGraph._fields)
            raise oarlock.InputError(f"planted has {known}, but no {name}.")
        is_valid = (0 <= value <= 1) if name == "noise" else (type(value) is int and value > 0)
        if not is_valid:
            raise oarlock.InputError(f"planted.{name} cannot be {value}.")
    return PlantedGraph(**settings)


class HeldOut(EdgeSplit):
    """The dataset of a graph's validation or test edges.

    Each edge poses two questions: which source, and which target, completes it. A question may have
    other true answers in any split, and filtered ranking must not count those against the model.
    So one pass over all edges builds an index of the true answers, which is kept in the cache.

    Beside `lhs`, `rel` and `rhs`, a batch has:

        unseen                 Whether the edge has an entity that is in no training edge.
        other_lhs, other_rhs   Only if `filtered`. Each row of these `[pairs, 2]` tensors is the
                               index of an edge in the batch, and another source (or target) that
                               would also make that edge true.
        candidates             The argument `candidates`, only if some entity type has more entities
                               than that.

    Args:
        graph: The graph that `Edges` publishes.
        split: The split to read. If there are no validation edges, the test edges stand in.
        candidates: If given, each end is ranked among at most this many entities of its type.
        filtered: Whether ranking ignores the other true answers.
    """

    def __init__(
        self,
        graph: Graph,
        split: Literal["validation", "test"] = "validation",
        candidates: int | None = None,
        filtered: bool = True,
    ) -> None:
        super().__init__(graph, split)
        if split == "validation" and not len(preparation.map_edges(self._folder, split)):
            self._split = "test"
        if not len(self):
            raise oarlock.InputError(
                f"There are no {split} edges. Put a file such as {split}.txt beside the training "
                "ones, or train without evaluation: data.validation=null."
            )
        if self._split != split:
            log.warning("There are no validation edges, so the test edges stand in for them.")
        if candidates is not None and candidates < 1:
            raise oarlock.InputError(f"candidates is {candidates}. Give at least 1, or null.")
        if candidates is not None and candidates >= max(graph.entities.values()):
            candidates = None
        self._candidates = candidates
        self._filtered = filtered
        key = ["answers 1", self._folder.name, self._split, filtered]
        self._index_folder = oarlock.cached("Finding the true answers", key, [], self._build_index)
        unseen_count = int(self._index["unseen"].sum())
        if unseen_count:
            log.info(
                "%d of %d %s edges name an entity that is in no training edge. "
                "They count as misses, or under task.unseen=skip not at all.",
                unseen_count,
                len(self),
                self._split,
            )

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """Returns the batch of the edges at these indices, with what ranking them needs."""
        # An entity without a row is -1. Row 0 stands in for it, and the edge is marked as unseen.
        batch = {name: ids.clamp(min=0) for name, ids in super().__getitems__(indices).items()}
        batch["unseen"] = torch.tensor(self._index["unseen"][list(indices)], device="cpu")
        if self._filtered:
            edges = self._edges[list(indices)]
            for end in _END_COLUMNS:
                batch[f"other_{end}"] = torch.from_numpy(self._other_answers(edges, end))
        if self._candidates is not None:
            batch["candidates"] = torch.tensor(self._candidates, device="cpu")
        return batch

    @functools.cached_property
    def _index(self) -> dict[str, NDArray[np.int64]]:
        """The arrays that `_build_index` saved, by name and mapped into memory."""
        return {file.stem: np.load(file, "r") for file in self._index_folder.glob("*.npy")}

    def _question_keys(self, edges: EdgeArray, end: str) -> NDArray[np.int64]:
        """Returns, for each edge, an integer that identifies the question which asks for `end`.

        For `rhs`, the integer encodes the source and the relation. For `lhs`, it encodes the target
        and the relation.
        """
        given_column = 2 - _END_COLUMNS[end]
        return edges[:, given_column] * len(self.graph.relations) + edges[:, 1]

    def _entity_keys(self, edges: EdgeArray) -> NDArray[np.int64]:
        """Returns `[edges, 2]` integers, each of which encodes the row and the type of one end."""
        return edges[:, ::2] * len(self.graph.entities) + self.graph.end_types()[edges[:, 1]]

    def _build_index(self, folder: Path, advance: Callable[[int], None]) -> None:
        """Passes over the edges of all splits, and saves only what concerns the held-out edges.

        `unseen.npy` says for each held-out edge whether it has an entity that is in no training
        edge. If `filtered`, `lhs.npy` and `rhs.npy` are saved too, as `[2, pairs]`. Row 0 has
        sorted `_question_keys`, and row 1 has a true answer to each of those questions.
        """
        entities = np.unique(self._entity_keys(self._edges))
        is_in_training = np.zeros(len(entities), bool)
        ends = _END_COLUMNS if self._filtered else {}
        questions = {end: np.unique(self._question_keys(self._edges, end)) for end in ends}
        answers: dict[str, list[NDArray[np.int64]]] = {end: [] for end in ends}
        for split in preparation.SPLITS:
            for block in preparation.read_edge_blocks(self._folder, split):
                if split == "train":
                    indices, is_found = _find_in_sorted(self._entity_keys(block), entities)
                    is_in_training[indices[is_found]] = True
                known = block[(block >= 0).all(1)]
                for end, column in ends.items():
                    pairs = np.stack([self._question_keys(known, end), known[:, column]], 1)
                    _, is_asked = _find_in_sorted(pairs[:, 0], questions[end])
                    answers[end].append(pairs[is_asked])
        indices, _ = _find_in_sorted(self._entity_keys(self._edges), entities)
        np.save(folder / "unseen.npy", ~is_in_training[indices].all(1))
        for end, blocks in answers.items():
            np.save(folder / f"{end}.npy", np.unique(np.concatenate(blocks), axis=0).T.copy())

    def _other_answers(self, edges: EdgeArray, end: str) -> NDArray[np.int64]:
        """Returns pairs of an index into `edges`, and another true answer for that edge's `end`."""
        all_questions, all_answers = self._index[end]
        questions = self._question_keys(edges, end)
        # Each question's answers are a range of the index.
        starts = all_questions.searchsorted(questions)
        stops = all_questions.searchsorted(questions, "right")
        edge_indices, positions = expand_ranges(starts, stops)
        answers = all_answers[positions]
        own_answers = edges[edge_indices, _END_COLUMNS[end]].clip(0)
        return np.stack([edge_indices, answers], 1)[answers != own_answers]


def _find_in_sorted(
    values: NDArray[np.int64], sorted_values: NDArray[np.int64]
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Returns an index into `sorted_values` for each value, and whether the value is there."""
    indices = sorted_values.searchsorted(values).clip(max=len(sorted_values) - 1)
    return indices, sorted_values[indices] == values
