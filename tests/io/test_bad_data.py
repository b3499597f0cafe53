"""Each kind of data file, with each fault that is not one of its own format."""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support.full_disk import room_for
from support.texts import ids_of, save, save_documents, save_records, save_tokens

import oarlock
from oarlock.graph import Edges
from oarlock.io.cache import cache_folder
from oarlock.io.records import arrow_files, streams
from oarlock.readers.client import read_certificates
from oarlock.readers.endpoint import Endpoint
from oarlock.recipes.mnist import Digits
from oarlock.recipes.stargraph import star_graphs
from oarlock.text import Chat, Corpus, find_files, language_model, read_records
from oarlock.text.tokenizers import Bytes

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
LLAMA = {
    "model_type": "llama",
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 8),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
}


def chat(path=None, **arguments):
    Bytes().save("tokenizer")
    path = path or save_records("chat.jsonl", [{"prompt": "a", "response": "b"}])
    return Chat(path, tokenizer="./tokenizer", held_out=0, **arguments)


def refused(message):
    return pytest.raises(oarlock.InputError, match=message)


OPENERS = {
    "a.txt": Corpus,
    "a.parquet": Corpus,
    "a.bin": Corpus,
    "shards/a.jsonl": lambda path: Corpus(path.parent),
    "a.csv": lambda path: list(read_records(path, ["text"])),
    "template.jinja": lambda path: chat(template=str(path)),
    "edges.tsv": Edges,
    "graph/train.parquet": lambda path: Edges(path.parent),
    "stars.txt": star_graphs,
    "ours.pem": lambda path: Endpoint("127.0.0.1", 0, path, None),
    "theirs.pem": lambda path: read_certificates(str(path)),
}
FAULTS = {
    "pipe": (os.mkfifo, "pipe|not a PEM"),
    "loop": (lambda path: path.symlink_to(path.name), "symbolic links"),
    "broken link": (lambda path: path.symlink_to("away"), "No such file"),
    "pointer": (lambda path: path.write_bytes(POINTER), "git lfs pull|only points|not a PEM"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", OPENERS)
def test_what_only_looks_like_a_file_is_refused(name, fault):
    path = Path(name)
    (make, message) = FAULTS[fault]
    path.parent.mkdir(exist_ok=True)
    make(path)
    with refused(f"{name}.*({message})"):
        OPENERS[name](path)


def test_a_broken_link_is_refused_and_an_empty_shard_is_reported(caplog):
    save_documents("d/a.jsonl", ["some text"] * 9)
    save("d/b.jsonl", "")
    Path("d/notes").symlink_to("away")
    with refused("d/notes, a link to away"):
        Corpus("d")
    Corpus("d/*.jsonl")
    assert "d/b.jsonl has no records" in caplog.text


def test_a_glob_may_lie_in_any_folder_and_goes_round_no_loop():
    file = save("é à [1]*/x/a.txt", "text")
    for name in ("here", "again"):
        (file.parent / name).symlink_to("..")
    for pattern in ("**/*.txt", "?/*.txt", "**"):
        assert [found.path for found in find_files(f"é à [1]*/{pattern}").train] == [file]


def test_a_final_double_star_stands_for_folders_only():
    save("data/top.txt", "no"), save("data/part/a.txt", "yes")
    assert [file.path for file in find_files("data/*/**")[0]] == [Path("data/part/a.txt")]


@pytest.mark.parametrize("pattern", ["data/**/*.txt", "data/*/*.txt", "data"])
def test_a_folder_that_cannot_be_read_is_not_taken_for_empty(pattern, monkeypatch):
    save("data/a.txt", "yes"), save("data/shut/b.log", "no")
    scan = os.scandir

    def refusing(path):  # No folder is shut to root, as whom tests may run.
        if Path(path).name == "shut":
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with refused("Cannot read data/shut: Permission denied"):
        find_files(pattern)


def test_a_train_folder_beside_a_readme_is_all_for_training():
    for name in ("README.md", "train/books.txt", "train/dev.txt"):
        save(f"data/{name}", "words")
    train, validation = find_files("data")
    assert "dev.txt" in [file.path.name for file in train] and not validation


def test_a_tools_notes_are_no_edges():
    save("graph/edges.txt", "a\tr\tb\nb\tr\tc\n"), save("graph/_notes.txt", "made\tby\thand\n")
    assert len(Edges(Path("graph"), held_out=0)) == 2


def test_text_and_graphs_leave_out_the_same_files(caplog):
    for name in ("train/part-0.csv", "val/part-0.csv"):
        save(f"d/{name}", f"lhs,rel,rhs,text\na,r,{name},some text\n")
    for name in ("train/_SUCCESS", "README.md", "CITATION.cff"):
        save(f"d/{name}", "no data")
    assert (len(Edges(Path("d"))), list(map(len, find_files("d")))) == (1, [1, 1])
    assert "Left out" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "s3://bucket/a.txt"}, "is not on this machine"),
        ({"path": ""}, "There is no file"),
        ({"path": "a.parquet", "format": "text"}, "not text, but Parquet"),
        ({"path": "a.parquet", "tokenizer": "bpe:99999999999"}, "10,000,000 at most"),
        ({"path": "a.parquet", "end_of_text": 256}, "end_of_text is 256"),
        ({"path": "header.npy"}, "header.npy as an array"),
        ({"path": "tokens.bin", "length": 8, "confine": True}, "tokens.idx is damaged"),
    ],
)
def test_a_corpus_refuses(arguments, message):
    save_documents("a.parquet", ["some text"] * 9)
    save("header.npy", b"\x93NUMPY\1\0\2\0{(")
    index = save_tokens("megatron", [np.arange(9)] * 9, "uint16").with_suffix(".idx")
    save(index, index.read_bytes()[:72] + b"\x7f" + index.read_bytes()[73:])
    with refused(message):
        ids_of(Corpus(**arguments))


def test_a_parquet_value_over_the_limit_is_not_unpacked(monkeypatch):
    monkeypatch.setattr(arrow_files, "_MAX_RECORD_BYTES", 1000)
    with refused("a.parquet, row 1: .* over the limit"):
        Corpus(save_documents("a.parquet", ["a" * 2000]))


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_file_that_unpacks_without_end_is_refused_and_a_large_one_is_not(suffix, monkeypatch):
    def packed(content):
        Path(f"a.{suffix}").write_bytes(PACKERS[suffix](content))
        return Path(f"a.{suffix}")

    monkeypatch.setattr(streams, "_ALWAYS_ALLOWED_BYTES", 2**20)
    with refused(f"a.{suffix} unpacks to over 500 times its size"):
        Corpus(packed(b"a" * 2**22))
    assert not list(cache_folder().rglob("tokens.bin"))
    # It begins as densely, but is judged by the whole.
    text = "a" * 2**21 + np.random.default_rng(0).bytes(2**14).hex()
    assert streams.read_text(packed(text.encode())) == text


def test_a_template_is_jinja_of_a_bounded_size_and_its_text_is_unicode(monkeypatch):
    with refused("a.html is not a Jinja template"):
        chat(template=str(save("a.html", "<html>Not found</html>")))
    talk = [{"role": "assistant", "content": "a", "name": "\ud800"}]
    template = "{% for m in messages %}{{ m.name }}: {{ m.content }}{% endfor %}"
    with refused("line 1: its text is not valid Unicode"):
        chat(save("a.jsonl", json.dumps({"messages": talk})), template=template)
    monkeypatch.setattr(streams, "MAX_RECORD_CHARACTERS", 10)
    with refused("a.jinja is over the limit"):
        chat(template=str(save("a.jinja", template)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[" * 10**5, "is not valid JSON"),
        ({"model_type": []}, "no config.json with a model_type"),
        ({"num_key_value_heads": "2"}, "cannot read model/config.json.*'num_key_value_heads'"),
        ({"rope_scaling": "linear"}, "cannot read model/config.json.*'rope_parameters'"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "factor is missing"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"model_type": "gpt2", "n_layer": "one"}, "cannot read model/config.json.*'n_layer'"),
        ({"model_type": "gpt2", "activation_function": "odd"}, "transformers cannot build"),
    ],
    ids=lambda value: "" if len(value) > 50 else None,
)
def test_a_bad_config_is_refused(config, message):
    save("model/config.json", config if isinstance(config, str) else json.dumps(LLAMA | config))
    with refused(message):
        language_model("model")


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2, 2), "but more bytes follow"), ((2**31, 28, 28), "over 8 GiB")]
)
def test_digits_are_unpacked_no_further_than_their_header_says(shape, message):
    start = struct.pack(">4I", 0x803, *shape)
    zeros = gzip.compress(bytes(2**21))
    save("d/train-images-idx3-ubyte", gzip.compress(start) + zeros * 2 + b"damage, not reached")
    save("d/train-labels-idx1-ubyte", struct.pack(">2IB", 0x801, 1, 0))
    with refused(message):
        Digits(Path("d"))


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("rel", [float("inf")], "row 1: 'rel' is inf"),
        ("rel", [[1]], "row 1: 'rel' is list"),
        ("rel", [" "], "row 1: the relation ' ' is unknown"),
        ("lhs", [0], "2 fields are named 'lhs'"),
    ],
)
def test_odd_columns_of_edges_are_refused(name, column, message):
    pq.write_table(pa.table([[0], [1], column], names=["lhs", "rhs", name]), "e.parquet")
    with refused(message):
        Edges(Path("e.parquet"))


def test_relations_may_be_named_in_bytes():
    pq.write_table(pa.table({"lhs": [0], "rel": [b"likes"], "rhs": [1]}), "e.parquet")
    assert Edges(Path("e.parquet"), held_out=0).graph.relations[0].name == "likes"


def download(path):
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    return oarlock.download("a", [path.absolute().as_uri()], checksum)


def save_array(path):
    return oarlock.cached("Saving", 0, [path], lambda to, _: np.save(to / "a", np.ones(10**4)))


@pytest.mark.parametrize("keep", [Corpus, Edges, download, save_array])
def test_a_full_cache_is_named_and_keeps_nothing_partial(keep):
    path = save("a.txt", "".join(f"a{n} r b\n" for n in range(2000)))
    with room_for(1000), refused("Cannot write in .*cache.* Make room"):
        keep(path)
    assert not list(Path("cache").rglob("*.partial"))
    keep(path)


@pytest.mark.parametrize("keep", [Corpus, download])
def test_a_cache_that_cannot_be_written_gives_what_it_has(keep):
    keep(path := save("a.txt", "some text " * 9))
    os.utime(path, (1000, 1000))  # Its checksum would be noted.
    save("cache/digests", "Root may write anywhere, but not below a file.")
    for lock in list(Path("cache").rglob("*.lock")):
        lock.unlink()
        lock.mkdir()
    keep(path)
    Path("cache").rename("old cache")
    save("cache", "A file.")
    with refused("Cannot write in .*cache.* Set OARLOCK_CACHE"):
        keep(path)


@pytest.mark.parametrize("damage", [lambda old: bytes(len(old)), lambda old: b"[]"])
@pytest.mark.parametrize("files", ["prepared/*/*.bin", "prepared/*/*.json", "digests/*.json"])
def test_a_damaged_cache_is_made_again(files, damage):
    os.utime(path := save("a.txt", "some text " * 9), (1000, 1000))
    before = ids_of(Corpus(path))
    assert [file.write_bytes(damage(file.read_bytes())) for file in Path("cache").glob(files)]
    assert ids_of(Corpus(path)) == before
