"""Preparation happens once, and what is interrupted or damaged is never used."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.files import write
from support.processes import Command, command, wait_until
from support.texts import ids_of, save, save_documents

import oarlock
from oarlock.text import Corpus


class Copier:
    def __init__(self):
        self.builds = 0

    def __call__(self, path, key="key"):
        def build(folder, advance):
            self.builds += 1
            advance((folder / "copy").write_bytes(path.read_bytes()))

        return oarlock.cached("Copying", key, [path], build) / "copy"


def test_the_content_and_the_key_decide():
    copy = Copier()
    path = write("a.txt", "one")
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(copy, [path, write("moved/b.txt", "one")] * 3))) == 1
    assert copy.builds == 1
    assert copy(path, "another key") != copy(path)
    assert copy(write("a.txt", "two")).read_text() == "two"


def test_an_unchanged_file_is_not_read_again_but_a_changed_one_is(monkeypatch):
    copy = Copier()
    path = write("a.txt", "one")
    os.utime(path, (1000, 1000))
    copy(path)
    opened = []
    plain_open = Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p) or plain_open(p, *a, **k))
    copy(path)
    assert opened and path not in opened

    def rewrite_behind_its_old_time(before=path.stat().st_ctime_ns):  # noqa: B008
        os.utime(write("a.txt", "two"), (1000, 1000))
        return path.stat().st_ctime_ns != before

    wait_until(rewrite_behind_its_old_time)
    assert copy(path).read_text() == "two"


def test_a_damaged_entry_is_made_again():
    copy = Copier()
    path = write("a.txt", "one")
    os.truncate(copy(path), 1)
    assert copy(path).read_text() == "one"


def test_a_file_that_grows_while_it_is_read_is_refused():
    path = write("a.txt", "one")
    with pytest.raises(oarlock.InputError, match="changed while"):
        oarlock.cached("Copying", "key", [path], lambda folder, advance: write(path, "one more"))
    assert not any(entry.is_dir() for entry in Path("cache/prepared").iterdir())


def test_another_tokenizer_or_field_is_prepared_anew():
    path = save("a.jsonl", '{"text": "ab", "other": "cd"}\n' * 2)
    assert ids_of(Corpus(path, held_out=0)) == [*b"ab\xffab\xff"]
    assert ids_of(Corpus(path, held_out=0, field="other")) == [*b"cd\xffcd\xff"]
    assert ids_of(Corpus(path, held_out=0, tokenizer="characters")) == [0, 1, 2] * 2


def test_a_killed_preparation_leaves_nothing_that_passes_for_whole():
    path = save_documents("a.jsonl", ["a short text"] * 60_000)
    arguments = "prepare", "lm", f"data.path={path}", "mesh.shard=8"
    started = Command(*arguments)
    wait_until(lambda: any(f.stat().st_size for f in Path("cache").glob("*/*.partial/tokens.bin")))
    os.kill(started.pid, signal.SIGKILL)
    assert started.wait().status == -signal.SIGKILL
    again = command(*arguments).stdout
    assert "Tokenising" in again and "764,399 tokens; validation 15,601 tokens" in again
    assert "Tokenising" not in command(*arguments).stdout
    assert not list(Path("cache").glob("*/*.partial"))


def test_an_entry_with_one_changed_byte_is_made_again():
    def build(folder, advance):
        (folder / "large").write_bytes(bytes(1 << 22))

    file = oarlock.cached("Making", "key", [], build) / "large"
    with file.open("r+b") as content:
        content.seek(100_000)
        content.write(b"x")
    assert not any((oarlock.cached("Making", "key", [], build) / "large").read_bytes())
