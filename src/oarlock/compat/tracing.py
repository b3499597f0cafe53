"""The private PyTorch names that only the planner uses, to follow a step without running it."""

import importlib
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.flop_counter import flop_registry

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_LSTM = "mkldnn_rnn_layer"

# Operators, as `namespace::name`.
READ_SCALAR = "aten::_local_scalar_dense"
# Those whose inputs have the size of a block's whole weights or gradients, under FSDP.
SHARDING = ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_", "fsdp::chunk_cat")
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, WAIT = (
    f"_c10d_functional::{name}"
    for name in (
        "all_reduce",
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "all_to_all_single",
        "wait_tensor",
    )
)


def name_of(operator: Any) -> str:
    return operator._schema.name


def returns_nothing(operator: Any) -> bool:
    return not operator._schema.returns


def written_places(operator: Any) -> list[tuple[int, str]]:
    """The number and name of each argument that it changes in place."""
    arguments = enumerate(operator._schema.arguments)
    return [(n, a.name) for n, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def is_faking() -> bool:
    """DTensor works its results' shapes out on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def join_pretend_job(ranks: int) -> None:
    """As its first rank. Nothing is sent anywhere."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)


def finished_collective(operator: Any, args: Any) -> Any:
    """What a collective that works in place returns."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    results = [args[0] if "Tensor" in str(r.type) else work for r in operator._schema.returns]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def next_node_number() -> int:
    """Autograd numbers its nodes as the forward pass makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def call_on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    if name_of(operator) == "aten::_grouped_mm":  # PyTorch's rule takes only what a GPU does.
        left, right = args[:2]
        groups = left.shape[:-2] if left.ndim == 3 else args[2].shape
        return left.new_empty(*groups[: left.ndim == right.ndim], left.shape[-2], right.shape[-1])
    result = operator(*args, **kwargs)
    if name_of(operator) == f"aten::{_LSTM}":
        # Its rule leaves the workspace empty: four gates, an output, and states with gradients.
        (length, batch, width) = args[0].shape
        hidden = result[0].shape[-1]
        size = 5 * length * batch * hidden + 12 * (length + 1) * batch * max(width, hidden)
        return *result[:3], result[3].new_empty(4 * size)
    return result


def flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> float:
    """Of matrix products, convolutions and attention. Others count nothing."""
    name = name_of(operator).partition("::")[2]
    if name.startswith(_ATTENTION):
        is_backward = name.endswith("backward")
        query, key = args[is_backward : is_backward + 2]
        names = (argument.name for argument in operator._schema.arguments)
        is_causal = (dict(zip(names, args, strict=False)) | kwargs).get("is_causal")
        return (10 if is_backward else 4) * query.numel() * key.shape[-2] / (1 + bool(is_causal))
    if name == "_grouped_mm":
        return 2 * math.prod(args[0].shape) * args[1].shape[-1]
    if name.startswith(_LSTM):
        weights = args[1].numel() + args[2].numel()
        return (2 if name == _LSTM else 4) * math.prod(args[0].shape[:2]) * weights
    if name == "addmm_":
        return 2 * args[1].numel() * args[2].shape[1]
    formula = flop_registry.get(operator.overloadpacket)
    if formula is None or not isinstance(args[0], Tensor):
        return 0
    return formula(*args, **{n: v for n, v in kwargs.items() if n != "out"}, out_val=result)


def is_widened(operator: Any) -> bool:
    """Whether `cpu.widening` runs it in fp32."""
    name = name_of(operator).partition("::")[2].removesuffix("_backward")
    return name in ("mm", "addmm", "bmm", "baddbmm", "convolution", _ATTENTION)
