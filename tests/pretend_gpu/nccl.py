"""An `nccl` backend that moves data through gloo, and refuses what would break or hang NCCL.

NCCL's kernels occupy a GPU until their peers arrive, so ranks must issue their collectives in one
order, over all groups. Here each collective blocks until all its ranks are at the same one, which
turns any other order into an error.
"""

import functools
import warnings
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

PATIENCE = timedelta(seconds=60)
"""How long a rank waits at a collective before it takes the others to be stuck at another."""

_C10D = torch.library.Library("c10d", "IMPL")
_NOT_COMMUNICATION = ("check_for_nan", "monitored_barrier_")
_TYPES_THAT_NCCL_LACKS = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class NcclError(RuntimeError):
    """Real NCCL would hang, crash or give wrong values."""


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """PyTorch makes one for each group that has the `nccl` backend."""

    class Options:
        pass

    # C++ holds only gloo's half of each, and would give that back without this class.
    _all = []  # noqa: RUF012

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self._all.append(self)
        self.connections = set()
        self.host_group = dist.ProcessGroup(dist.HashStore(), rank, size)
        gloo = dist.ProcessGroup.BackendType.GLOO
        self.host_group._register_backend(torch.device("cpu"), gloo, self)

    def perform_nocolor_split(self, device):
        pass

    def meet_at(self, collective, ranks):
        code = zlib.crc32(collective.encode())
        extremes = torch.tensor([code, -code], device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        options.timeout = PATIENCE
        try:
            self.host_group.allreduce([extremes], options).wait()
        except RuntimeError as error:
            raise NcclError(f"Not all of the ranks {ranks()} came to {collective}.") from error
        if extremes.tolist() != [code, -code]:
            raise NcclError(f"This rank is at {collective}, and another of {ranks()} is not.")


def _check_tensors(name, tensors):
    own = torch.device("cuda", torch.cuda.current_device())
    for tensor in tensors:
        if tensor.device != own:
            raise NcclError(f"{name} got a tensor on {tensor.device}, on the rank of {own}.")
        if not tensor.is_contiguous():
            raise NcclError(f"{name} got a tensor that is not contiguous.")
        if tensor.dtype in _TYPES_THAT_NCCL_LACKS:
            raise NcclError(f"{name} got a tensor of {tensor.dtype}, which NCCL lacks.")


def _communicate(name, *args):
    operator = getattr(torch.ops.c10d, name).default
    named = {given.name: value for given, value in zip(operator._schema.arguments, args)}  # noqa: B905
    group = dist.ProcessGroup.unbox(named["process_group"])
    backend = group._get_backend(torch.device("cuda"))
    if not isinstance(backend, ProcessGroupNCCL):
        raise NcclError(f"{name} got a device's tensor for a group of the host.")
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    _check_tensors(name, tensors)
    named = tree_map_only(torch.Tensor, torch.ops.pretend_gpu.host_view, named)
    named["process_group"] = backend.host_group.boxed()
    if name in ("send", "recv_"):
        return _point_to_point(operator, named, backend)

    collective = f"{name} of {tensors[0].dtype}"
    if "alltoall" not in name:  # There, sizes may differ between ranks.
        collective += f" x {tensors[0].numel()}"
    backend.meet_at(collective, functools.partial(dist.get_process_group_ranks, group))
    result = operator(*named.values())
    has_outputs = isinstance(result, tuple)
    work = result[1] if has_outputs else result
    if work is not None:
        dist.Work.unbox(work).wait()
    return (args[0], work) if has_outputs else work


def _point_to_point(operator, named, backend):
    """NCCL has no tags, and the host waits for the first message each way, which connects."""
    work = operator(*(named | {"tag": 0}).values())
    connection = named.get("dst"), named.get("src")
    if connection in backend.connections:
        return work
    backend.connections.add(connection)
    dist.Work.unbox(work).wait()
    return torch._C._distributed_c10d.FakeWork().boxed()  # Gloo's cannot be waited for twice.


def _split_group(parent_pg, split_ranks, timeout=None, **options):
    """PyTorch names a split group by how many groups its rank has, and ranks meet by that name."""
    ranks = next(ranks for ranks in split_ranks if dist.get_rank() in ranks)
    name = dist.distributed_c10d._hash_ranks_to_str(ranks)
    group, _ = dist.new_subgroups_by_enumeration(split_ranks, timeout)
    names = [None] * len(ranks)
    dist.all_gather_object(names, name, group)
    if set(names) != {name}:
        raise NcclError(f"The ranks {ranks} have different names for the group that they split.")
    return group


def install(native):
    dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.is_nccl_available = dist.distributed_c10d.is_nccl_available = lambda: True
    dist.device_mesh.split_group = _split_group
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that kernels are replaced.
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace == "c10d" and name not in _NOT_COMMUNICATION:
                _C10D.impl(name, functools.partial(_communicate, name), "CUDA", allow_override=True)
