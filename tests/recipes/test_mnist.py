"""The `mnist` recipe, on made-up digits."""

import gzip
from pathlib import Path

import pytest
import torch
from support.digits import idx, write_digits
from support.server import serving

import oarlock
from oarlock.recipes.mnist import data


@pytest.mark.parametrize(("folder", "compress"), [("digits", True), ("digits/MNIST/raw", False)])
def test_it_learns_from_idx_files(folder, compress):
    write_digits(folder, compress)
    record = oarlock.train("mnist", "data.path=digits", "steps=20").finish()["validation"]
    assert (record["samples"], record["accuracy"]) == (101, 1.0)


def test_a_download_is_checked_and_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MD5", write_digits("site/good"))
    Path("site/bad").mkdir()
    Path("site/bad/t10k-images-idx3-ubyte.gz").write_text("<html>Log in to this network</html>")
    with serving(tmp_path / "site") as site:
        with pytest.raises(oarlock.InputError, match=r"(?s)bad/.*checksum.*gone/.*not found"):
            data.Digits(split="test", mirrors=[f"{site}/bad", f"{site}/gone"])
        assert not [path for path in Path("cache").rglob("*") if path.suffix in (".gz", ".partial")]
        fetched = data.Digits(split="test", mirrors=[f"{site}/bad", f"{site}/good/"])
    assert torch.equal(fetched.images, data.Digits(Path("site/good"), "test").images)
    assert torch.equal(data.Digits(split="test", mirrors=[]).labels, fetched.labels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(idx(torch.zeros(600)))[:-12], "damaged gzip"),
        (idx(torch.zeros(600))[:-1], "cut short"),
        (idx(torch.zeros(599)), "600 images, but .* 599 labels"),
        (b"label\n5\n0\n4\n1\n", "not an IDX file"),
        (b"", "not an IDX file"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_named(content, message):
    write_digits("digits")
    Path("digits/train-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train("mnist", "data.path=digits").finish()
