"""Two hosts, of which one is killed, cut off and brought back."""

import sys

from acceptance.cluster.job import events, has_saved_on, hurry
from acceptance.cluster.network import ADDRESSES, wait_until

TRAIN = "train", "run.yaml", "--out=run", "--overwrite"


def test_oarlocks_agents(network, assert_as_one_process):
    words = *TRAIN, "mesh.shard=2", "--nnodes=1:2", "--rendezvous=a:29400", "--nproc=1"
    first = network.a.oarlock(*words)
    wait_until(lambda: has_saved_on(1))
    network.b.oarlock(*words)
    wait_until(lambda: has_saved_on(1, 2))

    network.b.kill()
    wait_until(lambda: has_saved_on(1, 2, 1))
    second = network.b.oarlock(*words)
    wait_until(lambda: has_saved_on(1, 2, 1, 2))

    network.cut_off(network.b)
    wait_until(lambda: has_saved_on(1, 2, 1, 2, 1))
    network.connect(network.b)
    wait_until(lambda: has_saved_on(1, 2, 1, 2, 1, 2))

    hurry()
    assert [first.wait(300), second.wait(60)] == [0, 0]
    assert network.a.output.count("Lost b, with rank 1") == 2
    assert "has not heard from the rendezvous" in network.b.output
    assert [event["hosts"] for event in events("start")] == [1, 2, 1, 2, 1, 2]
    assert network.a.processes() == network.b.processes() == []
    assert_as_one_process()


def test_torchruns_agents(network, assert_as_one_process, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")

    def torchrun(host):
        flags = "--nnodes=1:2", "--max-restarts=5", "--rdzv-backend=c10d", "--rdzv-id=job"
        flags += "--rdzv-endpoint=a:29400", f"--local-addr={ADDRESSES[host.name]}"
        flags += (f"--rdzv-conf=last_call_timeout=5,is_host={int(host is network.a)}",)
        return host.start(
            sys.executable, "-m", "torch.distributed.run", *flags, "-m", "oarlock", *TRAIN
        )

    first = torchrun(network.a)
    wait_until(lambda: has_saved_on(1))
    torchrun(network.b)
    wait_until(lambda: has_saved_on(1, 2))
    network.b.kill()
    wait_until(lambda: has_saved_on(1, 2, 1))
    second = torchrun(network.b)
    wait_until(lambda: has_saved_on(1, 2, 1, 2))
    hurry()
    assert [first.wait(300), second.wait(60)] == [0, 0]
    assert_as_one_process()
