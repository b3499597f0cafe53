"""Every private PyTorch name that Oarlock uses, and every difference between its versions.

What FlexAttention needs of the compiler's private settings.
"""

import contextlib
import functools
import importlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.data._utils import signal_handling

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

BatchNorm = nn.modules.batchnorm._BatchNorm
disable_dynamo = torch._disable_dynamo
foreach_norm = torch._foreach_norm
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_multiply_ = torch._foreach_mul_
DISPATCHER_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
COLLECTIVE_FILES = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


def preload_modules(is_split: bool) -> None:
    """Imports what every rank would, so that ranks forked afterwards start at once."""
    for module in ("torch._dynamo", *(["torch.distributed.fsdp"] if is_split else [])):
        importlib.import_module(module)


@functools.cache
def without_dynamo_wrappers(optimizer: type[torch.optim.Optimizer]) -> Any:
    """One of PyTorch's own, without the wrappers that hide it from `torch.compile`.

    They import the compiler, which takes as long as all the rest of PyTorch.
    """
    names = "add_param_group", "state_dict", "load_state_dict", "zero_grad", "step"
    plain = {name: inspect.unwrap(getattr(optimizer, name)) for name in names}
    plain["step"] = torch.no_grad()(plain["step"])
    # A copy or a pickle is of PyTorch's class.
    plain["__reduce__"] = lambda self: (object.__new__, (optimizer,), self.__getstate__())
    return type(optimizer.__name__, (optimizer,), plain)


def cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    """Whether PyTorch has fast matrix products in this 16-bit type, on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    # oneDNN admits bf16 on every CPU with AVX-512, and emulates the instructions that one lacks.
    if torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def set_timeout(group: Any, timeout: timedelta) -> None:
    """Sets the timeout of all the group's backends. Torch 2.14 made the function public."""
    c10d = torch.distributed.distributed_c10d
    (getattr(torch.distributed, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)


def stop_heartbeats(rendezvous: Any) -> None:
    """Its `shutdown` would also close the rendezvous, for every host."""
    rendezvous._stop_heartbeats()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be distributed. `to_local` costs an autograd node."""
    return getattr(tensor, "_local_tensor", tensor)


def to_local(tensor: Any) -> Any:
    """The same, but gradients flow back through it."""
    return tensor.to_local() if hasattr(tensor, "_local_tensor") else tensor


def dtensor_like(parameter: Any, mine: Tensor) -> Tensor:
    """A distributed tensor around this very memory, even if that is on the host."""
    return type(parameter)(mine, parameter._spec, requires_grad=False)


def is_dtensor_error(error: RuntimeError) -> bool:
    """Whether DTensor has refused an operator."""
    signs = "DTensor", "Sharding propagation", "placement changes"
    return any(sign in str(error) for sign in signs)


def version_of(tensor: Tensor) -> int:
    """It goes up with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def backward(root: Tensor, gradient: Tensor) -> None:
    """`root.backward(gradient)` for a scalar, without the checks of shapes."""
    if type(root) is not Tensor or root.ndim:
        return root.backward(gradient)
    torch.autograd.graph._engine_run_backward(
        (root,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def node_sequence_number(node: Any) -> int:
    """Autograd numbers its nodes as they are made, and runs the ready one with the highest."""
    return node._sequence_nr()


def parameter_and_buffer_dicts(module: nn.Module) -> list[dict[str, Any]]:
    """The module's own parameters and buffers. Writing to these runs no registration hook."""
    return [module._parameters, module._buffers]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def no_split_module_names(model: nn.Module) -> list[str]:
    """The names of the classes that a `transformers` model calls its blocks."""
    return list(getattr(model, "_no_split_modules", None) or ())


def reset_method(module: nn.Module) -> Any:
    """`nn.MultiheadAttention` and `nn.Transformer` keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


@contextlib.contextmanager
def patch_trunc_normal(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Within it `nn.init.trunc_normal_` calls the wrapper, under whatever name it was imported."""
    plain = nn.init._no_grad_trunc_normal_
    nn.init._no_grad_trunc_normal_ = wrap(plain)
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = plain


def mutated_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return [given.get(a.name) for a in schema if a.alias_info is not None and a.alias_info.is_write]


def compiler_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile` raises when the machine cannot build its kernels."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor import exc

    return (BackendCompilerFailed, exc.InductorError, exc.TritonMissing, exc.GPUTooOldForTriton)


def has_fused_kernel(optimizer: type, device_type: str) -> bool:
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    if optimizer is torch.optim.Adagrad:
        return device_type == "cpu"
    return device_type in _get_fused_kernels_supported_devices()


def reduce_unused_parameters(unit: Any) -> None:
    """Has an FSDP unit reduce zeros for parameters that got no gradient on this rank."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    else:
        fill_unused_gradients(unit)


def fill_unused_gradients(unit: Any) -> None:
    """What `set_reduce_scatter_unused_params` does from torch 2.13 on."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    post_backward = group.post_backward

    def fill_then_reduce(*unused: Any) -> None:
        for state in group.fsdp_params:
            whole: Any = getattr(state, "_unsharded_param", None)
            is_unused = whole is not None and whole.requires_grad and whole.grad is None
            if is_unused and group.reduce_grads:
                whole.grad = torch.zeros_like(whole)
        post_backward(*unused)

    group.post_backward = fill_then_reduce


def supports_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its kernel reads the optimizer's `found_inf`, and then leaves everything alone."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def mark_supports_found_inf(optimizer: torch.optim.Optimizer) -> None:
    vars(optimizer)["_step_supports_amp_scaling"] = True


def fsdp_lazy_init(root: Any) -> None:
    """Runs FSDP's lazy set-up now. It may move each shard to new, padded or pinned, memory."""
    root._get_fsdp_state()._lazy_init()


_collectives = torch.ops._c10d_functional


def all_reduce(x: Tensor, group: str) -> Tensor:
    return _collectives.wait_tensor(_collectives.all_reduce(x, "sum", group))


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    return _collectives.wait_tensor(_collectives.all_gather_into_tensor(x, size, group))


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return _collectives.wait_tensor(_collectives.reduce_scatter_tensor(x, "sum", size, group))


def all_to_all(x: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return _collectives.wait_tensor(_collectives.all_to_all_single(x, received, sent, group))


def has_grouped_matmul(weights: Tensor, dtype: torch.dtype) -> bool:
    """The kernel needs rows of whole 16-byte words, and has no fp64."""
    aligned = all(size * dtype.itemsize % 16 == 0 for size in weights.shape[1:])
    if weights.is_cuda:
        is_ampere = torch.cuda.get_device_capability(weights.device) >= (8, 0)
        return aligned and dtype == torch.bfloat16 and is_ampere
    return aligned and weights.is_cpu and dtype in (torch.float32, torch.bfloat16)


def pipeline_order(name: str, ranks: int, per_rank: int, count: int) -> dict[int, list[Any]]:
    """Each rank's (kind, stage, micro-batch) under a schedule of torch.distributed.pipelining."""
    from torch.distributed import pipelining

    facts = {"num_stages": ranks * per_rank, "group_size": ranks, "group_rank": 0, "submod": None}
    stand_ins = [types.SimpleNamespace(**facts) for _ in range(per_rank)]
    order = getattr(pipelining, name)(stand_ins, count).pipeline_order
    letters = {"FORWARD": "F", "FULL_BACKWARD": "B", "BACKWARD_INPUT": "I", "BACKWARD_WEIGHT": "W"}
    return {
        rank: [
            (letters[part.computation_type.name], part.stage_index, part.microbatch_index)
            for action in filter(None, actions)
            for part in action.sub_actions or [action]
        ]
        for rank, actions in order.items()
    }


def shutdown_dataloader_workers(batches: Any, patience: float) -> None:
    """Shuts a `DataLoader`'s iterator down, and kills the workers that have not ended in time."""
    if getattr(batches, "_worker_pids_set", False):  # Or their deaths would be raised as errors.
        signal_handling._remove_worker_pids(id(batches))
        batches._worker_pids_set = False
    timer = threading.Timer(patience, lambda: [worker.kill() for worker in batches._workers])
    timer.start()
    try:
        batches._shutdown_workers()
    finally:
        timer.cancel()


to_copy = torch.ops.aten._to_copy
local_scalar_dense = torch.ops.aten._local_scalar_dense
no_torch_function: Any = torch._C._disabled_torch_function_impl


def make_wrapper_subclass(kind: Any, shape: torch.Size, dtype: torch.dtype) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


def transformers_init_weights(model: Any) -> Callable[[nn.Module], None]:
    """Returns what a `transformers` model initialises each of its modules with."""
    return model._init_weights


def transformers_keys_ignored_on_save(model: Any) -> set[str]:
    """Returns the weights of a `transformers` model that `save_pretrained` leaves out."""
    return set(model._keys_to_ignore_on_save or ())


Function = TypeVar("Function", bound=Callable[..., Any])


def assume_constant_result(function: Function) -> Function:
    """This is `torch.compiler.assume_constant_result`, which would import the compiler at once."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compile_backward_eagerly() -> contextlib.AbstractContextManager[Any]:
    """A backward kernel that cannot be built then fails early, while there is another way."""
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)
