"""The private PyTorch names behind the shortcuts in `oarlock.cpu`.

They serve to replace or intercept an operator's CPU kernel, to read the arguments of a collective
operator, and to call fused Adam's kernel directly.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from oarlock.compat import disable_dynamo, without_dynamo_wrappers

Kernel = Callable[..., object]
"""A Python function that the dispatcher calls with its key set and the operator's arguments."""
Boxed = torch.ScriptObject
"""A C++ object, such as a `ReduceOp` or a `Work`, in the form in which operators pass it."""
GroupArgument = dist.ProcessGroup | Boxed | str
"""The ways in which a collective operator may be given its process group."""

COLLECTIVES = {
    "all_reduce": "c10d::allreduce_",
    "all_gather": "c10d::allgather_",
    "all_gather_into_tensor": "c10d::_allgather_base_",
    "reduce_scatter_tensor": "c10d::_reduce_scatter_base_",
    "functional_all_reduce": "_c10d_functional::all_reduce",
    "functional_all_reduce_": "_c10d_functional::all_reduce_",
    "functional_all_gather": "_c10d_functional::all_gather_into_tensor",
    "functional_reduce_scatter": "_c10d_functional::reduce_scatter_tensor",
    "functional_all_to_all": "_c10d_functional::all_to_all_single",
}
"""Maps each handler of `cpu.collective_routing.CollectiveRouter` to the operator that it takes."""


class BoxedKernel(Protocol):
    """A kernel that is registered with the dispatcher, as `torch.library.get_kernel` returns it."""

    def call_boxed(self, keyset: Any, /, *args: Any, **kwargs: Any) -> object: ...


@contextlib.contextmanager
def _register_kernels(kernels: Mapping[str, Kernel], dispatch_key: str) -> Iterator[None]:
    """Registers kernels for the length of the block, overriding any that are registered already."""
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered")
            for operator, kernel in kernels.items():
                namespace, name = operator.split("::")
                library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
                library.impl(name, kernel, dispatch_key, with_keyset=True, allow_override=True)
        yield


def replace_cpu_kernels(
    factories: Mapping[str, Callable[[BoxedKernel], Kernel]],
) -> AbstractContextManager[None]:
    """Returns a context in which some operators have other CPU kernels.

    Args:
        factories: For each `namespace::operator`, a function that takes the current kernel and
            returns its replacement.
    """
    kernels = {
        name: factory(torch.library.get_kernel(name, "CPU")) for name, factory in factories.items()
    }
    return _register_kernels(kernels, "CPU")


def has_slow_mkl() -> bool:
    """Returns whether this is a CPU of AMD's with AVX-512, on which PyTorch has MKL and oneDNN."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    return torch.cpu._is_avx512_supported() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def onednn_linear(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `input @ weight.T`, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")


def intercept_cpu_operators(
    handlers: Mapping[str, Callable[..., object]],
) -> AbstractContextManager[None]:
    """Returns a context in which some operators offer their calls on the CPU to handlers first.

    A handler stands in front of the CPU kernel and does not replace it. After a replacement, the
    original kernel could be called only with the GIL held, and gloo then deadlocks with its own
    threads.

    Args:
        handlers: For each `namespace::operator`, a function of the operator's arguments. It returns
            the operator's result, or None to pass the call on to the kernel.
    """
    later_keys = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

    def dispatch(
        handler: Callable[..., object],
        operator: OpOverload,
        keys: DispatchKeySet,
        *args: object,
        **kwargs: object,
    ) -> object:
        remaining = keys & later_keys
        if remaining.highestPriorityTypeId() == DispatchKey.CPU:
            result = handler(*args, **kwargs)
            if result is not None:
                return result
        return operator.redispatch(remaining, *args, **kwargs)

    untraced_dispatch = disable_dynamo(dispatch)

    def kernel(*args: Any, **kwargs: Any) -> object:
        # After a graph break the compiler would trace `dispatch`. `untraced_dispatch` prevents
        # that, but imports the compiler, so it is used only if the compiler is already imported.
        if "torch._dynamo" in sys.modules:
            return untraced_dispatch(*args, **kwargs)
        return dispatch(*args, **kwargs)

    kernels = {}
    for qualified_name, handler in handlers.items():
        namespace, name = qualified_name.split("::")
        operator = getattr(getattr(torch.ops, namespace), name).default
        kernels[qualified_name] = functools.partial(kernel, handler, operator)
    return _register_kernels(kernels, "BackendSelect")


def unbox_group(group: GroupArgument) -> dist.ProcessGroup:
    """Returns the process group that a collective operator was given."""
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    if isinstance(group, Boxed):
        return dist.ProcessGroup.unbox(group)
    return group


def reduce_op_number(op: Boxed) -> int:
    """Returns the number of a boxed `ReduceOp`, or -1 if this version of PyTorch hides it."""
    read_number = getattr(op, "op", None)
    return -1 if read_number is None else read_number()


def finished_work() -> Boxed:
    """Returns a boxed `Work` that is complete already, for a blocking collective to return."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def make_direct_adam_step(optimizer: torch.optim.Optimizer) -> Callable[[], bool] | None:
    """Returns a faster `step` for fused Adam or AdamW on a CPU, or None for any other optimizer.

    The returned function calls the fused kernel directly, and returns True. That skips PyTorch's
    Python overhead, which matters for a small model. The function does nothing and returns False if
    step hooks are registered, or if a parameter has no state yet. The caller then has to use the
    optimizer's own `step`.
    """
    if not _is_fused_cpu_adam(optimizer):
        return None
    optimizer_globals = vars(sys.modules["torch.optim.optimizer"])
    hook_dicts = [
        optimizer_globals["_global_optimizer_pre_hooks"],
        optimizer_globals["_global_optimizer_post_hooks"],
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
    ]
    one = torch.ones((), dtype=torch.float32, device="cpu")

    def step() -> bool:
        if any(hook_dicts):
            return False
        groups = optimizer.param_groups
        group_params = [[p for p in group["params"] if p.grad is not None] for group in groups]
        group_states = [[optimizer.state.get(p, {}) for p in params] for params in group_params]
        if not all(map(all, group_states)):
            return False
        for group, params, states in zip(groups, group_params, group_states, strict=True):
            if not params:
                continue
            steps = [state["step"] for state in states]
            # Adding a list of tensors is three times as fast as adding a number.
            torch._foreach_add_(steps, [one] * len(steps))
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            kernel(
                params,
                [p.grad for p in params],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        return True

    return step


def _is_fused_cpu_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether one call of PyTorch's fused CPU kernel can update each parameter group."""
    classes = torch.optim.Adam, torch.optim.AdamW
    if type(optimizer) not in (*classes, *map(without_dynamo_wrappers, classes)):
        return False
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"]:
            return False
        params = group["params"]
        if not all(p.is_cpu and p.dtype == params[0].dtype for p in params):
            return False
    return True
