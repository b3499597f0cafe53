"""`oarlock.spawn`, from this process and from a real Jupyter kernel."""

import os
import sys
import threading
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from support.processes import events, records, wait_until

import oarlock

NOTEBOOK = """
import torch, oarlock

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

x = torch.randn(64, 2)
Net()(x).sum().backward()  # The kernel has started threads that a fork would not survive.

def train(*overrides, steps=3):
    run = oarlock.train(
        None, *overrides, model=Net, task=lambda output, batch: output.square().mean(),
        data={"train": torch.utils.data.TensorDataset(x)}, batch={"size": 8}, steps=steps,
        out=f"run-{steps}-{len(overrides)}",
    )
    for step in run:
        weights = step.weights()
    print("rank", step.rank, "is done")
    return weights
"""


@pytest.mark.long
def test_a_notebook_trains_on_two_shards_and_an_interrupt_saves(tmp_path):
    environment = os.environ | {"JUPYTER_PLATFORM_DIRS": "1", "IPYTHONDIR": str(tmp_path)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    manager, kernel = start_new_kernel(env=environment, cwd=str(tmp_path))
    printed = []

    def run(code):
        def show(message):
            printed.append(message["content"].get("text", ""))

        return kernel.execute_interactive(code, output_hook=show, timeout=120)["content"]

    def interrupt():
        wait_until(lambda: events("run-1000000-0", "start") and records("run-1000000-0"))
        manager.interrupt_kernel()

    try:
        compare = (
            'torch.testing.assert_close(oarlock.spawn(train, "mesh.shard=2", nproc=2), train())'
        )
        for cell in (NOTEBOOK, compare):
            reply = run(cell)
            assert reply["status"] == "ok", reply
        assert "rank 1 is done" in "".join(printed)
        threading.Thread(target=interrupt, daemon=True).start()
        assert run("oarlock.spawn(train, nproc=2, steps=10**6)")["ename"] == "KeyboardInterrupt"
        assert [event["reason"] for event in events("run-1000000-0", "stop")] == ["SIGINT"]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_first_exception_is_raised_in_the_caller():
    def fail():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            raise KeyError("missing")
        dist.barrier()

    with pytest.raises(KeyError, match="missing") as raised:
        oarlock.spawn(fail, nproc=2)
    assert "On rank 1" in raised.value.__notes__[0]


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(oarlock.InputError, match=r"cannot be sent to the ranks.*lock"):
        oarlock.spawn(lambda: lock, nproc=2)
    with pytest.raises(oarlock.InputError, match="nproc is 0"):
        oarlock.spawn(print, nproc=0)
