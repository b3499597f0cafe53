"""Edges at fsspec URLs, and Parquet files that have no suffix."""

import functools
import http.server
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
from support import graphs

import oarlock
from oarlock.graph import Edges, HeldOut

TRAIN = graphs.SPLITS["train"]


def edges_of(split):
    return [tuple(edge) for block in split.blocks() for edge in block.tolist()]


def read(path):
    return edges_of(Edges(path, **graphs.SCHEMA, held_out=0))


@pytest.fixture
def parts():
    graphs.write_parquet(Path("edges/part-00000"), TRAIN[:20])
    graphs.write_parquet(Path("edges/part-00001"), TRAIN[20:])
    Path("edges/_SUCCESS").touch()
    Path("edges/.part-00000.crc").write_bytes(b"crc\0")


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    store = fsspec.filesystem("memory")
    store.mkdir(url)
    yield url
    store.rm(url, recursive=True)


def upload(source, url):
    fsspec.filesystem("memory").put(source, url, recursive=True)


def test_parquet_needs_no_suffix_and_text_may_start_like_it(parts):
    assert read("edges") == read("edges/*") == read(f"file://{Path.cwd()}/edges/*") == TRAIN
    graphs.write_parquet(Path("named"), [("a", "r", "b")])
    Path("genes").write_text("PAR1\tbinds\tF2\n")
    for file, first in (("named", "a"), ("genes", "PAR1")):
        assert Edges(file, held_out=0).graph.ids()["entity"].at(0) == first
    Path("edges/part-00001").write_bytes(Path("edges/part-00001").read_bytes()[:100])
    with pytest.raises(oarlock.InputError, match="part-00001 as Parquet"):
        read("edges")


def test_a_store_is_copied_once_and_again_when_it_changes(parts, bucket, monkeypatch):
    upload("edges", f"{bucket}/edges")
    assert read(f"{bucket}/edges") == read(f"{bucket}/edges/*") == TRAIN
    assert read(f"{bucket}/edges/part-00000") == TRAIN[:20]
    with monkeypatch.context() as patch:
        patch.delattr("oarlock.graph.datasets.remote._read_blocks")
        assert read(f"{bucket}/edges") == TRAIN
    graphs.write_parquet(Path("other"), TRAIN[20:][::-1])
    upload("other", f"{bucket}/edges/part-00001")
    assert read(f"{bucket}/edges") == TRAIN[:20] + TRAIN[20:][::-1]


def test_folders_at_a_url_give_splits_and_relations(bucket):
    for split, pairs in {"train": [(0, 1), (2, 3)], "test": [(2, 1)]}.items():
        graphs.write_parquet(Path(f"graph/{split}/rel=1/part-0"), pairs, ("lhs", "rhs"))
    upload("graph", f"{bucket}/graph")
    edges = Edges(f"{bucket}/graph", **graphs.SCHEMA)
    assert edges_of(edges) == read(f"{bucket}/graph/train/rel=1/part-0") == [(0, 1, 1), (2, 1, 3)]
    assert edges_of(HeldOut(edges.graph, "test")) == [(2, 1, 1)]


def test_a_run_trains_from_a_web_server(parts, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/edges"
        try:
            assert read(f"{url}/part-00000?signature=abc") == TRAIN[:20]
            assert read(f"{url}/") == TRAIN
            data = {"path": f"{url}/part-*", "train": graphs.SCHEMA}
            oarlock.train("twhin", "steps=1", data=data, out="run").finish()
            with pytest.raises(oarlock.InputError, match="There are no files at"):
                read(f"{url}/part-00009")
        finally:
            server.shutdown()
    assert (
        f"Graph   edges {len(Edges('edges', **graphs.SCHEMA))};"
        in Path("run/train.log").read_text()
    )


def test_a_url_that_cannot_be_read_is_named(bucket):
    for url, message in {
        f"{bucket}/nothing/*": "There are no files at memory://",
        f"{bucket}/nothing": "There are no files at memory://",
        "nonsense://a/b": "Cannot read nonsense://a/b: Protocol not known",
    }.items():
        with pytest.raises(oarlock.InputError, match=message):
            read(url)
