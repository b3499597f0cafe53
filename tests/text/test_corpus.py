"""Text as packed windows, and the recipes that train on them."""

import hashlib
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import write
from support.processes import command, records
from support.server import serving
from support.texts import ids_of, save, save_documents, save_records

import oarlock
from oarlock.recipes import shakespeare
from oarlock.text import Corpus, Decoder, HeldOut
from oarlock.text.datasets import documents
from oarlock.text.tokenizers import Bytes, Subwords, load_tokenizer

SMALL = ["model.width=32", "model.depth=1", "vars.length=16", "task.sample_tokens=5"]
LINE = "row, row, row your boat\n"
END = "<|endoftext|>"
STORIES = ['Un café, s\u2019il vous plaît.\n\nMerci; "beaucoup"!', "007", "The end."]


class Marked(Bytes):
    def __init__(self, start):
        self.start = start


def text_of(path, **arguments):
    corpus = Corpus(path, length=5, held_out=0, **arguments)
    return corpus.tokenizer.decode(ids_of(corpus))


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_is_the_same_however_it_was_saved(encoding, tokenizer):
    path = save("text.txt", STORIES[0], encoding, "\r\n")
    assert text_of(path, tokenizer=tokenizer) == STORIES[0] + "\n"


def test_end_of_text_is_written_after_each_document_of_a_text():
    path = save_documents("a.jsonl", ["ab", "c"])
    assert text_of(path) == f"ab{END}c{END}"
    assert text_of(path, end_of_text=ord("$")) == "ab$c$"
    with pytest.raises(oarlock.InputError, match="the tokenizer has only 256 tokens"):
        Corpus(path, vocabulary=300, end_of_text=256)


def test_a_special_token_that_ends_the_documents_also_ends_generation():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    backend.add_special_tokens(["<stop>"])
    backend.save("tokenizer.json")
    path = save_documents("a.jsonl", ["ab", "b"])
    assert list(ids_of(Corpus(path, 5, "tokenizer.json", held_out=0))) == [0, 1, 1]
    corpus = Corpus(path, 5, "tokenizer.json", held_out=0, end_of_text=2)
    assert list(ids_of(corpus)) == [0, 1, 2, 1, 2]
    corpus.tokenizer.save("saved")
    assert corpus.tokenizer.stops == load_tokenizer("saved").stops == {2}


@pytest.mark.parametrize("tokenizer", ["bytes", "characters", "bpe:300"])
def test_every_format_gives_the_same_documents(tokenizer):
    names = "a.jsonl", "a.jsonl.gz", "a.json.zst", "a.csv", "a.parquet"
    texts = [text_of(save_documents(name, STORIES), tokenizer=tokenizer) for name in names]
    plain = save("a.txt", f"\n{END} \n\n".join(STORIES), newline="\r\n")
    ruled = save("a.md.gz", "\n---\n".join(["", *STORIES, ""]))
    named = save_records("b.csv", [{"Story": story, "text": "no"} for story in STORIES])
    texts.append(text_of(plain, tokenizer=tokenizer))
    texts.append(text_of(ruled, tokenizer=tokenizer, separator=r"\n---\n"))
    texts.append(text_of(named, tokenizer=tokenizer, field="story"))
    assert set(texts) == {END * (tokenizer == "bpe:300") + END.join([*STORIES, ""])}


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(caplog):
    caplog.set_level("INFO", "oarlock")
    for name, text in {"b.md": "second\n", "a/z.txt": "first", ".git/HEAD": "hidden"}.items():
        write(Path("folder", name), text)
    Path("folder/c.png").write_bytes(b"\x89PNG\0\0")
    save_documents("folder/d.jsonl", ["", "third", " "])
    for _ in ("made", "cached"):
        caplog.clear()
        assert text_of("folder") == f"first\n{END}second\n{END}third{END}"
        assert "c.png" in caplog.text and "left out: 2. The first is folder/d.jsonl" in caplog.text


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv", "a.jsonl"])
def test_another_encoding_is_refused_by_its_line_until_it_is_named(name, tokenizer):
    contents = {".csv": "text\n{}", ".jsonl": '\n{{"text": "{}"}}'}
    path = save(name, contents.get(Path(name).suffix, "a\n{}").format("poszedłem"), "cp1250")
    with pytest.raises(oarlock.InputError, match=f"{name}, line 2: .*data.train.encoding"):
        text_of(path, tokenizer=tokenizer)
    assert "poszedłem" in text_of(path, tokenizer=tokenizer, encoding="cp1250")
    assert "poszed³em" in text_of(path, tokenizer=tokenizer, encoding="latin-1")
    with pytest.raises(oarlock.InputError, match="'polish', which Python does not know"):
        text_of(path, encoding="polish")


def test_one_bad_byte_does_not_take_a_file_out_of_a_folder():
    save("folder/a.txt", LINE)
    save("folder/b.md", "Köln\n".encode() * 1000 + b"\x92")
    with pytest.raises(oarlock.InputError, match=r"b.md, line 1001: not text in UTF-8"):
        text_of("folder")


def test_held_out_text_is_neither_trained_on_nor_scored_twice():
    for name, text in {"a.txt": "one", "b.txt": "two", "copy.txt": "one", "held.txt": "3"}.items():
        save(name, text * 9)
    with pytest.raises(oarlock.InputError, match=r"copy.txt is held out, but its copy a.txt is tr"):
        Corpus("a.txt", validation="copy.txt")
    with pytest.raises(oarlock.InputError, match="scored once for each path"):
        Corpus(["a.txt", "b.txt"], validation="held.txt")
    with pytest.raises(oarlock.InputError, match="scored twice"):
        Corpus(["a.txt", "b.txt"], validation=["held.txt", "held.txt"])


@pytest.mark.parametrize(
    ("name", "content", "override", "message"),
    [
        ("a.txt", None, "seed=0", "no file or folder"),
        ("a.txt", "", "seed=0", "There is no text in .*a.txt"),
        ("a.txt", b"\1\2\0\0", "seed=0", "not text"),
        ("a.txt", LINE, "data.train.field=text", "field has no effect"),
        ("a.txt", LINE, "vars.held_out=0", "data.validation=null"),
        ("a.txt", LINE, "data.train.weights=[1,2]", "weights needs a number for each of: a"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "vars.tokenizer=bpe", "line 2: 'text' is"),
        ("a.jsonl", '{"text": "\\ud83d"}', "seed=0", "line 1: 'text' is not valid Unicode"),
        ("a.jsonl", '{"text": "a", "content": "b"}', "seed=0", "both 'text' and 'content'"),
        ("a.jsonl", '{"body": "a"}', "seed=0", "It has: 'body'.*data.train.field"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(name, content, override, message):
    if content is not None:
        save(name, content)
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train("lm", f"data.path={name}", override).finish()


def like_sentencepiece(text):
    """It puts a space before each text, and so before each piece that is tokenised alone."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.normalizer = tokenizers.normalizers.Prepend(" ")
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    made.train_from_iterator([text], tokenizers.trainers.BpeTrainer(special_tokens=[END]))
    return Subwords(made.to_str())


@pytest.mark.parametrize("train", [lambda text: Subwords.train([text], 400), like_sentencepiece])
def test_a_long_document_has_the_tokens_that_it_has_whole(train):
    text = "".join(f"{STORIES[0][:n]}\n\n    f({n})  {LINE}" for n in range(40))
    tokenizer = train(text)
    with mock.patch.object(documents, "CHUNK_CHARACTERS", 100):
        corpus = Corpus(save("long.txt", text), tokenizer=tokenizer, held_out=0)
    assert ids_of(corpus) == [0, *tokenizer.encode(text).tolist()]


DOCUMENTS = st.lists(st.text("abc", min_size=1, max_size=9), min_size=3, max_size=8)
STARTS = st.sampled_from([None, 254, 255])


def stream(texts, start):
    opening = [start] * (start == 254)
    return [255] * (start == 255) + [t for text in texts for t in (*opening, *text.encode(), 255)]


@settings(max_examples=30)
@given(DOCUMENTS, STARTS, st.integers(1, 12), st.floats(0.05, 0.5))
def test_the_two_splits_hold_each_token_once(texts, start, length, held_out):
    corpus = Corpus(save_documents("a.jsonl", texts), length, Marked(start), held_out=held_out)
    whole = stream(texts, start)
    held = ids_of(HeldOut(corpus))
    assert ids_of(corpus) + held == whole
    assert held_out * len(whole) <= len(held) <= max(4, 2 * math.ceil(held_out * len(whole)) + 2)
    assert corpus[len(corpus) - 1]["tokens"].shape == (length,)


@given(DOCUMENTS, STARTS, st.integers(1, 12))
def test_confined_windows_score_each_document_from_its_own_tokens(texts, start, length):
    path = save_documents("a.jsonl", texts)
    corpus = Corpus(path, length, Marked(start), held_out=0, confine=True)
    opening = start or 255
    expected = [
        (
            [opening] * bool(start or n) + list(text.encode()),
            [*text.encode(), 255][not (start or n) :],
        )
        for n, text in enumerate(texts)
    ]
    found = [([], [])]
    for sample in corpus:
        fields = (sample[name].tolist() for name in ("tokens", "labels", "documents", "positions"))
        numbers = []
        for token, label, document, position in zip(*fields, strict=True):
            if label != -100:
                assert position == numbers.count(document) and (token != opening or not position)
                found[-1][0].append(token)
                found[-1][1].append(label)
                found += [([], [])] * (label == 255)
            numbers.append(document)
    assert found[:-1] == expected


def test_a_confined_document_has_the_loss_that_it_has_alone():
    texts = ["abc", "defghij", "klmnop"]
    model = Decoder(256, width=16, depth=2).double()
    corpus = Corpus(save_documents("a.jsonl", texts), 32, Marked(255), held_out=0, confine=True)
    alone = [torch.tensor([[255, *text.encode(), 255]]) for text in texts]
    expected = sum(model(ids[:, :-1], ids[:, 1:]) for ids in alone)
    torch.testing.assert_close(model(**corpus.__getitems__([0])), expected)


def test_no_document_is_in_both_splits():
    corpus = Corpus(save_documents("a.jsonl", ["a" * 9] * 9 + ["b" * 9]), held_out=0.08)
    assert corpus.tokenizer.decode(ids_of(HeldOut(corpus))) == f"{END}{'b' * 9}{END}"


def test_a_validation_file_is_not_trained_on():
    for name in "abc":
        save(f"d/{name}.txt", name * 3)
    corpus = Corpus("d", tokenizer="characters", validation="d/c.txt")
    assert corpus.tokenizer.decode(ids_of(corpus)) == f"aaa\n{END}bbb\n{END}"
    assert corpus.tokenizer.decode(ids_of(HeldOut(corpus))) == "ccc\n"


def test_a_run_is_evaluated_on_other_text_with_its_own_tokenizer():
    paths = save("a.txt", LINE * 50), save("b.txt", LINE * 7)
    run = oarlock.train("lm", f"data.path={paths[0]}", "vars.tokenizer=bpe", *SMALL, "steps=1")
    run.finish()
    shown = command("eval", "runs/lm", f"data.train.validation={paths[1]}", "--json").stdout
    assert json.loads(shown)["tokens"] == 7 * len(
        ["row", ",", " row", ",", " row", " your", " boat", "\n"]
    )


def test_without_a_path_it_reads_the_standard_library():
    record = oarlock.train("lm", *SMALL, "steps=1", "evaluate.samples=4").finish()["train"]
    assert record["loss"] == pytest.approx(math.log(256), abs=0.1)


def test_shakespeare_downloads_its_text(tmp_path, monkeypatch):
    file = write("site/input.txt", LINE * 50)
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    with serving(tmp_path / "site") as site:
        monkeypatch.setattr(shakespeare, "URL", f"{site}/input.txt")
        run = oarlock.train("shakespeare", *SMALL, "steps=2")
        record = run.finish()["validation"]
    assert record["tokens"] == len(LINE) * 5 - 1


def test_tinystories_trains_on_a_mix_with_a_loss_for_each_source():
    save("stories.txt", f"Once upon a time, a cat sat.\n{END}\n" * 300)
    save_documents("web.jsonl", [hashlib.sha256(bytes(n)).hexdigest() for n in range(100)])
    mix = "data.train.path=[stories.txt, web.jsonl]", "data.train.weights=[3, 1]"
    rest = "vars.tokenizer=bpe:300", "steps=40", "optimizer.lr=2e-2", "data.train.confine=true"
    done = command("train", "tinystories", *mix, *SMALL, *rest, "mesh.shard=2", "data.workers=1")
    record = records("runs/tinystories", "validation")[-1]
    assert record["loss/stories"] < 0.5 < record["loss"] < record["loss/web"]
    assert (done.stdout + done.stderr).count("Tokenising web") == 1
    assert "forked" not in done.stderr


@pytest.mark.parametrize("cut", range(1, 5))
def test_a_joined_files_byte_order_mark_goes_wherever_a_block_ends(cut):
    text = "a\n\ufeffb\n"
    assert "".join(documents._tidy_blocks(iter([text[:cut], text[cut:]]))) == "a\nb\n"
