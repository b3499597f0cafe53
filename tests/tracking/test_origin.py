"""The record of where each start came from."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support.files import MODELS, RUN, write
from support.processes import command
from support.tracked import KEY

from oarlock.secrets import redact

KEPT = ["conf/base.yaml", "conf/run.yaml", "late.py", "local.py", "net.py"]
LEFT_OUT = [
    *(".env", "prod.env", "credentials.json", "notes.txt", "data/train.json", "corpus/a.yaml"),
    *("scratch/try.py", "tools/old.yaml", "env/lib/thing.py", ".hidden/a.py", "ignored.py"),
    *("secrets/cloud.json", "vendor/package/part.py", "installed.py"),
    *("service-account.json", "env.sh", "unused.py", "conf/keys.yaml"),
]


def git(*words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *who, *words], text=True).strip()


def project(monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    for name in (*KEPT, *LEFT_OUT, "env/pyvenv.cfg"):
        write(name, "# private\n" if name in LEFT_OUT else "")
    late = "def loss(output, batch):\n    import late\n    return token_loss(output, batch)\n"
    write("net.py", "import ignored, installed, local\n" + MODELS.read_text() + late)
    write("vendor/package-1.dist-info/RECORD", "package/part.py,,")  # As by pip install --target.
    write("installed-1.dist-info/RECORD", "installed.py,,")
    write("local.py", f"KEY = '{KEY}'\n")
    write("conf/base.yaml", RUN.replace(str(MODELS), "../net.py").replace("token_loss", "loss"))
    write("conf/run.yaml", "extends: base.yaml")
    write("labels.json", "[" + "0," * 40_000 + "0]")
    write(".gitignore", "\ufeffscratch/\r\nignored.py\r\n!\r\n*.yaml\r\n!run.yaml\r\n")
    Path("link.py").symlink_to(".env")


def train(*words, **more):
    environment = {"WANDB_API_KEY": KEY}
    return command("train", "conf/run.yaml", *words, environment=environment, **more)


def zipped(start):
    with zipfile.ZipFile(start / "source.zip") as archive:
        # The others are those that the tests themselves have imported.
        names = [name for name in archive.namelist() if not name.startswith("elsewhere/")]
        return {name: archive.read(name).decode() for name in names}


def test_each_start_records_its_code_and_no_key(monkeypatch):
    project(monkeypatch)
    git("init", "--quiet", "--initial-branch=trunk")
    Path("picture.bin").write_bytes(b"\0a")
    git("add", "--force", "net.py", ".env", "secrets", "picture.bin", "env.sh")
    git("commit", "--quiet", "--message=Begin")
    train()
    write("net.py", Path("net.py").read_text() + f"# changed, with {KEY}\n")
    write("env.sh", "private too")
    write(".env", "OTHER=private too")
    write("secrets/cloud.json", "private too")
    Path("picture.bin").write_bytes(b"\0b")
    train("steps=5")
    first, second = sorted(Path("runs/run/origin").iterdir())
    before, after = (json.loads((start / "origin.json").read_text()) for start in (first, second))
    assert [(o["step"], o["git"]["changed"]) for o in (before, after)] == [(0, False), (4, True)]
    assert (after["git"]["commit"], after["git"]["branch"]) == (git("rev-parse", "HEAD"), "trunk")
    diff = (second / "changes.diff").read_text()
    assert "+# changed, with <WANDB_API_KEY>" in diff and "private" not in diff
    git("apply", "--check", "--cached", second / "changes.diff")
    assert sorted(zipped(first)) == sorted(zipped(second)) == KEPT
    assert zipped(first)["local.py"] == "KEY = '<WANDB_API_KEY>'\n"
    assert "steps: 5" in (second / "settings.yaml").read_text()
    assert "\ntorch==" in (first / "packages.txt").read_text()
    report = (first / "environment.txt").read_text()
    assert f"PyTorch version: {torch.__version__}" in report and "] numpy==" in report


def test_a_copy_without_git_still_leaves_out_ignored_files_and_keeps_to_the_limit(monkeypatch):
    project(monkeypatch)
    write("generated.py", "#" * 20_000)
    write("local.py", "import generated")
    done = train("log.source_megabytes=0.02", "data.shuffle=false")
    start = Path("runs/run/origin/0001")
    origin = json.loads((start / "origin.json").read_text())
    assert (origin["git"], origin["source"]["left_out"]) == (None, ["generated.py"])
    assert sorted(zipped(start)) == KEPT
    assert "log.source_megabytes" in done.stdout
    train("--overwrite", "log.origin=false")
    assert not start.parent.exists()


def test_only_what_may_be_a_key_is_taken_out(monkeypatch):
    kept = {"PAD_TOKEN": "<|endoftext|>", "KEY_COLUMN": "customer_name", "USE_TOKEN": "true"}
    kept["SSH_KEY"] = str(write("identity"))
    for name, value in (kept | {"HF_TOKEN": "hf_0123456789\n"}).items():
        monkeypatch.setenv(name, value)
    assert redact([*kept.values(), "a hf_0123456789."]) == [*kept.values(), "a <HF_TOKEN>."]


@pytest.mark.long
def test_a_script_in_the_home_folder_brings_only_what_it_imports(tmp_path):
    write("diary.py", "# private")
    write("net.py", MODELS.read_text())
    script = "import net, oarlock\noarlock.train(out='run', **net.regression_settings()).finish()"
    words = [sys.executable, "-u", write("go.py", script).name, "two words", f"--key={KEY}"]
    environment = os.environ | {"HOME": str(tmp_path), "WANDB_API_KEY": KEY}
    subprocess.run(words, env=environment, check=True)
    start = Path("run/origin/0001")
    assert sorted(zipped(start)) == ["go.py", "net.py"]
    recorded = shlex.split(json.loads((start / "origin.json").read_text())["command"])
    assert recorded == [*words[:-1], "--key=<WANDB_API_KEY>"]
