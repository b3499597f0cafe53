"""Edges as people save them, and what is wrong with those that are refused."""

import pickle
from pathlib import Path

import pyarrow.parquet
import pytest
from support import graphs
from support.texts import save, save_records

import oarlock
from oarlock.graph import Edges, HeldOut
from oarlock.graph.datasets import numbering, preparation

EDGES = [("007", "knows", "NA"), ("NA", "knows", "1e3"), ("1e3", "is in", "New York")]


def named(split):
    graph = split.graph
    batch = split.__getitems__(range(len(split)))
    ids = graph.ids()
    found = []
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
        "% asym unweighted\n% 3 4 4\n" + text() + "# The end.\n",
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
    files = {
        "train.txt": EDGES,
        "valid.txt": [("NA", "knows", "007")],
        "test.txt": [("007", "is in", "New York")],
    }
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
    for module in (numbering, preparation):
        monkeypatch.setattr(module, "EDGES_PER_BLOCK", 4)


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


def test_no_copy_of_a_held_out_edge_is_trained_on_or_scored_twice():
    lines = text(edges=[(f"a{n % 40}", "r", f"b{n // 40}") for n in range(200)])
    Path("twice.txt").write_text(2 * lines)
    edges = Edges(Path("twice.txt"), held_out=0.1)
    held = set(named(HeldOut(edges.graph)))
    trained = named(edges)
    assert held.isdisjoint(trained) and len(trained) == 2 * (200 - len(held))
    Path("d").mkdir()
    Path("d/citations_train.txt").write_text(lines)
    Path("d/citations_valid.txt").write_text("a1\tr\tb0\n" * 2 + "new\tr\tb0\nnewer\tr\tb0\n")
    Path("d/citations_test.txt").write_text("a2\tr\tb0\n")
    edges = Edges(Path("d"))
    assert len(edges) == 198 and len(HeldOut(edges.graph)) == 3
    assert {("a1", "r", "b0"), ("a2", "r", "b0")}.isdisjoint(named(edges))
    Path("d/citations_test.txt").write_text(lines)
    with pytest.raises(oarlock.InputError, match="Every training edge is a test edge too"):
        Edges(Path("d"))


def test_parquet_that_is_partitioned_by_relation_keeps_its_relations():
    table = pyarrow.table({"lhs": [0, 1, 2], "rel": [0, 1, 1], "rhs": [1, 2, 0]})
    pyarrow.parquet.write_to_dataset(table, "edges", partition_cols=["rel"])
    assert named(Edges(Path("edges"), held_out=0)) == [(0, 0, 1), (1, 1, 2), (2, 1, 0)]


def test_an_edge_that_reads_like_a_header_and_marks_between_files_change_nothing():
    edges = [*EDGES, ("head", "antonym", "tail"), *EDGES]
    assert named(read(text(edges=edges) + "\ufeff" + text())) == edges + EDGES


PAIRS = [(n * 7 % 20, (n * n + n // 20) % 20) for n in range(60)]


def lines(top, form):
    rows = (form.format(*pair, n=n, r=n % 3, truth=n % 2) for n, pair in enumerate(PAIRS))
    return top + "".join(row + "\n" for row in rows)


@pytest.mark.parametrize(
    ("top", "form", "edge"),
    [
        ("% sym unweighted\n% 60 20 20\n", "{} {} ", "{} edge {}"),
        ("# Directed graph\n# FromNodeId\tToNodeId\n", "{}\t{}", "{} edge {}"),
        ("#source,target\n", "{},{}", "{} edge {}"),
        ("%%MatrixMarket matrix coordinate pattern general\n20 20 60\n", "{} {}", "{} edge {}"),
        ("", "#{} r{r} #{}", "#{} r{r} #{}"),
        ("", "{} {} 0.{n}1", "{} edge {}"),
        ("", "{} {r} {}", "{} {r} {}"),
        (",0,1\n", "{n},{},{}", "{} edge {}"),
        (",0,1,2\n", "{n},n{},r{r},n{}", "n{} r{r} n{}"),
        (",source,target\n", "{n},{},{}", "{} edge {}"),
        ("source,target,weight\n", "{},{},0.{n}", "{} edge {}"),
        ("source;target;similarity\n", "{};{};0.{n}", "{} edge {}"),
        ("node1,node2\n", "n{},n{}", "n{} edge n{}"),
        ("source,label,target\n", "{},r{r},{}", "{} r{r} {}"),
        ("Source,Target,Type,Label,Weight\n", "{},{},Directed,r{r},1", "{} r{r} {}"),
        ("Source,Target,Type,Id,Label,Weight\n", "{},{},Undirected,{n},,1", "{} edge {}"),
        ("source,target,type\n", "{},{},r{r}", "{} r{r} {}"),
        ("source,target\n", "{},{}.0", "{} edge {}"),
        ("# A dump.\n", '<x:{}> <x:r{r}> "no. {}"@en .', '<x:{}> <x:r{r}> "no.~{}"@en'),
    ],
)
def test_edge_lists_of_other_tools_are_read_as_they_are_meant(top, form, edge):
    expected = [line.split() for line in lines("", edge).splitlines()]
    expected = [tuple(name.replace("~", " ") for name in names) for names in expected]
    assert named(read(lines(top, form))) == expected


@pytest.mark.parametrize(
    ("top", "form", "message", "answer"),
    [
        ("", "{} {} {r}", r"columns=\[lhs,rhs,weight\]", "lhs rhs weight"),
        ("", "{} {} 17000{n}", r"columns=\[lhs,rhs,weight\]", "lhs rhs weight"),
        ("", "{} {} r{r}", r"columns=\[lhs,rhs,rel\]", "lhs rhs rel"),
        ("", "r{r} {} {}", r"columns=\[rel,lhs,rhs\]", "rel lhs rhs"),
        ("", "{n},{},{}", r"columns=\[index,lhs,rhs\]", "index lhs rhs"),
        ("", "{} {} 1 17000{n}", "4 fields.*header=false", "lhs rhs weight time"),
        ("buyer,seller\n", "{},{}", r"a header\?.*columns=\[buyer,seller\]", "buyer seller"),
        ("src,dst,etype\n", "{},{},{r}", r"columns=\[src,etype,dst\]", "src etype dst"),
        ("src,dst,label\n", "{},{},{truth}", "mark some edges as false", "src dst"),
    ],
)
def test_an_ambiguous_edge_list_names_the_setting_that_settles_it(top, form, message, answer):
    content = lines(top, form)
    with pytest.raises(oarlock.InputError, match=f"edges.txt, line 1: .*{message}"):
        read(content)
    edges = named(read(content, header=bool(top), columns=answer.split()))
    assert [(int(lhs), int(rhs)) for lhs, _, rhs in edges] == PAIRS


def test_a_first_edge_that_reads_like_a_header_is_never_dropped():
    edges = [("head", "antonym", "tail"), ("up", "antonym", "down")]
    assert named(read(text(edges=edges))) == edges
    content = text(edges=[("source", "target"), ("source", "pump"), ("pump", "target")])
    with pytest.raises(oarlock.InputError, match=r"the header, or an edge\?"):
        read(content)
    assert [len(read(content, header=header)) for header in (True, False)] == [2, 3]


def test_joined_files_may_each_bring_a_header():
    content = "src,dst\n1,2\n\ufeffdst,src\n4,3\n"
    assert named(read(content)) == [("1", "edge", "2"), ("3", "edge", "4")]


@pytest.mark.parametrize(
    ("content", "message", "arguments", "entities"),
    [
        ("a,7\nb,c\n7.0,a\n", "both the ids 7 and 7.0", {"ids": "text"}, 5),
        ("5,7\n6,1.23457E+11\n", "line 2: .*saved as a float", {"ids": "text"}, 4),
        ("% bip\n1 1\n", "bipartite", {"relations": graphs.RELATIONS[1:2]}, 2),
        ("Łódź,r,b\n".encode("cp1250"), "line 1: not text in UTF-8", {"encoding": "cp1250"}, 2),
    ],
)
def test_ids_that_could_be_misread_are_refused(content, message, arguments, entities):
    with pytest.raises(oarlock.InputError, match=message):
        read(content)
    assert sum(read(content, **arguments).graph.entities.values()) == entities


@pytest.mark.parametrize("name", ["edges.parquet", "edges.jsonl"])
@pytest.mark.parametrize("kind", [int, str])
def test_records_with_a_column_that_may_be_the_relation_are_asked_about(name, kind):
    path = save_records(name, [{"src": kind(0), "dst": kind(1), "verb": "likes"}])
    with pytest.raises(oarlock.InputError, match=r"columns=\[src,verb,dst\]"):
        Edges(path)
    assert Edges(path, columns=["src", "verb", "dst"], held_out=0).graph.relations[0][0] == "likes"


def test_every_file_of_training_edges_is_read_or_asked_about():
    save("kg/train.txt", text(edges=EDGES[:1]))
    save("kg/train_2.txt", text(edges=EDGES[1:]))
    assert named(Edges(Path("kg"), held_out=0)) == EDGES
    save("kg/inverses.txt", text())
    with pytest.raises(oarlock.InputError, match=r"Does kg/inverses.txt hold edges"):
        Edges(Path("kg"))
