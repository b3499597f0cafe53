"""Starting ranks, and ending them."""

import ipaddress
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.files import write
from support.processes import Command, command, records, wait_until

FAILING = "task.type=support.faulty:failing"
TESTS = {"PYTHONPATH": str(Path(__file__).parents[1])}


def losses(folder):
    return [(record["loss"], record.get("grad_norm")) for record in records(folder)]


def assert_same_losses(folder, other):
    assert losses(folder) == [pytest.approx(pair, abs=1e-12) for pair in losses(other)]


def test_flags_and_overrides_in_any_order_and_two_jobs_at_once():
    file = write("run.yaml")
    jobs = [
        Command("train", file, "precision=fp64"),
        Command("train", "--nproc", 3, "steps=9", file, "precision=fp64", "--out", "b", "steps=4"),
        Command("train", file, "mesh.shard=2", "--out=c", "precision=fp64"),
    ]
    assert [job.wait().status for job in jobs] == [0, 0, 0]
    assert "3 ranks (replicate 3)" in jobs[1].stdout
    assert "2 ranks (shard 2)" in jobs[2].stdout
    assert jobs[1].stdout.count("step 4/4") == 2
    assert "\x1b" not in jobs[1].stdout
    assert [job.stderr for job in jobs] == ["", "", ""]
    assert_same_losses("b", "runs/run")
    assert_same_losses("c", "runs/run")


def torchrun(*arguments):
    start = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | TESTS | {"GLOO_SOCKET_IFNAME": "lo"}
    words = [*start, "--nproc-per-node=2", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=environment, timeout=120)


@pytest.mark.long
def test_torchrun():
    file = write("run.yaml")
    done = torchrun(
        "-m", "oarlock", "train", file, "precision=fp64", "mesh.shard=2", "--out", "two"
    )
    assert done.returncode == 0, done.stderr
    command("train", file, "precision=fp64")
    assert_same_losses("two", "runs/run")


@pytest.mark.long
def test_torchrun_shows_a_failure_once():
    done = torchrun("-m", "oarlock", "train", write("run.yaml"), FAILING, "task.how=raise")
    assert done.returncode == 1
    assert done.stderr.count("ZeroDivisionError: the user's own fault") == 1
    assert "rank 0 failed" not in done.stderr


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "rank 1 failed"),
        ("kill", "rank 1 was killed by SIGKILL"),
        ("exit", "rank 1 exited early"),
    ],
)
def test_one_ranks_failure_ends_the_job_and_is_shown_once(how, message):
    done = command("train", write("run.yaml"), FAILING, f"task.how={how}", "--nproc", 3, status=1)
    assert message in done.stderr
    assert done.stderr.count("Traceback") == (how == "raise")
    assert done.stderr.count("the user's own fault\n") == (how == "raise")


def endless(*arguments):
    job = Command(
        "train", write("run.yaml"), "steps=1000000", "log.origin=false", "--nproc", 2, *arguments
    )
    wait_until(lambda: "step 2/" in job.stdout)
    return job, psutil.Process(job.pid).children(recursive=True)


def test_a_job_listens_on_loopback_only_and_keeps_its_folder_to_itself():
    job, processes = endless()
    try:
        addresses = {c.laddr.ip for process in processes for c in process.net_connections()}
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
        assert (
            "in use by another job" in command("train", "run.yaml", "--overwrite", status=2).stderr
        )
        assert job.status is None
    finally:
        os.kill(job.pid, signal.SIGTERM)
        job.wait()


@pytest.mark.long
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "oarlock", "train", write("run.yaml"), "steps=30"]
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "120", "LANG": "C.UTF-8"}
    with subprocess.Popen(words, stdout=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        while b"Finished" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "30/30", "loss", "samples/s", " left"))
    assert "step 2/30" not in shown.decode()
    assert "step 2/30" in Path("runs/run/train.log").read_text()
