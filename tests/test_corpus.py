"""Corpora, as the language recipes train on them."""

import hashlib
import math
from pathlib import Path

import pytest
import torch
from support.files import write
from support.server import serving

import oarlock
from oarlock.recipes.shakespeare import data as shakespeare
from oarlock.text.corpus import Corpus

SMALL = ["model.width=32", "model.depth=1", "vars.length=16", "task.sample_tokens=30"]
LINE = "row, row, row your boat\n"


def test_without_a_path_it_reads_the_standard_library():
    assert len(Corpus()) > 10_000
    record = oarlock.train("lm", *SMALL, "steps=1", "evaluate.samples=4").finish()["train"]
    assert record["loss"] == pytest.approx(math.log(256), abs=0.1)


def text_of(path, **arguments):
    """What the windows of both splits score, behind each split's first token."""
    text = []
    train = Corpus(path, length=5, held_out=0.3, **arguments)
    for corpus in (train, train.validation()):
        labels = torch.cat([window["labels"] for window in corpus])
        text += [corpus[0]["tokens"][0].item(), *labels[labels != -100].tolist()]
    return corpus.facts["tokenizer"].decode(text).replace("<|endoftext|>", "")


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_is_the_same_however_it_was_saved(encoding, tokenizer):
    text = "Un café, s\u2019il vous plaît.\nMerci beaucoup!\n"
    Path("text.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert text_of("text.txt", tokenizer=tokenizer) == text


def test_a_folder_is_read_in_order_without_what_is_not_text():
    for name, text in {"b.md": "second\n", "a/z.txt": "first", ".git/HEAD": "hidden"}.items():
        write(Path("folder", name), text)
    Path("folder/c.png").write_bytes(b"\x89PNG\0\0")
    assert text_of("folder") == "first\nsecond\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no file or folder"), (b"", "too few"), (b"PK\3\4\0\0", "not text")],
)
def test_what_is_no_text_is_refused(content, message):
    if content is not None:
        Path("text.txt").write_bytes(content)
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train("lm", "data.path=text.txt").finish()


def test_shakespeare_downloads_its_text(tmp_path, monkeypatch):
    file = write("site/input.txt", LINE * 50)
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    with serving(tmp_path / "site") as site:
        urls = [f"data.train.url={site}/input.txt"]
        record = oarlock.train("shakespeare", *urls, *SMALL, "steps=2").finish()["validation"]
    assert record["tokens"] == len(LINE) * 5 - 1
