"""Agents that meet as hosts do, here on loopback, and ranks that other launchers start."""

import ipaddress
import os
import signal
from pathlib import Path

import psutil
import pytest
from support.files import MODELS, RUN, write
from support.processes import Command, command, events, free_port, records, wait_until

from oarlock import InputError
from oarlock.cli import main
from oarlock.distributed import launchers
from oarlock.distributed.layout import Layout
from oarlock.launch.ssh import Host, read_hosts
from oarlock.settings import schema

OUT = "runs/run"


def assert_as_one_process(*overrides):
    steps = records(OUT)[-1]["step"]
    command("train", "run.yaml", "precision=fp64", *overrides, f"steps={steps}", "--out=one")
    found, expected = ([(r["step"], r["loss"]) for r in records(f, "train")] for f in (OUT, "one"))
    assert found == [pytest.approx(pair, abs=1e-10) for pair in expected]


def agent(port, hosts, *more):
    flags = f"--nnodes={hosts}", f"--rendezvous=127.0.0.1:{port}"
    return Command("train", "run.yaml", "precision=fp64", "runtime.threads=1", *flags, *more)


@pytest.mark.long
def test_hosts_with_different_numbers_of_ranks_restart_together():
    write("run.yaml")
    port = free_port()
    dying = ("task.type=support.faulty:dying_once", "task.steps=[4]")
    more = *dying, "steps=5", "checkpoint.every=1", "mesh.shard=3"
    agents = [agent(port, 2, f"--nproc={ranks}", *more) for ranks in (1, 2)]
    assert [each.wait().status for each in agents] == [0, 0]
    assert all("rank 2 was killed by SIGKILL" in each.stderr for each in agents)
    assert [event["ranks"] for event in events(OUT, "start")] == [3, 3]
    assert len(events(OUT, "failure")) == 1
    assert_as_one_process()


@pytest.mark.long
def test_a_host_joins_leaves_and_is_lost():
    def has_trained_on(*sizes):
        starts = events(OUT, "start")
        is_there = [event["ranks"] for event in starts] == list(sizes)
        return is_there and any(e["time"] > starts[-1]["time"] for e in events(OUT, "checkpoint"))

    write("run.yaml")
    slow = "task.type=support.faulty:slow", "task.seconds=0.1"
    port = free_port()
    more = (*slow, "steps=100000", "checkpoint.every=3", "mesh.shard=2")
    first = agent(port, "1:2", *more, "--overwrite")
    wait_until(lambda: has_trained_on(1))
    for sizes, number in (((1, 2), signal.SIGTERM), ((1, 2, 1, 2), signal.SIGKILL)):
        second = agent(port, "1:2", *more, "--overwrite")
        wait_until(lambda sizes=sizes: has_trained_on(*sizes))
        processes = psutil.Process(first.pid).children(recursive=True)
        found = {
            c.laddr.ip for p in (psutil.Process(first.pid), *processes) for c in p.net_connections()
        }
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in found)
        os.kill(second.pid, number)
        assert second.wait().status in (128 + number, -number)
        wait_until(lambda sizes=sizes: has_trained_on(*sizes, 1))
    os.kill(first.pid, signal.SIGTERM)
    assert first.wait().status == 143
    assert "Going on without" in first.stderr
    assert "with rank 1: no sign of life" in first.stderr
    assert_as_one_process()


@pytest.mark.long
def test_a_newcomer_that_differs_leaves_and_the_job_goes_on():
    write("run.yaml")
    port = free_port()
    more = ("task.type=support.faulty:slow", "task.seconds=0.1", "steps=100000")
    agent(port, "1:2", *more)
    wait_until(lambda: events(OUT, "start"))
    odd = agent(port, "1:2", *more, "seed=1").wait()
    assert odd.status == 2
    assert "seed: 1, against 0" in odd.stderr
    wait_until(lambda: len(events(OUT, "start")) == 2)
    assert "rank 1 differs" in events(OUT, "failure")[0]["message"]


@pytest.mark.long
def test_a_spare_waits_for_as_long_as_the_job_runs():
    write("run.yaml")
    port = free_port()
    more = ("task.type=support.faulty:slow", "task.seconds=0.1", "steps=100000")
    first = agent(port, 1, *more, "timeout.start=10")
    wait_until(lambda: events(OUT, "start"))
    spare = agent(port, 1, *more, "timeout.start=10")
    wait_until(lambda: records(OUT)[-1:] and records(OUT)[-1]["step"] > 160)
    assert spare.status is None
    os.kill(first.pid, signal.SIGTERM)
    assert [first.wait().status, spare.wait().status] == [143, 143]


def test_a_host_that_waits_in_vain_says_for_what():
    write("run.yaml")
    done = agent(free_port(), 2, "timeout.start=0.5").wait()
    assert done.status == 1
    assert "has not met the 2 that the job needs" in done.stderr


def ranks_by_hand(*arguments):
    """As a Kubernetes operator starts them: one for each list of arguments."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(len(arguments)), "LOCAL_SIZE": str(len(arguments))}
    return [
        Command(f"--local_rank={rank}", "train", *words, environment=shared | {"RANK": str(rank)})
        for rank, words in enumerate(arguments)
    ]


def test_ranks_that_are_given_torchruns_variables_and_a_flag():
    ranks = ranks_by_hand(*[[write("run.yaml"), "precision=fp64"]] * 2)
    assert [rank.wait().status for rank in ranks] == [0, 0]
    assert_as_one_process()


@pytest.mark.long
def test_without_a_launcher_the_ranks_end_a_hang_themselves():
    hanging = "task.type=support.faulty:hanging", "task.how=sleep", "timeout.step=2"
    ranks = ranks_by_hand(*[[write("run.yaml"), *hanging]] * 4)
    assert [rank.wait().status for rank in ranks] == [1] * 4
    assert "The job hangs: rank 1 is behind, at step 3" in ranks[0].stderr
    assert "_sleep_for_ever" in Path(OUT, "train.log").read_text()


def elsewhere(change=lambda text: text):
    """The same run in another folder, as on another host."""
    write("copy/models.py", change(MODELS.read_text()))
    return write("copy/run.yaml", RUN.replace(str(MODELS), "models.py"))


@pytest.mark.parametrize(
    ("odd", "words", "message"),
    [
        (
            0,
            lambda: ["run.yaml", "seed=1"],
            "settings: rank 0 differs from ranks 1, 2.\n  seed: 1,",
        ),
        pytest.param(
            *(2, lambda: [elsewhere(lambda text: text + "#")], "code: rank 2 differs"),
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_rank_that_differs_is_named(odd, words, message):
    write("run.yaml")
    ranks = ranks_by_hand(*[words() if rank == odd else ["run.yaml"] for rank in range(3)])
    wait_until(lambda: any(message in rank.stderr for rank in ranks), seconds=30)
    for rank in ranks:
        if rank.status is None:  # It would wait for a launcher to end it.
            os.kill(rank.pid, signal.SIGTERM)
    assert not Path(OUT).exists()


def test_the_rank_whose_data_differs_is_named():
    data = "data.train.type=support.faulty:different_on_rank_1"
    done = command("train", write("run.yaml"), data, "--nproc=3", status=2)
    assert "training data: rank 1 differs from ranks 0, 2.\n  the fingerprint" in done.stderr


@pytest.mark.parametrize(
    ("given", "ranks", "expected"),
    [
        ({"replicate": 2, "shard": 4}, 4, "4 ranks (shard 4)"),
        ({"shard": 8, "tensor": 2}, 12, "12 ranks (shard 6 x tensor 2)"),
        ({"shard": 4}, 6, "6 ranks (replicate 2 x shard 3)"),
        ({"shard": "all", "replicate": 2}, 3, "3 ranks (shard 3)"),
        ({"shard": 2}, 1, "1 rank"),
    ],
)
def test_a_mesh_shrinks_to_the_ranks_that_remain(given, ranks, expected):
    assert (
        str(Layout.fit(Layout.shrink_config(schema.MeshConfig(**given), ranks), ranks)) == expected
    )


SRUN = {
    "SLURM_JOB_ID": "812",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "rack[2-3]gpu[007,012],big1",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
}


def test_a_task_of_srun_is_a_rank_and_a_batch_script_is_not(monkeypatch):
    monkeypatch.setattr(os, "environ", SRUN | {"SLURM_STEP_ID": "4294967291"})
    assert not launchers.is_launched_rank()
    monkeypatch.setattr(os, "environ", dict(SRUN))
    assert launchers.is_launched_rank()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    assert [os.environ[name] for name in names] == ["9", "10", "1", "2", "rack2gpu007"]


def test_host_files_as_people_save_them():
    text = "# ours\r\n\r\n a.example slots = 8 \r\nme@10.0.0.2  # spare\r\nfe80::1"
    for encoding in ("utf-8-sig", "utf-16"):
        Path("hosts").write_bytes(text.encode(encoding))
        expected = [Host("a.example", 8), Host("me@10.0.0.2", None), Host("fe80::1", None)]
        assert read_hosts(Path("hosts")) == expected
    for line in ("-oProxyCommand=x", "a; b", "b:22", "b slots=0", f"b slots={10**4}", "a"):
        with pytest.raises(InputError, match="hosts, line 2"):
            read_hosts(write("hosts", f"a\n{line}"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nnodes=2"], "Give both --nnodes and --rendezvous"),
        (["--nnodes=3:2", "--rendezvous=127.0.0.1"], "a range such as 2:4"),
        (["--nnodes=2", "--rendezvous=127.0.0.1:x"], "HOST or HOST:PORT"),
        (["--env=HOME"], "--env has no effect without --hosts"),
        (["--hosts=hosts", "--env=NOT_SET_HERE"], "NOT_SET_HERE is not set"),
        (["--hosts=hosts", "--nnodes=2"], "needs 2 hosts"),
        (["--hosts=hosts", "--slurm=nodes=2"], "does not go with"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, capsys):
    write("hosts", "127.0.0.1")
    assert main(["train", str(write("run.yaml")), *flags]) == 2
    assert message in capsys.readouterr().err
