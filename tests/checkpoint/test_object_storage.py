"""Checkpoints on an S3 server that runs on loopback."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file
from support.models import transformer_settings
from support.processes import on_ranks
from support.traces import assert_same, joined, traced

import oarlock
from oarlock.checkpoint import storage

SETTINGS = transformer_settings(steps=6, optimizer="adamw", checkpoint={"every": 2, "keep": 2})
SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def port():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        yield int(server.stdout.readline())
        server.kill()


@pytest.fixture
def url(port, monkeypatch):
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "EC2_METADATA_DISABLED": "true"}
    variables |= {
        "ACCESS_KEY_ID": "tester",
        "SECRET_ACCESS_KEY": "a-secret-value",
        "DEFAULT_REGION": "us-east-1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # It may know an earlier server.
    bucket = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}/runs/one"


def objects(url):
    files = fsspec.filesystem("s3")
    files.invalidate_cache()
    return sorted(path.split("/one/")[1] for path in files.find(url) if "/step-" in path)


def test_save_resume_elsewhere_prune_and_export(url):
    expected = traced(SETTINGS)
    first = traced(
        SETTINGS, f"checkpoint.path={url}", "mesh.shard=2", ranks=2, out="run", last_step=3
    )
    assert not Path("run/checkpoints").exists()
    written = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert b"a-secret-value" not in b"".join(written)
    shutil.rmtree("run")  # As on a new machine.
    second = traced(SETTINGS, f"checkpoint.path={url}", out="run")
    assert_same(joined(first, second), expected, tolerance=1e-9)
    assert objects(url) == [
        f"step-0000000{n}/{file}" for n in (4, 6) for file in ("manifest.json", "rank-00000.bin")
    ]
    for source in ("run", url):
        oarlock.export(source, "export")
        torch.testing.assert_close(
            load_file("export/model.safetensors"), second.weights[-1], rtol=0, atol=0
        )
    oarlock.train(
        None, f"checkpoint.path={url}", "steps=1", out="run", overwrite=True, **SETTINGS
    ).finish()
    assert storage.open_store(url).steps() == [1]


def _die_while_uploading(url, moment):
    """One rank dies after the first part of a large upload, or just before the manifest."""

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def first_part_only():
        yield bytes(60 << 20)
        die()

    write = storage.ObjectStore.write
    if moment == "manifest":
        storage.ObjectStore.commit = die
    elif os.environ["RANK"] == "1":
        storage.ObjectStore.write = lambda self, step, file, _: write(
            self, step, file, first_part_only()
        )
    oarlock.train(
        None, f"checkpoint.path={url}", "runtime.device=cpu", out="run", **SETTINGS
    ).finish()


@pytest.mark.long
@pytest.mark.parametrize("moment", ["data", "manifest"])
def test_an_interrupted_upload_does_not_count(url, moment):
    traced(SETTINGS, f"checkpoint.path={url}", out="run", last_step=2)
    with pytest.raises(oarlock.OarlockError, match="killed by SIGKILL"):
        on_ranks(2, _die_while_uploading, url, moment)
    assert storage.open_store(url).steps() == [2]
    assert "step-00000004/rank-00000.bin" in objects(url)
    found = traced(SETTINGS, f"checkpoint.path={url}", "checkpoint.every=3", out="run")
    torch.testing.assert_close(found.weights, traced(SETTINGS).weights[2:], rtol=0, atol=0)
    assert not [name for name in objects(url) if "step-00000004" in name]


def test_a_damaged_object_is_named_and_a_missing_bucket_refused(url):
    traced(SETTINGS, f"checkpoint.path={url}", out="run", last_step=4)
    files = fsspec.filesystem("s3")
    path = f"{url}/step-00000004/rank-00000.bin"
    files.pipe_file(path, files.cat_file(path)[::-1])
    assert "Falling back to step 2" in traced(SETTINGS, f"checkpoint.path={url}", out="run").log
    with pytest.raises(oarlock.InputError, match="cannot write to s3://no-such-bucket"):
        traced(SETTINGS, "checkpoint.path=s3://no-such-bucket/run")


@pytest.mark.parametrize("folder", ["one", "step-00000006"])
def test_a_failed_listing_is_retried_and_never_taken_for_an_empty_one(url, folder, monkeypatch):
    traced(SETTINGS, f"checkpoint.path={url}", out="first")
    files = type(fsspec.filesystem("s3"))
    listing = files._iterdir
    refusals = []

    def unsteady(self, bucket, *arguments, prefix="", **options):
        if prefix.rstrip("/").endswith(folder) and refusals:
            raise OSError(refusals.pop(), "Reduce your request rate")
        return listing(self, bucket, *arguments, prefix=prefix, **options)

    monkeypatch.setattr(files, "_iterdir", unsteady)
    monkeypatch.setattr(storage, "_RETRY_PAUSES_SECONDS", (0, 0))
    refusals += [errno.EBUSY] * 2
    assert storage.open_store(url).steps() == [4, 6] and not refusals
    refusals += [errno.EBUSY] * 3
    with pytest.raises(oarlock.OarlockError, match=r"Cannot list .*Reduce your request rate"):
        traced(SETTINGS, f"checkpoint.path={url}", "steps=7", out="second")
