"""`--slurm` and `srun`, against SLURM's controller and a daemon on each of two hosts."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from acceptance.cluster.job import events, hurry
from acceptance.cluster.network import ADDRESSES, wait_until

TRAIN = "train", "run.yaml", "--out=run", "--overwrite"
SETTINGS = """\
ClusterName=test
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=a NodeAddr={a} CPUs=2
NodeName=b NodeAddr={b} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(network, monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # A socket's path has to be short.
        folder = Path(name)
        head = network.head
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, **ADDRESSES))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = (f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed"))
        head.start("munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *files)
        wait_until((folder / "munge").exists)
        head.start("slurmctld", "-D")
        for host in (network.a, network.b):
            host.start("slurmd", "-D", "-N", host.name)
        wait_until(
            lambda: head.run("sinfo", "--noheader", "--format=%D %T").strip() == "2 idle", 60
        )
        yield head
        for host in network.hosts.values():
            host.kill()


def test_a_job_saves_and_requeues_before_its_time_limit(slurm, assert_as_one_process):
    options = "nodes=2 time=3 signal=USR1@60"
    said = slurm.run(sys.executable, "-m", "oarlock", *TRAIN, "mesh.shard=4", f"--slurm={options}")
    assert "Submitted job 1." in said
    wait_until(lambda: events("stop"))
    hurry()
    wait_until(lambda: "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", "1"), 300)
    print(Path("run.slurm.log").read_text())
    (stop,) = events("stop")
    starts = events("start")
    assert stop["reason"] == "SIGUSR1"
    assert [(e["step"], e["ranks"], e["hosts"]) for e in starts] == [
        (0, 4, 2),
        (stop["step"], 4, 2),
    ]
    assert_as_one_process()


def test_each_task_of_srun_is_a_rank(slurm, monkeypatch, assert_as_one_process):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    hurry()
    slurm.run("srun", "--nodes=2", "--ntasks=3", sys.executable, "-m", "oarlock", *TRAIN)
    assert [(event["ranks"], event["hosts"]) for event in events("start")] == [(3, 2)]
    assert_as_one_process()


def test_a_job_that_slurm_refuses(slurm):
    assert slurm.oarlock(*TRAIN, "--slurm=partition=none").wait(120) == 2
    assert "invalid partition" in slurm.output
