"""`--hosts`, against a real sshd on each host."""

import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from acceptance.cluster.job import events, has_saved_on, hurry
from acceptance.cluster.network import wait_until

NOTE = 'it\'s "quoted"; $(touch run-by-a-shell) `touch run-by-a-shell` é'


@pytest.fixture
def sshd(network, tmp_path):
    """Starts a host's server. `sshd.train` is the command that goes through them."""
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    (tmp_path / "sshd_config").write_text(
        f"HostKey {tmp_path}/host_key\nAuthorizedKeysFile {tmp_path}/user_key.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\nUsePAM yes\n"
    )
    (tmp_path / "known").write_text(f"* {(tmp_path / 'host_key.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(
        "Host first\n  HostName a\nHost *\n"
        f"  IdentityFile {tmp_path}/user_key\n  UserKnownHostsFile {tmp_path}/known\n"
    )
    Path("/run/sshd").mkdir(exist_ok=True)
    Path("hosts").write_text("first slots=2  # a name that only ssh knows\nroot@b slots=1\n")

    def start(host):
        host.start(shutil.which("sshd"), "-De", "-f", tmp_path / "sshd_config")
        wait_until(lambda: ":22 " in host.run("ss", "-ltn"))

    ssh = shlex.join(["ssh", "-F", str(tmp_path / "ssh_config")])
    start.train = "train", "run.yaml", "--out=run", "--overwrite", "--hosts=hosts", f"--ssh={ssh}"
    start(network.a)
    start(network.b)
    return start


def only_sshd_is_left(network):
    return all(p.name() == "sshd" for host in network.hosts.values() for p in host.processes())


def test_what_is_passed_on_and_how_it_ends(network, sshd, monkeypatch, assert_as_one_process):
    monkeypatch.setenv("PASSED_ON", "a secret; $HOME")
    monkeypatch.setenv("KEPT_BACK", "another")
    words = *sshd.train, f"task.note={json.dumps(NOTE)}", "--env=PASSED_ON"
    launcher = network.head.oarlock(*words)
    wait_until(lambda: has_saved_on(3))
    for rank in range(3):
        seen = json.loads(Path(f"seen-{rank}.json").read_text())
        assert seen == {"note": NOTE, "PASSED_ON": "a secret; $HOME", "KEPT_BACK": None}
    lines = (p.cmdline() for host in network.hosts.values() for p in host.processes())
    assert not any("a secret" in word for line in lines for word in line)
    assert not Path("run-by-a-shell").exists() and not (Path.home() / "run-by-a-shell").exists()

    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert events("stop")[0]["step"] == events("checkpoint")[-1]["step"]
    wait_until(lambda: only_sshd_is_left(network), 10)

    resuming = [word for word in words if word != "--overwrite"]
    launcher = network.head.oarlock(*resuming)
    wait_until(lambda: has_saved_on(3, 3))
    launcher.kill()
    wait_until(lambda: only_sshd_is_left(network), 10)

    hurry()
    assert network.head.oarlock(*resuming).wait(300) == 0
    assert_as_one_process()


def test_even_the_first_host_may_be_lost_and_come_back(network, sshd, assert_as_one_process):
    launcher = network.head.oarlock(*sshd.train, "--nnodes=1:2")
    wait_until(lambda: has_saved_on(3) or has_saved_on(2, 3) or has_saved_on(1, 3))
    before = [event["ranks"] for event in events("start")]
    network.cut_off(network.a)
    wait_until(lambda: events("start")[-1]["ranks"] == 1 and len(events("start")) > len(before))
    network.connect(network.a)
    wait_until(lambda: events("start")[-1]["ranks"] == 3)
    hurry()
    assert launcher.wait(300) == 0
    assert [event["step"] for event in events("start")].count(0) == 1
    assert_as_one_process()


def test_a_host_that_does_not_answer_is_named(network, sshd):
    network.b.kill()
    assert network.head.oarlock(*sshd.train).wait(120) == 1
    assert "root@b: ssh: connect to host b port 22: Connection refused" in network.head.output
    assert not Path("run").exists()
