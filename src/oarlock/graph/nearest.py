"""An entity's best-scoring partners under a relation, from a checkpoint alone."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

import oarlock
from oarlock.graph.model import table_name
from oarlock.graph.schema import Graph
from oarlock.graph.scoring import Scoring, crossed


class Neighbour(NamedTuple):
    id: str | int
    score: float


def neighbours(
    run: str | os.PathLike[str],
    entity: str | int,
    relation: str | int | None = None,
    top: int = 10,
    reverse: bool = False,
    step: int | str | None = None,
) -> list[Neighbour]:
    """The targets of `entity`, or with `reverse` its sources. It is not its own neighbour."""
    with oarlock.SavedWeights(run, step) as saved:
        if not isinstance(saved.notes, dict) or "graph" not in saved.notes:
            raise oarlock.InputError(f"{run} is not a run of graph embeddings.")
        graph = Graph.from_data(saved.notes["graph"])
        scoring = Scoring(**saved.notes["scoring"])
        number = _relation(graph, relation)
        _, given, asked = graph.relations[number]
        given, asked, end = (asked, given, "lhs") if reverse else (given, asked, "rhs")
        row = _row(saved, given, graph.entities[given], str(entity))
        relations = torch.tensor([number], device="cpu")
        vectors = scoring.vectors(saved.rows("relations"), relations)[end]
        own = saved.rows(table_name(given), row, row + 1).to(vectors.dtype)
        query, bias = scoring.query(own, vectors, end)
        scores = vectors.new_empty(0)
        rows = vectors.new_empty(0, dtype=torch.long)
        for first, block in saved.blocks(table_name(asked)):
            found = crossed(query, block.to(query.dtype), scoring.is_distance)[0] + bias
            numbers = torch.arange(first, first + len(block), device="cpu")
            is_other = (numbers != row) | (given != asked)
            scores, rows = _best(
                torch.cat([scores, found[is_other]]), torch.cat([rows, numbers[is_other]]), top
            )
        ids = saved.ids(table_name(asked))
    pairs = zip(rows.tolist(), scores.tolist(), strict=True)
    return [Neighbour(ids.at(row) if ids else row, score) for row, score in pairs]


def _best(scores: Tensor, rows: Tensor, top: int) -> tuple[Tensor, Tensor]:
    scores, places = scores.topk(min(top, len(scores)))
    return scores, rows[places]


def _relation(graph: Graph, wanted: str | int | None) -> int:
    names = [relation.name for relation in graph.relations]
    if str(wanted) in names or (wanted is None and len(names) == 1):
        return 0 if wanted is None else names.index(str(wanted))
    problem = "Name a relation" if wanted is None else f"There is no relation '{wanted}'"
    raise oarlock.InputError(
        f"{problem}. The run has: {', '.join(names[:50])}{', ...' * (len(names) > 50)}."
    )


def _row(saved: oarlock.SavedWeights, kind: str, rows: int, entity: str) -> int:
    ids = saved.ids(table_name(kind))
    row = ids.row_of(entity) if ids else int(entity) if entity.isdecimal() else None
    if row is None or row >= rows:
        like = f"Its ids are such as '{ids.at(0)}'" if ids else f"It has rows 0 to {rows - 1:,}"
        raise oarlock.InputError(f"The table {kind} has no '{entity}'. {like}.")
    return row
