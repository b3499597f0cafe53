"""Wraps every private PyTorch name that Oarlock uses, and every difference between its versions.

No other package touches PyTorch's internals, so a new release of PyTorch can break only this one.
The submodules hold the names that serve a single purpose, or that are slow to import.
"""

import collections
import contextlib
import functools
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as data_worker

from oarlock.patching import Patch, patch

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

Function = TypeVar("Function", bound=Callable[..., object])
TensorSubclass = TypeVar("TensorSubclass", bound=Tensor)
_ActionKind = Literal["F", "B", "I", "W"]

# The watchdog recognises what a rank is doing by these files in its stack.
DISPATCHER_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
COLLECTIVE_FILES = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


# Tensors and operators

foreach_norm = torch._foreach_norm
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_multiply_ = torch._foreach_mul_
to_copy = torch.ops.aten._to_copy
"""The operator behind `Tensor.to`."""
local_scalar_dense = torch.ops.aten._local_scalar_dense
"""The operator behind `Tensor.item`."""
no_torch_function: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a tensor subclass that wants only `__torch_dispatch__`."""
without_torch_functions: Any = torch._C.DisableTorchFunction
"""A context in which neither a mode nor a subclass gets its `__torch_function__` called."""


def make_wrapper_subclass(
    cls: type[TensorSubclass],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    requires_grad: bool = False,
) -> TensorSubclass:
    """Returns an instance of a tensor subclass that claims to be on a device, and has no memory."""
    return Tensor._make_wrapper_subclass(
        cls, shape, dtype=dtype, device=torch.device(device), requires_grad=requires_grad
    )


def version_of(tensor: Tensor) -> int:
    """Returns a counter of the tensor's in-place changes. It is always 0 for inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    """Returns whether the tensor is a view of another."""
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or the tensor itself if it is no view."""
    base = tensor._base
    return tensor if base is None else base


def named_arguments(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns all the arguments of a call of an ATen operator by name, with their defaults."""
    defaults = {item.name: item.default_value for item in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def mutated_arguments(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """Returns the arguments that a call of an ATen operator changes in place."""
    parameters = operator._schema.arguments
    names = [parameter.name for parameter in parameters]
    values = dict(zip(names, args, strict=False)) | kwargs
    return [
        values.get(parameter.name)
        for parameter in parameters
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    """Returns whether PyTorch has fast matrix products in this 16-bit type on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    # oneDNN admits bf16 on every CPU with AVX-512, and slowly emulates the bf16 instructions on a
    # CPU that lacks them.
    if torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def has_grouped_matmul(weights: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether `F.grouped_mm` can multiply by these stacked weights in this dtype."""
    # The kernel needs rows of whole 16-byte words, and has no fp64.
    is_aligned = all(size * dtype.itemsize % 16 == 0 for size in weights.shape[1:])
    if weights.is_cuda:
        is_ampere_or_later = torch.cuda.get_device_capability(weights.device) >= (8, 0)
        return is_aligned and dtype == torch.bfloat16 and is_ampere_or_later
    return is_aligned and weights.is_cpu and dtype in (torch.float32, torch.bfloat16)


# Autograd


def backward(root: Tensor, gradient: Tensor) -> None:
    """Runs `root.backward(gradient)`.

    If `root` is a scalar of the class `Tensor` itself, this calls autograd's engine directly, which
    saves PyTorch's checks of the gradient's shape.
    """
    if type(root) is not Tensor or root.ndim:
        root.backward(gradient)
        return
    torch.autograd.graph._engine_run_backward(
        (root,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_in_backward() -> bool:
    """Returns whether this thread is running a backward pass, which includes recomputation."""
    return torch._C._current_graph_task_id() != -1


def may_run_backward_again() -> bool:
    """Returns whether the backward pass that is running keeps its graph, or is being compiled."""
    return torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()


def node_sequence_number(node: Node) -> int:
    """Returns the number that autograd gave a node when the forward pass created it.

    Among the nodes that are ready, the backward pass runs the one with the highest number first.
    """
    return node._sequence_nr()


# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base class of all batch norm layers."""


def allow_single_value_in_norms() -> Patch:
    """Returns a patch that lets `F.batch_norm` train on one value for each channel."""
    return Patch(nn.functional, "_verify_batch_size", lambda size: None)


def parameter_and_buffer_dicts(module: nn.Module) -> list[dict[str, Any]]:
    """Returns the two dicts in which a module keeps its own parameters and its own buffers.

    Writing to these dicts runs no registration hook.
    """
    return [module._parameters, module._buffers]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Returns whether the module's buffer of this name is part of its `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def submodule_dict(module: nn.Module) -> dict[str, Any]:
    """Returns the dict in which a module keeps its children, under each of their names."""
    return module._modules


def take_forward_hooks(module: nn.Module) -> Callable[[Any, Any, Any], Any]:
    """Takes off a module the hooks that run before and after its `forward`.

    It returns a function that is given a `forward`, its positional and its keyword arguments, and
    calls it within those hooks. A hook's handle can still remove it.
    """
    names = ["_forward_pre_hooks", "_forward_hooks"]
    names += [f"{name}_with_kwargs" for name in names]
    before, after, before_with_kwargs, after_with_kwargs = (vars(module)[name] for name in names)
    vars(module).update({name: collections.OrderedDict() for name in names})

    def call(forward: Any, args: Any, kwargs: Any) -> Any:
        for key, hook in list(before.items()):
            if key in before_with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (changed := hook(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = forward(*args, **kwargs)
        for key, hook in list(after.items()):
            inputs = (args, kwargs) if key in after_with_kwargs else (args,)
            changed = hook(module, *inputs, output)
            output = output if changed is None else changed
        return output

    return call


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """Returns the module's `reset_parameters` method, if it has one.

    `nn.MultiheadAttention` and `nn.Transformer` keep theirs under a private name.
    """
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def patch_trunc_normal(
    wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]],
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `nn.init.trunc_normal_` calls `wrap(implementation)`.

    The patch replaces the private function that implements `trunc_normal_`, so it also works for a
    model that has imported `trunc_normal_` by name.
    """
    return patch(nn.init, _no_grad_trunc_normal_=wrap(nn.init._no_grad_trunc_normal_))


def no_split_module_names(model: nn.Module) -> list[str]:
    """Returns the names of the classes that a `transformers` model declares to be its blocks."""
    return list(getattr(model, "_no_split_modules", None) or ())


def transformers_init_weights(model: Any) -> Callable[[nn.Module], None]:
    """Returns the function with which a `transformers` model initialises each of its modules."""
    return model._init_weights


def transformers_experts_implementation(model: Any) -> str | None:
    """Returns the name of the kernel with which a `transformers` model runs its experts."""
    return getattr(model.config, "_experts_implementation", None)


def unmark_fsdp_module(module: nn.Module) -> None:
    """Removes the mark by which `transformers` knows that FSDP has sharded a module."""
    vars(module).pop("_is_fsdp_managed_module", None)


def transformers_keys_ignored_on_save(model: Any) -> set[str]:
    """Returns the names of the weights that a `transformers` model's `save_pretrained` omits."""
    return set(model._keys_to_ignore_on_save or ())


# Optimizers


@functools.cache
def without_dynamo_wrappers(optimizer: type[torch.optim.Optimizer]) -> Any:
    """Returns a subclass of a PyTorch optimizer, whose methods do not import the compiler.

    PyTorch wraps an optimizer's methods to hide them from `torch.compile`. The wrappers import the
    compiler, which takes as long as importing all the rest of PyTorch. The subclass has the
    unwrapped methods.
    """
    names = "add_param_group", "state_dict", "load_state_dict", "zero_grad", "step"
    methods = {name: inspect.unwrap(getattr(optimizer, name)) for name in names}
    methods["step"] = torch.no_grad()(methods["step"])
    # A copy or a pickle of an instance has PyTorch's own class.
    methods["__reduce__"] = lambda self: (object.__new__, (optimizer,), self.__getstate__())
    return type(optimizer.__name__, (optimizer,), methods)


def has_fused_kernel(optimizer: type, device_type: str) -> bool:
    """Returns whether an optimizer class that takes `fused=True` supports it on this device."""
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    if optimizer is torch.optim.Adagrad:
        return device_type == "cpu"
    return device_type in _get_fused_kernels_supported_devices()


def supports_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether `step` skips the update by itself when `optimizer.found_inf` is not zero.

    Such an optimizer reads the flag on the device, so the host does not have to wait for it.
    """
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def mark_supports_found_inf(optimizer: torch.optim.Optimizer) -> None:
    """Declares that the optimizer's `step` honours `found_inf`. See `supports_found_inf`."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


# The compiler

disable_dynamo = torch._disable_dynamo
"""Like `torch.compiler.disable`, but imports the compiler only when the function is called."""


def is_fake(tensor: Tensor) -> bool:
    """Returns whether this is one of the tensors without values that the compiler traces with."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def preload_modules(is_split: bool) -> None:
    """Imports the slow parts of PyTorch, so that ranks that are forked afterwards start at once.

    Args:
        is_split: Whether the model may be split over ranks, which needs FSDP too.
    """
    importlib.import_module("torch._dynamo")
    if is_split:
        importlib.import_module("torch.distributed.fsdp")


def assume_constant_result(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compile_backward_eagerly() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which the backward pass is compiled together with the forward pass.

    A backward kernel that cannot be built then fails early, while the caller can still fall back.
    """
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Has the compiler take a dimension's size to vary, from the first call on."""
    import torch._dynamo

    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def recompute_cheap_operators() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which compiled code saves little but the results of costly operators."""
    from torch._functorch import config

    return config.patch(aggressive_recomputation=True)


def compiler_errors() -> tuple[type[Exception], ...]:
    """Returns the errors that `torch.compile` raises when the machine cannot build its kernels."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor import exc

    return (BackendCompilerFailed, exc.InductorError, exc.TritonMissing, exc.GPUTooOldForTriton)


# Process groups and collectives

_functional = torch.ops._c10d_functional


def default_store() -> Any:
    """Returns the `Store` through which the default process group was set up."""
    return dist.distributed_c10d._get_default_store()


def patch_rank_and_world_size(answer: Callable[[str, int], int]) -> Patch:
    """Returns a patch under which `get_rank` and `get_world_size` answer through a function.

    The function gets "rank" or "size" and the true number. The patch covers only the default group,
    and works however the two functions were imported.
    """
    c10d = dist.distributed_c10d
    get_default_group = c10d._get_default_group
    askers = (c10d.get_rank.__code__, c10d._get_group_size.__code__)

    def replacement() -> Any:
        group = get_default_group()
        caller = sys._getframe(1)
        if caller.f_code not in askers or caller.f_locals["group"] not in (None, group):
            return group
        return types.SimpleNamespace(
            rank=lambda: answer("rank", group.rank()), size=lambda: answer("size", group.size())
        )

    return Patch(c10d, "_get_default_group", replacement)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Sets the timeout of all the group's backends."""
    # Torch 2.14 made the function public.
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timeout, group)


def stop_heartbeats(rendezvous: Any) -> None:
    """Stops an elastic rendezvous handler's heartbeats.

    The handler's public `shutdown` would also close the rendezvous, for every host.
    """
    rendezvous._stop_heartbeats()


def process_group(name: str) -> dist.ProcessGroup:
    """Returns the process group that PyTorch has registered under this name."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def all_gather_into(output: Tensor, x: Tensor, group: dist.ProcessGroup) -> None:
    """Concatenates all ranks' tensors into `output`. Torch 2.13 renamed the function."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, x, group)


def all_reduce(x: Tensor, group: str) -> Tensor:
    """Sums over the named group with PyTorch's functional collective, which can be compiled."""
    return _functional.wait_tensor(_functional.all_reduce(x, "sum", group))


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    """Concatenates the tensors of the named group's `size` ranks along the first dimension."""
    return _functional.wait_tensor(_functional.all_gather_into_tensor(x, size, group))


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    """Sums over the named group, and returns this rank's chunk of the first dimension."""
    return _functional.wait_tensor(_functional.reduce_scatter_tensor(x, "sum", size, group))


def all_to_all(x: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    """Exchanges rows within the named group, given the number sent to and received from each."""
    return _functional.wait_tensor(_functional.all_to_all_single(x, received, sent, group))


def pipeline_order(
    name: str, ranks: int, per_rank: int, count: int
) -> dict[int, list[tuple[_ActionKind, int, int]]]:
    """Returns each rank's actions, in order, under a schedule of `torch.distributed.pipelining`.

    An action is `(kind, stage, micro-batch)`. The kind is "F" for forward, "B" for a full backward,
    "I" for the backward pass of the inputs alone, and "W" for that of the weights.

    Args:
        name: The name of the schedule's class.
        ranks: The number of pipeline ranks.
        per_rank: The number of stages on each rank.
        count: The number of micro-batches.
    """
    from torch.distributed import pipelining

    # The schedule needs only these attributes of a `PipelineStage` to work out the order.
    stages = [
        types.SimpleNamespace(
            num_stages=ranks * per_rank, group_size=ranks, group_rank=0, submod=None
        )
        for _ in range(per_rank)
    ]
    schedule = getattr(pipelining, name)(stages, count)
    kinds: dict[str, _ActionKind] = {
        "FORWARD": "F",
        "FULL_BACKWARD": "B",
        "BACKWARD_INPUT": "I",
        "BACKWARD_WEIGHT": "W",
    }
    order: dict[int, list[tuple[_ActionKind, int, int]]] = {}
    for rank, actions in schedule.pipeline_order.items():
        order[rank] = []
        for action in filter(None, actions):  # An idle slot is None.
            for part in action.sub_actions or [action]:
                kind = kinds[part.computation_type.name]
                order[rank].append((kind, part.stage_index, part.microbatch_index))
    return order


# DTensor. Its class is not named here, because importing it is slow.


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard, outside autograd, or a plain tensor as it is.

    It is cheaper than `to_local`, which adds a node to the autograd graph.
    """
    return getattr(tensor, "_local_tensor", tensor)


def to_local(tensor: Any) -> Any:
    """Returns a DTensor's local shard, through which gradients flow, or anything else as it is."""
    if not hasattr(tensor, "_local_tensor"):
        return tensor
    if _MISJUDGES_UNEVEN_STRIDES:
        sizes = zip(tensor.shape[1:], tensor._local_tensor.shape[1:], strict=True)
        degrees = (1, *tensor.device_mesh.shape)
        if any(all(local * degree != size for degree in degrees) for size, local in sizes):
            return _ToUnevenLocal.apply(tensor)
    return tensor.to_local()


# In these versions, `to_local` derives its gradient's strides from the shard's. If the shards
# differ in size, those are not the parameter's, and autograd then makes the gradient a replica.
_MISJUDGES_UNEVEN_STRIDES = torch.__version__ < "2.13"


class _ToUnevenLocal(torch.autograd.Function):
    """Does what `DTensor.to_local` does, but gives the gradient the tensor's own strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        ctx.wrap = functools.partial(
            type(tensor).from_local,
            device_mesh=tensor.device_mesh,
            placements=tensor.placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        )
        return tensor._local_tensor.view_as(tensor._local_tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.wrap(gradient.contiguous())


def dtensor_like(parameter: Any, local: Tensor) -> Tensor:
    """Wraps `local` in a DTensor that is sharded as `parameter` is.

    Unlike `DTensor.from_local`, it never copies the memory, even if that is on the host.
    """
    return type(parameter)(local, parameter._spec, requires_grad=False)


def is_dtensor_error(error: RuntimeError) -> bool:
    """Returns whether DTensor has refused an operator.

    PyTorch raises no type of its own for that, so this has to look at the message.
    """
    phrases = "DTensor", "Sharding propagation", "placement changes"
    return any(phrase in str(error) for phrase in phrases)


# Data loading


def hide_worker_info() -> Patch:
    """Returns a patch under which `get_worker_info` returns None, however it was imported."""
    return Patch(data_worker, "_worker_info", None)


def shutdown_dataloader_workers(iterator: Any, timeout: float) -> None:
    """Shuts down a `DataLoader`'s iterator, and kills any worker that outlasts the timeout."""
    # PyTorch would otherwise raise an error for each worker that is killed.
    if getattr(iterator, "_worker_pids_set", False):
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False

    def kill_workers() -> None:
        for worker in iterator._workers:
            worker.kill()

    timer = threading.Timer(timeout, kill_workers)
    timer.start()
    try:
        iterator._shutdown_workers()
    finally:
        timer.cancel()
