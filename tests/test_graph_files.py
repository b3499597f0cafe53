"""Edges as people save them, and what is wrong with those that are refused."""

import gzip
import pickle
from pathlib import Path

import pyarrow.parquet
import pytest
from support import graphs

import oarlock
from oarlock.graph import Edges, HeldOut
from oarlock.graph.datasets import by_name, by_row, preparation

EDGES = [("007", "knows", "NA"), ("NA", "knows", "1e3"), ("1e3", "is in", "New York")]


def named(split):
    graph, batch = split.graph, split.__getitems__(range(len(split)))
    ids, found = graph.ids(), []
    for lhs, rel, rhs in zip(*(batch[n].tolist() for n in ("lhs", "rel", "rhs")), strict=True):
        name, left, right = graph.relations[rel]
        found.append((ids[left].at(lhs), name, ids[right].at(rhs)) if ids else (lhs, rel, rhs))
    return found


def text(delimiter="\t", header=None, end="\n", edges=EDGES):
    return "".join(delimiter.join(edge) + end for edge in ([header] if header else []) + edges)


def read(content, name="edges.txt", **arguments):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Edges(Path(name), held_out=0, **arguments)


@pytest.mark.parametrize(
    "content",
    [
        text(),
        text(","),
        text(";", end=";\n"),
        text(",", ("Head", "Relation", "Tail"), "\r\n").encode("utf-8-sig"),
        text(header=("lhs", "rel", "rhs")).encode("utf-16"),
        "A report,,\n,,\n" + text(",", ("head", "relation", "tail")),
        text(",", ("w", "object", "predicate", "subject"), edges=[("1", *e[::-1]) for e in EDGES]),
        "\n" + text(" \t ", end="\n\n").rstrip(),
        "# Made by a script.\n# From\tKind\tTo\n" + text(),
        text(",", edges=[[f'"{name}"' for name in edge] for edge in EDGES]),
        text(" ").replace("is in", '"is in"').replace("New York", '"New York"'),
        gzip.compress(text().encode()),
    ],
    ids=range(12),
)
def test_untidy_files_read_like_clean_ones(content):
    assert named(read(content)) == EDGES


def test_a_header_of_other_names_is_asked_about():
    content = text(header=("who", "does", "what"), edges=EDGES * 3)
    with pytest.raises(oarlock.InputError, match=r"line 1: is 'who', 'does', 'what' a header\?"):
        read(content)
    assert named(read(content, columns=["who", "does", "what"])) == EDGES * 3
    assert len(read(content, header=False)) == 10
    with pytest.raises(oarlock.InputError, match="there is no field 'whom'"):
        read(content, columns=["whom", "does", "what"])


def test_words_above_two_columns_of_numbers_are_asked_about():
    with pytest.raises(oarlock.InputError, match=r"is 'user', 'film' a header\?"):
        read("user,film\n1,2\n3,1\n4,2", relations=graphs.RELATIONS[1:2])
    assert len(read("ann,up\nbo,jaws\ncy,alien\ndi,heat")) == 4


def test_columns_give_the_order_where_there_is_no_header():
    content = text(edges=[(lhs, rhs, rel, "2020") for lhs, rel, rhs in EDGES])
    assert named(read(content, header=False, columns=["lhs", "rhs", "rel", "year"])) == EDGES


@pytest.mark.parametrize("header", ["", "source,target\n"])
def test_two_columns_are_one_relation_and_types_number_their_ids_apart(header):
    edges = read(f"{header}1,1\n2,1\n", relations=graphs.RELATIONS[1:2])
    assert named(edges) == [("1", "likes", "1"), ("2", "likes", "1")]
    assert edges.graph.entities == {"user": 2, "film": 1}


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("a\tr\tb\nc\t\td\n", {}, r"edges.txt, line 2: 'rel' is empty"),
        ("a\tr\tb\n\nc\td\n", {}, r"edges.txt, line 3: the row has 2 fields"),
        ("a\tr\tb\t1\n", {}, r"edges.txt, line 1: the row has 4 fields"),
        ("a\tlikes\tb\na\thates\tb", {"relations": graphs.RELATIONS}, "line 2: .* 'hates' is unk"),
        ("a\tb\n", {"relations": graphs.RELATIONS}, "line 1: the edge names no relation"),
        ("a\tlikes\tb\n", {"relations": graphs.RELATIONS}, "No training edge has .* 'genre'"),
        ("\n", {}, "has no edges"),
        (text(), {"entities": {"node": 5}}, "these files have text ids"),
        (text(), {"entities": ["a", "b"]}, "relations is missing"),
        (text(), {"entities": ["user"], "relations": graphs.RELATIONS}, "'film' is not among"),
        (text(), {"relations": [{"name": "likes"}]}, "relations.0 is"),
    ],
)
def test_bad_text_is_refused_with_its_place(content, arguments, message):
    with pytest.raises(oarlock.InputError, match=message):
        read(content, **arguments)


def test_a_folder_gives_the_splits_and_other_files_are_left_out(tmp_path):
    files = {"train.txt": EDGES, "valid.txt": EDGES[:1], "test.txt": EDGES[1:]}
    for name, edges in (files | {"valid_negatives.txt": EDGES, "entities.dict": []}).items():
        (tmp_path / "kg").mkdir(exist_ok=True)
        (tmp_path / "kg" / name).write_text(text(edges=edges))
    train = Edges(tmp_path / "kg")
    splits = [train, HeldOut(train.graph), HeldOut(train.graph, "test")]
    assert list(map(named, splits)) == list(files.values())
    (tmp_path / "kg/test.txt").write_text(text() + "NA\tnew\t007")
    with pytest.raises(oarlock.InputError, match=r"test.txt, line 4: the relation 'new' is unk"):
        Edges(tmp_path / "kg")


@pytest.fixture
def _small_blocks(monkeypatch):
    for module in (by_name, by_row, preparation):
        monkeypatch.setattr(module, "BLOCK", 4)


@pytest.mark.usefixtures("_small_blocks")
def test_a_glob_of_parquet_is_read_by_blocks_and_some_is_held_out(tmp_path):
    edges = graphs.SPLITS["train"]
    graphs.write_parquet(tmp_path / "part-0.parquet", edges[:10], row_group_size=3)
    as_pandas_keeps_them = [(float(a), graphs.RELATIONS[r]["name"], b) for a, r, b in edges[10:]]
    graphs.write_parquet(tmp_path / "part-1.parquet", as_pandas_keeps_them)
    assert named(Edges(tmp_path / "part-*", held_out=0, **graphs.SCHEMA)) == edges
    train = Edges(tmp_path / "part-*", held_out=0.25, relations=graphs.RELATIONS)
    held_out = HeldOut(train.graph)
    assert len(held_out) == 9
    assert sorted(named(train)) == sorted(edge for edge in edges if edge not in named(held_out))
    assert train.graph.entities["user"] == 7
    copy = pickle.loads(pickle.dumps(held_out))
    assert "_edges" not in vars(copy) and named(copy) == named(held_out)


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ((0, 1, 5), "'rhs' is 5, but film has rows 0 to 4"),
        ((-1, 0, 0), "'lhs' is -1, but user has rows 0 to 6"),
        ((0, 3, 0), "the relation 3 is unknown"),
        ((0, -1, 0), "the relation -1 is unknown"),
        ((0, None, 0), "'rel' is null"),
        ((float("nan"), 0, 0), "'lhs' is null"),
        ((0.5, 0, 0), "'lhs' is 0.5, which is no row number"),
    ],
)
def test_bad_parquet_is_refused_with_its_file_and_row(edge, message, tmp_path):
    file = graphs.write_parquet(tmp_path / "bad.parquet", [(6, 0, 6)] * 5 + [edge, (0, 0, 0)])
    with pytest.raises(oarlock.InputError, match=f"bad.parquet, row 6: {message}"):
        Edges(file, **graphs.SCHEMA)


def test_parquet_of_text_ids_or_of_numbers_that_are_no_rows(tmp_path):
    assert named(Edges(graphs.write_parquet(tmp_path / "a.parquet", EDGES), held_out=0)) == EDGES
    large = pyarrow.scalar(2**63 + 1, pyarrow.uint64())
    for value in (large, 2**60 + 1):
        file = graphs.write_parquet(tmp_path / "b.parquet", [(value, 0, 5)])
        with pytest.raises(oarlock.InputError, match=r"add data\.train\.ids=text"):
            Edges(file)
        assert named(Edges(file, ids="text", held_out=0)) == [(str(value), "0", "5")]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(oarlock.InputError, match=r"Cannot read .*b.parquet as Parquet"):
        Edges(file)


def test_no_copy_of_a_held_out_edge_is_trained_on_and_a_given_leak_is_named(caplog):
    lines = text(edges=[(f"a{n % 40}", "r", f"b{n // 40}") for n in range(200)])
    Path("twice.txt").write_text(2 * lines)
    edges = Edges(Path("twice.txt"), held_out=0.1)
    held, trained = set(named(HeldOut(edges.graph))), named(edges)
    assert held.isdisjoint(trained) and len(trained) == 2 * (200 - len(held))
    Path("d").mkdir()
    Path("d/citations_train.txt").write_text(lines)
    Path("d/citations_valid.txt").write_text("a1\tr\tb0\n")
    assert len(Edges(Path("d"))) == 200 and "1 training edges are validation edges" in caplog.text


def test_parquet_that_is_partitioned_by_relation_keeps_its_relations():
    table = pyarrow.table({"lhs": [0, 1, 2], "rel": [0, 1, 1], "rhs": [1, 2, 0]})
    pyarrow.parquet.write_to_dataset(table, "edges", partition_cols=["rel"])
    assert named(Edges(Path("edges"), held_out=0)) == [(0, 0, 1), (1, 1, 2), (2, 1, 0)]


def test_an_edge_that_reads_like_a_header_and_marks_between_files_change_nothing():
    edges = [*EDGES, ("head", "antonym", "tail"), *EDGES]
    assert named(read(text(edges=edges) + "\ufeff" + text())) == edges + EDGES
