"""The graph embedding model: a table for each entity type, and a vector for each relation."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.graph.outputs import EdgeOutput, QuestionOutput
from oarlock.graph.ranking import Queries, count_rivals_and_wins, summarise_scores
from oarlock.graph.schema import Graph
from oarlock.graph.scoring import Scoring, ScoringName, score_paired, sum_scores
from oarlock.nn import Table

Negatives = Literal["batch", "uniform", "both", "all"]
_ENDS = ("lhs", "rhs")
_Ends = dict[str, dict[str, Tensor]]

_DEFAULT_TRANSE_MARGIN = 6.0
_PREVIOUS = "previous"  # The name of the companion that holds the vectors of `init_from`.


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
        dropout: The dropout rate of the entity from which the other end of an edge is predicted.
        relation_dropout: The dropout rate of the relation's vector.
        drift: The weight of a penalty on the squared distance of each edge's three vectors from
            those that `init_from` loaded. It needs the setting `companions.previous={}`.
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
        dropout: float = 0.0,
        relation_dropout: float = 0.0,
        drift: float = 0.0,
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
        for name, rate in (("dropout", dropout), ("relation_dropout", relation_dropout)):
            if not 0 <= rate < 1:
                raise oarlock.InputError(f"{name} is {rate}. Give a share from 0 to below 1.")
        if not drift >= 0:
            raise oarlock.InputError(f"drift is {drift}. Give at least 0.")
        if margin is None:
            margin = _DEFAULT_TRANSE_MARGIN if scoring == "transe" else 0.0

        self.graph = graph
        self.scoring = Scoring(scoring, reciprocal, margin)
        self.negatives = negatives
        self.draws = (draws or 1) if has_uniform_negatives else 0
        self.penalty = penalty
        self.penalty_power = penalty_power
        self.dropout = dropout
        self.relation_dropout = relation_dropout
        self.drift = drift
        # Whether `init_from` has loaded each entity, of all types in turn, and each relation.
        self._is_loaded: tuple[Tensor, Tensor] | None = None
        self._has_dropout = bool(dropout or relation_dropout)
        # The task can score the in-batch negatives of both ends with one matrix product, if it gets
        # each target's dot product with every relation. That pays only with few relations.
        has_few_relations = 4 * len(graph.relations) <= width
        self._one_product_for_both_ends = (
            self.scoring.is_shifted_dot_product
            and has_batch_negatives
            and has_few_relations
            and not self._has_dropout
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

    def note_new_rows(self, is_new: Mapping[str, Tensor]) -> None:
        """Learns from `init_from` which rows it has not loaded. Those are free to drift."""
        if self.drift:
            entities = torch.cat([is_new[table_name(name)] for name in self.graph.entities])
            device = self.sizes.device
            self._is_loaded = (~entities.to(device), ~is_new["relations"].to(device))

    def loaded_entities(self, ids: Tensor, types: Tensor) -> tuple[Tensor, Tensor]:
        """Returns these entities' vectors, and whether `init_from` has loaded each of them."""
        is_loaded, _ = self._require_loaded()
        first_rows = self.sizes.cumsum(0) - self.sizes
        return self._look_up(ids, types), is_loaded[first_rows[types] + ids]

    def loaded_relations(self) -> tuple[Tensor, Tensor]:
        """Returns all relations' vectors, and whether `init_from` has loaded each of them."""
        _, is_loaded = self._require_loaded()
        return self.relations.clone(), is_loaded

    def _require_loaded(self) -> tuple[Tensor, Tensor]:
        if self._is_loaded is None:
            raise oarlock.InputError(
                "model.drift has no vectors to stay near. Name an earlier run with init_from."
            )
        return self._is_loaded

    def forward(
        self,
        lhs: Tensor,
        rel: Tensor,
        rhs: Tensor,
        context: oarlock.Context,
        other_lhs: Tensor | None = None,
        other_rhs: Tensor | None = None,
        candidates: Tensor | None = None,
        answers: Tensor | None = None,
    ) -> EdgeOutput | QuestionOutput:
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
            answers: Only in K-vs-all training, where each sample is a question that has -1 at one
                end. A sparse matrix, whose values in each row are the answers to that question.
        """
        if answers is not None:
            return self._score_questions(lhs, rel, rhs, answers, context)
        ends = self._ends({"lhs": lhs, "rhs": rhs}, rel, context)
        self._add_queries_and_scores(ends, rel, context.mode == "train")
        output: EdgeOutput = {
            "lhs": ends["lhs"],
            "rhs": ends["rhs"],
            "is_distance": self.scoring.is_distance,
            "sizes": dict(self.graph.entities),
            "penalties": self._edge_penalties(ends, rel, context),
        }
        if self.negatives == "all":
            normalisers, mean_scores = summarise_scores(self._tables(), self._queries(ends))
            _split_between_ends(ends, "mean_score", mean_scores)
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

    def _drop_out(
        self, given: Tensor, relation: Tensor, is_training: bool
    ) -> tuple[Tensor, Tensor]:
        """Applies dropout to the vectors of an entity and a relation, which then form a query."""
        if is_training and self.dropout:
            given = F.dropout(given, self.dropout)
        if is_training and self.relation_dropout:
            relation = F.dropout(relation, self.relation_dropout)
        return given, relation

    def _add_queries_and_scores(self, ends: _Ends, rel: Tensor, is_training: bool) -> None:
        """Adds `query`, `bias` and `score` to each end."""
        scoring = self.scoring
        lhs = ends["lhs"]
        rhs = ends["rhs"]
        relation_vectors = scoring.relation_vectors(self.relations, rel)

        def query(end: str, given: Tensor) -> tuple[Tensor, Tensor]:
            return scoring.query(*self._drop_out(given, relation_vectors[end], is_training), end)

        rhs["query"], rhs["bias"] = query("rhs", lhs["answer"])
        if self._one_product_for_both_ends:
            with torch.autocast(rel.device.type, enabled=False):
                shifts = rhs["answer"] @ self.relations.T
            bias = shifts.gather(1, rel[:, None])[:, 0]
            lhs |= {"query": rhs["answer"], "bias": bias, "shifts": shifts, "rel": rel}
        else:
            lhs["query"], lhs["bias"] = query("lhs", rhs["answer"])

        def score(end: dict[str, Tensor]) -> Tensor:
            return score_paired(end["query"], end["answer"], scoring.is_distance) + end["bias"]

        rhs["score"] = score(rhs)
        # Without a vector for the inverse relation, and without dropout, both ends score the same.
        lhs["score"] = score(lhs) if scoring.reciprocal or self._has_dropout else rhs["score"]

    def _score_questions(
        self, lhs: Tensor, rel: Tensor, rhs: Tensor, answers: Tensor, context: oarlock.Context
    ) -> QuestionOutput:
        """Scores each question against its answers, and against all entities of their type."""
        if self.negatives != "all":
            raise oarlock.InputError(
                "data.train.k_vs_all scores each question against all entities. Set "
                "model.negatives=all and task.loss=softmax."
            )
        scoring = self.scoring
        asks_source = lhs < 0
        source_types, target_types = self.types[rel].T
        asked_types = torch.where(asks_source, source_types, target_types)
        given_types = torch.where(asks_source, target_types, source_types)

        # An entity is looked up once, however many of the questions it is in.
        answers = answers.coalesce()
        owners = answers.indices()[0]
        type_count = len(self.graph.entities)
        given_keys = lhs.maximum(rhs) * type_count + given_types
        answer_keys = answers.values() * type_count + asked_types[owners]
        keys, places = torch.cat([given_keys, answer_keys]).unique(return_inverse=True)
        given_places, answer_places = places.split([len(rel), len(owners)])
        ids = keys // type_count
        types = keys % type_count
        vectors = self._look_up(ids, types)

        relation_rows = rel + asks_source * (len(self.relations) - len(self.graph.relations))
        given, relation = self._drop_out(
            vectors.index_select(0, given_places),
            self.relations.index_select(0, relation_rows),
            context.mode == "train",
        )
        query, bias = scoring.query(given, relation, "rhs")
        if not scoring.reciprocal:
            source_query, source_bias = scoring.query(given, relation, "lhs")
            query = torch.where(asks_source[:, None], source_query, query)
            bias = torch.where(asks_source, source_bias, bias)

        counts = owners.bincount(minlength=len(rel))
        pairs = torch.stack([owners, answer_places], 1)
        score = sum_scores(query, vectors, pairs, scoring.is_distance) / counts + bias
        asked = {"bias": bias, "score": score, "answer_count": counts}
        queries = Queries(query, asked_types, scoring.is_distance)
        asked["normaliser"], asked["mean_score"] = summarise_scores(self._tables(), queries)

        penalties = {}
        for name, (by_entity, by_relation) in self._penalties(vectors, ids, types, context).items():
            of_answers = torch.zeros_like(score).index_add(0, owners, by_entity[answer_places])
            penalties[name] = (
                by_entity[given_places] + by_relation[relation_rows] + of_answers / counts
            )
        return {"asked": asked, "penalties": penalties}

    def _edge_penalties(
        self, ends: _Ends, rel: Tensor, context: oarlock.Context
    ) -> dict[str, Tensor]:
        """Returns each edge's penalties on its source, its target and its relation."""
        if not self.penalty and not self.drift:
            return {}
        vectors, ids, types = (_concatenate_ends(ends, key) for key in ("answer", "id", "type"))
        penalties = {}
        for name, (by_entity, by_relation) in self._penalties(vectors, ids, types, context).items():
            source, target = by_entity.chunk(2)
            backward, forward = self.scoring.relation_vectors(by_relation, rel).values()
            penalties[name] = source + target + (backward + forward) / 2
        return penalties

    def _penalties(
        self, vectors: Tensor, ids: Tensor, types: Tensor, context: oarlock.Context
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each kind of penalty, for each of these entities and for every relation."""
        penalties = {}
        if self.penalty:
            penalties["penalty"] = (
                self.penalty * self.scoring.penalty(vectors, self.penalty_power),
                self.penalty * self.scoring.penalty(self.relations, self.penalty_power),
            )
        # The frozen copy is never in training mode, and has no copy of its own.
        if self.drift and self.training and context.mode == "train":
            if _PREVIOUS not in context.companions:
                raise oarlock.InputError(
                    "model.drift needs a frozen copy of the vectors that init_from loads. Add "
                    f"companions.{_PREVIOUS}={{}}."
                )
            previous = context.companions[_PREVIOUS]
            penalties["drift_penalty"] = (
                self.drift * _squared_drift(vectors, *previous.loaded_entities(ids, types)),
                self.drift * _squared_drift(self.relations, *previous.loaded_relations()),
            )
        return penalties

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


def _squared_drift(vectors: Tensor, previous: Tensor, is_loaded: Tensor) -> Tensor:
    """Returns each vector's squared distance from its previous value, or 0 if it had none."""
    return (vectors - previous).square().sum(-1) * is_loaded


def _concatenate_ends(ends: _Ends, key: str) -> Tensor:
    """Returns `ends["lhs"][key]` concatenated with `ends["rhs"][key]`."""
    return torch.cat([ends[name][key] for name in _ENDS])


def _split_between_ends(ends: _Ends, key: str, values: Tensor) -> None:
    """Stores the first half of `values` with the sources, and the second half with the targets."""
    ends["lhs"][key], ends["rhs"][key] = values.chunk(2)
