"""A small typed graph in files, and graph embeddings written densely, one edge at a time."""

import pyarrow
import pyarrow.parquet
import torch
import torch.nn.functional as F

from oarlock.graph import Embeddings

ENTITIES = {"user": 7, "film": 5, "genre": 2}
RELATIONS = [
    {"name": "follows", "lhs": "user", "rhs": "user"},
    {"name": "likes", "lhs": "user", "rhs": "film"},
    {"name": "is", "lhs": "film", "rhs": "genre"},
]
SCHEMA = {"entities": ENTITIES, "relations": RELATIONS}


def typed_edges(count, seed):
    """Only the last has a genre, so most ranks never ask for one."""
    draws = torch.Generator().manual_seed(seed)
    edges = []
    for number in range(count):
        rel = 2 if number == count - 1 else int(torch.randint(2, (), generator=draws))
        sizes = (ENTITIES[RELATIONS[rel][end]] for end in ("lhs", "rhs"))
        lhs, rhs = (int(torch.randint(size, (), generator=draws)) for size in sizes)
        edges.append((lhs, rel, rhs))
    return edges


def _splits():
    """Training has repeats. No held-out edge is in any other place."""
    train = typed_edges(36, 0)
    others = [edge for edge in dict.fromkeys(typed_edges(99, 1)[::-1]) if edge not in train]
    return {"train": train, "valid": others[:17][::-1], "test": others[17:26]}


SPLITS = _splits()


def write_parquet(file, edges, names=("lhs", "rel", "rhs"), **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    columns = dict(zip(names, map(list, zip(*edges, strict=True)), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file


def write_splits(folder):
    for name, edges in SPLITS.items():
        write_parquet(folder / f"{name}.parquet", edges)
    return folder


class Noting(Embeddings):
    """Leaves its uniform draws in a folder, by the edge's position."""

    folder = None

    def _ends(self, ids, rel, context):
        ends = super()._ends(ids, rel, context)
        if self.draws and context.mode == "train":
            for n, position in enumerate(context.positions.tolist()):
                drawn = {name: end["drawn_ids"][n].tolist() for name, end in ends.items()}
                torch.save(drawn, self.folder / f"{position}.pt")
        return ends


def noting(folder, **arguments):
    model = Noting(**arguments)
    model.folder = folder
    return model


class NotingMasks(Embeddings):
    """Leaves the dropout masks of each of a sample's queries in a folder, by its position."""

    folder = None

    def forward(self, lhs, rel, rhs, context, other_lhs=None, other_rhs=None, answers=None):
        self.masks = []
        output = super().forward(lhs, rel, rhs, context, other_lhs, other_rhs, answers=answers)
        masks = vars(self).pop("masks")
        if context.mode == "train":
            for n, position in enumerate(context.positions.tolist()):
                own = [[mask[n].clone() for mask in pair] for pair in masks]
                torch.save(own, self.folder / f"{position}.pt")
        return output

    def _drop_out(self, given, relation, is_training):
        dropped = super()._drop_out(given, relation, is_training)
        rates = self.dropout, self.relation_dropout
        self.masks.append(
            [(x != 0).double() / (1 - p) for x, p in zip(dropped, rates, strict=True)]
        )
        return dropped


def noting_masks(folder, **arguments):
    model = NotingMasks(**arguments)
    model.folder = folder
    return model


def with_zero_gradients(trace):
    """Gives a table that a step did not use the zeros that Oarlock reports for it."""
    for gradients, weights in zip(trace.gradients, trace.weights, strict=True):
        gradients |= {n: torch.zeros_like(weights[n]) for n, g in gradients.items() if g is None}
    return trace


def score(
    weights, edge, end, scoring="translation", reciprocal=False, margin=6.0, masks=(1, 1), **_
):
    """As the papers write it. `end` is the one that is asked for.

    The `masks` multiply the entity at the other end, and the relation.
    """
    lhs, rel, rhs = edge
    source = weights[f"entities.{RELATIONS[rel]['lhs']}.weight"][lhs]
    target = weights[f"entities.{RELATIONS[rel]['rhs']}.weight"][rhs]
    if end == "lhs":
        target = target * masks[0]
    else:
        source = source * masks[0]
    if reciprocal and end == "lhs":
        source, rel, target = target, rel + len(RELATIONS), source
    vector = weights["relations"][rel] * masks[1]
    if scoring == "translation":
        return (source + vector) @ target
    if scoring == "transe":
        return margin - (source + vector - target).norm()
    if scoring == "distmult":
        return (source * vector * target).sum()
    source, vector, target = (torch.complex(*row.chunk(2)) for row in (source, vector, target))
    return (source * vector * target.conj()).sum().real


def replaced(edge, end, entity):
    return (entity, *edge[1:]) if end == "lhs" else (*edge[:2], entity)


def _own(edge, end):
    return edge[0 if end == "lhs" else 2]


def negatives(edge, end, chunk, source):
    """`chunk` has pairs of an edge and its draws."""
    kind = RELATIONS[edge[1]][end]
    if source == "all":
        found = range(ENTITIES[kind])
    else:
        alike = [(other, drawn) for other, drawn in chunk if RELATIONS[other[1]][end] == kind]
        found = [_own(other, end) for other, _ in alike] * (source != "uniform")
        found += [n for _, drawn in alike for n in drawn[end]] if source != "batch" else []
    return [entity for entity in found if entity != _own(edge, end)]


def penalty_of(weights, edge, end, scoring="translation", reciprocal=False, **_):
    lhs, rel, rhs = edge
    rows = [
        weights[f"entities.{RELATIONS[rel]['lhs']}.weight"][lhs],
        weights["relations"][rel + len(RELATIONS) * (reciprocal and end == "lhs")],
        weights[f"entities.{RELATIONS[rel]['rhs']}.weight"][rhs],
    ]
    rows = [torch.complex(*row.chunk(2)) if scoring == "complex" else row for row in rows]
    return sum((row.abs() ** 3).sum() for row in rows)


def dense_loss(weights, edges, draws, model, loss, chunk):
    terms = []
    pairs = list(zip(edges, draws, strict=True))
    for number, edge in enumerate(edges):
        for end in ("lhs", "rhs"):
            mates = pairs[number // chunk * chunk :][:chunk]
            entities = [_own(edge, end), *negatives(edge, end, mates, model["negatives"])]
            scores = torch.stack(
                [score(weights, replaced(edge, end, n), end, **model) for n in entities]
            )
            if loss == "softmax":
                term = F.cross_entropy(scores, torch.tensor(0))
            else:
                others = len(entities) - 1
                labels = scores.new_tensor([1] + [0] * others)
                shares = scores.new_tensor([bool(others) / 2] + [0.5 / (others or 1)] * others)
                term = F.binary_cross_entropy_with_logits(scores, labels, shares, reduction="sum")
            terms.append(term + model.get("penalty", 0) * penalty_of(weights, edge, end, **model))
    return torch.stack(terms).mean()


def dense_standings(weights, edge, end, known, model):
    """The answer's rank, and the share of its rivals that it beats."""
    kind = RELATIONS[edge[1]][end]
    own = score(weights, edge, end, **model)
    others = {replaced(edge, end, n) for n in range(ENTITIES[kind])} - known - {edge}
    lost = sum((own < (s := score(weights, o, end, **model))) + (own == s) / 2 for o in others)
    return 1 + float(lost), 1 - float(lost) / len(others) if others else 1
