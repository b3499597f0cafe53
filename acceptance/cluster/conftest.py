import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from acceptance.cluster import job
from acceptance.cluster.network import Network

PACKAGES = {
    "ip": "iproute2",
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "sbatch": "slurm-wlm",
    "munged": "munge",
}


@pytest.fixture(scope="session", autouse=True)
def _installed():
    assert os.geteuid() == 0, "Network namespaces need root."
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for words in (["update"], ["install", "--yes", "--no-install-recommends", *missing]):
            subprocess.run(["apt-get", "-qq", *words], check=True, env=quiet)


@pytest.fixture(scope="session")
def _one_process(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("one")):
        Path("run.yaml").write_text(job.SETTINGS)
        job.hurry()
        subprocess.run(
            [sys.executable, "-m", "oarlock", "train", "run.yaml", "--out=run"], check=True
        )
        return job.result_of("run")


@pytest.fixture
def assert_as_one_process(_one_process):
    def compare(folder="run"):
        found = job.result_of(folder)
        assert found.keys() == _one_process.keys()
        worst = max(
            (found[n] - expected).abs().max().item() for n, expected in _one_process.items()
        )
        print(f"The largest difference from one process is {worst:.1e}.")
        assert worst < 1e-10

    return compare


@pytest.fixture
def network(tmp_path, monkeypatch):
    work = tmp_path / "it's $a folder"
    work.mkdir()
    monkeypatch.chdir(work)
    Path("run.yaml").write_text(job.SETTINGS)
    with contextlib.ExitStack() as cleanup:
        made = Network(tmp_path, cleanup)
        yield made
        for name, host in made.hosts.items():
            print(f"--- {name}\n{host.output}")
