"""The pretend GPU refuses what a real one does. Otherwise passing on it would show nothing."""

import copy
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.device import IS_PRETEND
from support.processes import on_ranks

from oarlock.distributed.mesh import Mesh
from oarlock.parallel.meta import SubprocessFailure, run_in_subprocess
from oarlock.settings import Settings

pytestmark = pytest.mark.skipif(not IS_PRETEND, reason="A real GPU would hang or crash.")


def ones(device="cuda", **options):
    return torch.ones(2, 2, device=device, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ones() + ones("cpu"), "on the same device"),
        (lambda: ones("cuda:0") @ ones("cuda:1"), "on the same device"),
        (lambda: ones().normal_(generator=torch.Generator()), "device type for generator"),
        (lambda: ones().long() @ ones().long(), "not implemented for 'Long'"),
        (lambda: ones().pin_memory(), "only dense CPU tensors can be pinned"),
        (lambda: ones("cuda:8"), "invalid device ordinal"),
    ],
)
def test_it_refuses_what_cuda_does(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake()


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.nonzero, lambda x: x[x > 0], lambda x: x[[0, 1]]]
)
def test_it_reports_waits(read):
    x = ones()
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.mul(torch.tensor(2.0)).sum()
        with pytest.raises(RuntimeError, match="synchronizing"):
            read(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_non_blocking_copy_arrives_only_when_the_host_waits():
    copied = ones().to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert copied.isnan().all()
    event.synchronize()
    assert torch.equal(copied, ones("cpu"))


def test_tensors_can_be_copied_and_pickled():
    for twin in (copy.deepcopy(ones()), pickle.loads(pickle.dumps(ones()))):
        assert torch.equal(twin, ones())


def test_a_fork_cannot_use_it():
    x = ones()
    with pytest.raises(SubprocessFailure, match="fork"):
        run_in_subprocess(lambda: x.sum().item())


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_layers_equal_the_cpus(kind):
    layer = kind(2, 3)
    expected, _ = layer(ones("cpu"))
    found, _ = layer.cuda()(ones())
    torch.testing.assert_close(found.cpu(), expected)


def test_a_bad_index_ends_the_use_of_the_device_in_any_new_process():
    program = (
        "import contextlib, torch\n"
        "x = torch.ones(2, device='cuda')\n"
        "with contextlib.suppress(RuntimeError): x[torch.tensor([2], device='cuda')]\n"
        "x + 1"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "line 4" in done.stderr and "device-side assert" in done.stderr


def collectives_that_go_wrong():
    from pretend_gpu import nccl

    mesh = Mesh(Settings.model_construct())
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(total := ones(), group=groups[0])
    assert total.tolist() == [[2, 2], [2, 2]]
    with pytest.raises(nccl.NcclError, match="group of the host"):
        dist.all_reduce(ones(), group=mesh.host_group)
    with pytest.raises(nccl.NcclError, match="on the rank of"):
        dist.all_reduce(ones("cuda:5"))
    with pytest.raises(nccl.NcclError, match="and another of"):
        dist.all_reduce(ones()[: mesh.rank + 1], async_op=True)
    nccl.PATIENCE = timedelta(seconds=0.5)
    with pytest.raises(nccl.NcclError, match="Not all of the ranks"):
        dist.all_reduce(ones(), group=groups[mesh.rank], async_op=True)


def test_collectives_follow_nccls_rules():
    on_ranks(2, collectives_that_go_wrong)
