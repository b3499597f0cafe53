"""Dropout, label smoothing and K-vs-all training, against losses that are written term by term."""

import functools
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from support import graphs
from support.traces import assert_same, reference_loop, traced, traced_together

from oarlock.cli import main
from oarlock.graph import Edges, Embeddings, Graph, Relation

DROPOUT = {"dropout": 0.3, "relation_dropout": 0.2}
# The model's arguments, the loss, and whether the samples are questions.
CASES = {
    "complex": (
        {"scoring": "complex", "reciprocal": True, "penalty": 0.1, **DROPOUT},
        "softmax",
        True,
    ),
    "translation": ({"scoring": "translation", "penalty": 0.1}, "softmax", True),
    "transe": ({"scoring": "transe", "dropout": 0.3}, "softmax", True),
    "one-vs-all": ({"scoring": "complex", **DROPOUT}, "softmax", False),
    "sampled": ({"scoring": "distmult", "negatives": "batch"}, "softmax", False),
    "logistic": ({"scoring": "translation", "negatives": "batch", **DROPOUT}, "logistic", False),
    "one product": ({"scoring": "translation", "negatives": "batch"}, "logistic", False),
}
WIDTH = 12
CHUNK = 4
SMOOTHING = 0.2
GRAPH = Graph(graphs.ENTITIES, [Relation(**relation) for relation in graphs.RELATIONS])
EDGES = graphs.SPLITS["train"]


def model_of(case):
    return {"width": WIDTH, "negatives": "all"} | CASES[case][0]


def settings_of(case, folder):
    _, loss, k_vs_all = CASES[case]
    model = model_of(case)
    task = {"negatives": model["negatives"], "loss": loss, "label_smoothing": SMOOTHING}
    if model["negatives"] != "all":
        task["chunk"] = CHUNK
    (folder / "masks").mkdir(parents=True)
    factory = functools.partial(graphs.noting_masks, folder / "masks")
    return {
        "model": {"type": factory, "graph": "${facts.graph}", **model},
        "task": {"type": "oarlock.graph:PredictLinks", **task},
        "data": {
            "path": str(graphs.write_splits(folder / "edges")),
            "train": {"type": "oarlock.graph:Edges", **graphs.SCHEMA, "k_vs_all": k_vs_all},
            "shuffle": False,
        },
        "batch": {"size": 12},
        "steps": 2,
        "precision": "fp64",
        "optimizer": {"type": "sgd", "lr": 0.1},
    }


def questions():
    """Returns, for each question, the pairs of an edge and the end that answer it."""
    grouped = defaultdict(list)
    for edge in EDGES:
        for end in ("lhs", "rhs"):
            grouped[graphs.replaced(edge, end, -1)].append((edge, end))
    return [grouped[question] for question in sorted(grouped)]


def term(weights, model, loss, edge, end, mates, masks):
    """Returns the loss of one end of one edge. `masks` scale the given entity and the relation."""
    own = edge[0 if end == "lhs" else 2]
    entities = [own, *graphs.negatives(edge, end, mates, model["negatives"])]
    edges = [graphs.replaced(edge, end, entity) for entity in entities]
    scores = torch.stack([graphs.score(weights, e, end, masks=masks, **model) for e in edges])
    penalty = model.get("penalty", 0) * graphs.penalty_of(weights, edge, end, **model)
    if loss == "softmax":
        return penalty + F.cross_entropy(scores, torch.tensor(0), label_smoothing=SMOOTHING)
    others = len(entities) - 1
    labels = scores.new_tensor([1 - SMOOTHING / 2] + [SMOOTHING / 2] * others)
    shares = scores.new_tensor([bool(others) / 2] + [0.5 / (others or 1)] * others)
    return penalty + F.binary_cross_entropy_with_logits(scores, labels, shares, reduction="sum")


def reference(case, folder):
    _, loss, k_vs_all = CASES[case]
    model = model_of(case)
    samples = questions() if k_vs_all else [[(edge, "rhs"), (edge, "lhs")] for edge in EDGES]

    def loss_of(module, positions):
        weights = dict(module.named_parameters())
        terms = []
        for position in positions:
            mates = [(edge, None) for edge in EDGES[position // CHUNK * CHUNK :][:CHUNK]]
            masks = torch.load(folder / "masks" / f"{position}.pt")
            for number, (edge, end) in enumerate(samples[position]):
                own_masks = masks[min(number, len(masks) - 1)]
                terms.append(term(weights, model, loss, edge, end, mates, own_masks))
        return torch.stack(terms).mean()

    trace = reference_loop(lambda: Embeddings(GRAPH, **model), [range(12), range(12, 24)], loss_of)
    return graphs.with_zero_gradients(trace)


@pytest.mark.parametrize(
    "cases",
    [("complex", "logistic"), pytest.param(list(CASES)[::-1], marks=pytest.mark.long)],
    ids=["some", "all"],
)
def test_each_loss_is_the_plain_one_alone_and_on_two_ranks_with_sharded_tables(cases, tmp_path):
    layouts = ["", "mesh.shard=2 batch.micro=4"]
    runs = [
        (settings_of(case, tmp_path / "two" / case), layouts[number % 2])
        for number, case in enumerate(cases)
    ]
    for case, on_two in zip(cases, traced_together(runs, 2), strict=True):
        alone = traced(settings_of(case, tmp_path / case))
        expected = reference(case, tmp_path / case)
        assert_same(alone, expected, 1e-10)
        assert_same(on_two, expected, 1e-10)


def test_dropout_has_its_rates_in_training_and_nothing_changes_in_evaluation(tmp_path):
    settings = settings_of("one-vs-all", tmp_path)
    settings["data"]["validation"] = {"type": "oarlock.graph:HeldOut", "graph": "${facts.graph}"}
    found = traced(settings, "optimizer.lr=0", "model.width=200")
    masks = [torch.load(tmp_path / "masks" / f"{position}.pt") for position in range(24)]
    masks = torch.stack([torch.stack(pair) for own in masks for pair in own])
    assert (masks == 0).double().mean((0, 2)).tolist() == pytest.approx([0.3, 0.2], abs=0.02)
    assert len(masks.flatten(0, 1).unique(dim=0)) == 96
    plain = "model.dropout=0", "model.relation_dropout=0", "task.label_smoothing=0"
    expected = traced(settings, "optimizer.lr=0", "model.width=200", *plain)
    for name in ("loss", "mrr"):
        assert found.records[-1][name] == pytest.approx(expected.records[-1][name], abs=1e-12)


def test_all_questions_together_have_the_loss_of_all_edges_and_a_run_resumes_exactly(tmp_path):
    settings = settings_of("translation", tmp_path)
    by_edge = traced(settings, "data.train.k_vs_all=false", f"batch.size={len(EDGES)}")
    assert_same(traced(settings, f"batch.size={len(questions())}"), by_edge)
    noisy = "model.dropout=0.3", "data.shuffle=true"
    traced(settings, *noisy, out="run", last_step=1)
    resumed = traced(settings, *noisy, out="run").weights[-1]
    torch.testing.assert_close(resumed, traced(settings, *noisy).weights[-1], rtol=0, atol=0)


def test_a_question_is_shown_with_a_question_mark(tmp_path):
    edges = Edges(graphs.write_splits(tmp_path / "edges"), **graphs.SCHEMA, k_vs_all=True)
    assert len(edges) == len(questions())
    assert edges.describe(edges.__getitems__([0])) == "user ?\tfollows\tuser 0"


@pytest.mark.long
def test_oarlock_check_accepts_batches_of_questions():
    given = "data.train.planted={communities: 2}", "data.train.k_vs_all=true", "model.dropout=0.2"
    assert main(["check", "triples", *given, "model.width=8", "batch.size=16", "mesh.shard=2"]) == 0
