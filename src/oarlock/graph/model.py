"""The graph embedding model: a table for each entity type, and a vector for each relation."""

from dataclasses import asdict
from typing import Literal, NotRequired, TypedDict

import torch
from torch import Tensor, nn

import oarlock
from oarlock.graph.ranking import Queries, count_rivals_and_wins, log_normalisers
from oarlock.graph.schema import Graph
from oarlock.graph.scoring import Scoring, ScoringName, score_paired
from oarlock.nn import Table

Negatives = Literal["batch", "uniform", "both", "all"]
_ENDS = ("lhs", "rhs")
_Ends = dict[str, dict[str, Tensor]]

_DEFAULT_TRANSE_MARGIN = 6.0


class EdgeOutput(TypedDict):
    """What `Embeddings` returns for a batch of edges.

    `lhs` and `rhs` each hold what is needed to predict that end, as tensors with a row per edge:

        id, type           The true entity's row in its table, and the index of its type.
        answer             The true entity's vector.
        query, bias        The vector and the scalar with which candidates for this end are scored.
                           See `oarlock.graph.scoring`.
        score              The true entity's score, with the bias.
        drawn_ids, drawn   With uniform negatives: their rows, and their vectors.
        normaliser         With `negatives="all"`: the log of the softmax's denominator.
        rivals, wins       In evaluation: the number of false candidates that the true entity is
                           ranked against, and how many of those it outscores.
        shifts, rel        The dot product of the target with every relation's vector, and the
                           edge's relation. Only `lhs` has these, and only if the task is to score
                           the in-batch negatives of both ends with one matrix product.

    Attributes:
        is_distance: Whether candidates are scored by distance, and not by a dot product.
        sizes: The number of rows of each entity type.
        penalty: Each edge's regularisation term, if the model has one.
    """

    lhs: dict[str, Tensor]
    rhs: dict[str, Tensor]
    is_distance: bool
    sizes: dict[str, int]
    penalty: NotRequired[Tensor]


def table_name(entity_type: str) -> str:
    """Returns the `state_dict` key of an entity type's table."""
    return f"entities.{entity_type}.weight"


class Embeddings(nn.Module):
    """The model: a vector for each entity and relation.

    For each end of each edge, it returns what `PredictLinks` needs in order to tell the true entity
    from negatives. The output for an edge, including the random negatives drawn for it, does not
    depend on the other edges of the batch. Only the task shares negatives between edges. So an edge
    meets the same negatives however the batch is split over ranks.

    Args:
        graph: The entity types and the relations.
        width: The size of every vector.
        scoring: The function that scores an edge. See `oarlock.graph.scoring`.
        reciprocal: Whether each relation has a second vector, with which sources are scored.
        negatives: Where the negatives come from. `batch` takes the entities of the other edges in
            the task's chunk, `uniform` draws entities at random, `both` does both of these, and
            `all` uses every entity.
        draws: The number of uniform negatives for each end of each edge. The default is 1.
        penalty: The weight of a regulariser that sums `abs(x) ** penalty_power` over the elements
            of each edge's source, relation and target vectors.
        penalty_power: The exponent in that penalty. 3 gives the N3 regulariser.
        margin: The constant in the score of `transe`. The default is 6.
        init_std: The standard deviation of the initial vectors. The default is that of `Table`.
    """

    def __init__(
        self,
        graph: Graph,
        width: int = 128,
        *,
        scoring: ScoringName = "translation",
        reciprocal: bool = False,
        negatives: Negatives = "both",
        draws: int | None = None,
        penalty: float = 0.0,
        penalty_power: float = 3.0,
        margin: float | None = None,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        has_uniform_negatives = negatives in ("uniform", "both")
        has_batch_negatives = negatives in ("batch", "both")
        if scoring == "complex" and width % 2:
            raise oarlock.InputError("complex needs an even width.")
        if margin and scoring != "transe":
            raise oarlock.InputError("margin has no effect unless scoring is transe.")
        if draws and not has_uniform_negatives:
            raise oarlock.InputError(f"draws has no effect with negatives={negatives}.")
        if draws is not None and draws < 1:
            raise oarlock.InputError("draws should be at least 1.")
        if penalty < 0 or penalty_power < 2:
            raise oarlock.InputError("penalty should be at least 0, and penalty_power 2.")
        if margin is None:
            margin = _DEFAULT_TRANSE_MARGIN if scoring == "transe" else 0.0

        self.graph = graph
        self.scoring = Scoring(scoring, reciprocal, margin)
        self.negatives = negatives
        self.draws = (draws or 1) if has_uniform_negatives else 0
        self.penalty = penalty
        self.penalty_power = penalty_power
        # The task can score the in-batch negatives of both ends with one matrix product, if it gets
        # each target's dot product with every relation. That pays only with few relations.
        has_few_relations = 4 * len(graph.relations) <= width
        self._one_product_for_both_ends = (
            self.scoring.is_shifted_dot_product and has_batch_negatives and has_few_relations
        )

        self.entities = nn.Module()
        for name, rows in graph.entities.items():
            if hasattr(self.entities, name):
                raise oarlock.InputError(f"PyTorch reserves the name '{name}'. Rename that type.")
            self.entities.add_module(name, Table(rows, width, init_std=init_std))
        self.init_std = self._tables()[0].init_std
        relation_rows = len(graph.relations) * (2 if reciprocal else 1)
        self.relations = nn.Parameter(torch.empty(relation_rows, width))
        self.reset_parameters()
        self.types: Tensor  # The indices of each relation's source type and target type.
        self.sizes: Tensor  # The number of rows of each type.
        self.register_buffer("types", torch.from_numpy(graph.end_types()), persistent=False)
        self.register_buffer("sizes", torch.tensor([*graph.entities.values()]), persistent=False)

    def reset_parameters(self) -> None:
        """Initialises the relations' vectors. The tables initialise themselves."""
        nn.init.normal_(self.relations, std=self.init_std)

    def row_ids(self) -> dict[str, oarlock.Ids | list[str] | None]:
        """Returns the names of each parameter's rows. Checkpoints and exports store them."""
        entity_ids = self.graph.ids()
        relation_names = [relation.name for relation in self.graph.relations]
        if self.scoring.reciprocal:
            relation_names += [f"{name} (inverse)" for name in relation_names]
        tables = {table_name(name): entity_ids.get(name) for name in self.graph.entities}
        return {**tables, "relations": relation_names}

    @property
    def checkpoint_notes(self) -> dict[str, object]:
        """What each checkpoint stores beside the weights, so that `neighbours` needs no model."""
        return {"graph": self.graph.as_data(), "scoring": asdict(self.scoring)}

    def forward(
        self,
        lhs: Tensor,
        rel: Tensor,
        rhs: Tensor,
        context: oarlock.Context,
        other_lhs: Tensor | None = None,
        other_rhs: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> EdgeOutput:
        """Embeds and scores a batch of edges, and outside training also ranks their ends.

        Args:
            lhs: The row of each edge's source.
            rel: The index of each edge's relation.
            rhs: The row of each edge's target.
            context: Gives the random numbers and the mode. Oarlock passes it in.
            other_lhs: `[pairs, 2]`. Each row is the index of an edge, and another source that would
                also make that edge true. Ranking ignores those sources.
            other_rhs: The same for targets.
            candidates: How many entities of each type to rank among, or None for all.
        """
        ends = self._ends({"lhs": lhs, "rhs": rhs}, rel, context)
        relation_vectors = self.scoring.relation_vectors(self.relations, rel)
        self._add_queries_and_scores(ends, relation_vectors, rel)
        output: EdgeOutput = {
            "lhs": ends["lhs"],
            "rhs": ends["rhs"],
            "is_distance": self.scoring.is_distance,
            "sizes": dict(self.graph.entities),
        }
        if self.penalty:
            output["penalty"] = self._compute_penalty(ends, relation_vectors)
        if self.negatives == "all":
            normalisers = log_normalisers(self._tables(), self._queries(ends))
            _split_between_ends(ends, "normaliser", normalisers)
        if context.mode != "train":
            max_candidates = None if candidates is None else int(candidates)
            self._add_ranking(ends, [other_lhs, other_rhs], max_candidates)
        return output

    def _tables(self) -> list[Table]:
        """Returns the embedding tables, in the order of the entity types in `graph.entities`."""
        return [table for table in self.entities.children() if isinstance(table, Table)]

    def _look_up(self, ids: Tensor, types: Tensor) -> Tensor:
        """Returns the vectors of entities of mixed types.

        Every table is called exactly once, even with no ids, because a lookup is a collective, and
        other ranks may need the rows that this rank holds.
        """
        tables = self._tables()
        if len(tables) == 1:
            return tables[0](ids)
        order = types.argsort(stable=True)
        ids_by_type = ids[order].split(types.bincount(minlength=len(tables)).tolist())
        rows = torch.cat([table(part) for table, part in zip(tables, ids_by_type, strict=True)])
        return rows.index_select(0, order.argsort())

    def _ends(self, ids: dict[str, Tensor], rel: Tensor, context: oarlock.Context) -> _Ends:
        """Returns each end's entities and uniform negatives, with all vectors from one lookup."""
        types = self.types[rel]
        ends = {name: {"id": ids[name], "type": types[:, n]} for n, name in enumerate(_ENDS)}
        # A request `(end, key, rows)` asks for the vectors of `rows` to be stored in `end[key]`.
        requests = [(end, "answer", end["id"]) for end in ends.values()]
        if self.draws:
            for end in ends.values():
                end["drawn_ids"] = context.randint(self.sizes[end["type"], None], self.draws)
                requests.append((end, "drawn", end["drawn_ids"]))
        all_rows = [rows.flatten() for _, _, rows in requests]
        all_types = [end["type"].repeat_interleave(rows[0].numel()) for end, _, rows in requests]
        vectors = self._look_up(torch.cat(all_rows), torch.cat(all_types))
        parts = vectors.split([rows.numel() for _, _, rows in requests])
        for (end, key, rows), part in zip(requests, parts, strict=True):
            end[key] = part.view(*rows.shape, -1)
        return ends

    def _add_queries_and_scores(
        self, ends: _Ends, relation_vectors: dict[str, Tensor], rel: Tensor
    ) -> None:
        """Adds `query`, `bias` and `score` to each end."""
        scoring = self.scoring
        lhs = ends["lhs"]
        rhs = ends["rhs"]
        rhs["query"], rhs["bias"] = scoring.query(lhs["answer"], relation_vectors["rhs"], "rhs")
        if self._one_product_for_both_ends:
            with torch.autocast(rel.device.type, enabled=False):
                shifts = rhs["answer"] @ self.relations.T
            bias = shifts.gather(1, rel[:, None])[:, 0]
            lhs |= {"query": rhs["answer"], "bias": bias, "shifts": shifts, "rel": rel}
        else:
            lhs["query"], lhs["bias"] = scoring.query(rhs["answer"], relation_vectors["lhs"], "lhs")

        def score(end: dict[str, Tensor]) -> Tensor:
            return score_paired(end["query"], end["answer"], scoring.is_distance) + end["bias"]

        rhs["score"] = score(rhs)
        # Unless the inverse relation has a vector of its own, both ends give the same score.
        lhs["score"] = score(lhs) if scoring.reciprocal else rhs["score"]

    def _compute_penalty(self, ends: _Ends, relation_vectors: dict[str, Tensor]) -> Tensor:
        """Returns each edge's penalty on its source, its target and its relation."""
        source = self.scoring.penalty(ends["lhs"]["answer"], self.penalty_power)
        target = self.scoring.penalty(ends["rhs"]["answer"], self.penalty_power)
        backward = self.scoring.penalty(relation_vectors["lhs"], self.penalty_power)
        forward = self.scoring.penalty(relation_vectors["rhs"], self.penalty_power)
        return self.penalty * (source + target + (backward + forward) / 2)

    def _queries(self, ends: _Ends) -> Queries:
        """Returns the queries for all sources, followed by those for all targets."""
        vectors = _concatenate_ends(ends, "query")
        types = _concatenate_ends(ends, "type")
        return Queries(vectors, types, self.scoring.is_distance)

    def _add_ranking(
        self, ends: _Ends, other_answers: list[Tensor | None], max_candidates: int | None
    ) -> None:
        """Adds `rivals` and `wins` to each end."""
        ids = _concatenate_ends(ends, "id")
        true_pairs = [torch.stack([torch.arange(len(ids), device=ids.device), ids], 1)]
        for first_query, pairs in zip((0, len(ids) // 2), other_answers, strict=True):
            if pairs is not None:
                true_pairs.append(pairs + pairs.new_tensor([first_query, 0]))
        answers = _concatenate_ends(ends, "answer")
        rivals, wins = count_rivals_and_wins(
            self._tables(), self._queries(ends), answers, torch.cat(true_pairs), max_candidates
        )
        _split_between_ends(ends, "rivals", rivals)
        _split_between_ends(ends, "wins", wins)


def _concatenate_ends(ends: _Ends, key: str) -> Tensor:
    """Returns `ends["lhs"][key]` concatenated with `ends["rhs"][key]`."""
    return torch.cat([ends[name][key] for name in _ENDS])


def _split_between_ends(ends: _Ends, key: str, values: Tensor) -> None:
    """Stores the first half of `values` with the sources, and the second half with the targets."""
    ends["lhs"][key], ends["rhs"][key] = values.chunk(2)
