"""What all commands share: their flags' values, and where their output goes."""

import os
import shlex
import sys
import traceback
from pathlib import Path

import pytest
from support.files import write
from support.processes import FORKSERVER

from oarlock.cli import COMMANDS, build_parser, main

LONG = "a" * 300


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_has_a_line_of_help(name):
    parser = build_parser(name)
    assert [a.dest for a in parser._actions if not a.help or a.help.startswith("(")] == []
    assert parser.format_help().isascii()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--out x train", "The command comes first"),
        ("train run.yaml --nprocs=2", "Did you mean --nproc?"),
        ("train run.yaml --steps 3", "A setting is written steps=VALUE"),
        ("train ''", "The path is empty"),
        (f"train {LONG}", "too long"),
        ("train run.yaml --out ''", "--out: The path is empty"),
        (f"train run.yaml --out {LONG}", "too long"),
        ("train run.yaml --out s3://bucket/run", "is a URL"),
        ("train run.yaml --nproc 100000", "the limit is 1,024"),
        ("train run.yaml --nproc 0", "a whole number of 1 or more"),
        ("train run.yaml --restarts -1", "a whole number of 0 or more"),
        ("train run.yaml --nnodes 2 --rendezvous ''", "should be HOST or HOST:PORT"),
        ("train run.yaml --hosts pipe", "lists no host"),
        ("plan run.yaml --memory 1e308P", "not an amount"),
        ("plan run.yaml --efficiency nan", "not a share"),
        (f"plan run.yaml --devices {'9' * 5000}", "too large"),
        ("eval run --step -1", "not the number of a step"),
        (f"eval {LONG}", "too long"),
        ("export run", "required: --to"),
        ("export run --to out --shard-size 0", "not an amount"),
        ("export run --to out --map pipe", "It is a pipe"),
        ("generate run --prompt caf\udce9", "--prompt: 'caf\\udce9' is not text in UTF-8"),
        ("generate run --with tokens=-1", "a whole number of 1 or more"),
        ("generate run --with tokens", "write NAME=VALUE"),
        ("neighbours run a b", "'b' is one argument too many"),
        ("reader run.yaml --certificate pipe", "'pipe' is not a file"),
        ("reader run.yaml --workers 100000", "the limit is 1,024"),
    ],
    ids=lambda text: ascii(text[:36]),
)
def test_a_bad_flag_is_named(words, expected, capsys):
    write("run.yaml")
    os.mkfifo("pipe")
    assert main(shlex.split(words)) == 2
    assert expected in capsys.readouterr().err
    assert sorted(os.listdir()) == ["pipe", "run.yaml"]


def test_a_working_folder_that_is_gone(tmp_path, monkeypatch, capsys):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir("gone")
    (tmp_path / "gone").rmdir()
    assert main(["train", "lm"]) == 2
    os.chdir(tmp_path)
    assert "working folder has been deleted" in capsys.readouterr().err


def test_a_traceback_starts_in_the_users_code(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write("failing_task.py", "def task(output, batch): return {}['label']")
    with pytest.raises(KeyError) as caught:
        main(["train", str(write("run.yaml")), "task=failing_task.py:task"])
    files = [Path(frame.filename).name for frame in traceback.extract_tb(caught.tb)]
    assert files[-1] == "failing_task.py" and len(files) <= 3


def unread_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 1)


def full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def closed():
    os.close(1)
    sys.stdout = None


def only_ascii():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def run_with(output, commands):
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
    statuses = []
    for words in commands:
        output()
        statuses.append(main(words))
    sys.stdout.flush()
    Path("statuses").write_text(str(statuses))


@pytest.mark.parametrize(
    ("output", "status"), [(unread_pipe, 0), (closed, 0), (only_ascii, 0), (full_disk, 2)]
)
def test_wherever_the_output_goes(output, status):
    if output is full_disk and not Path("/dev/full").exists():
        pytest.skip("There is no /dev/full.")
    run = "[bold]é 漢"
    assert main(["train", str(write("run.yaml")), "--out", run, "steps=1", "log.origin=false"]) == 0
    commands = [["eval", run, "--json"], ["samples", run], ["export", run, "--to", f"{run}/to"]]
    process = FORKSERVER.Process(target=run_with, args=(output, commands))
    process.start()
    process.join(120)
    errors = Path("errors").read_text()
    assert process.exitcode == 0 and "Traceback" not in errors, errors
    assert Path("statuses").read_text() == str([status] * len(commands))
    assert errors.count("Cannot write to standard output") == (len(commands) if status else 0)
    assert Path(run, "to/model.safetensors").exists()
