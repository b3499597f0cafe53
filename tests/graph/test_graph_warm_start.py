"""A warm start on a changed graph, against a plain loop that looks each row up by its id."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.traces import traced, traced_together

import oarlock

OLD = [(f"e{n % 7}", "ab"[n % 2], f"e{(3 * n + 1) % 9}") for n in range(12)]
# The entity e7 and the relation b are gone, three ids are new, and all rows have moved.
NEW = [("é", "c", "e5"), ("e5", "a", "new")]
NEW += [(lhs, "a", rhs) for lhs, _, rhs in OLD[::-1] if rhs != "e7"]
NEW += [("e0", "c", "e1"), ("e0", "c", "e2")]
TABLE = "entities.entity.weight"
LR = 0.1
DRIFT = 0.7


def settings_of(edges, name, steps=2):
    Path(name).write_text("\n".join(map("\t".join, edges)), "utf-8")
    model = {"width": 4, "scoring": "distmult", "reciprocal": True, "negatives": "all"}
    return {
        "model": {"type": "oarlock.graph:Embeddings", "graph": "${facts.graph}", **model},
        "task": {"type": "oarlock.graph:PredictLinks", "negatives": "all"},
        "data": {
            "train": {
                "type": "oarlock.graph:Edges",
                "path": str(Path(name).resolve()),
                "held_out": 0,
            }
        },
        "batch": {"size": len(edges)},
        "steps": steps,
        "precision": "fp64",
        "optimizer": {"type": "adagrad", "lr": LR},
        "tables": [{"optimizer": "rowwise_adagrad", "lr": LR}],
    }


def ids_of(edges):
    entities = list(dict.fromkeys(name for lhs, _, rhs in edges for name in (lhs, rhs)))
    relations = list(dict.fromkeys(rel for _, rel, _ in edges))
    return {TABLE: entities, "relations": relations + [f"{name} (inverse)" for name in relations]}


def by_id(edges, weights):
    ids = ids_of(edges)
    return {key: row for name in ids for key, row in zip(ids[name], weights[name], strict=True)}


def initial(edges):
    return by_id(
        edges,
        traced(settings_of(edges, "still.txt", 1), "optimizer.lr=0", "tables.0.lr=0").weights[0],
    )


def plain_adagrad(edges, rows, sums, previous):
    """Trains a dict of vectors for two steps, and returns it with Adagrad's sums."""
    entities = ids_of(edges)[TABLE]
    sums = {key: sums.get(key, 0) for key in rows}
    for _ in range(2):
        rows = {key: row.clone().requires_grad_() for key, row in rows.items()}
        table = torch.stack([rows[key] for key in entities])
        terms = []
        for lhs, rel, rhs in edges:
            for keys in ((lhs, rel, rhs), (rhs, f"{rel} (inverse)", lhs)):
                scores = table @ (rows[keys[0]] * rows[keys[1]])
                drift = sum((rows[k] - previous[k]).square().sum() for k in keys if k in previous)
                terms.append(
                    F.cross_entropy(scores, torch.tensor(entities.index(keys[2]))) + DRIFT * drift
                )
        torch.stack(terms).mean().backward()
        for key, row in rows.items():
            sums[key] = sums[key] + (
                row.grad.square().mean() if key in entities else row.grad.square()
            )
            rows[key] = (row - LR * row.grad / (sums[key].sqrt() + 1e-10)).detach()
    return rows, sums


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_rows_and_their_state_follow_their_ids_and_only_old_rows_are_held_back(tmp_path):
    old_rows, old_sums = plain_adagrad(OLD, initial(OLD), {}, {})
    assert_close(by_id(OLD, traced(settings_of(OLD, "old.txt"), out="old").weights[-1]), old_rows)
    start = {key: old_rows.get(key, row) for key, row in initial(NEW).items()}

    warm = settings_of(NEW, "new.txt") | {"init_from": {"path": str(tmp_path / "old")}}
    held = f"init_from.optimizer=true model.drift={DRIFT} companions.previous={{}}"
    with_all, _ = plain_adagrad(NEW, start, old_sums, old_rows)
    questions = {(lhs, rel, None) for lhs, rel, _ in NEW} | {(None, *edge[1:]) for edge in NEW}
    expected = {
        "": plain_adagrad(NEW, start, {}, {})[0],
        held: with_all,
        f"{held} mesh.shard=2 batch.micro=2": with_all,
        f"{held} data.train.k_vs_all=true batch.size={len(questions)}": with_all,
    }
    traces = traced_together([(warm, layout) for layout in expected], 2)
    for trace, rows in zip(traces, expected.values(), strict=True):
        assert_close(by_id(NEW, trace.weights[-1]), rows)
    assert f"Rows of {TABLE}, matched by id: 7 kept, 2 new, 1 dropped" in traces[0].log
    assert "Rows of relations, matched by id: 2 kept, 2 new, 2 dropped" in traces[0].log

    traced(warm, *held.split(), out="new", last_step=1)
    assert_close(by_id(NEW, traced(warm, *held.split(), out="new").weights[-1]), with_all)


@pytest.mark.parametrize("source", ["old", "export", "export/model.safetensors"])
def test_the_same_edges_in_another_order_and_in_small_blocks(source, monkeypatch):
    monkeypatch.setattr("oarlock.checkpoint.weights.row_matching.CHUNK_BYTES", 100)
    old = traced(settings_of(OLD, "old.txt"), out="old").weights[-1]
    oarlock.export("old", "export")
    still = f"init_from={source}", "optimizer.lr=0", "tables.0.lr=0", "meta_device=true"
    found = traced(settings_of(OLD[::-1], "new.txt", 1), *still).weights[0]
    assert not torch.equal(found[TABLE], old[TABLE])
    assert_close(by_id(OLD[::-1], found), by_id(OLD, old))


def lookup(ids, rows=None):
    model = torch.nn.Embedding(rows or len(ids), 2)
    model.row_ids = lambda: {"weight": ids}
    return model


def train_lookup(ids, rows, *overrides, out=None):
    settings = {
        "model": lambda: lookup(ids, rows),
        "task": lambda output, batch: output.square().mean(),
        "data": {"train": [torch.tensor([0, 1])]},
        "batch": {"size": 1},
        "steps": 1,
        "optimizer": {"type": "adamw", "lr": 0},
    }
    return traced(settings, *overrides, out=out).weights[0]["weight"]


def test_any_models_rows_are_matched_and_numbers_are_ids_too():
    old = train_lookup(None, 3, "seed=1", out="old")
    fresh = train_lookup(None, 5)
    grown = train_lookup(None, 5, "init_from={path: old, optimizer: true}")
    assert torch.equal(grown, torch.cat([old, fresh[3:]]))
    assert torch.equal(train_lookup(None, 2, "init_from=old"), old[:2])
    assert torch.equal(train_lookup(["2", "0", "1"], 3, "init_from=old"), old[[2, 0, 1]])
    assert torch.equal(train_lookup(None, 5, "init_from={path: old, missing: [weight]}"), fresh)
    with pytest.raises(oarlock.InputError, match="Several rows of weight have the id '1' here"):
        train_lookup(["1", "0", "1"], 3, "init_from=old")


def test_state_that_is_not_kept_by_row_and_another_width_are_refused():
    factored = "optimizer.type=torch.optim:Adafactor", "optimizer.lr=0.1"
    train_lookup(None, 3, *factored, out="old")
    with pytest.raises(oarlock.InputError, match="not kept row by row"):
        train_lookup(None, 4, *factored, "init_from={path: old, optimizer: true}")
    traced(settings_of(OLD, "old.txt", 1), out="graph")
    with pytest.raises(oarlock.InputError, match=re.escape("is [8, 4] there and [9, 6] here")):
        traced(settings_of(NEW, "new.txt"), "init_from=graph", "model.width=6")


def test_ids_are_found_as_in_a_dict():
    draws = random.Random(0)
    names = ["".join(draws.choices("aé\0 ", k=draws.randrange(5))) for _ in range(400)]
    known, asked = names[:150], names[150:]
    expected = [known.index(name) if name in known else -1 for name in asked]
    assert np.array_equal(oarlock.Ids.of(known).rows_of(oarlock.Ids.of(asked)), expected)
