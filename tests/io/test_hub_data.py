"""Hugging Face data sets: a folder on this machine, and a hub on loopback."""

import functools
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from support.hub import COMMIT, Hub
from support.server import serving
from support.texts import ids_of, save, save_documents

import oarlock
from oarlock.io.records import hub
from oarlock.text import Corpus, HeldOut, find_files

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


class Unsteady(Hub):
    refusals = 0

    def do_GET(self):
        if "/api/" in self.path and Unsteady.refusals:
            Unsteady.refusals -= 1
            self.send_error(503)
        else:
            super().do_GET()


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """A data set on a hub, with files in folders."""
    for name in ("a", "b", "late/c", ".hidden/d"):
        save_documents(f"hub/boats/logs/data/{name}.jsonl", [name * 9])
    with serving(tmp_path / "hub", Unsteady) as address:
        client = huggingface_hub.HfApi(address)
        download = functools.partial(client.hf_hub_download, cache_dir=tmp_path / "home")
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        for name in ("dataset_info", "list_repo_files"):
            monkeypatch.setattr(huggingface_hub, name, getattr(client, name))
        monkeypatch.setattr(Unsteady, "refusals", 0)
        monkeypatch.setattr(hub, "_RETRY_SECONDS", (0, 0))
        monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))
        yield "hf://boats/logs"


def names_at(path):
    return [file.path.name for file in find_files(path).train]


@pytest.mark.parametrize(
    "glob", ["data/**/*.jsonl", "data/*.jsonl", "data", "*/*/c.*", "**/[ac].*"]
)
def test_a_glob_on_the_hub_matches_as_a_local_one(glob, logs):
    assert names_at(f"{logs}/{glob}") == names_at(f"hub/boats/logs/{glob}")


def test_a_failed_listing_is_retried_and_never_taken_for_what_is_cached(logs):
    assert names_at(f"{logs}/data/a.jsonl") == ["a.jsonl"]
    Unsteady.refusals = 99
    with pytest.raises(oarlock.InputError, match=r"(?s)Cannot get the data set boats/logs.*503"):
        names_at(f"{logs}/data/*.jsonl")
    for Unsteady.refusals in (2, 99):
        assert names_at(f"{logs}/data/*.jsonl") == ["a.jsonl", "b.jsonl"]
