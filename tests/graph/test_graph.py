"""Graph embeddings against dense references: losses, gradients, ranks, exports and neighbours."""

import functools
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file
from support import graphs
from support.processes import on_ranks, records
from support.traces import assert_same, reference_loop, traced

import oarlock
from oarlock.cli import main
from oarlock.graph import Edges, Embeddings, Graph, Relation, losses, neighbours, ranking

# From a width of 12, translations score both ends by one product.
CASES = {
    "twhin": ({"scoring": "translation", "negatives": "both", "draws": 2, "width": 12}, "logistic"),
    "batch": ({"scoring": "translation", "negatives": "batch"}, "logistic"),
    "shared": ({"scoring": "translation", "negatives": "batch", "width": 12}, "softmax"),
    "transe": ({"scoring": "transe", "negatives": "uniform", "reciprocal": True}, "softmax"),
    "margin": ({"scoring": "transe", "negatives": "both", "margin": 2.0}, "logistic"),
    "distmult": ({"scoring": "distmult", "negatives": "batch", "penalty": 0.1}, "softmax"),
    "complex": ({"scoring": "complex", "negatives": "both"}, "softmax"),
    "distances": ({"scoring": "transe", "negatives": "all"}, "softmax"),
    "triples": (
        {"scoring": "complex", "negatives": "all", "reciprocal": True, "penalty": 0.1},
        "softmax",
    ),
}
CHUNK = 4


def settings_of(case, folder):
    model, loss = CASES[case]
    (folder / "draws").mkdir(exist_ok=True)
    chunk = {} if model["negatives"] == "all" else {"chunk": CHUNK}
    task = {"negatives": model["negatives"], "loss": loss, **chunk}
    return {
        "model": {
            "type": functools.partial(graphs.noting, folder / "draws"),
            "graph": "${facts.graph}",
            "width": 6,
            **model,
        },
        "task": {"type": "oarlock.graph:PredictLinks", **task},
        "data": {
            "path": str(graphs.write_splits(folder / "edges")),
            "train": {"type": "oarlock.graph:Edges", **graphs.SCHEMA},
            "validation": {"type": "oarlock.graph:HeldOut", "graph": "${facts.graph}"},
            "shuffle": False,
        },
        "batch": {"size": 12},
        "steps": 3,
        "precision": "fp64",
        "optimizer": {"type": "sgd", "lr": 0.1},
    }


def reference(case, folder):
    model, loss = CASES[case]
    graph = Graph(graphs.ENTITIES, [Relation(**relation) for relation in graphs.RELATIONS])
    files = [folder / "draws" / f"{position}.pt" for position in range(36)]
    draws = [torch.load(file) if file.exists() else None for file in files]

    def loss_of(module, span):
        weights = dict(module.named_parameters())
        edges = graphs.SPLITS["train"]
        return graphs.dense_loss(weights, edges[span], draws[span], model, loss, CHUNK)

    spans = [slice(start, start + 12) for start in (0, 12, 24)]
    trace = reference_loop(lambda: Embeddings(graph, **{"width": 6} | model), spans, loss_of)
    return graphs.with_zero_gradients(trace)


def expected_metrics(weights, model, split="valid", filtered=True, skip=False):
    known = {edge for edges in graphs.SPLITS.values() for edge in edges} if filtered else set()

    def entities(edge):
        return {(graphs.RELATIONS[edge[1]][e], edge[n]) for e, n in (("lhs", 0), ("rhs", 2))}

    seen = set().union(*map(entities, graphs.SPLITS["train"]))
    edges = [edge for edge in graphs.SPLITS[split] if entities(edge) <= seen]
    ranks, aucs = torch.tensor(
        [
            graphs.dense_standings(weights, e, end, known, model)
            for e in edges
            for end in ("lhs", "rhs")
        ],
        dtype=torch.float64,
    ).T
    each = {"mrr": 1 / ranks, "hits@1": ranks <= 1, "hits@3": ranks <= 3, "auc": aucs}
    count = 2 * len(edges if skip else graphs.SPLITS[split])
    means = {name: values.sum().item() / count for name, values in each.items()}
    return means | {"unseen": len(graphs.SPLITS[split]) - len(edges)}


def assert_metrics(record, expected):
    assert {name: record[name] for name in expected} == pytest.approx(expected, abs=1e-12)


LAYOUTS = [
    *((case, 1, ()) for case in CASES),
    ("twhin", 1, ("batch.micro=3",)),
    ("twhin", 2, ()),
    ("twhin", 3, ()),
    ("transe", 2, ("batch.micro=4", "mesh.shard=2")),
    ("triples", 3, ()),
    *(pytest.param(case, ranks, (), marks=pytest.mark.long) for case in CASES for ranks in (2, 3)),
]


@pytest.mark.parametrize(("case", "ranks", "overrides"), LAYOUTS)
def test_loss_gradients_and_ranks_are_those_of_a_dense_reference(case, ranks, overrides, tmp_path):
    settings = settings_of(case, tmp_path)
    found = alone = traced(settings)
    expected = reference(case, tmp_path)
    if ranks > 1 or overrides:
        found = traced(settings, *overrides, ranks=ranks)
    assert_same(found, expected, 1e-10)
    assert_metrics(found.records[-1], expected_metrics(found.weights[-1], CASES[case][0]))
    assert found.records[-1]["loss"] == pytest.approx(alone.records[-1]["loss"], abs=1e-12)


def test_uniform_negatives_cover_the_right_type(tmp_path):
    traced(settings_of("twhin", tmp_path), "model.draws=40", "data.validation=null")
    for position, (_, rel, _) in enumerate(graphs.SPLITS["train"]):
        for end, drawn in torch.load(tmp_path / "draws" / f"{position}.pt").items():
            rows = graphs.ENTITIES[graphs.RELATIONS[rel][end]]
            assert set(drawn) <= set(range(rows)) and len(set(drawn)) >= rows - 1


@pytest.mark.parametrize(
    ("overrides", "how"),
    [
        (["data.validation.split=test"], {"split": "test"}),
        (["data.validation.filtered=false"], {"filtered": False}),
        (["task.unseen=skip"], {"skip": True}),
    ],
)
def test_ranking_in_small_blocks(overrides, how, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "_ROWS_PER_BLOCK", 2)
    found = traced(settings_of("triples", tmp_path), *overrides)
    assert_same(found, reference("triples", tmp_path), 1e-10)
    assert_metrics(
        found.records[-1], expected_metrics(found.weights[-1], CASES["triples"][0], **how)
    )


def ring(folder, size=40, valid=("0\tnext\t2",), name=str):
    folder.mkdir()
    lines = [f"{name(n)}\tnext\t{name((n + 1) % size)}" for n in range(size)]
    (folder / "train.txt").write_text("\n".join(lines))
    (folder / "valid.txt").write_text("\n".join(valid))
    return f"data.path={folder}"


def evaluated_with(value, *overrides):
    for step in oarlock.train("triples", "steps=1", *overrides, out="run", overwrite=True):
        with torch.no_grad():
            row = torch.rand(step.model.relations.shape[1]) * value
            step.model.entities.entity.weight.copy_(row)
        record = step.evaluate()
    return record


@pytest.mark.parametrize("scoring", ["complex", "transe"])
def test_ties_rank_at_their_mean_and_nan_ranks_last(scoring, tmp_path):
    """Of 40 entities, one is the answer and one is filtered."""
    given = ring(tmp_path / "ring"), f"model.scoring={scoring}", "batch.size=8"
    tied = evaluated_with(3.7, *given)
    assert (tied["mrr"], tied["auc"]) == pytest.approx((1 / 20, 0.5))
    assert evaluated_with(torch.nan, *given)["mrr"] == pytest.approx(1 / 39)


def test_a_sample_of_candidates(tmp_path):
    given = ring(tmp_path / "ring", 400, ["0\tnext\t200"]), "batch.size=8"
    record = evaluated_with(1, *given, "data.validation.candidates=10")
    assert "mrr" not in record
    assert (record["sampled_mrr"], record["auc"]) == pytest.approx((1 / 6, 0.5))
    whole = evaluated_with(1, *given, "data.validation.candidates=1000")
    assert whole["mrr"] == pytest.approx(1 / 200)


def test_unseen_entities_are_reported_and_count_as_asked(tmp_path):
    given = ring(tmp_path / "ring", valid=["0\tnext\t2", "0\tnext\tnew", "new\tnext\tnewer"])
    record = evaluated_with(1, given)
    assert (record["unseen"], record["mrr"]) == pytest.approx((2, 1 / 60))
    assert "2 of 3 validation edges name an entity" in Path("run/train.log").read_text()
    assert evaluated_with(1, given, "task.unseen=skip")["mrr"] == pytest.approx(1 / 20)


def test_twhin_finds_the_planted_communities():
    small = "data.train.planted={communities: 10, users: 20, posts: 30}", "model.width=16"
    record = oarlock.train("twhin", *small, "batch.size=256", out="run").finish()["validation"]
    assert record["auc"] > 0.85
    assert [post % 10 for post, _ in neighbours("run", 13, "likes")] == [3] * 10


def _train(*overrides, out):
    oarlock.train("triples", "model.width=8", "batch.size=12", *overrides, out=out).finish()


def test_export_and_neighbours_have_the_original_ids_and_need_no_data(tmp_path, capfd):
    names = [f"{n:03}" for n in range(6)] + ["naïve id"]
    path = ring(tmp_path / "ring", 7, ["000\tnext\t002"], names.__getitem__)
    on_ranks(2, _train, path, "steps=30", out=tmp_path / "run")
    capfd.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    again = json.loads(capfd.readouterr().out)
    assert again == pytest.approx(records("run", "validation")[-1], abs=1e-5)
    for folder in ("ring", "cache"):
        shutil.rmtree(folder)
    oarlock.export("run", "export")
    weights = load_file("export/model.safetensors")
    for name, ids in {
        "entities.entity.weight": names,
        "relations": ["next", "next (inverse)"],
    }.items():
        table = pyarrow.parquet.read_table(f"export/{name.removesuffix('.weight')}.parquet")
        assert table.to_pydict() == {"id": ids, "embedding": weights[name].tolist()}
    assert main(["neighbours", "run", "005", "--top", "1"]) == 0
    assert capfd.readouterr().out.startswith("naïve id\t")
    assert main(["neighbours", "run", "naïve id", "--relation=next", "--reverse", "--json"]) == 0
    found = [item["id"] for item in json.loads(capfd.readouterr().out)["neighbours"]]
    assert found[0] == "005" and sorted(found) == names[:6]
    for words, message in {
        ("5",): "has no '5'",
        ("005", "--relation=x"): "no relation 'x'",
    }.items():
        assert main(["neighbours", "run", *words]) == 2
        assert message in capfd.readouterr().err


@pytest.mark.parametrize("case", ["twhin", "margin", "triples"])
def test_neighbours_and_exports_by_blocks_of_rows(case, tmp_path, monkeypatch):
    for module in ("sources", "safetensors_writer"):
        monkeypatch.setattr(f"oarlock.checkpoint.weights.{module}.CHUNK_BYTES", 100)
    weights = traced(settings_of(case, tmp_path), out="run").weights[-1]
    for end, kind in (("lhs", "user"), ("rhs", "film")):
        edges = [graphs.replaced((3, 1, 3), end, n) for n in range(graphs.ENTITIES[kind])]
        scores = torch.stack([graphs.score(weights, e, end, **CASES[case][0]) for e in edges])
        ids, found = zip(*neighbours("run", 3, "likes", 4, reverse=end == "lhs"), strict=True)
        assert list(ids) == scores.topk(4).indices.tolist()
        assert list(found) == pytest.approx(scores.topk(4).values.tolist())
    oarlock.export("run", "export")
    torch.testing.assert_close(load_file("export/model.safetensors"), weights, rtol=0, atol=0)
    users = pyarrow.parquet.ParquetFile("export/entities.user.parquet")
    assert users.num_row_groups >= 4
    expected = {"id": list(range(7)), "embedding": weights["entities.user.weight"].tolist()}
    assert users.read().to_pydict() == expected


def test_weights_are_refused_for_rows_that_stand_for_other_ids(tmp_path, capfd):
    _train(ring(tmp_path / "ring"), "steps=1", out="run")
    other = ring(tmp_path / "other", name=lambda n: (n + 1) % 40)
    assert main(["eval", "run", other]) == 2
    assert "the rows of entities.entity.weight stand for other ids" in capfd.readouterr().err
    other = ring(tmp_path / "unrelated", name="n{}".format)
    with pytest.raises(oarlock.InputError, match="other ids there, such as '0', and none is"):
        _train(other, "steps=1", "init_from=run", out="next")
    _train(other, "steps=1", "init_from={path: run, only: [relations]}", out="next")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.width=7"], "complex needs an even width"),
        (["model.draws=2"], "draws has no effect"),
        (["model.margin=2"], "margin has no effect"),
        (["model.dropout=1"], "dropout is 1.0. Give a share"),
        (["task.label_smoothing=-1"], "label_smoothing is -1.0. Give a share"),
        (["data.train.k_vs_all=true", "model.negatives=batch", "task.chunk=4"], "negatives=all"),
        (["model.drift=1"], "Add companions.previous={}"),
        (["model.drift=1", "companions.previous={}"], "Name an earlier run with init_from"),
        (["task.loss=logistic"], "negatives=all is a softmax"),
        (["task.negatives=batch", "task.chunk=4"], "unlike the model's"),
        (["data.validation.split=test"], "There are no test edges"),
    ],
)
def test_settings_that_do_not_fit_are_refused(overrides, message, tmp_path):
    with pytest.raises(oarlock.InputError, match=message):
        _train(ring(tmp_path / "ring"), "steps=1", *overrides, out="run")


def test_rows_beyond_the_integers_of_fp32_are_told_apart():
    ids = torch.tensor([[2**24, 2**24 + 1]])
    types = torch.zeros(1, 2, dtype=torch.long)
    pool = losses.NegativePool(torch.zeros(1, 2, 2), ids, types)
    found = losses.exclusion_mask({"id": ids, "type": types}, pool, {"node": 2**25})
    assert found.tolist() == [[[1, 0], [0, 1]]]


def test_mixed_precision_resumes_exactly_and_predicts(tmp_path):
    given = ["twhin", ring(tmp_path / "ring"), "precision=bf16", "steps=4", "task.chunk=4"]
    given += ["batch.size=8", "tables.0.precision=bf16"]
    unbroken = oarlock.train(*given, out="unbroken").finish()["validation"]
    for step in oarlock.train(*given, out="run"):
        if step.number == 2:
            break
    assert oarlock.train(*given, out="run").finish()["validation"] == unbroken
    assert main(["predict", "run", "--to", "ranks.jsonl"]) == 0
    edge = json.loads(Path("ranks.jsonl").read_text())
    assert (1 / edge["lhs_rank"] + 1 / edge["rhs_rank"]) / 2 == pytest.approx(unbroken["mrr"])
    assert "\t".join(edge[n] for n in ("lhs", "rel", "rhs")) in Path("ring/valid.txt").read_text()
    oarlock.export("run", "export")
    rows = pyarrow.parquet.read_table("export/entities.entity.parquet")["embedding"].to_pylist()
    assert rows == load_file("export/model.safetensors")["entities.entity.weight"].tolist()


@pytest.mark.parametrize(
    ("ids", "message"),
    [({"weight": "abc"}, "has 2 rows, but row_ids gives 3"), ({"bias": None}, "no parameter with")],
)
def test_any_models_ids_must_fit_its_rows(ids, message):
    model = torch.nn.Linear(3, 2)
    model.row_ids = lambda: ids
    given = {"data": {"train": [torch.ones(3)]}, "batch": {"size": 1}, "steps": 1, "out": "run"}
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train(model=model, task=lambda output, batch: output.sum(), **given).finish()


def test_a_type_may_not_have_a_name_of_pytorchs():
    with pytest.raises(oarlock.InputError, match="reserves the name 'type'"):
        Embeddings(Graph({"type": 3}, [Relation("is", "type", "type")]))


def test_samples_are_shown_with_their_ids(tmp_path):
    ring(tmp_path / "ring", name="n{}".format)
    edges = Edges(tmp_path / "ring")
    assert edges.describe(edges.__getitems__([3])) == "entity n3\tnext\tentity n4"
