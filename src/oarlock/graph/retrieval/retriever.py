"""Finds the entities that score highest with given entities, or that are most like them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import oarlock
from oarlock.graph.datasets.edges import Edges, HeldOut
from oarlock.graph.retrieval.exact_search import ExactSearch, Hits, Search
from oarlock.graph.retrieval.faiss_search import FaissSearch
from oarlock.graph.retrieval.links import Links
from oarlock.graph.retrieval.mixture import Mixtures
from oarlock.graph.retrieval.saved_table import SavedTable
from oarlock.graph.schema import Graph
from oarlock.graph.scoring import Scoring

_MAX_NAMES_SHOWN = 50
_HITS_PER_SEARCH = 1 << 20
_DEFAULT_COMPONENTS = 5


class Neighbour(NamedTuple):
    """An entity, by its text id or else its row, and the score of the edge to it."""

    id: str | int
    score: float


class Retriever:
    """Lists candidates for many entities at once, from a run of graph embeddings.

    An entity is never its own candidate.

    Args:
        run: A run folder, or the folder of its checkpoints.
        relation: The relation whose targets are the candidates. It is needed only if the graph has
            several.
        reverse: Whether the entities are targets, and the candidates are sources.
        similar: Whether to rank the entities of one type by their cosine with the given entity,
            and not by a relation. If the graph has several types, this is the type's name.
        step: Which checkpoint to read: a step, `best` or `last`. The default is the last.
        index: A FAISS index to build and to search, as `faiss.index_factory` describes it, such as
            `IVF1024,PQ16`. Without it, each search reads the table and scores every candidate.
        probes: How many lists of an IVF index each query looks at. The default is 32.
        known: Edges whose candidates are left out. They may be newer than the run.
        clusters: Retrieves by mixture embeddings, over this many clusters of the candidates. An
            entity's mixture comes from its `known` edges, so it need not be in the run.
        components: The most clusters that one entity's mixture has. The default is 5.

    Attributes:
        index: The FAISS index, if there is one. Its ids are the rows of the candidates' table.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        relation: str | int | None = None,
        *,
        reverse: bool = False,
        similar: bool | str = False,
        step: int | str | None = None,
        index: str | None = None,
        probes: int | None = None,
        known: Edges | None = None,
        clusters: int | None = None,
        components: int | None = None,
    ) -> None:
        if similar and (relation is not None or reverse or known or clusters):
            raise oarlock.InputError(
                "Similarity compares entities of one type, so it takes no relation, no direction, "
                "no known edges and no clusters."
            )
        if probes is not None and index is None:
            raise oarlock.InputError("probes has no effect without an index.")
        if components is not None and clusters is None:
            raise oarlock.InputError("components has no effect without clusters.")
        if clusters is not None and known is None:
            raise oarlock.InputError("A mixture is made from an entity's edges. Give known edges.")
        _check_positive(probes=probes, clusters=clusters, components=components)

        saved = oarlock.SavedWeights(run, step)
        if not isinstance(saved.notes, dict) or "graph" not in saved.notes:
            raise oarlock.InputError(f"{run} is not a run of graph embeddings.")
        graph = Graph.from_data(saved.notes["graph"])
        self._scoring = Scoring(**saved.notes["scoring"])
        self._end = "lhs" if reverse else "rhs"
        self._relation = None
        if similar:
            type_names = list(graph.entities)
            number = _choose("type", type_names, None if similar is True else similar)
            types = [type_names[number]] * 2
        else:
            number = _choose("relation", [each.name for each in graph.relations], relation)
            self._relation = graph.relations[number]
            types = [self._relation.lhs, self._relation.rhs]
            with saved:
                relations = saved.rows("relations")
            rel = torch.tensor([number], device="cpu")
            self._relation_vector = self._scoring.relation_vectors(relations, rel)[self._end]
        tables = {n: SavedTable(saved, n, graph.entities[n], bool(similar)) for n in set(types)}
        self._entities = tables[types[1] if reverse else types[0]]
        self._candidates = tables[types[0] if reverse else types[1]]
        self._known = None if known is None else self._links(known)

        is_distance = self._scoring.is_distance and not similar
        self._search: Search = ExactSearch(self._candidates, is_distance)
        self.index: Any = None
        if index is not None:
            self._search = FaissSearch(self._candidates, is_distance, index, probes)
            self.index = self._search.index
        self._mixtures = None
        if clusters is not None and self._known is not None:
            linked = self._known.candidates[self._known.candidates >= 0]
            components = components or _DEFAULT_COMPONENTS
            self._mixtures = Mixtures(
                self._candidates, linked, clusters, components, is_distance, self._centre_shift()
            )

    def search(self, entities: Sequence[str | int], top: int = 10) -> list[list[Neighbour]]:
        """Returns up to `top` candidates for each entity, the best first.

        Args:
            entities: The entities' ids, as the edges' files have them.
        """
        searches = self._search_in_parts(self._find(entities), top, self._mixtures)
        return [found for _, hits in searches for found in self._named(hits)]

    def search_all(self, top: int = 10) -> Iterator[tuple[str | int, list[Neighbour]]]:
        """Yields the id of every entity in the run's table, with up to `top` candidates."""
        everyone = torch.arange(len(self._entities), device="cpu")
        for rows, hits in self._search_in_parts(everyone, top, self._mixtures):
            yield from zip(
                map(self._entities.names.at, rows.tolist()), self._named(hits), strict=True
            )

    def mixture(self, entity: str | int) -> dict[int, float]:
        """Returns the weight of each cluster in an entity's mixture. Without edges it has none."""
        if self._mixtures is None or self._known is None:
            raise oarlock.InputError("There are no mixtures without clusters.")
        return self._mixtures.weights(self._known.of(self._find([entity]))[:, 1].tolist())

    def recall(
        self, held_out: HeldOut, at: Sequence[int] = (10, 20, 50)
    ) -> dict[str, dict[str, float]]:
        """Measures what share of an entity's held-out edges its list has, on average.

        The mean is over the entities that the run has and that have held-out edges. A candidate
        that the run lacks counts as a miss.

        Returns:
            For `single` embeddings, and with `clusters` also for `mixture`, the `recall@K` for each
            length in `at`, and the number of `entities`.
        """
        wanted = self._links(held_out)
        numbers, counts = np.unique(wanted.entities, return_counts=True)
        is_in_run = numbers < len(self._entities)
        if not is_in_run.any():
            raise oarlock.InputError("No entity of the run has a held-out edge of this relation.")
        entities = torch.from_numpy(numbers[is_in_run])
        wanted_counts = torch.from_numpy(counts[is_in_run])
        row_count = len(self._candidates)

        def measure(mixtures: Mixtures | None) -> dict[str, float]:
            by_part = []
            for part, hits in self._search_in_parts(entities, max(at), mixtures):
                owners, rows = wanted.of(part).T
                keys = torch.arange(len(part), device="cpu")[:, None] * row_count + hits.rows
                is_hit = torch.isin(keys, owners * row_count + rows) & (hits.rows >= 0)
                by_part.append(torch.stack([is_hit[:, :length].sum(1) for length in at]))
            means = (torch.cat(by_part, 1).double() / wanted_counts).mean(1).tolist()
            recalls = {f"recall@{length}": mean for length, mean in zip(at, means, strict=True)}
            return recalls | {"entities": len(entities)}

        results = {"single": measure(None)}
        if self._mixtures is not None:
            results["mixture"] = measure(self._mixtures)
        return results

    def _centre_shift(self) -> Tensor | float:
        """Returns what a cluster's query has beside the cluster's centre.

        The score `(s + r) . t` adds to the likeness of `s` and `t` a term `r . t`, which says how
        likely `t` is for any source. A centre takes the place of `s`, and keeps that term. The
        other scoring functions have no such term.
        """
        if self._scoring.name != "translation":
            return 0.0
        relation = self._relation_vector
        return self._scoring.query(torch.zeros_like(relation), relation, self._end)[0]

    def _links(self, edges: Edges | HeldOut) -> Links:
        if self._relation is None:
            raise oarlock.InputError("Similarity has no relation, and so no edges to recall.")
        is_reverse = self._end == "lhs"
        return Links(
            edges, self._relation, is_reverse, self._entities.names, self._candidates.names
        )

    def _find(self, entities: Sequence[str | int]) -> Tensor:
        """Returns the entities' rows. One that has only a mixture gets a number beyond the rows."""
        if isinstance(entities, str):
            raise oarlock.InputError(f"Give a list of entities, such as ['{entities}'].")
        names = self._entities.names
        rows = names.rows_of(entities)
        if self._mixtures is not None and self._known is not None and (rows < 0).any():
            numbers = self._known.numbers_of_new(entities)
            has_links = np.isin(
                np.arange(len(rows)), self._known.of(torch.from_numpy(numbers))[:, 0]
            )
            rows = np.where((rows < 0) & has_links, numbers, rows)
        missing = np.flatnonzero(rows < 0)
        if len(missing):
            others = f", nor {len(missing) - 1:,} more of those given" if len(missing) > 1 else ""
            hint = f"It has rows 0 to {names.count - 1:,}"
            if names.ids:
                hint = f"Its ids are such as '{names.at(0)}'"
            raise oarlock.InputError(
                f"The table {self._entities.type} has no '{entities[missing[0]]}'{others}. {hint}."
            )
        return torch.from_numpy(rows)

    def _search_in_parts(
        self, entities: Tensor, top: int, mixtures: Mixtures | None
    ) -> Iterator[tuple[Tensor, Hits]]:
        """Yields as many of the entities at a time as need little memory, with their hits."""
        _check_positive(top=top)
        top = min(top, len(self._candidates))
        count = max(1, _HITS_PER_SEARCH // max(top, self._entities.width // 8))
        for start in range(0, len(entities), count):
            part = entities[start : start + count]
            if mixtures is None:
                yield part, self._search_by_vector(part, top)
            else:
                yield part, self._search_by_mixture(part, top, mixtures)

    def _search_by_vector(self, entities: Tensor, top: int) -> Hits:
        queries = self._entities.vectors(entities)
        bias = queries.new_zeros(len(queries))
        if self._relation is not None:
            relation = self._relation_vector.to(queries.dtype)
            queries, bias = self._scoring.query(queries, relation, self._end)
        scores, rows = self._search.search(queries, top, self._excluded(entities))
        return Hits(scores + bias[:, None], rows)

    def _search_by_mixture(self, entities: Tensor, top: int, mixtures: Mixtures) -> Hits:
        """Searches by mixtures. An entity that has no known edge is served by its own vector."""
        assert self._known is not None
        links = self._known.of(entities)
        hits = mixtures.retrieve(self._search, len(entities), links, self._excluded(entities), top)
        has_no_links = links[:, 0].bincount(minlength=len(entities)) == 0
        if has_no_links.any():
            scores, rows = self._search_by_vector(entities[has_no_links], top)
            hits.scores[has_no_links] = scores
            hits.rows[has_no_links] = rows
        return hits

    def _excluded(self, entities: Tensor) -> Tensor:
        """Returns sorted pairs of an index into `entities`, and a row to leave out for it."""
        pairs = entities.new_empty(0, 2) if self._known is None else self._known.of(entities)
        if self._entities is not self._candidates:
            return pairs
        (owners,) = (entities < len(self._entities)).nonzero(as_tuple=True)
        pairs = torch.cat([pairs, torch.stack([owners, entities[owners]], 1)])
        return pairs[pairs[:, 0].argsort()]

    def _named(self, hits: Hits) -> Iterator[list[Neighbour]]:
        name_of = self._candidates.names.at
        for rows, scores in zip(hits.rows.tolist(), hits.scores.tolist(), strict=True):
            pairs = zip(rows, scores, strict=True)
            yield [Neighbour(name_of(row), score) for row, score in pairs if row >= 0]


def neighbours(
    run: str | os.PathLike[str],
    entity: str | int,
    relation: str | int | None = None,
    top: int = 10,
    reverse: bool = False,
    step: int | str | None = None,
) -> list[Neighbour]:
    """Returns the best-scoring targets of `entity`, or with `reverse` its best-scoring sources.

    The entity itself is left out. For many entities, use a `Retriever`.

    Args:
        run: A run folder, or the folder of its checkpoints.
        entity: The entity's id, as the edges' files have it.
        relation: The relation's name. It is needed only if the graph has several.
        top: How many neighbours to return, the best first.
        reverse: Whether to take `entity` as the target of the edges.
        step: Which checkpoint to read: a step, `best` or `last`. The default is the last.
    """
    return Retriever(run, relation, reverse=reverse, step=step).search([entity], top)[0]


def _choose(kind: str, names: list[str], name: str | int | None) -> int:
    """Returns the index of a relation or a type. `name` may be None if there is only one."""
    if str(name) in names or (name is None and len(names) == 1):
        return 0 if name is None else names.index(str(name))
    problem = f"Name a {kind}" if name is None else f"There is no {kind} '{name}'"
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        shown += ", ..."
    raise oarlock.InputError(f"{problem}. The run has: {shown}.")


def _check_positive(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and value < 1:
            raise oarlock.InputError(f"{name} is {value}. Give at least 1.")
