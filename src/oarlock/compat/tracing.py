"""The private PyTorch names that only the planner uses, to follow a step without running it.

An `operator` here is an operator overload, such as `torch.ops.aten.mm.default`, as a dispatch mode
is given it. Operators are named in the form `namespace::name`.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

# The operator behind `Tensor.item`.
READ_SCALAR = "aten::_local_scalar_dense"
# FSDP calls these operators with a tensor as large as all of a block's unsharded weights or
# gradients.
FSDP_OPERATORS = ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_", "fsdp::chunk_cat")
# The functional collectives.
ALL_REDUCE = "_c10d_functional::all_reduce"
ALL_GATHER = "_c10d_functional::all_gather_into_tensor"
REDUCE_SCATTER = "_c10d_functional::reduce_scatter_tensor"
ALL_TO_ALL = "_c10d_functional::all_to_all_single"
WAIT = "_c10d_functional::wait_tensor"

_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def operator_name(operator: Any) -> str:
    """Returns a name such as `aten::mm`, which is the same for all of an operator's overloads."""
    return operator._schema.name


def returns_nothing(operator: Any) -> bool:
    """Returns whether the operator has no results, and so only changes its arguments."""
    return not operator._schema.returns


def mutated_positions(operator: Any) -> list[tuple[int, str]]:
    """Returns the position and the name of each argument that the operator changes in place."""
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def is_upcast_on_cpu(operator: Any) -> bool:
    """Returns whether `oarlock.cpu.upcast` runs the operator on fp32 copies of 16-bit inputs."""
    name = operator_name(operator).partition("::")[2].removesuffix("_backward")
    return name in ("mm", "addmm", "bmm", "baddbmm", "convolution", _CPU_ATTENTION)


def is_in_fake_mode() -> bool:
    """Returns whether fake tensors are active, as when DTensor works out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def init_fake_process_group(ranks: int) -> None:
    """Makes this process rank 0 of a default group of `ranks` ranks that sends nothing."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)


def fake_collective_result(operator: Any, args: Sequence[object]) -> object:
    """Returns what an in-place collective would: its first argument, a finished work, or both."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    results = [args[0] if "Tensor" in str(r.type) else work for r in operator._schema.returns]
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


def next_sequence_number() -> int:
    """Returns the number of autograd's next node. It numbers them as `forward` makes them."""
    return torch.autograd._get_sequence_nr()


def running_sequence_number() -> int | None:
    """Returns the number of the autograd node that is running, or None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def call_on_meta(operator: Any, args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
    """Calls the operator on meta tensors.

    For `_grouped_mm` and `mkldnn_rnn_layer`, PyTorch's meta kernel does not give the shapes that
    the CPU kernel does, so this works out those shapes itself.
    """
    name = operator_name(operator)
    if name == "aten::_grouped_mm":  # PyTorch's rule accepts only what a GPU's kernel does.
        left, right = args[:2]
        groups = left.shape[:-2] if left.ndim == 3 else args[2].shape
        # The result has a dimension for the groups if both inputs have one, or neither has.
        leading = groups[:1] if left.ndim == right.ndim else ()
        return left.new_empty(*leading, left.shape[-2], right.shape[-1])
    result = operator(*args, **kwargs)
    if name == "aten::mkldnn_rnn_layer":
        # PyTorch's rule leaves the LSTM's workspace empty. In bytes of fp32, it holds four gates
        # and an output for each token, and the states with their gradients.
        length, batch, width = args[0].shape
        hidden = result[0].shape[-1]
        size = 5 * length * batch * hidden + 12 * (length + 1) * batch * max(width, hidden)
        return *result[:3], result[3].new_empty(4 * size)
    return result
