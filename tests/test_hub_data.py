"""Hugging Face data sets: a folder on this machine, and a hub on loopback."""

import hashlib
import json
import subprocess
import sys
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from support.server import serving
from support.texts import ids_of, save, save_documents

import oarlock
from oarlock.text import Corpus, HeldOut

CARD = """\
---
configs:
- config_name: short
  data_files:
  - {split: train, path: one.parquet}
  - {split: validation, path: two.parquet}
- config_name: long
  data_files: three.parquet
---
"""
COMMIT = "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64"


def data_set(folder):
    save(f"{folder}/README.md", CARD)
    for name in ("one", "two", "three"):
        save_documents(f"{folder}/{name}.parquet", [name, name])
    return Path(folder).absolute()


def texts(corpus):
    return [bytes(ids_of(split)).split(b"\xff")[0] for split in (corpus, HeldOut(corpus))]


@pytest.mark.long
def test_a_data_sets_own_subsets_and_splits_are_used(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = data_set("words")
    assert texts(Corpus(f"hf://{folder}", subset="short")) == [b"one", b"two"]
    with pytest.raises(oarlock.InputError, match=r"(?s)Cannot get the data set.*'short', 'long'"):
        Corpus(f"hf://{folder}")
    datasets.load_dataset(str(folder), "short").save_to_disk("saved")
    assert texts(Corpus("saved")) == [b"one", b"two"]


class Hub(SimpleHTTPRequestHandler):
    """As much of the hub's interface as its clients use, for the folders that it serves."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        name, rest = "/".join(parts[1 + is_api : 3 + is_api]), parts[3 + is_api :]
        folder = Path(self.directory, name)
        files = {f.name: f.read_bytes() for f in folder.glob("*") if f.is_file()}
        tree = [
            {
                "type": "file",
                "path": file,
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }
            for file, content in files.items()
        ]
        content = files.get("/".join(rest[2:]))
        if is_api and files:
            about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            is_listing = rest[:1] in (["tree"], ["paths-info"])
            content = None if rest[2:] else json.dumps(tree if is_listing else about).encode()
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content or b"")

    do_HEAD = do_POST = do_GET


# Without a revision, `datasets` would also ask a service under another host name.
@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["lm", f"data.path=hf://some/words@{COMMIT}", "data.train.subset=short"],
            "one<|endoftext|>one",
        ),
        (["lm", "data.path=hf://datasets/some/words/three.parquet"], "three<|endoftext|>"),
        (["tinystories"], "<|endoftext|>train<|endoftext|>train"),
        (["lm", f"data.path=hf://some/other@{COMMIT}"], "Cannot get the data set some/other"),
    ],
)
def test_a_data_set_comes_from_the_hub_by_name(arguments, expected, tmp_path, monkeypatch):
    data_set("hub/some/words")
    for split in ("train", "valid"):
        for name in (f"TinyStoriesV2-GPT4-{split}.txt", f"TinyStories-{split}.txt"):
            story = split if "V2" in name else "old"
            save(f"hub/roneneldan/TinyStories/{name}", f"{story}\n<|endoftext|>\n" * 3)
    with serving(tmp_path / "hub", Hub) as address:
        # The clients read these as they are imported, so this takes a new interpreter.
        for name, value in {
            "HF_ENDPOINT": address,
            "HF_HOME": tmp_path / "home",
            "HF_UPDATE_DOWNLOAD_COUNTS": 0,
        }.items():
            monkeypatch.setenv(name, str(value))
        words = sys.executable, "-m", "oarlock", "samples", *arguments, "batch.size=1"
        done = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert expected in done.stdout + done.stderr
