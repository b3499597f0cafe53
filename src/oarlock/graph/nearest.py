"""Finds the entities that score highest with a given entity, for `oarlock neighbours`.

It works from a checkpoint alone, and reads the tables a block of rows at a time. So it needs
neither the data nor the memory for a whole table.
"""

import os
from typing import NamedTuple

import torch

import oarlock
from oarlock.graph.model import table_name
from oarlock.graph.schema import Graph
from oarlock.graph.scoring import Scoring, score_all

_MAX_RELATIONS_SHOWN = 50


class Neighbour(NamedTuple):
    """An entity, by its text id or else its row, and the score of the edge to it."""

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
    """Returns the best-scoring targets of `entity`, or with `reverse` its best-scoring sources.

    The entity itself is left out.

    Args:
        run: A run folder, or the folder of its checkpoints.
        entity: The entity's id, as the edges' files have it.
        relation: The relation's name. It is needed only if the graph has several.
        top: How many neighbours to return, the best first.
        reverse: Whether to take `entity` as the target of the edges.
        step: Which checkpoint to read: a step, `best` or `last`. The default is the last.
    """
    with oarlock.SavedWeights(run, step) as saved:
        if not isinstance(saved.notes, dict) or "graph" not in saved.notes:
            raise oarlock.InputError(f"{run} is not a run of graph embeddings.")
        graph = Graph.from_data(saved.notes["graph"])
        scoring = Scoring(**saved.notes["scoring"])
        relation_index = _find_relation(graph, relation)
        _, source_type, target_type = graph.relations[relation_index]
        end = "lhs" if reverse else "rhs"
        entity_type = target_type if reverse else source_type
        neighbour_type = source_type if reverse else target_type
        entity_row = _find_row(saved, entity_type, graph.entities[entity_type], str(entity))

        rel = torch.tensor([relation_index], device="cpu")
        relation_vector = scoring.relation_vectors(saved.rows("relations"), rel)[end]
        entity_vector = saved.rows(table_name(entity_type), entity_row, entity_row + 1)
        query, bias = scoring.query(entity_vector.to(relation_vector.dtype), relation_vector, end)

        best_scores = relation_vector.new_empty(0)
        best_rows = relation_vector.new_empty(0, dtype=torch.long)
        for first_row, block in saved.blocks(table_name(neighbour_type)):
            scores = score_all(query, block.to(query.dtype), scoring.is_distance)[0] + bias
            rows = torch.arange(first_row, first_row + len(block), device="cpu")
            is_other = (rows != entity_row) | (entity_type != neighbour_type)
            scores = torch.cat([best_scores, scores[is_other]])
            rows = torch.cat([best_rows, rows[is_other]])
            best_scores, indices = scores.topk(min(top, len(scores)))
            best_rows = rows[indices]
        ids = saved.ids(table_name(neighbour_type))
    pairs = zip(best_rows.tolist(), best_scores.tolist(), strict=True)
    return [Neighbour(ids.at(row) if ids else row, score) for row, score in pairs]


def _find_relation(graph: Graph, name: str | int | None) -> int:
    """Returns the index of the relation `name`, which may be None if the graph has only one."""
    names = [relation.name for relation in graph.relations]
    if str(name) in names or (name is None and len(names) == 1):
        return 0 if name is None else names.index(str(name))
    problem = "Name a relation" if name is None else f"There is no relation '{name}'"
    shown = ", ".join(names[:_MAX_RELATIONS_SHOWN])
    if len(names) > _MAX_RELATIONS_SHOWN:
        shown += ", ..."
    raise oarlock.InputError(f"{problem}. The run has: {shown}.")


def _find_row(saved: oarlock.SavedWeights, entity_type: str, rows: int, entity: str) -> int:
    """Returns an entity's row. `entity` is a text id if the table has ids, and else a number."""
    ids = saved.ids(table_name(entity_type))
    row = None
    if ids:
        row = ids.row_of(entity)
    elif entity.isdecimal():
        row = int(entity)
    if row is None or row >= rows:
        hint = f"Its ids are such as '{ids.at(0)}'" if ids else f"It has rows 0 to {rows - 1:,}"
        raise oarlock.InputError(f"The table {entity_type} has no '{entity}'. {hint}.")
    return row
