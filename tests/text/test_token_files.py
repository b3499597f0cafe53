"""Token files that other projects wrote, used in place."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.processes import command
from support.texts import ids_of, save, save_documents, save_tokens

import oarlock
from oarlock.text import Corpus, HeldOut
from oarlock.text.tokenizers import Characters

NARROW = [[65535, 300, 7], [0, 256], [9, 8, 7, 6] * 5 + [1]]
WIDE = [[65535, 65536, 70000], [0, 256], [9, 8, 7, 6] * 5 + [1]]


def opened(path, vocabulary, **arguments):
    return Corpus(path, **{"length": 4, "vocabulary": vocabulary, "held_out": 0} | arguments)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("nanogpt", "uint16"),
        *(
            (layout, dtype)
            for layout in ("llm.c", "numpy", "olmo")
            for dtype in ("uint16", "uint32")
        ),
        ("numpy", "int64"),
        ("megatron", "uint16"),
        ("megatron", "int32"),
    ],
)
def test_each_layout_gives_its_exact_ids(layout, dtype):
    documents, vocabulary = (NARROW, 65536) if dtype == "uint16" else (WIDE, 70001)
    corpus = opened(save_tokens(layout, documents, dtype), vocabulary)
    assert ids_of(pickle.loads(pickle.dumps(corpus))) == np.concatenate(documents).tolist()
    assert not Path("cache").exists()


@pytest.mark.parametrize("size", [256, 257, 65536, 65537, 70001])
def test_the_cache_holds_the_largest_id_of_any_vocabulary(size):
    alphabet = [chr(0x10000 + n) for n in range(size)]
    ids = [n for n in (0, 255, 256, 65535, 65536, 70000) if n < size]
    path = save_documents("text.jsonl", ["".join(alphabet[n] for n in ids)])
    assert ids_of(Corpus(path, 2, Characters(alphabet), held_out=0)) == ids


def test_shards_follow_one_another_and_val_is_held_out():
    for stem, ids in {
        "d/x_train_1": [1, 2, 3],
        "d/x_train_2": [4, 5, 6],
        "d/x_val_0": [7, 8],
    }.items():
        save_tokens("llm.c", [ids], "uint16", stem)
    corpus = opened("d/x_*.bin", 9)
    assert (ids_of(corpus), ids_of(HeldOut(corpus))) == ([1, 2, 3, 4, 5, 6], [7, 8])


@pytest.mark.parametrize("name", ["tokens", "tokens.idx"])
def test_megatrons_index_says_where_documents_begin(name):
    save_tokens("megatron", [[1, 2, 3], [4, 5], [6, 7, 8]], "uint16")
    sample = opened(name, 9, length=7, confine=True)[0]
    assert sample["positions"].tolist() == [0, 1, 2, 0, 1, 0, 1]
    assert sample["labels"].tolist() == [2, 3, -100, 5, -100, 7, 8]


@pytest.mark.parametrize("documents", [NARROW, WIDE])
def test_wide_ids_are_not_taken_for_narrow_ones(documents):
    path = save_tokens("olmo", documents, "uint32")
    with pytest.raises(oarlock.InputError, match=r"tokens\.npy seems to hold uint32"):
        opened(path, 65536)
    assert ids_of(opened(path, 70001, dtype="uint32"))[:3] == documents[0]


def test_an_id_outside_the_vocabulary_is_located():
    ids = np.full(100_000, 5)
    ids[7001] = 50
    path = save_tokens("llm.c", [ids], "uint16")
    message = (
        "tokens.bin, offset 7001 (byte 15026): the token id 50 is outside the vocabulary of 50"
    )
    with pytest.raises(oarlock.InputError) as refusal:
        ids_of(opened(path, 50, length=1000))
    assert message in str(refusal.value)
    good = save_tokens("nanogpt", [[1, 2, 3]], "uint16", "good")
    overrides = f"data.path={good}", f"data.train.validation={path}", "data.train.vocabulary=50"
    assert message in command("prepare", "lm", *overrides, status=2).stderr


def test_a_negative_id_is_located():
    with pytest.raises(oarlock.InputError, match=r"offset 1 .* id -1 is outside"):
        opened(save_tokens("numpy", [[1, -1, 2]], "int32"), 9)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("llm.c", -2, "cut short"),
        ("llm.c", 2, "2 bytes more"),
        ("megatron", -2, "cut short"),
        ("numpy", -2, "Cannot read"),
        ("nanogpt", -1, "no whole number"),
    ],
)
def test_a_file_of_the_wrong_size_is_refused(layout, change, message):
    path = save_tokens(layout, NARROW, "uint16")
    os.truncate(path, path.stat().st_size + change)
    with pytest.raises(oarlock.InputError, match=message):
        opened(path, 65536)


def test_what_is_no_ids_is_refused():
    np.save("floats.npy", np.zeros(9))
    np.save("pickled.npy", np.array([{}, {}]))
    for path, message in [
        ("floats.npy", "whole numbers"),
        ("pickled.npy", "Cannot read"),
        (save("tokens.bin.gz", bytes(100)), "compressed"),
        (save("empty.bin", b""), "no text in"),
    ]:
        with pytest.raises(oarlock.InputError, match=message):
            opened(path, 9)


@pytest.mark.long
def test_a_run_on_ten_billion_tokens_reads_only_its_own():
    path = save_tokens("nanogpt", NARROW[1:], "uint16")
    os.truncate(path, 2 * 10**10)
    small = "model.width=16", "model.depth=1", "vars.length=8", "steps=2", "evaluate.samples=4"
    run = oarlock.train("lm", f"data.path={path}", "data.train.vocabulary=300", *small)
    assert run.finish()["validation"]["tokens"] == 32
