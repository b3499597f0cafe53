"""A table for each type of entity, and a vector for each relation."""

from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import Tensor, nn

import oarlock
from oarlock.graph import scoring as scorings
from oarlock.graph.ranking import Questions, normalisers, standings
from oarlock.graph.schema import Graph
from oarlock.graph.scoring import Scoring, paired
from oarlock.nn import Table

Negatives = Literal["batch", "uniform", "both", "all"]
ENDS = ("lhs", "rhs")
Ends = dict[str, dict[str, Tensor]]

_TRANSE_MARGIN = 6.0


def table_name(entity_type: str) -> str:
    return f"entities.{entity_type}.weight"


class Embeddings(nn.Module):
    """The model: a vector for each entity and relation.

    Gives, for each end of each edge, what the task needs in order to tell it from negatives.

    All of that belongs to the edge alone, its `draws` uniform negatives included. The task shares
    them out within chunks, so the layout has no say in which an edge meets.
    """

    def __init__(
        self,
        graph: Graph,
        width: int = 128,
        *,
        scoring: scorings.Name = "translation",
        reciprocal: bool = False,
        negatives: Negatives = "both",
        draws: int | None = None,
        penalty: float = 0.0,
        penalty_power: float = 3.0,
        margin: float | None = None,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        is_drawing = negatives in ("uniform", "both")
        problems = {
            "complex needs an even width.": scoring == "complex" and width % 2,
            "margin has no effect unless scoring is transe.": margin and scoring != "transe",
            f"draws has no effect with negatives={negatives}.": draws and not is_drawing,
            "draws should be at least 1.": draws is not None and draws < 1,
            "penalty should be at least 0, and penalty_power 2.": penalty < 0 or penalty_power < 2,
        }
        if found := [problem for problem, is_so in problems.items() if is_so]:
            raise oarlock.InputError(found[0])
        margin = _TRANSE_MARGIN * (scoring == "transe") if margin is None else margin
        self.graph = graph
        self.scoring = Scoring(scoring, reciprocal, margin)
        self.negatives = negatives
        self.draws = (draws or 1) * is_drawing
        self.penalty = penalty
        self.penalty_power = penalty_power
        # Then the task can score both ends by one product, given each target's with the relations.
        is_from_batch = negatives in ("batch", "both")
        are_few = 4 * len(graph.relations) <= width
        self._shares_products = self.scoring.only_shifts and is_from_batch and are_few
        self.entities = nn.Module()
        for name, rows in graph.entities.items():
            if hasattr(self.entities, name):
                raise oarlock.InputError(f"PyTorch reserves the name '{name}'. Rename that type.")
            self.entities.add_module(name, Table(rows, width, init_std=init_std))
        self.init_std = self._tables()[0].init_std
        self.relations = nn.Parameter(torch.empty(len(graph.relations) * (1 + reciprocal), width))
        self.reset_parameters()
        self.types: Tensor
        self.sizes: Tensor
        self.register_buffer("types", torch.from_numpy(graph.types_of_ends()), persistent=False)
        self.register_buffer("sizes", torch.tensor([*graph.entities.values()]), persistent=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.relations, std=self.init_std)

    def row_ids(self) -> dict[str, Any]:
        ids = self.graph.ids()
        names = [relation.name for relation in self.graph.relations]
        names += [f"{name} (inverse)" for name in names] * self.scoring.reciprocal
        return {table_name(n): ids.get(n) for n in self.graph.entities} | {"relations": names}

    @property
    def checkpoint_notes(self) -> dict[str, Any]:
        return {"graph": self.graph.as_data(), "scoring": asdict(self.scoring)}

    def _tables(self) -> list[Table]:
        return [table for table in self.entities.children() if isinstance(table, Table)]

    def _rows(self, ids: Tensor, types: Tensor) -> Tensor:
        """Each table is asked once, even for nothing, because other ranks may need this one."""
        tables = self._tables()
        if len(tables) == 1:
            return tables[0](ids)
        order = types.argsort(stable=True)
        parts = ids[order].split(types.bincount(minlength=len(tables)).tolist())
        rows = torch.cat([table(part) for table, part in zip(tables, parts, strict=True)])
        return rows.index_select(0, order.argsort())

    def forward(
        self,
        lhs: Tensor,
        rel: Tensor,
        rhs: Tensor,
        context: oarlock.Context,
        other_lhs: Tensor | None = None,
        other_rhs: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> dict[str, Any]:
        ends = self._ends({"lhs": lhs, "rhs": rhs}, rel, context)
        vectors = self.scoring.vectors(self.relations, rel)
        self._ask(ends, vectors, rel)
        output: dict[str, Any] = {**ends, "is_distance": self.scoring.is_distance}
        output["sizes"] = dict(self.graph.entities)
        if self.penalty:
            output["penalty"] = self._penalty(ends, vectors)
        if self.negatives == "all":
            _share_out(ends, normaliser=normalisers(self._tables(), self._questions(ends)))
        if context.mode != "train":
            most = None if candidates is None else int(candidates)
            self._rank(ends, [other_lhs, other_rhs], most)
        return output

    def _ends(self, ids: dict[str, Tensor], rel: Tensor, context: oarlock.Context) -> Ends:
        types = self.types[rel]
        ends = {name: {"id": ids[name], "type": types[:, n]} for n, name in enumerate(ENDS)}
        wanted = [(end, "answer", end["id"]) for end in ends.values()]
        for end in ends.values() if self.draws else ():
            end["drawn_ids"] = context.randint(self.sizes[end["type"], None], self.draws)
            wanted.append((end, "drawn", end["drawn_ids"]))
        rows = self._rows(
            torch.cat([some.flatten() for _, _, some in wanted]),
            torch.cat([e["type"].repeat_interleave(some[0].numel()) for e, _, some in wanted]),
        )
        parts = rows.split([some.numel() for _, _, some in wanted])
        for (end, key, some), part in zip(wanted, parts, strict=True):
            end[key] = part.view(*some.shape, -1)
        return ends

    def _ask(self, ends: Ends, vectors: dict[str, Tensor], rel: Tensor) -> None:
        """Gives each end its query, that query's bias, and the edge's score."""
        scoring = self.scoring
        lhs = ends["lhs"]
        rhs = ends["rhs"]
        rhs["query"], rhs["bias"] = scoring.query(lhs["answer"], vectors["rhs"], "rhs")
        if self._shares_products:
            with torch.autocast(rel.device.type, enabled=False):
                shifts = rhs["answer"] @ self.relations.T
            bias = shifts.gather(1, rel[:, None])[:, 0]
            lhs |= {"query": rhs["answer"], "bias": bias, "shifts": shifts, "rel": rel}
        else:
            lhs["query"], lhs["bias"] = scoring.query(rhs["answer"], vectors["lhs"], "lhs")
        for end in (rhs, lhs) if scoring.reciprocal else (rhs,):
            end["score"] = paired(end["query"], end["answer"], scoring.is_distance) + end["bias"]
        lhs.setdefault("score", rhs["score"])

    def _penalty(self, ends: Ends, vectors: dict[str, Tensor]) -> Tensor:
        lhs, rhs = (self.scoring.size(ends[name]["answer"], self.penalty_power) for name in ENDS)
        back, forth = (self.scoring.size(vectors[name], self.penalty_power) for name in ENDS)
        return self.penalty * (lhs + rhs + (back + forth) / 2)

    def _questions(self, ends: Ends) -> Questions:
        return Questions(_both(ends, "query"), _both(ends, "type"), self.scoring.is_distance)

    def _rank(self, ends: Ends, others: list[Tensor | None], most: int | None) -> None:
        ids = _both(ends, "id")
        true = [torch.stack([torch.arange(len(ids), device=ids.device), ids], 1)]
        for first, pairs in zip((0, len(ids) // 2), others, strict=True):
            true += [] if pairs is None else [pairs + pairs.new_tensor([first, 0])]
        answers = _both(ends, "answer")
        rivals, wins = standings(
            self._tables(), self._questions(ends), answers, torch.cat(true), most
        )
        _share_out(ends, rivals=rivals, wins=wins)


def _both(ends: Ends, key: str) -> Tensor:
    return torch.cat([ends[name][key] for name in ENDS])


def _share_out(ends: Ends, **found: Tensor) -> None:
    for key, both in found.items():
        ends["lhs"][key], ends["rhs"][key] = both.chunk(2)
